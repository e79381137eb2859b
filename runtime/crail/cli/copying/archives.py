"""The backends for tar and zip files, which can only be read.

fsspec's own would do for tidy archives. But they keep `./` in a name, take a link for a file, miss
the end of a damaged tar, and hide the members' order, without which a compressed tar has to be
decompressed again for each file.
"""

import contextlib
import errno
import functools
import stat
import tarfile
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, Generic, TypeVar

import fsspec

from crail.cli import store
from crail.cli.copying.backend import (
    CHUNK,
    Backend,
    Entry,
    Kind,
    list_keys,
    not_copied,
    read_chunks,
)
from crail.cli.copying.remote import require_package, translate_errors
from crail.cli.copying.tar_format import check_rest, decompressed, open_tar
from crail.cli.failures import is_fatal
from crail.integrations.urls import is_url
from crail.wire.errors import path_error
from crail.wire.keys import KeyTree
from crail.wire.limits import PATH_BYTES

Member = TypeVar("Member")
Translator = Callable[[str], contextlib.AbstractContextManager[None]]

_MAX_LINKS = 40  # As in Linux.
_GNU_DIRECTORY, _GNU_LABEL = b"D", b"V"
_ZIP_HAS_UTF8_NAME = 1 << 11
_ZIP_FROM_DOS, _ZIP_FROM_UNIX = 0, 3


def open_archive(protocol: str, path: str, url: str) -> tuple[Backend, str]:
    """Returns the backend of the archive at `url`, and its spelling of a path in the archive."""
    return _load(protocol, url), f"{protocol}://{_tidy(path)}"


@functools.cache
def _load(protocol: str, url: str) -> Backend:
    file: Any
    if is_url(url):
        fs, path = store.locate(url)
        file = fs.open(path)
    else:
        require_package(url)
        with translate_errors(url):
            fs, path = fsspec.url_to_fs(url)
            file = fs.open(path)
            file.owner = fs  # An archive in an archive is closed once its file system is dropped.
    translate = _translate_unless_fatal if is_url(url) else translate_errors
    with translate(url):
        return (TarBackend if protocol == "tar" else ZipBackend)(file, translate)


@contextlib.contextmanager
def _translate_unless_fatal(path: str) -> Iterator[None]:
    """For an archive in the store. Without this, each member would wait out the same outage."""
    try:
        yield
    except Exception as error:
        if is_fatal(error):
            raise
        with translate_errors(path):
            raise


class _ArchiveBackend(Backend, Generic[Member]):
    is_thread_safe = False  # All members are read through one file position.

    def __init__(self, protocol: str, translate: Translator) -> None:
        self._translate = translate
        self._root = f"{protocol}://"
        self._members: dict[str, Member] = {}
        self._links: dict[str, str] = {}
        self._tree = KeyTree[Entry]()

    def stat(self, path: str) -> Entry | None:
        name = self._follow(path)
        if (directory := self._tree.find(name)) is not None:
            return Entry(Kind.DIRECTORY, identity=id(directory))
        parent, _, last = name.rpartition("/")
        return directory.files.get(last) if (directory := self._tree.find(parent)) else None

    def hidden_file(self, directory: str) -> Entry | None:
        parent, _, last = self._follow(directory).rpartition("/")
        refusal = (self._tree.find(parent) or self._tree).refused.get(last)
        return refusal.value if refusal else None

    def scandir(self, path: str) -> Iterable[tuple[str, Entry]]:
        if (directory := self._tree.find(self._follow(path))) is None:
            raise path_error(errno.ENOENT, path)
        return list_keys(directory)

    def resolve(self, path: str) -> str:
        return self._root + self._follow(path)

    def _index(self, entries: dict[str, Entry]) -> None:
        """Takes the last member of each name, which is the one that extraction would leave."""
        for name, entry in entries.items():
            if entry.kind is Kind.DIRECTORY:
                self._tree.add(f"{name}/" if name else "", entry, is_empty=True)
            else:
                self._tree.add(name, entry, is_empty=False)
        self._links = {
            name: target
            for name, target in self._links.items()
            if entries[name].kind is Kind.LINK and self._tree.find(name) is None
        }

    def _member(self, path: str) -> Member:
        if (member := self._members.get(self._follow(path))) is None:
            raise path_error(errno.EINVAL, path, "a special file, which has no bytes in an archive")
        return member

    def _follow(self, path: str) -> str:
        """Returns the name of the member that a path leads to, through any symbolic links."""
        done: list[str] = []
        pending, links = path.removeprefix(self._root).split("/")[::-1], 0
        while pending:
            if (name := pending.pop()) == "..":
                if not done:
                    raise not_copied(path, "it leads out of the archive")
                done.pop()
            elif name not in ("", "."):
                done.append(name)
                if (target := self._links.get("/".join(done))) is not None:
                    if target.startswith("/"):
                        raise not_copied(path, f"a symbolic link out of the archive, to {target}")
                    if (links := links + 1) > _MAX_LINKS:
                        raise path_error(errno.ELOOP, path)
                    done.pop()
                    pending += target.split("/")[::-1]
        return "/".join(done)


class TarBackend(_ArchiveBackend[tarfile.TarInfo]):
    """Reads a compressed archive once to list and check it, and once more for each plan."""

    def __init__(self, file: IO[bytes], translate: Translator = translate_errors) -> None:
        super().__init__("tar", translate)
        stream = decompressed(file)
        self._is_compressed = stream is not file
        self._tar = open_tar(stream)
        self._reads_left = Counter[tarfile.TarInfo]()
        self._spooled: tarfile.TarInfo | None = None
        self._spool: IO[bytes] | None = None
        entries: dict[str, Entry] = {}
        for member in self._tar:
            if member.type != _GNU_LABEL:
                name = _tidy(member.name)
                entries[name] = self._add(name, member, entries)
        check_rest(stream)
        self._index(entries)

    def plan_reads(self, paths: Sequence[str]) -> Sequence[int]:
        members = [self._members.get(self._follow(path)) for path in paths]
        self._reads_left = Counter(filter(None, members))
        return [member.offset if member else 0 for member in members]

    def read(self, path: str) -> Iterator[bytes]:
        member = self._member(path)
        self._reads_left[member] -= 1
        with self._translate(path):
            # Links give a member several readers, and to seek back is to decompress all again.
            if self._is_compressed and self._reads_left[member] > 0 and member is not self._spooled:
                self._fill_spool(member)
            if self._spool and member is self._spooled:
                self._spool.seek(0)
                yield from read_chunks(self._spool)
            else:
                yield from self._extract(member)

    def _add(self, name: str, member: tarfile.TarInfo, earlier: dict[str, Entry]) -> Entry:
        if member.islnk():
            # A hard link stands for the member that had that name at this point of the archive.
            if (original := _tidy(member.linkname)) not in earlier:
                return Entry(Kind.REFUSED, reason="a hard link to a file that the archive lacks")
            if original in self._members:
                self._members[name] = self._members[original]
            if original in self._links:
                self._links[name] = self._links[original]
            return earlier[original]
        if member.isreg():
            self._members[name] = member
            return Entry(Kind.FILE, member.size)
        self._members.pop(name, None)
        if member.issym():
            self._links[name] = member.linkname
            return Entry(Kind.LINK)
        is_directory = member.isdir() or member.type == _GNU_DIRECTORY
        return Entry(Kind.DIRECTORY if is_directory else Kind.SPECIAL)

    def _extract(self, member: tarfile.TarInfo) -> Iterator[bytes]:
        file = self._tar.extractfile(member)
        assert file is not None
        # A larger read would set aside a whole chunk for each small file.
        for start in range(0, member.size, CHUNK):
            yield file.read(min(CHUNK, member.size - start))

    def _fill_spool(self, member: tarfile.TarInfo) -> None:
        if self._spool:
            self._spool.close()
        self._spooled = None
        self._spool = tempfile.SpooledTemporaryFile(16 * CHUNK)  # noqa: SIM115
        for chunk in self._extract(member):
            self._spool.write(chunk)
        self._spooled = member


class ZipBackend(_ArchiveBackend[zipfile.ZipInfo]):
    def __init__(self, file: IO[bytes], translate: Translator = translate_errors) -> None:
        super().__init__("zip", translate)
        self._zip = zipfile.ZipFile(file)
        _check_index(file, self._zip.infolist())
        entries: dict[str, Entry] = {}
        for member in self._zip.infolist():
            spelled = _zip_name(member)
            name = _tidy(spelled)
            mode = member.external_attr >> 16 if member.create_system == _ZIP_FROM_UNIX else 0
            if spelled.endswith("/"):
                entries[name] = Entry(Kind.DIRECTORY)
            elif stat.S_ISLNK(mode):
                with self._zip.open(member) as link:
                    self._links[name] = link.read(PATH_BYTES).decode(errors="surrogateescape")
                entries[name] = Entry(Kind.LINK)
            else:
                self._members[name] = member
                entries[name] = Entry(Kind.FILE, member.file_size)
        self._index(entries)

    def plan_reads(self, paths: Sequence[str]) -> Sequence[int]:
        return [self._member(path).header_offset for path in paths]

    def read(self, path: str) -> Iterator[bytes]:
        member = self._member(path)
        if member.flag_bits & 1:
            raise not_copied(path, "it is encrypted; unpack the archive with unzip first")
        with self._translate(path), self._zip.open(member) as file:
            yield from read_chunks(file)


def _tidy(name: str) -> str:
    """Drops a leading slash, `.` and doubled slashes, as tar and unzip do. `..` stays."""
    return "/".join(each for each in name.split("/") if each not in ("", "."))


def _check_index(file: IO[bytes], members: list[zipfile.ZipInfo]) -> None:
    """A zip's index has no checksum, and `zipfile` takes a damaged one for a shorter one."""
    count = zipfile._EndRecData(file)[zipfile._ECD_ENTRIES_TOTAL]  # type: ignore[attr-defined]
    # Writers without the Zip64 format let the count wrap around, or stop at its greatest value.
    is_counted = count in (len(members), len(members) & 0xFFFF, min(len(members), 0xFFFF))
    if not is_counted or any(member.CRC and member.is_dir() for member in members):
        raise zipfile.BadZipFile("its index is damaged; `zip -FF` may be able to repair it")


def _zip_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & _ZIP_HAS_UTF8_NAME:
        # `zipfile` then assumes code page 437, but zip on Linux and macOS writes UTF-8 regardless.
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/") if member.create_system == _ZIP_FROM_DOS else name

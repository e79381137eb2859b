"""The interface that `cp` and `sync` use on the store, a disk, a pipe, an archive or a bucket."""

import contextlib
import errno
import hashlib
import io
import os
import re
import secrets
import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from typing import IO, BinaryIO, NamedTuple

from crail.wire.errors import path_error
from crail.wire.keys import KeyTree

CHUNK = 4 << 20

_TEMPORARY = re.compile(r"\.crail-([0-9a-f]{12})-[0-9a-f]{12}")


class Kind(Enum):
    FILE = "file"
    DIRECTORY = "directory"
    LINK = "symbolic link"
    SPECIAL = "special file"
    REFUSED = "key that makes no path"


class Entry(NamedTuple):
    kind: Kind
    size: int | None = None  # None if it cannot be known in advance, as for a pipe.
    identity: Hashable = None  # Equal for two paths to one directory, which reveals a cycle.
    etag: str = ""
    reason: str = ""  # Why a key is refused, or why a file may be more than it seems.


class Backend:
    """A kind of storage to copy from or to."""

    # How many small files one thread takes at a time.
    batch_size = 256
    # If it is not, one thread does the whole copy, in the order that `plan_reads` gives.
    is_thread_safe = True
    keeps_empty_directories = True

    # Listing

    def stat(self, path: str) -> Entry | None:
        """Describes a path, following symbolic links. Returns None if it does not exist."""
        raise NotImplementedError

    def is_directory(self, path: str) -> bool:
        return (found := self.stat(path)) is not None and found.kind is Kind.DIRECTORY

    def hidden_file(self, directory: str) -> Entry | None:
        """Describes a file that has the very name of a directory, as a bucket allows."""
        return None

    def scandir(self, path: str) -> Iterable[tuple[str, Entry]]:
        """Lists a directory, without following symbolic links."""
        raise NotImplementedError

    def resolve(self, path: str) -> str | None:
        """Returns the path with no symbolic link in it, or None if that cannot be known."""
        return None

    # Reading

    def plan_reads(self, paths: Sequence[str]) -> Sequence[int]:
        """Announces the next reads. Returns each one's rank in the order that costs least."""
        return range(len(paths))

    def read(self, path: str) -> Iterator[bytes]:
        raise NotImplementedError

    def read_many(self, paths: Sequence[str]) -> list[bytes]:
        return [b"".join(self.read(path)) for path in paths]

    @contextlib.contextmanager
    def read_seekable(self, path: str, advance: Callable[[int], None]) -> Iterator[BinaryIO]:
        """Opens a file for a reader that seeks. `advance` counts what must be fetched for that."""
        with _spool() as file:
            for chunk in self.read(path):
                with errors_name(file.name):
                    write_all(file.fileno(), chunk)
                advance(len(chunk))
            # Without a buffer, a large read could come back short.
            with open(file.fileno(), "rb", closefd=False) as buffered:
                yield buffered

    def has_checksum_of(self, path: str, entry: Entry, chunks: Iterable[bytes]) -> bool:
        """Whether a stored checksum shows that the file has these bytes. False proves nothing."""
        return False

    # Writing

    def check_name(self, path: str) -> None:
        """Raises if this backend does not allow the path, as when it is too long."""

    def write(self, path: str, chunks: Iterable[bytes], size: int | None = None) -> None:
        """Writes the file whole or, if anything raises, not at all. `size` is only a hint."""
        raise NotImplementedError

    def write_many(self, files: Mapping[str, bytes]) -> None:
        for path, data in files.items():
            self.write(path, [data], len(data))

    @contextlib.contextmanager
    def write_seekable(self, path: str) -> Iterator[BinaryIO]:
        """As `write`, for a writer that seeks: it fills the empty local file that this yields."""
        with _spool() as file:
            yield file
            file.seek(0)
            self.write(path, read_chunks(file), os.fstat(file.fileno()).st_size)

    def apply_options(self, path: str) -> None:
        """Gives a file that is kept the options that it would have got by being written."""

    def expect_container(self, path: str) -> None:
        """Announces that an HDF5 container will be written here. Raises if it may not be."""

    def finish_container(self, path: str) -> None:
        """Follows the write of its head, which is the last."""

    def mkdir(self, path: str) -> None:
        raise NotImplementedError

    def remove(self, entries: Mapping[str, Entry]) -> None:
        """Removes files, and directories with all that they hold. It follows no link."""
        raise NotImplementedError

    def remove_leftovers(self, directory: str, names: set[str]) -> None:
        """Removes the temporary files that a killed copy of these names left behind."""

    def abort_writes(self) -> None:
        """Gives up what threads that did not stop in time are still writing."""

    # A directory that `cp` makes has a marker until the copy is whole. By default that is a file.

    def mkdir_marked(self, path: str, marker: str, note: bytes) -> None:
        """Makes a directory and its marker, in one step where the backend can."""
        self.mkdir(path)
        self.write(join(path, marker), [note])

    def read_marker(self, path: str, marker: str) -> bytes | None:
        """Returns the marker's note. An empty marker is one that could not be removed."""
        try:
            return b"".join(self.read(join(path, marker))) or None
        except FileNotFoundError:
            return None

    def remove_marker(self, path: str, marker: str) -> None:
        self.remove({join(path, marker): Entry(Kind.FILE)})


class Operand(NamedTuple):
    """One SRC or DST: the `text` that the user typed, and the backend and path that it names."""

    text: str
    backend: Backend
    path: str
    name: str
    """Its name when it is copied into a directory. As with cp, `dir/.` has none."""
    address: str
    """The same for each run of a command, from whatever directory or host."""
    pattern_root: str | None = None
    """If a pattern matched it, the directory in which the search began."""
    listed: Entry | None = None
    """If a pattern matched it as a file, its entry, which spares asking for that again."""


def join(directory: str, name: str) -> str:
    """Unlike `posixpath.join`, this keeps the directory when a key's rest begins with a slash."""
    return directory + name if directory[-1:] in ("", "/") else f"{directory}/{name}"


def last_name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def is_within(path: str, directory: str) -> bool:
    """Whether the path is the directory, or lies beneath it."""
    return join(path, "").startswith(join(directory, ""))


def not_copied(path: str, why: str) -> OSError:
    return path_error(errno.EINVAL, path, f"not copied: {why}")


def list_keys(directory: KeyTree[Entry]) -> list[tuple[str, Entry]]:
    """Gives a directory of keys in the form of `Backend.scandir`."""
    entries = list(directory.files.items())
    for name, below in directory.directories.items():
        entries.append((name, Entry(Kind.DIRECTORY, identity=id(below))))
    for rest, (entry, reason) in directory.refused.items():
        entries.append((rest, entry._replace(kind=Kind.REFUSED, reason=reason)))
    return sorted(entries, key=lambda each: each[0])


def short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def staging_name(name: str) -> str:
    """Where a directory waits for its marker. A rerun takes over what a killed run left there."""
    return f".crail-{short_hash(name)}"


def temporary_name(name: str) -> str:
    """A new name under which to write the file `name`."""
    return f"{staging_name(name)}-{secrets.token_hex(6)}"


def leftovers(found: Iterable[str], names: set[str]) -> list[str]:
    """Picks from a directory's names those that `temporary_name` gave to any of `names`."""
    matches = [match for match in map(_TEMPORARY.fullmatch, found) if match]
    hashes = set(map(short_hash, names)) if matches else set()
    return [match[0] for match in matches if match[1] in hashes and match[0] not in names]


def read_chunks(file: io.RawIOBase | io.BufferedIOBase | IO[bytes]) -> Iterator[bytes]:
    while chunk := file.read(CHUNK):
        yield chunk


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


@contextlib.contextmanager
def errors_name(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.filename = path
        raise


@contextlib.contextmanager
def _spool() -> Iterator[BinaryIO]:
    """A temporary file with no name, so that `kill -9` leaves nothing."""
    with tempfile.TemporaryFile(buffering=0) as file:
        file.name = f"a temporary copy in {tempfile.gettempdir()} (TMPDIR names another place)"
        yield file

"""A local directory as a bucket, such as a mount of NFS.

It is not reached through fsspec, which could neither sync a file nor tell the version of one that
is open.
"""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Iterable, Sequence

from crail.backing.bucket import Changed, Guard, Listed, Progress, Source, Unreadable
from crail.backing.hierarchy import HierarchicalBucket, is_upload, new_upload
from crail.backing.retries import Retrier, Unavailable

_CHUNK = 4 << 20
_MISSING = FileNotFoundError, NotADirectoryError
# Unlike an error of the disk or the network, these do not pass by themselves.
_LASTING = errno.EACCES, errno.ELOOP, errno.ENOENT, errno.ENOTDIR
# To remove it in the store would delete the files that it leads to.
_LINKED_DIRECTORY = "a symbolic link to a directory, which write-back does not follow"


class DirectoryBucket(HierarchicalBucket):
    def __init__(self, url: str, retrier: Retrier, follows_links: bool) -> None:
        super().__init__(url, retrier)
        self._follows_links = follows_links
        self._root = url.removeprefix("file://")

    def check(self) -> None:
        try:
            os.scandir(self._root).close()
        except _MISSING:
            cause = "there is no such directory on the backing server's host"
            raise OSError(errno.ENXIO, cause, self.url) from None

    def head(self, key: str) -> Listed | None:
        try:
            found = os.stat(self._path(key))
        except _MISSING:
            self.check()  # A directory that is away has not lost its files.
            return None
        if not stat.S_ISREG(found.st_mode):
            return None
        return Listed(key, found.st_size, _version(found), found.st_mtime)

    def read_into(
        self,
        key: str,
        version: str,
        offset: int,
        buffer: bytearray | memoryview,
        progress: Progress | None = None,
    ) -> None:
        self._expect(key, version)
        view = memoryview(buffer).cast("B")
        with contextlib.suppress(*_MISSING), open(self._path(key), "rb", buffering=0) as file:
            while view and (count := os.preadv(file.fileno(), [view[:_CHUNK]], offset)):
                view, offset = view[count:], offset + count
                if progress:
                    progress()
            if not view and _version(os.fstat(file.fileno())) == version:
                return
        raise Changed(self.url_of(key))

    def write(
        self,
        key: str,
        size: int,
        source: Source,
        expected: str | None,
        guard: Guard,
        like: str | None = None,
    ) -> str:
        self._require_no_link_above(key)
        self._expect(key, expected)
        path, upload = self._path(key), new_upload()
        temporary = os.path.join(os.path.dirname(path), upload)
        guard.begun(upload)
        try:
            with open(self._create(temporary), "wb") as file:
                for offset in range(0, size, _CHUNK):
                    file.write(source(min(_CHUNK, size - offset)))
                with contextlib.suppress(OSError):
                    os.fchmod(file.fileno(), stat.S_IMODE(os.stat(path).st_mode))
                file.flush()
                os.fsync(file.fileno())
                version = _version(os.fstat(file.fileno()))
            self._await_turn(key, expected, guard)
            if expected is None:
                self._link(temporary, key)
            else:
                os.replace(temporary, path)
        finally:
            self.abandon(key, upload)
        self._sync_parents(key)
        return version

    def delete(self, key: str, expected: str, guard: Guard) -> None:
        if self.head(key):
            self._require_no_link_above(key)
            self._await_turn(key, expected, guard)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path(key))
            self._prune(key)
            self._sync_parents(key)

    def abandon(self, key: str, upload: str | None, others: Sequence[str] = ()) -> None:
        if upload and is_upload(upload):
            with contextlib.suppress(*_MISSING):
                os.unlink(os.path.join(os.path.dirname(self._path(key)), upload))
                self._prune(key)

    def _scan(self, directory: str) -> Iterable[tuple[str, Listed | None]]:
        path = self._path(directory)
        try:
            entries = os.scandir(path)
        except _MISSING:
            self.check()
            return
        with entries:
            for entry in entries:
                name = os.fsencode(entry.name).decode(errors="replace")
                if name != entry.name:
                    # No path can hold a NUL, so this is reported as a key that makes none.
                    name = name.replace("\ufffd", "\0")
                    yield name, Listed(directory + name, 1, "", 0.0)
                elif reason := _why_unreadable(entry):
                    yield name, Unreadable(directory + name, 0, reason, 0.0)
                elif not entry.is_dir():
                    yield name, None
                elif entry.is_symlink() and not self._follows_links:
                    yield name, Unreadable(directory + name, 0, _LINKED_DIRECTORY, 0.0)
                elif not (entry.is_symlink() and self._is_loop(directory, entry.path)):
                    yield f"{name}/", None

    def _is_loop(self, directory: str, link: str) -> bool:
        return any(os.path.samefile(link, parent) for parent in self._parents(directory))

    def _require_no_link_above(self, key: str) -> None:
        for parent in self._parents(key)[:-1]:
            if os.path.islink(parent) and os.path.isdir(parent):
                raise OSError(errno.EPERM, f"{parent} is {_LINKED_DIRECTORY}", self.url_of(key))

    def _await_turn(self, key: str, expected: str | None, guard: Guard) -> None:
        until = guard.permit()
        self._expect(key, expected)
        if time.monotonic() > until:
            raise Unavailable("the directory did not answer in time", self.url_of(key))

    def _create(self, path: str) -> int:
        # Another thread may prune the directory between these two steps.
        for _ in range(8):
            with contextlib.suppress(FileNotFoundError):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        raise Unavailable("its directory keeps being removed", path)

    def _link(self, temporary: str, key: str) -> None:
        """Unlike a rename, a link fails where a file is. Not every file system has links."""
        try:
            os.link(temporary, self._path(key))
        except FileExistsError:
            if self.head(key):
                raise Changed(self.url_of(key)) from None
            cause = "the bucket has a directory of that name"
            raise OSError(errno.EISDIR, cause, self.url_of(key)) from None
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise
            os.replace(temporary, self._path(key))

    def _prune(self, key: str) -> None:
        """Removes directories that have become empty, as a prefix goes with its last key."""
        with contextlib.suppress(OSError):
            for parent in self._parents(key)[:-1]:
                os.rmdir(parent)

    def _sync_parents(self, key: str) -> None:
        for parent in self._parents(key):
            with contextlib.suppress(*_MISSING):
                descriptor = os.open(parent, os.O_RDONLY | os.O_DIRECTORY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def _parents(self, key: str) -> list[str]:
        """The directories above a key, from the nearest to the top one."""
        names = key.split("/")
        return [os.path.join(self._root, *names[:depth]) for depth in reversed(range(len(names)))]

    def _path(self, key: str) -> str:
        if key.startswith("/") or ".." in key.split("/"):
            raise OSError(errno.EINVAL, "the key leads out of the directory", self.url_of(key))
        return os.path.join(self._root, key)


def _why_unreadable(entry: os.DirEntry[str]) -> str | None:
    """One broken link, or a `lost+found`, must not stop the listing of all the rest."""
    try:
        if entry.is_symlink():
            entry.stat()
        if entry.is_dir():
            os.scandir(f"{entry.path}/.").close()  # The dot also needs the right to enter it.
    except OSError as error:
        if error.errno not in _LASTING:
            raise
        return f"the backing server cannot open it: {error.strerror}"
    return None


def _version(found: os.stat_result) -> str:
    return f"{found.st_ino:x}-{found.st_size:x}-{found.st_mtime_ns:x}"

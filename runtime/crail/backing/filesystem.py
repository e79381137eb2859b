"""Any other fsspec file system as a bucket.

fsspec has no conditions. So the version is looked at after each read, and just before each change.
"""

import contextlib
import errno
import ftplib
import posixpath
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, TypeVar

import fsspec

from crail.backing.bucket import Changed, Guard, Listed, Progress, Source
from crail.backing.credentials import Redactor
from crail.backing.hierarchy import HierarchicalBucket, is_upload, new_upload
from crail.backing.retries import Retrier, Unavailable

T = TypeVar("T")

_CHUNK = 8 << 20
_CONNECTIONS = 8
# Each has a connection of its own, and some file systems buffer 50 MiB for it.
_UPLOADS = 4
_CHECK_PATIENCE = 3.0
# Each file system has its own names for these.
_TAGS = "generation", "etag", "ETag", "sha", "blob_id"
_TIMES = "mtime", "modify", "last_modified", "LastModified", "Last-Modified", "updated", "created"


class FileSystemBucket(HierarchicalBucket):
    def __init__(self, url: str, retrier: Retrier, redactor: Redactor, whole_url: str) -> None:
        super().__init__(url, retrier)
        self._redactor = redactor
        self._whole_url = whole_url
        self._root = ""
        # fsspec promises no safety between threads, so each borrows an instance. None is one that
        # is yet to be made.
        self._idle: queue.LifoQueue[Any] = queue.LifoQueue()
        for _ in range(_CONNECTIONS):
            self._idle.put(None)
        self._uploads = threading.Semaphore(_UPLOADS)

    def check(self) -> None:
        self._retrier.run(lambda: self._attempt("", self._list, ""), patience=_CHECK_PATIENCE)

    def head(self, key: str) -> Listed | None:
        # fsspec would take a directory's marker for the file of that name.
        return None if key.endswith("/") else self._retry(key, self._look, key)

    def read_into(
        self,
        key: str,
        version: str,
        offset: int,
        buffer: bytearray | memoryview,
        progress: Progress | None = None,
    ) -> None:
        def read(fs: Any, start: int, end: int) -> bytes:
            with contextlib.suppress(FileNotFoundError):
                return bytes(fs.cat_file(self._path(key), start=start, end=end))
            return b""

        view = memoryview(buffer).cast("B")
        for done in range(0, len(view), _CHUNK):
            part = view[done : done + _CHUNK]
            data = self._retry(key, read, offset + done, offset + done + len(part))
            self._expect(key, version)
            if len(data) != len(part):
                cause = f"the service sent {len(data)} bytes for a range of {len(part)}"
                raise OSError(errno.EIO, cause, self.url_of(key))
            part[:] = data
            if progress:
                progress()

    def write(
        self,
        key: str,
        size: int,
        source: Source,
        expected: str | None,
        guard: Guard,
        like: str | None = None,
    ) -> str:
        self._expect(key, expected)
        upload = new_upload()
        guard.begun(upload)
        temporary = self._path(posixpath.join(posixpath.dirname(key), upload))
        try:
            with self._uploads:
                self._send(key, temporary, size, source)
            self._change(key, expected, guard, lambda fs: _move(fs, temporary, self._path(key)))
        except BaseException:
            with contextlib.suppress(OSError):
                self.abandon(key, upload)
            raise
        if (written := self.head(key)) is None or written.size != size:
            raise Changed(self.url_of(key))
        return written.version

    def delete(self, key: str, expected: str, guard: Guard) -> None:
        if self.head(key):
            self._change(key, expected, guard, lambda fs: fs.rm_file(self._path(key)))

    def abandon(self, key: str, upload: str | None, others: Sequence[str] = ()) -> None:
        if upload and is_upload(upload):
            temporary = posixpath.join(posixpath.dirname(key), upload)
            if self.head(temporary):
                self._retry(key, lambda fs: fs.rm_file(self._path(temporary)))

    def _scan(self, directory: str) -> Iterable[tuple[str, Listed | None]]:
        for info in self._retry(directory, self._list, directory):
            path = info["name"].rstrip("/")
            # Some list a directory among its own entries.
            if path.strip("/") != self._path(directory).strip("/"):
                name = posixpath.basename(path)
                if info["type"] == "directory":
                    yield f"{name}/", None
                else:
                    yield name, _listed(directory + name, info)

    def _list(self, fs: Any, directory: str) -> list[dict[str, Any]]:
        fs.invalidate_cache()
        with contextlib.suppress(FileNotFoundError):
            return list(fs.ls(self._path(directory), detail=True))
        # In an object store, a prefix without keys does not exist.
        top = self._root.partition("/")[0]
        if directory or (fs.async_impl and top != self._root and fs.isdir(top)):
            return []
        raise FileNotFoundError

    def _look(self, fs: Any, key: str) -> Listed | None:
        fs.invalidate_cache()
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return _listed(key, fs.info(self._path(key)))
        return None

    def _send(self, key: str, path: str, size: int, source: Source) -> None:
        # This takes no instance from the pool, since `source` may need one to read an object.
        with self._translating(key):
            fs = self._connect()
            fs.makedirs(posixpath.dirname(path), exist_ok=True)
            file = fs.open(path, "wb")
        try:
            for offset in range(0, size, _CHUNK):
                data = source(min(_CHUNK, size - offset))
                with self._translating(key):
                    file.write(data)
        finally:
            with self._translating(key):
                file.close()

    def _change(
        self, key: str, expected: str | None, guard: Guard, change: Callable[[Any], None]
    ) -> None:
        def in_time(fs: Any, until: float) -> None:
            if time.monotonic() > until:
                raise TimeoutError("the service did not answer in time")
            change(fs)

        def attempt() -> None:
            until = guard.permit()
            self._expect(key, expected)
            self._attempt(key, in_time, until)

        self._retrier.run(attempt)

    def _retry(self, key: str, work: Callable[..., T], *arguments: Any) -> T:
        return self._retrier.run(lambda: self._attempt(key, work, *arguments))

    def _attempt(self, key: str, work: Callable[..., T], *arguments: Any) -> T:
        fs, sound = self._idle.get(), None
        try:
            with self._translating(key):
                fs = fs or self._connect()
                result = work(fs, *arguments)
            sound = fs
            return result
        finally:
            self._idle.put(sound)

    def _connect(self) -> Any:
        fs, root = fsspec.url_to_fs(self._whole_url, skip_instance_cache=True)
        self._root = root.rstrip("/")
        return fs

    @contextlib.contextmanager
    def _translating(self, key: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause, url = self._redactor.describe(error), self.url_of(key)
            if _may_pass(error):
                raise Unavailable(cause, url) from None
            if isinstance(error, FileNotFoundError):
                raise OSError(errno.ENXIO, "there is no such directory or bucket", url) from None
            if isinstance(error, NotImplementedError):
                raise OSError(errno.ENOTSUP, "this file system cannot do that", url) from None
            code = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
            raise OSError(code, cause, url) from None

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}".rstrip("/") or "/"


def _may_pass(error: Exception) -> bool:
    status = getattr(error, "status", None) or getattr(error, "code", None)
    if isinstance(status, int):
        return status in (408, 429) or status >= 500
    if isinstance(error, ConnectionError | TimeoutError | EOFError | ftplib.error_temp):
        return True
    unreachable = errno.ECONNREFUSED, errno.ECONNRESET, errno.EHOSTUNREACH, errno.ENETUNREACH
    return isinstance(error, OSError) and error.errno in unreachable


def _clear_directory(fs: Any, path: str) -> None:
    """Makes way for a file, where deletions have left empty directories behind."""
    with contextlib.suppress(FileNotFoundError):
        for info in fs.ls(path, detail=True):
            if info["type"] != "directory":
                raise IsADirectoryError("the bucket has a directory of that name")
            if info["name"].strip("/") != path.strip("/"):
                _clear_directory(fs, info["name"])
        fs.rmdir(path)


def _move(fs: Any, old: str, new: str) -> None:
    if fs.isdir(new):
        _clear_directory(fs, new)
    if type(fs).mv is not fsspec.AbstractFileSystem.mv:
        fs.mv(old, new)
    else:
        # fsspec's default `mv` does the same, but would read * and [ in a name as a pattern.
        fs.cp_file(old, new)
        fs.rm_file(old)


def _listed(key: str, info: dict[str, Any]) -> Listed | None:
    """Returns None if `info` is not a file's, or lacks its size, as in a web server's listing."""
    if info["type"] != "file" or info.get("size") is None:
        return None
    when = next((info[name] for name in _TIMES if info.get(name)), None)
    if isinstance(when, datetime):
        when = when.timestamp()
    tag = next((info[name] for name in _TAGS if info.get(name)), when)
    mtime = when if isinstance(when, int | float) else 0.0
    return Listed(key, int(info["size"]), f"{info['size']}-{tag}", float(mtime))

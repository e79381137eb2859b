"""The backend for any other fsspec file system, such as HTTP, SFTP or Google Cloud Storage."""

import contextlib
import errno
import importlib.util
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import fsspec
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.local import LocalFileSystem

from crail.cli.copying.backend import (
    Backend,
    Entry,
    Kind,
    join,
    leftovers,
    read_chunks,
    temporary_name,
)
from crail.cli.copying.bucket import BucketBackend
from crail.cli.copying.disk import DiskBackend
from crail.wire.errors import describe, path_error

_S3 = re.compile(r"(?:^|::)s3a?://")


def open_remote(url: str) -> tuple[Backend, str]:
    """Returns the backend for an fsspec URL, and the path that the URL names in it."""
    require_package(url)
    with translate_errors(url):
        fs, path = fsspec.url_to_fs(url)
    if isinstance(fs, LocalFileSystem):
        return DiskBackend(path), path
    if _S3.match(url) and "?versionId=" not in url:
        from crail.cli.copying.s3 import open_s3

        return open_s3(fs, url)
    # An object store has a `find` of its own, which lists keys flat and so can miss none.
    is_bucket = _is_thread_safe(fs) and type(fs)._find is not AsyncFileSystem._find
    return RemoteBucketBackend(fs) if is_bucket else RemoteBackend(fs), path


def require_package(url: str) -> None:
    if _S3.search(url) and importlib.util.find_spec("s3fs") is None:
        raise ImportError("S3 support needs s3fs: pip install '.[s3]' in Crail's checkout")


class RemoteBackend(Backend):
    batch_size = 1  # Each file costs a round trip, so they are better spread over the threads.

    def __init__(self, fs: Any) -> None:
        self._fs = fs
        self.is_thread_safe = _is_thread_safe(fs)
        # A block size of 0 streams the body, which also suits a web server without ranges.
        self._open_options = {"block_size": 0} if "http" in fs.protocol else {}

    def stat(self, path: str) -> Entry | None:
        with translate_errors(path), contextlib.suppress(FileNotFoundError):
            return _entry(self._fs.info(path))
        return None

    def scandir(self, path: str) -> Iterable[tuple[str, Entry]]:
        with translate_errors(path):
            found = self._fs.ls(path, detail=True)
        for info in found:
            # Some list a directory among its own entries.
            if (child := info["name"].rstrip("/")) != path.rstrip("/"):
                is_link = info["type"] == "link" or info.get("islink")
                yield posixpath.basename(child), Entry(Kind.LINK) if is_link else _entry(info)

    def read(self, path: str) -> Iterator[bytes]:
        with translate_errors(path), self._fs.open(path, "rb", **self._open_options) as file:
            yield from read_chunks(file)

    def write(self, path: str, chunks: Iterable[bytes], size: int | None = None) -> None:
        """Writes under a temporary name, since some file systems show a file before it is whole."""
        if self.is_directory(path):
            raise path_error(errno.EISDIR, path)
        directory, name = posixpath.split(path)
        temporary = join(directory, temporary_name(name))
        with translate_errors(path):
            file = self._fs.open(temporary, "wb")
        try:
            for chunk in chunks:
                with translate_errors(path):
                    file.write(chunk)
            with translate_errors(path):
                file.close()
                self._rename(temporary, path)
        except BaseException:
            with contextlib.suppress(Exception):
                file.close()
            with contextlib.suppress(Exception):
                self._fs.rm_file(temporary)
            raise

    def mkdir(self, path: str) -> None:
        with translate_errors(path):
            self._fs.makedirs(path, exist_ok=True)

    def remove(self, entries: Mapping[str, Entry]) -> None:
        """Goes file by file, because fsspec's `rm` would read * and [ in a name as a pattern."""
        for path, entry in entries.items():
            if entry.kind is Kind.DIRECTORY:
                for name, child in list(self.scandir(path)):
                    self.remove({join(path, name): child})
            with translate_errors(path), contextlib.suppress(FileNotFoundError):
                if entry.kind is not Kind.DIRECTORY:
                    self._fs.rm_file(path)
                elif self.keeps_empty_directories:
                    self._fs.rmdir(path)

    def remove_leftovers(self, directory: str, names: set[str]) -> None:
        with contextlib.suppress(OSError):
            found = (name for name, _ in RemoteBackend.scandir(self, directory))
            self.remove({join(directory, n): Entry(Kind.FILE) for n in leftovers(found, names)})

    def _rename(self, old: str, new: str) -> None:
        if type(self._fs).mv is not fsspec.AbstractFileSystem.mv:
            self._fs.mv(old, new)
        else:
            # fsspec's default `mv` does the same, but would read * and [ in a name as a pattern.
            self._fs.cp_file(old, new)
            self._fs.rm_file(old)


class RemoteBucketBackend(BucketBackend, RemoteBackend):
    def __init__(self, fs: Any) -> None:
        BucketBackend.__init__(self)
        RemoteBackend.__init__(self, fs)

    def is_directory(self, path: str) -> bool:
        if (found := RemoteBackend.stat(self, path)) is None:
            return False
        return found.kind is Kind.DIRECTORY or any(self._objects(join(path, "")))

    def _head(self, path: str) -> Entry | None:
        found = RemoteBackend.stat(self, path)
        return found if found and found.kind is not Kind.DIRECTORY else None

    def _objects(self, prefix: str) -> Iterable[tuple[str, Entry]]:
        with translate_errors(prefix):
            found = self._fs.find(prefix, detail=True)
        return [
            (name.removeprefix(prefix), _entry(info))
            for name, info in found.items()
            if name.startswith(prefix) and info["type"] != "directory"
        ]


@contextlib.contextmanager
def translate_errors(path: str) -> Iterator[None]:
    """Rewraps a file system's errors, so that its time-out is not reported as the cluster's."""
    try:
        yield
    except FileNotFoundError:
        raise path_error(errno.ENOENT, path) from None
    except Exception as error:
        raise path_error(errno.EIO, path, describe(error)) from error


def _is_thread_safe(fs: Any) -> bool:
    """fsspec promises nothing. But an asynchronous file system does all its work on one thread.

    One that wraps another, which it keeps as `fs`, is no safer than that one.
    """
    return isinstance(fs, AsyncFileSystem) and not hasattr(fs, "fs")


def _entry(info: dict[str, Any]) -> Entry:
    if info["type"] == "directory":
        return Entry(Kind.DIRECTORY, identity=info.get("ino"))
    return Entry(Kind.FILE, info.get("size")) if info["type"] == "file" else Entry(Kind.SPECIAL)

"""The backend for any other fsspec file system, such as S3, HTTP or a zip file."""

import contextlib
import errno
import posixpath
from collections.abc import Iterable, Iterator
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from crail.cli.copying.backend import Backend, Entry, Kind, Operand, read_chunks, temporary_name
from crail.cli.copying.disk import DiskBackend
from crail.wire.errors import describe, path_error


def remote_operand(url: str) -> Operand:
    with _translate_errors(url):
        fs, path = fsspec.url_to_fs(url)
    return Operand(
        url, DiskBackend(path) if isinstance(fs, LocalFileSystem) else RemoteBackend(fs), path
    )


class RemoteBackend(Backend):
    batch_size = 1  # Each file costs a round trip, so they are better spread over the threads.

    def __init__(self, fs: Any) -> None:
        self._fs = fs
        # A block size of 0 streams the body, which also suits a web server without ranges.
        self._open_options = {"block_size": 0} if "http" in fs.protocol else {}

    def stat(self, path: str) -> Entry | None:
        with _translate_errors(path), contextlib.suppress(FileNotFoundError):
            return _entry(self._fs.info(path))
        return None

    def scandir(self, path: str) -> Iterable[tuple[str, Entry | None]]:
        with _translate_errors(path):
            found = self._fs.ls(path, detail=True)
        for info in found:
            # Some list a directory among its own entries.
            if (child := info["name"].rstrip("/")) != path.rstrip("/"):
                yield posixpath.basename(child), _entry(info)

    def read(self, path: str) -> Iterator[bytes]:
        with _translate_errors(path), self._fs.open(path, "rb", **self._open_options) as file:
            yield from read_chunks(file)

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        """Writes under a temporary name, since some file systems show a file before it is whole."""
        if (found := self.stat(path)) and found.kind is Kind.DIRECTORY:
            raise path_error(errno.EISDIR, path)
        temporary = posixpath.join(posixpath.dirname(path), temporary_name())
        with _translate_errors(path):
            file = self._fs.open(temporary, "wb")
        try:
            for chunk in chunks:
                with _translate_errors(path):
                    file.write(chunk)
            with _translate_errors(path):
                file.close()
                self._rename(temporary, path)
        except BaseException:
            with contextlib.suppress(Exception):
                file.close()
            with contextlib.suppress(Exception):
                self._fs.rm_file(temporary)
            raise

    def mkdir(self, path: str) -> None:
        with _translate_errors(path):
            self._fs.makedirs(path, exist_ok=True)

    def _rename(self, old: str, new: str) -> None:
        if type(self._fs).mv is not fsspec.AbstractFileSystem.mv:
            self._fs.mv(old, new)
        else:
            # fsspec's default `mv` does the same, but would read * and [ in a name as a pattern.
            self._fs.cp_file(old, new)
            self._fs.rm_file(old)


@contextlib.contextmanager
def _translate_errors(path: str) -> Iterator[None]:
    """Rewraps a file system's errors, so that its time-out is not reported as the cluster's."""
    try:
        yield
    except FileNotFoundError:
        raise path_error(errno.ENOENT, path) from None
    except Exception as error:
        raise path_error(errno.EIO, path, describe(error)) from error


def _entry(info: dict[str, Any]) -> Entry:
    if info["type"] == "directory":
        return Entry(Kind.DIRECTORY, identity=info.get("ino"))
    return Entry(Kind.FILE, info.get("size")) if info["type"] == "file" else Entry(Kind.SPECIAL)

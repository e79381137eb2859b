"""Any fsspec file system, as one side of a copy."""

import contextlib
import errno
import posixpath
from collections.abc import Iterable, Iterator
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from crail.cli.copying.disk import Disk
from crail.cli.copying.place import Entry, Kind, Place, Side, chunks_of, draft_name
from crail.wire.errors import describe, path_error


def remote_side(url: str) -> Side:
    with _translated(url):
        fs, path = fsspec.url_to_fs(url)
    return Side(url, Disk(path) if isinstance(fs, LocalFileSystem) else Remote(fs), path)


class Remote(Place):
    batch_size = 1  # Each file costs a round trip, so they are better spread over the threads.

    def __init__(self, fs: Any) -> None:
        self._fs = fs
        # A block size of 0 streams the body, which also suits a web server without ranges.
        self._reading = {"block_size": 0} if "http" in fs.protocol else {}

    def look(self, path: str) -> Entry | None:
        with _translated(path), contextlib.suppress(FileNotFoundError):
            return _entry(self._fs.info(path))
        return None

    def children(self, path: str) -> Iterable[tuple[str, Entry | None]]:
        with _translated(path):
            found = self._fs.ls(path, detail=True)
        for info in found:
            # Some list a directory among its own entries.
            if (child := info["name"].rstrip("/")) != path.rstrip("/"):
                yield posixpath.basename(child), _entry(info)

    def read(self, path: str) -> Iterator[bytes]:
        with _translated(path), self._fs.open(path, "rb", **self._reading) as file:
            yield from chunks_of(file)

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        """By way of another name, since not every file system can hold a file back."""
        if (found := self.look(path)) and found.kind is Kind.DIRECTORY:
            raise path_error(errno.EISDIR, path)
        draft = posixpath.join(posixpath.dirname(path), draft_name())
        with _translated(path):
            file = self._fs.open(draft, "wb")
        try:
            for chunk in chunks:
                with _translated(path):
                    file.write(chunk)
            with _translated(path):
                file.close()
                self._rename(draft, path)
        except BaseException:
            with contextlib.suppress(Exception):
                file.close()
            with contextlib.suppress(Exception):
                self._fs.rm_file(draft)
            raise

    def mkdir(self, path: str) -> None:
        with _translated(path):
            self._fs.makedirs(path, exist_ok=True)

    def _rename(self, old: str, new: str) -> None:
        if type(self._fs).mv is not fsspec.AbstractFileSystem.mv:
            self._fs.mv(old, new)
        else:
            # The default `mv` does this too, but takes * and [ in a name for a pattern.
            self._fs.cp_file(old, new)
            self._fs.rm_file(old)


@contextlib.contextmanager
def _translated(path: str) -> Iterator[None]:
    """Each file system raises errors of its own, which must not pass for the cluster's."""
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

"""The open files that fsspec's callers get."""

import errno
import io
from collections.abc import Callable
from typing import IO, Any

from crail.client.internal import Buffer, PublishedOnClose, Reader, Writer, open_version, session_of
from crail.wire.errors import path_error


class InputFile(Reader):
    """It pickles, as the same version of the same file."""

    def __init__(self, fs: Any, path: str, id: int | None = None, position: int = 0) -> None:
        super().__init__(session_of(fs._client), open_version(fs._client, path))
        if id not in (None, self.id):
            raise path_error(errno.ESTALE, path, "the file has changed since it was opened")
        self.fs, self.path = fs, path
        self.seek(position)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.fs, self.path, self.id, self.tell())


class OutputFile(PublishedOnClose):
    """Published at `close` or, inside a transaction, at `commit`."""

    def __init__(self, writer: Writer, mode: str, autocommit: bool) -> None:
        super().__init__()
        self.path = self.name = writer.name
        self.mode = mode
        self._writer = writer
        self._stream: Writer | IO[bytes] = writer
        self._autocommit = autocommit

    def compress_with(self, codec: Callable[..., IO[bytes]]) -> None:
        self._stream = codec(_KeptOpen(self._writer), mode=self.mode[0])

    def tell(self) -> int:
        return self._stream.tell()

    def readable(self) -> bool:
        return self._stream is self._writer and "+" in self.mode

    def seekable(self) -> bool:
        return self._stream is self._writer

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return self._uncompressed().seek(offset, whence)

    def truncate(self, size: int | None = None, /) -> int:
        return self._uncompressed().truncate(size)

    def read(self, size: int | None = -1, /) -> bytes:
        return self._uncompressed().read(size)

    def read1(self, size: int | None = -1, /) -> bytes:
        return self._uncompressed().read1(size)

    def readinto(self, buffer: Buffer, /) -> int:
        return self._uncompressed().readinto(buffer)

    def peek(self, size: int = 0, /) -> bytes:
        return self._uncompressed().peek(size)

    def write(self, data: Buffer, /) -> int:
        self._check_open()
        return self._stream.write(data)

    def commit(self) -> None:
        self._end_if_whole(publish=True)
        self._publish()

    def discard(self) -> None:
        """Also discards a file that has been closed and awaits its transaction's commit."""
        super().discard()
        self._writer.discard()

    def _end(self, publish: bool) -> None:
        if self.closed:
            return
        super()._end(publish)
        if not publish:
            # This comes first, so that what the codec flushes as it closes goes nowhere.
            self._writer.discard()
        try:
            self._end_compression()
        except BaseException:
            self._writer.discard()
            raise
        if self._autocommit:
            self._publish()

    def _publish(self) -> None:
        """The writer's `close` would decide anew whether the program meant it, and may differ."""
        self._writer.__exit__(None, None, None)

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError(f"{self.path} is closed")

    def _uncompressed(self) -> Writer:
        self._check_open()
        if self._stream is not self._writer:
            raise io.UnsupportedOperation(f"{self.path} is compressed, so it is written in order")
        return self._writer

    def _end_compression(self) -> None:
        stream, self._stream = self._stream, self._writer
        if stream is not self._writer:
            stream.close()


class _KeptOpen(io.RawIOBase):
    """Stands between a codec and the writer. Some codecs close their file, which would publish."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._writer.tell()

    def write(self, data: Buffer, /) -> int:
        return len(data) if self._writer.closed else self._writer.write(data)


def open_mode(mode: str) -> str:
    """For the `mode` of fsspec's `pipe` and `put`."""
    if mode not in ("overwrite", "create"):
        raise ValueError(f"the mode is 'overwrite' or 'create', not {mode!r}")
    return "xb" if mode == "create" else "wb"


def replaced_id(mode: str) -> int | None:
    """The same, as `replaces` of the client's `put`."""
    return 0 if open_mode(mode) == "xb" else None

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

    def __init__(self, writer: Writer, autocommit: bool) -> None:
        super().__init__()
        self.path = writer.name
        self.mode = writer.mode
        self._writer = writer
        self._stream: Writer | IO[bytes] = writer
        self._autocommit = autocommit

    def compress_with(self, codec: Callable[..., IO[bytes]]) -> None:
        self._stream = codec(_KeptOpen(self._writer), mode=self.mode[0])

    def tell(self) -> int:
        return self._stream.tell()

    def write(self, data: Buffer, /) -> int:
        if self.closed:
            raise ValueError(f"{self.path} is closed")
        return self._stream.write(data)

    def commit(self) -> None:
        self.close()
        self._writer.close()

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
            self._writer.close()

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

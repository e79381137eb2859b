"""Many files as one stream."""

import errno
import io
from collections.abc import Iterator

from crail.client.core.buffers import Buffer
from crail.wire.errors import describe, path_error

_CHUNK = 1 << 20


class Bag(io.RawIOBase):
    def __init__(self, name: str, files: Iterator[io.BufferedIOBase]) -> None:
        self.name = name
        self._files = files
        self._failure: str | None = None
        self._file: io.BufferedIOBase | None = None  # The finalizer needs it if `next` raises.
        self._file = next(files, None)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer, /) -> int:
        if self._failure is not None:
            cause = f"an earlier read failed ({self._failure}); open the bag again"
            raise path_error(errno.EIO, self.name, cause)
        try:
            while self._file is not None and len(buffer):
                if size := self._file.readinto(buffer):
                    return size
                self._file.close()
                self._file = next(self._files, None)
        except BaseException as error:
            # The buffered read above this one drops the bytes that it had gathered. Reading on
            # would skip them silently.
            self._failure = describe(error)
            raise
        return 0

    def readall(self) -> bytes:
        """The inherited one would read 8 KiB at a time."""
        whole, chunk = io.BytesIO(), memoryview(bytearray(_CHUNK))
        while size := self.readinto(chunk):
            whole.write(chunk[:size])
        return whole.getvalue()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()

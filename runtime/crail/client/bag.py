"""Many files as one stream."""

import io
from collections.abc import Iterator

from crail.client.buffers import Buffer


class Bag(io.RawIOBase):
    def __init__(self, name: str, files: Iterator[io.BufferedIOBase]) -> None:
        self.name = name
        self._files = files
        self._failure: Exception | None = None
        self._file: io.BufferedIOBase | None = None
        self._file = next(files, None)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer, /) -> int:
        if self._failure is not None:
            raise self._failure
        while self._file is not None and len(buffer):
            if size := self._file.readinto(buffer):
                return size
            self._file.close()
            try:
                self._file = next(self._files, None)
            except Exception as error:
                # The files are lost with their generator, and must not seem to have ended.
                self._failure = error
                raise
        return 0

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()

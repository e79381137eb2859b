"""A stored file, open for reading from asyncio."""

import operator
import os

from crail.client.aio.streams import AsyncFile
from crail.client.core.arguments import seek_target
from crail.client.core.buffers import Buffer, writable_bytes
from crail.client.core.cursor import SMALLEST_FILL, ReadCursor
from crail.client.core.reading import read_bytes
from crail.client.core.version import FileVersion


class Reader(AsyncFile[bytes]):
    """Reads the file as it was when it was opened, or raises ESTALE once that is gone.

    A read that fails or is cancelled leaves the position as it was.
    """

    mode = "rb"

    def __init__(self, file: FileVersion) -> None:
        super().__init__(file.path)
        self.id = file.id
        self.size = file.size
        self._file = file
        self._cursor = ReadCursor(file)

    async def tell(self) -> int:
        self._check_open()
        return self._cursor.position

    async def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        async with self._lock:
            cursor = self._open_cursor()
            cursor.position = seek_target(self.name, offset, whence, cursor.position, self.size)
            return cursor.position

    async def read(self, size: int | None = -1, /) -> bytes:
        async with self._lock:
            data = self._open_cursor().take_buffered(size)
            return await self._cursor.read(size) if data is None else data

    async def read1(self, size: int | None = -1, /) -> bytes:
        async with self._lock:
            return await self._open_cursor().read_some(size, advance=True)

    async def peek(self, size: int = 0, /) -> bytes:
        async with self._lock:
            return await self._open_cursor().read_some(max(size, SMALLEST_FILL), advance=False)

    async def readline(self, size: int | None = -1, /) -> bytes:
        async with self._lock:
            cursor = self._open_cursor()
            return cursor.take_buffered_line(size) or await cursor.read_line(size)

    async def readinto(self, buffer: Buffer, /) -> int:
        into = writable_bytes(buffer)
        async with self._lock:
            return await self._open_cursor().read_into(into)

    async def pread(self, size: int, offset: int) -> bytes:
        """Up to `size` bytes from `offset`. It leaves the position alone, so many run at once."""
        size, offset = operator.index(size), operator.index(offset)
        self._check_open()
        if size < 0 or offset < 0:
            raise ValueError(f"the size and offset may not be negative: {size}, {offset}")
        return await read_bytes(self._file, offset, max(0, min(size, self.size - offset)))

    async def close(self) -> None:
        self.closed = True
        self._cursor.close()

    def _open_cursor(self) -> ReadCursor:
        self._check_open()
        return self._cursor

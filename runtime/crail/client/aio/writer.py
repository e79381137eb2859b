"""A file being written from asyncio. Nothing of it is visible until `close`."""

import operator
import os
import warnings

from crail.client.aio.streams import AsyncFile
from crail.client.core.arguments import OpenMode, seek_target
from crail.client.core.buffers import Buffer, readable_bytes, writable_bytes
from crail.client.core.cursor import SMALLEST_FILL
from crail.client.core.writable import WritableFile


class Writer(AsyncFile[bytes]):
    """Leaving `async with` by an exception, or dropping it unclosed, discards what was written.

    After a write that has failed or been cancelled half way, it cannot be published.
    """

    def __init__(self, file: WritableFile, mode: OpenMode) -> None:
        super().__init__(file.path)
        self.mode = mode.binary
        self._is_readable = mode.updating
        self._file = file
        self._pid = os.getpid()

    async def tell(self) -> int:
        return self._file.position

    async def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        async with self._lock:
            file = self._open_file()
            file.seek(seek_target(self.name, offset, whence, file.position, file.size))
            return file.position

    async def write(self, data: Buffer, /) -> int:
        view = readable_bytes(data)
        async with self._lock:
            if not self._open_file().buffer(view):
                await self._file.write(view)
        return len(view)

    async def truncate(self, size: int | None = None, /) -> int:
        async with self._lock:
            file = self._open_file()
            await file.truncate(file.position if size is None else operator.index(size))
            return file.size

    async def read(self, size: int | None = -1, /) -> bytes:
        async with self._lock:
            return await self._readable_file().read(size)

    async def read1(self, size: int | None = -1, /) -> bytes:
        return await self.read(SMALLEST_FILL if size is None or size < 0 else size)

    async def readinto(self, buffer: Buffer, /) -> int:
        into = writable_bytes(buffer)
        async with self._lock:
            size = self._readable_file().clamp(len(into))
            await self._file.read_into(into[:size])
            return size

    async def peek(self, size: int = 0, /) -> bytes:
        async with self._lock:
            return await self._readable_file().peek(max(size, SMALLEST_FILL))

    async def readline(self, size: int | None = -1, /) -> bytes:
        async with self._lock:
            file, line = self._readable_file(), bytearray()
            start, most = file.position, file.clamp(size)
            try:
                while len(line) < most and not line.endswith(b"\n"):
                    ahead = await file.peek(min(most - len(line), SMALLEST_FILL))
                    line += ahead[: ahead.find(b"\n") + 1 or None]
                    file.seek(start + len(line))
            except BaseException:
                file.seek(start)
                raise
            return bytes(line)

    async def close(self) -> None:
        async with self._lock:
            if self._end():
                await self._file.publish()

    def __del__(self) -> None:
        if not self.closed and self._pid == os.getpid():
            message = f"{self.name} was never closed, so it was not published"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    async def _abandon(self, cause: BaseException | None) -> None:
        if self._end():
            async with self._lock:
                await self._file.discard(cause)

    def _end(self) -> bool:
        """Marks the file closed, and says whether ending it is left to the caller."""
        was_closed, self.closed = self.closed, True
        return not was_closed and self._pid == os.getpid()

    def _open_file(self) -> WritableFile:
        self._check_open()
        if self._pid != os.getpid():
            raise ValueError(f"{self.name} was opened before a fork, and is the parent's to write")
        return self._file

    def _readable_file(self) -> WritableFile:
        if not self._is_readable:
            raise self._refusal("reading; use 'w+b' or 'r+b'")
        return self._open_file()

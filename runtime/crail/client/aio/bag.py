"""Many files as one stream, for asyncio."""

import errno

from crail.client.aio.streams import PiecedFile
from crail.client.core.buffers import Buffer, writable_bytes
from crail.client.core.cursor import ReadCursor
from crail.client.core.driver import Driver
from crail.client.core.listings import BagFiles
from crail.client.core.version import FileVersion
from crail.wire.errors import describe, path_error

_PIECE_BYTES = 1 << 20


class Bag(PiecedFile[bytes]):
    def __init__(self, driver: Driver, path: str) -> None:
        super().__init__(path, b"")
        self._files = BagFiles(driver, path)
        self._cursor: ReadCursor | None = None
        self._failure: str | None = None

    async def begin(self) -> None:
        """Lists the directory, so that a missing one shows as the bag is opened."""
        self._unread = await self._next_file() or b""

    async def readinto(self, buffer: Buffer, /) -> int:
        into = writable_bytes(buffer)
        data = await self.read(len(into))
        into[: len(data)] = data
        return len(data)

    async def close(self) -> None:
        self.closed = True
        if self._cursor is not None:
            self._cursor.close()

    async def _next_piece(self) -> bytes:
        while True:
            if self._cursor and (piece := await self._cursor.read(_PIECE_BYTES)):
                return piece
            if (whole := await self._next_file()) != b"":
                return whole or b""

    async def _next_file(self) -> bytes | None:
        """A small file's bytes, or none of them if the cursor is to read it. At the end, None."""
        if self._failure is not None:
            cause = f"an earlier read failed ({self._failure}); open the bag again"
            raise path_error(errno.EIO, self.name, cause)
        try:
            file = await self._files.next_file()
        except OSError as error:
            self._failure = describe(error)  # Reading on would pass over a file.
            raise
        self._cursor = ReadCursor(file) if isinstance(file, FileVersion) else None
        return b"" if isinstance(file, FileVersion) else file

    def _line_end(self, piece: bytes, start: int) -> int:
        return piece.find(b"\n", start) + 1

"""Files that are open in a text mode, for asyncio. `io.TextIOWrapper` cannot wait for its file."""

import codecs
import io
import os
import re

from crail.client.aio.reader import Reader
from crail.client.aio.streams import PiecedFile
from crail.client.aio.writer import Writer

_PIECE_BYTES = 64 << 10


def checked_encoding(encoding: str | None, errors: str | None, newline: str | None) -> str:
    """Raises for what Python's own text files would refuse."""
    # Many machines share a file, so its encoding must not depend on one's locale.
    return io.TextIOWrapper(io.BytesIO(), encoding or "utf-8", errors, newline).encoding


class TextFile(PiecedFile[str]):
    """It is published or discarded as its binary file is. Positions count bytes."""

    def __init__(
        self, file: Reader | Writer, encoding: str, errors: str | None, newline: str | None
    ) -> None:
        super().__init__(file.name, "")
        self.encoding, self.errors = encoding, errors or "strict"
        self._file = file
        self._newline = newline
        self._line_ending = re.compile("\r\n?|\n" if newline == "" else newline or "\n")
        decoder = codecs.getincrementaldecoder(encoding)(self.errors)
        # It also holds a "\r" back until it has seen what follows.
        self._decoder = io.IncrementalNewlineDecoder(decoder, translate=newline is None)
        self._encoder = codecs.getincrementalencoder(encoding)(self.errors)

    async def write(self, text: str, /) -> int:
        if not isinstance(text, str):
            raise TypeError(f"{self.name} is open for text, so it takes no {type(text).__name__}")
        async with self._lock:
            if await self._position():
                self._encoder.setstate(0)  # A byte-order mark belongs at the start alone.
            await self._file.write(self._encoder.encode(text.replace("\n", self._newline or "\n")))
        return len(text)

    async def tell(self) -> int:
        async with self._lock:
            return await self._position()

    async def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        async with self._lock:
            if whence == os.SEEK_CUR:
                await self._position()
            position = await self._file.seek(offset, whence)
            self._unread, self._start = "", 0
            self._decoder.reset()
            self._encoder.reset()
            return position

    async def truncate(self, size: int | None = None, /) -> int:
        if not isinstance(self._file, Writer):
            raise self._refusal("writing")
        async with self._lock:
            return await self._file.truncate(await self._position() if size is None else size)

    async def close(self) -> None:
        async with self._lock:
            self.closed = True
            await self._file.close()

    async def _abandon(self, cause: BaseException | None) -> None:
        self.closed = True
        await self._file._abandon(cause)

    async def _position(self) -> int:
        held, flags = self._decoder.getstate()
        if self._start < len(self._unread) or held or flags & 1:
            cause = f"{self.name} has been read ahead, so its position is unknown"
            raise io.UnsupportedOperation(f"{cause}; seek first, or open it for bytes")
        return await self._file.tell()

    async def _next_piece(self) -> str:
        while True:
            data = await self._file.read(_PIECE_BYTES)
            if (text := self._decoder.decode(data, final=not data)) or not data:
                return text

    def _line_end(self, piece: str, start: int) -> int:
        found = self._line_ending.search(piece, start)
        return found.end() if found else 0

"""What all of the files for asyncio have in common, and reading from a series of pieces."""

import asyncio
import io
import operator
import sys
from collections.abc import AsyncIterator, Iterable
from types import TracebackType
from typing import Any, AnyStr, Generic, Self


class AsyncFile(Generic[AnyStr]):
    """Its operations take turns, so tasks may share it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.closed = False
        self._lock = asyncio.Lock()

    async def read(self, size: int | None = -1, /) -> AnyStr:
        raise self._refusal("reading")

    async def readline(self, size: int | None = -1, /) -> AnyStr:
        raise self._refusal("reading")

    async def readlines(self) -> list[AnyStr]:
        return [line async for line in self]

    async def write(self, data: Any, /) -> int:
        raise self._refusal("writing")

    async def writelines(self, lines: Iterable[Any], /) -> None:
        for line in lines:
            await self.write(line)

    async def flush(self) -> None:
        """Does nothing, since what is written appears at `close`."""
        self._check_open()

    async def close(self) -> None:
        self.closed = True

    async def discard(self) -> None:
        """Closes the file without publishing it."""
        await self._abandon(None)

    def __aiter__(self) -> AsyncIterator[AnyStr]:
        return self

    async def __anext__(self) -> AnyStr:
        if line := await self.readline():
            return line
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        self._check_open()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await (self.close() if kind is None else self._abandon(error))

    async def _abandon(self, cause: BaseException | None) -> None:
        await self.close()

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError(f"{self.name} is closed")

    def _refusal(self, use: str) -> Exception:
        return io.UnsupportedOperation(f"{self.name} is not open for {use}")


class PiecedFile(AsyncFile[AnyStr]):
    """Reads what `_next_piece` brings. A read that fails or is cancelled loses none of that."""

    def __init__(self, name: str, empty: AnyStr) -> None:
        super().__init__(name)
        self._empty: AnyStr = empty
        # What has been brought, and where the part of it begins that has not been read.
        self._unread: AnyStr = empty
        self._start = 0

    async def read(self, size: int | None = -1, /) -> AnyStr:
        return await self._read_up_to(size, is_line=False)

    async def readline(self, size: int | None = -1, /) -> AnyStr:
        return await self._read_up_to(size, is_line=True)

    async def _next_piece(self) -> AnyStr:
        """It is empty at the end. No piece ends in the middle of a line's ending."""
        raise NotImplementedError

    def _line_end(self, piece: AnyStr, start: int) -> int:
        """Where the line that begins at `start` ends, or 0 if it does not end in this piece."""
        raise NotImplementedError

    async def _read_up_to(self, size: int | None, is_line: bool) -> AnyStr:
        left = sys.maxsize if size is None or size < 0 else operator.index(size)
        parts: list[AnyStr] = []
        async with self._lock:
            self._check_open()
            try:
                while left:
                    if self._start == len(self._unread):
                        self._unread, self._start = await self._next_piece(), 0
                    piece, start = self._unread, self._start
                    end = self._line_end(piece, start) if is_line else 0
                    self._start = min(end or len(piece), start + left)
                    parts.append(piece[start : self._start])
                    left = 0 if end or not piece else left - len(parts[-1])
            except BaseException:
                self._unread, self._start = self._empty.join(parts), 0
                raise
        return self._empty.join(parts)

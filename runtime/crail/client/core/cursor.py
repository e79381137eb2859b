"""The position and buffer of a file that is open for reading.

Only a whole block can be checked against its checksum, and only whole blocks are worth reading
ahead. But a program that seeks about must not pay a block for each small read. So the cursor
watches the run, which is the latest stretch of the file that was fetched without a gap. A run that
reaches the start of a block fetches that block whole. After a seek, fetches start small and grow
with the run.
"""

import operator

from crail.client.core.buffers import zero
from crail.client.core.pipeline import ReadAhead
from crail.client.core.reading import read_range
from crail.client.core.version import FileVersion
from crail.endpoints.copies import LocatedBlock

SMALLEST_FILL = 8 << 10


class ReadCursor:
    """For one caller at a time. Sizes must already be limited by `clamp`."""

    def __init__(self, file: FileVersion) -> None:
        self._file = file
        self.position = 0
        self._read_ahead: ReadAhead | None = None
        self._buffer, self._buffer_at = file.head, 0
        self._run_start, self._run_end = 0, len(file.head)

    def clamp(self, size: int | None) -> int:
        """How many of `size` bytes the file still has. None or a negative size stands for all."""
        left = max(0, self._file.size - self.position)
        return left if size is None or size < 0 else min(operator.index(size), left)

    def take_buffered(self, size: int) -> bytes | None:
        """The next `size` bytes, if the buffer has them all."""
        start = self.position - self._buffer_at
        if not 0 <= start <= len(self._buffer) - size:
            return None
        self.position += size
        return self._buffer[start : start + size]

    def take_buffered_line(self, most: int) -> bytes:
        """As much of the next line as the buffer has, which may be nothing."""
        start = self.position - self._buffer_at
        if start < 0:
            return b""
        newline = self._buffer.find(b"\n", start, start + most)
        part = self._buffer[start : start + most if newline < 0 else newline + 1]
        self.position += len(part)
        return part

    async def read(self, size: int) -> bytes:
        result = self._file.driver.new_bytes(size)
        await self.read_into(result.getbuffer())
        return result.getvalue()

    async def peek(self, most: int) -> bytes:
        """Up to `most` of the next bytes, for at most one fetch. It leaves the position alone."""
        if not most:
            return b""
        start = await self._fill()
        return self._buffer[start : start + most]

    async def finish_line(self, start: bytes, most: int) -> bytes:
        """Reads the rest of a line that began with `start`, up to `most` bytes in all."""
        parts, left = [start], most - len(start)
        while left and not parts[-1].endswith(b"\n"):
            await self._fill()
            parts.append(self.take_buffered_line(left))
            left -= len(parts[-1])
        return b"".join(parts)

    async def read_into(self, into: memoryview) -> None:
        """If it fails, the position is as it was."""
        file, began = self._file, self.position
        try:
            while into:
                position = self.position
                located = file.cached_block(position)
                if located and self._is_mapped_and_wanted_whole(located, len(into)):
                    size = located.block.size
                    await file.read_block(located, position, into[:size])
                    self._run_end = position + size
                elif not self._is_in_memory() and (size := await self._direct_size(len(into))):
                    await self._fetch(into[:size])
                else:
                    start = await self._fill()
                    size = min(len(into), len(self._buffer) - start)
                    into[:size] = memoryview(self._buffer)[start : start + size]
                self.position, into = position + size, into[size:]
        except BaseException:
            self.position = began
            zero(into)
            raise

    def close(self) -> None:
        if self._read_ahead is not None:
            self._read_ahead.close()
        self._buffer = b""

    @property
    def has_read_ahead(self) -> bool:
        return self._read_ahead is not None

    def _is_mapped_and_wanted_whole(self, located: LocatedBlock, wanted: int) -> bool:
        """Such a block gains nothing from the buffer or from reading ahead."""
        block, routes = located
        return (
            block.start == self.position
            and block.size <= wanted
            and bool(routes)
            and self._file.driver.datanodes.is_mapped(routes[0][1])
            and not (self._read_ahead and self._read_ahead.is_under_way)
        )

    def _is_in_memory(self) -> bool:
        """Whether the byte at the position is in the buffer, or in the file's head."""
        position = self.position
        return 0 <= position - self._buffer_at < len(self._buffer) or position < len(
            self._file.head
        )

    async def _direct_size(self, wanted: int) -> int:
        """How much of a read goes straight to its caller. 0 if it should go through the buffer."""
        file, position, end = self._file, self.position, self.position + wanted
        last = (file.cached_block(end - 1) or await file.look_up(end - 1)).block
        if end == last.start + last.size:
            return wanted
        if last.start > position:
            return last.start - position
        return wanted if wanted >= await self._fill_size() else 0

    async def _fill_size(self) -> int:
        position = self.position
        block = (await self._file.block_at(position)).block
        if position == self._run_end == block.start:
            return block.size
        run = position - self._run_start if position == self._run_end else 0
        return min(max(run, SMALLEST_FILL), block.start + block.size - position)

    async def _fill(self) -> int:
        """Makes the buffer hold the byte at the position, and returns that byte's index in it."""
        if not 0 <= self.position - self._buffer_at < len(self._buffer):
            if self.position < len(self._file.head):
                self._buffer, self._buffer_at = self._file.head, 0
            else:
                buffer = self._file.driver.new_bytes(await self._fill_size())
                await self._fetch(buffer.getbuffer())
                self._buffer, self._buffer_at = buffer.getvalue(), self.position
        return self.position - self._buffer_at

    async def _fetch(self, into: memoryview) -> None:
        position, end = self.position, self.position + len(into)
        if position != self._run_end:
            self._run_start = position
        last = (self._file.cached_block(end - 1) or await self._file.look_up(end - 1)).block
        run = position - self._run_start
        if end == last.start + last.size and run >= last.size:
            if self._read_ahead is None or self._read_ahead.is_inherited:
                if self._read_ahead is not None:
                    self._read_ahead.close()
                self._read_ahead = ReadAhead(self._file)
            await self._read_ahead.read(position, into, ahead=run)
        else:
            await read_range(self._file, position, into)
        self._run_end = end

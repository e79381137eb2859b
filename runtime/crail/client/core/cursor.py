"""The position and buffer of a file that is open for reading.

Only a whole block can be checked against its checksum, and only whole blocks are worth reading
ahead. But a program that seeks about must not pay a block for each small read. So the cursor
watches the run, which is the latest stretch of the file that was fetched without a gap. A run that
reaches the start of a block fetches that block whole. After a seek, fetches start small and grow
with the run.

A signal handler may raise, or use the same file, between any two steps. So each operation reads the
position once and sets it once, at its end. The buffer is replaced together with its offset, and the
read-ahead is taken away while it is in use and comes back only after a success.
"""

import operator

from crail.client.core.buffers import zero
from crail.client.core.pipeline import ReadAhead
from crail.client.core.reading import read_range
from crail.client.core.version import FileVersion
from crail.endpoints.copies import LocatedBlock

SMALLEST_FILL = 8 << 10
# A hole can be of any size.
_LARGEST_FILL_OF_HOLE = 1 << 20


class ReadCursor:
    """For one caller at a time. A size of None, or a negative one, stands for all the rest."""

    def __init__(self, file: FileVersion) -> None:
        self._file = file
        self.position = 0
        self._is_closed = False
        self._read_ahead: ReadAhead | None = None
        # Some of the file's bytes, and their offset.
        self._buffered = file.head, 0
        self._run_start, self._run_end = 0, len(file.head)

    def take_buffered(self, size: int | None) -> bytes | None:
        """The next `size` bytes, if the buffer has them all."""
        position, (buffer, at) = self.position, self._buffered
        size, start = self._clamp(position, size), position - at
        if not 0 <= start <= len(buffer) - size:
            return None
        self.position = position + size
        return buffer[start : start + size]

    def take_buffered_line(self, size: int | None) -> bytes | None:
        """The next line, if the buffer has all of it and it is no longer than `size`."""
        position, (buffer, at) = self.position, self._buffered
        start = position - at
        if start < 0 or not (
            end := buffer.find(b"\n", start, start + self._clamp(position, size)) + 1
        ):
            return None
        self.position = at + end
        return buffer[start:end]

    async def read(self, size: int | None) -> bytes:
        position = self.position
        size = self._clamp(position, size)
        result = self._file.driver.new_bytes(size)
        await self._read_at(position, result.getbuffer())
        data = result.getvalue()
        self.position = position + size
        return data

    async def read_into(self, into: memoryview) -> int:
        position = self.position
        size = self._clamp(position, len(into))
        await self._read_at(position, into[:size])
        self.position = position + size
        return size

    async def read_some(self, size: int | None, advance: bool) -> bytes:
        """Up to `size` of the next bytes, for at most one fetch."""
        position = self.position
        if not (size := self._clamp(position, size)):
            return b""
        buffer, start = await self._fill(position)
        data = buffer[start : start + size]
        if advance:
            self.position = position + len(data)
        return data

    async def read_line(self, size: int | None) -> bytes:
        position, parts = self.position, [b""]
        end = position + self._clamp(position, size)
        while position < end and not parts[-1].endswith(b"\n"):
            buffer, start = await self._fill(position)
            stop = start + end - position
            parts.append(buffer[start : buffer.find(b"\n", start, stop) + 1 or stop])
            position += len(parts[-1])
        line = b"".join(parts)
        self.position = position
        return line

    def close(self) -> None:
        """It does not wait for a read that is under way, which closes its read-ahead itself."""
        self._is_closed, self._buffered = True, (b"", 0)
        read_ahead, self._read_ahead = self._read_ahead, None
        if read_ahead is not None:
            read_ahead.close()

    def _clamp(self, position: int, size: int | None) -> int:
        left = max(0, self._file.size - position)
        return left if size is None or size < 0 else min(operator.index(size), left)

    async def _read_at(self, position: int, into: memoryview) -> None:
        file = self._file
        try:
            while into:
                located = file.cached_block(position)
                if located and self._is_mapped_and_wanted_whole(located, position, len(into)):
                    size = located.block.size
                    await file.read_block(located, position, into[:size])
                    self._run_end = position + size
                elif not self._is_in_memory(position) and (
                    size := await self._direct_size(position, len(into))
                ):
                    await self._fetch(position, into[:size])
                else:
                    buffer, start = await self._fill(position)
                    size = min(len(into), len(buffer) - start)
                    into[:size] = memoryview(buffer)[start : start + size]
                position, into = position + size, into[size:]
        except BaseException:
            zero(into)
            raise

    def _is_mapped_and_wanted_whole(
        self, located: LocatedBlock, position: int, wanted: int
    ) -> bool:
        """Such a block gains nothing from the buffer or from reading ahead."""
        (block, routes), read_ahead = located, self._read_ahead
        return (
            block.start == position
            and block.size <= wanted
            and bool(routes)
            and self._file.driver.datanodes.is_mapped(routes[0][1])
            and not (read_ahead and read_ahead.is_under_way)
        )

    def _is_in_memory(self, position: int) -> bool:
        """Whether the byte at `position` is in the buffer, or in the file's head."""
        buffer, at = self._buffered
        return 0 <= position - at < len(buffer) or position < len(self._file.head)

    async def _direct_size(self, position: int, wanted: int) -> int:
        """How much of a read goes straight to its caller. 0 if it should go through the buffer."""
        file, end = self._file, position + wanted
        if file.may_lack(end - 1):
            return wanted  # A look at its end would have that fetched before its start.
        last = (file.cached_block(end - 1) or await file.look_up(end - 1)).block
        if end == last.start + last.size:
            return wanted
        if last.start > position:
            return last.start - position
        return wanted if wanted >= await self._fill_size(position) else 0

    async def _fill_size(self, position: int) -> int:
        block = (await self._file.block_at(position)).block
        if position == self._run_end == block.start and not block.is_hole:
            return block.size
        run = position - self._run_start if position == self._run_end else 0
        if block.is_hole:
            run = min(run, _LARGEST_FILL_OF_HOLE)
        return min(max(run, SMALLEST_FILL), block.start + block.size - position)

    async def _fill(self, position: int) -> tuple[bytes, int]:
        """Buffers the byte at `position`, and returns the buffer and that byte's index in it."""
        buffer, at = self._buffered
        if not 0 <= position - at < len(buffer):
            if position < len(self._file.head):
                buffer, at = self._file.head, 0
            else:
                room = self._file.driver.new_bytes(await self._fill_size(position))
                await self._fetch(position, room.getbuffer())
                buffer, at = room.getvalue(), position
            self._buffered = buffer, at
        return buffer, position - at

    async def _fetch(self, position: int, into: memoryview) -> None:
        end = position + len(into)
        if position != self._run_end:
            self._run_start = position
        last = None if self._file.may_lack(end - 1) else (await self._file.block_at(end - 1)).block
        run = position - self._run_start
        if last and end == last.start + last.size and run >= last.size:
            read_ahead, self._read_ahead = self._read_ahead, None
            if read_ahead is None or read_ahead.is_inherited:
                read_ahead = ReadAhead(self._file)
            await read_ahead.read(position, into, ahead=run)
            self._read_ahead = read_ahead
            if self._is_closed:
                self.close()
        else:
            await read_range(self._file, position, into)
        self._run_end = end

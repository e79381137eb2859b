"""A stored file, open for reading."""

import io
import operator
import os
import threading
from collections.abc import Iterable

from crail.client.blocking.ahead import ReadAhead
from crail.client.blocking.flights import (
    Piece,
    filled_bytes,
    pieces,
    read_bytes,
    read_pieces,
    read_range,
    scrub,
)
from crail.client.blocking.source import Source
from crail.client.core.buffers import Buffer, writable_bytes

_SMALLEST_FILL = 8 << 10


class Reader(io.BufferedIOBase):
    """Reads the file as it was when it was opened, or raises ESTALE once that is gone.

    Read in order, every block is fetched whole and so checked against its checksum.
    """

    mode = "rb"
    _ahead: ReadAhead | None = None

    def __init__(self, source: Source) -> None:
        self.name = source.path
        self.id = source.id
        self.size = source.size
        self._source = source
        self._locks = {source.link.pid: threading.RLock()}
        self._position = 0
        self._buffer, self._buffer_at = source.head, 0
        # The latest stretch of the file that was fetched without a gap.
        self._run_start, self._run_end = 0, len(source.head)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        self._check_open()
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._check_open()
        if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
            raise ValueError(f"whence is 0, 1 or 2, not {whence!r}")
        with self._lock:
            position = (0, self._position, self.size)[whence] + operator.index(offset)
            if position < 0:
                raise ValueError(f"cannot seek to {position}, before the start of {self.name}")
            self._position = position
            return position

    def read(self, size: int | None = -1, /) -> bytes:
        with self._lock:
            size = self._limit(size)
            start = self._position - self._buffer_at
            if 0 <= start <= len(self._buffer) - size:
                self._position += size
                return self._buffer[start : start + size]
            return filled_bytes(size, self.readinto)

    def read1(self, size: int | None = -1, /) -> bytes:
        with self._lock:
            if not (size := self._limit(size)):
                return b""
            start = self._fill()
            return self.read(min(size, len(self._buffer) - start))

    def peek(self, size: int = 0, /) -> bytes:
        with self._lock:
            if not self._limit(None):
                return b""
            start = self._fill()
            return self._buffer[start : start + max(size, _SMALLEST_FILL)]

    def readline(self, size: int | None = -1, /) -> bytes:
        with self._lock:
            left, parts = self._limit(size), []
            while left:
                start = self._fill()
                newline = self._buffer.find(b"\n", start, start + left)
                part = self._buffer[start : start + left if newline < 0 else newline + 1]
                parts.append(part)
                self._position += len(part)
                left = left - len(part) if newline < 0 else 0
            return b"".join(parts)

    def readinto(self, buffer: Buffer, /) -> int:
        with self._lock:
            into = writable_bytes(buffer)
            rest = into = into[: self._limit(len(into))]
            began = self._position
            try:
                while rest:
                    rest = rest[self._read_some(rest) :]
            except BaseException:
                self._position = began
                scrub(rest)
                raise
            return len(into)

    def pread(self, size: int, offset: int) -> bytes:
        """Up to `size` bytes from `offset`. It leaves the position alone, so threads may share."""
        size, offset = operator.index(size), operator.index(offset)
        if self.closed or size < 0 or offset < 0:
            self._check_open()
            raise ValueError(f"the size and offset may not be negative: {size}, {offset}")
        if offset + size > self.size:
            size = max(0, self.size - offset)
        return read_bytes(self._source, offset, size)

    def _read_ranges(self, ranges: Iterable[tuple[int, memoryview]]) -> None:
        """Fills each view of bytes from its offset, with many reads in flight."""
        self._check_open()
        wanted: list[tuple[Piece, memoryview]] = []
        for offset, into in ranges:
            offset = operator.index(offset)
            if not 0 <= offset <= self.size - len(into):
                raise ValueError(f"{len(into)} bytes at {offset} lie outside {self.name}")
            wanted += pieces(self._source, offset, into)
        if wanted:
            read_pieces(self._source.link, wanted)

    def close(self) -> None:
        super().close()
        if self._ahead is not None:
            with self._lock:
                self._ahead.close()
        self._buffer = b""

    @property
    def _lock(self) -> threading.RLock:
        """One for each process: a fork may have come while another thread held the parent's."""
        pid = self._source.link.pid
        return self._locks.get(pid) or self._locks.setdefault(pid, threading.RLock())

    def _read_some(self, into: memoryview) -> int:
        position, size = self._position, 0
        must_go_in_turn = self._ahead is not None and self._ahead.is_under_way
        if not must_go_in_turn and (size := self._source.copy_mapped_block(position, into)):
            self._position = self._run_end = position + size
            return size
        is_buffered = 0 <= position - self._buffer_at < len(self._buffer)
        if position >= len(self._source.head) and not is_buffered:
            size = self._direct_size(len(into))
        if size:
            self._fetch(into[:size])
        else:
            start = self._fill()
            size = min(len(into), len(self._buffer) - start)
            into[:size] = memoryview(self._buffer)[start : start + size]
        self._position += size
        return size

    def _direct_size(self, wanted: int) -> int:
        """How much of a read goes straight to its caller; none, if it should go by the buffer."""
        position = self._position
        last = self._source.at(position + wanted - 1).block
        if position + wanted == last.start + last.size:
            return wanted
        if last.start > position:
            return last.start - position
        return wanted if wanted >= self._fill_size() else 0

    def _fill_size(self) -> int:
        """A whole block for a reader that goes in order. After a seek it starts small and grows."""
        position, block = self._position, self._source.at(self._position).block
        if position == self._run_end == block.start:
            return block.size
        run = position - self._run_start if position == self._run_end else 0
        return min(max(run, _SMALLEST_FILL), block.start + block.size - position)

    def _fill(self) -> int:
        """Has the buffer hold the position, which is before the end, and returns its index."""
        if not 0 <= self._position - self._buffer_at < len(self._buffer):
            if self._position < len(self._source.head):
                self._buffer, self._buffer_at = self._source.head, 0
            else:
                self._buffer = filled_bytes(self._fill_size(), self._fetch)
                self._buffer_at = self._position
        return self._position - self._buffer_at

    def _fetch(self, into: memoryview) -> None:
        position, end = self._position, self._position + len(into)
        if position != self._run_end:
            self._run_start = position
        last = self._source.at(end - 1).block
        run = position - self._run_start
        if end == last.start + last.size and run >= last.size:
            if self._ahead is None or not self._ahead.is_current:
                if self._ahead is not None:
                    self._ahead.close()
                self._ahead = ReadAhead(self._source)
            self._ahead.read(position, into, ahead=run)
        else:
            read_range(self._source, position, into)
        self._run_end = end

    def _limit(self, size: int | None) -> int:
        self._check_open()
        left = max(0, self.size - self._position)
        return left if size is None or size < 0 else min(operator.index(size), left)

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError(f"{self.name} is closed")

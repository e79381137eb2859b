"""A stored file, open for reading."""

import io
import operator
import os
import threading
import time
from collections.abc import Iterable

from crail.client.blocking.session import ClientSession
from crail.client.core.arguments import seek_target
from crail.client.core.buffers import Buffer, writable_bytes
from crail.client.core.cursor import SMALLEST_FILL, ReadCursor
from crail.client.core.reading import COPY_BELOW, read_after_miss, read_bytes, read_ranges
from crail.client.core.version import FileVersion
from crail.endpoints.blocking import run


class Reader(io.BufferedIOBase):
    """Reads the file as it was when it was opened, or raises ESTALE once that is gone.

    Read in order, every block is fetched whole and so checked against its checksum.
    """

    mode = "rb"

    def __init__(self, session: ClientSession, file: FileVersion) -> None:
        self.name = file.path
        self.id = file.id
        self.size = file.size
        self._session = session
        self._file = file
        self._locks = {session.pid: threading.RLock()}
        self._cursor = ReadCursor(file)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        self._check_open()
        return self._cursor.position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._check_open()
        with self._lock:
            position = seek_target(self.name, offset, whence, self._cursor.position, self.size)
            self._cursor.position = position
            return position

    def read(self, size: int | None = -1, /) -> bytes:
        with self._lock:
            self._check_open()
            data = self._cursor.take_buffered(size)
            return run(self._cursor.read(size)) if data is None else data

    def read1(self, size: int | None = -1, /) -> bytes:
        with self._lock:
            self._check_open()
            return run(self._cursor.read_some(size, advance=True))

    def peek(self, size: int = 0, /) -> bytes:
        with self._lock:
            self._check_open()
            return run(self._cursor.read_some(max(size, SMALLEST_FILL), advance=False))

    def readline(self, size: int | None = -1, /) -> bytes:
        with self._lock:
            self._check_open()
            return self._cursor.take_buffered_line(size) or run(self._cursor.read_line(size))

    def readinto(self, buffer: Buffer, /) -> int:
        with self._lock:
            into = writable_bytes(buffer)
            self._check_open()
            return run(self._cursor.read_into(into))

    def pread(self, size: int, offset: int) -> bytes:
        """Up to `size` bytes from `offset`. It leaves the position alone, so threads may share."""
        size, offset = operator.index(size), operator.index(offset)
        if self.closed or size < 0 or offset < 0:
            self._check_open()
            raise ValueError(f"the size and offset may not be negative: {size}, {offset}")
        if offset + size > self.size:
            size = max(0, self.size - offset)
        if not (attempt := self._file.first_attempt(offset, size)):
            return run(read_bytes(self._file, offset, size))
        # Entering the core would slow a small read by a fifth, so only a failure does.
        peer, copy, within, checksum = attempt
        datanodes = self._session.datanodes
        if data := datanodes.read_mapped(peer, copy, within, size, checksum):
            return data
        if size >= COPY_BELOW:
            return run(read_bytes(self._file, offset, size))
        since, into = time.monotonic(), memoryview(bytearray(size))
        if miss := datanodes.read_now(peer, copy, within, into, checksum):
            run(read_after_miss(self._file, offset, into, since, miss))
        return into.tobytes()

    def close(self) -> None:
        super().close()
        # The finalizer also closes an object whose subclass failed before calling `__init__`.
        if hasattr(self, "_cursor"):
            self._cursor.close()

    def _read_ranges(self, ranges: Iterable[tuple[int, memoryview]]) -> None:
        self._check_open()
        run(read_ranges(self._file, ranges))

    @property
    def _lock(self) -> threading.RLock:
        """One for each process: a fork may have come while another thread held the parent's."""
        pid = self._session.pid
        return self._locks.get(pid) or self._locks.setdefault(pid, threading.RLock())

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError(f"{self.name} is closed")

"""Moves bytes in and out of the arena's file, in the way that suits what it lies on.

A file in memory is mapped, and the kernel copies straight between it and a socket. A file on a disk
never is: a disk can fail, and a mapping reports that by SIGBUS, where a system call gives an error.
Offsets here count from the start of the file.
"""

import contextlib
import errno
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from crail.net import sockets
from crail.net.host import write_at
from crail.net.mapping import Mapping
from crail.wire import limits
from crail.wire.arena import PAGE
from crail.wire.blocks import Span
from crail.wire.errors import describe
from crail.wire.framing import Bytes

log = logging.getLogger(__name__)

# For fewer bytes, the extra system call of sendfile costs more than the copy that it saves.
_SENDFILE_FROM = 64 << 10
# Bounds the memory of a transfer, and is small enough to be hashed while it is in the CPU's cache.
_CHUNK = 256 << 10
_SYNC_SECONDS = 1.0
# How long after its last error a disk is tried again.
_RETRY_SECONDS = 3.0

# Fills a buffer with the next bytes of a block.
Source = Callable[[memoryview], object]


class MemoryStorage:
    is_on_disk = fails = False
    failed_syncs = 0

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.mapping = Mapping(descriptor, writable=True)
        self._view = self.mapping.view

    def read(self, offset: int, size: int) -> Bytes:
        return self._view[offset : offset + size]

    def write(self, offset: int, data: Bytes) -> None:
        self._view[offset : offset + len(data)] = data

    def sync(self, failed_before: int | None = None) -> None:
        """Memory has nowhere to be synced to."""

    def send(self, connection: socket.socket, spans: Sequence[Span]) -> None:
        parts: list[Bytes] = []
        held = 0
        for offset, size in spans:
            if size >= _SENDFILE_FROM and not parts:
                sent = _send_file(connection, self._descriptor, offset, size)
                offset, size = offset + sent, size - sent
            parts.append(self._view[offset : offset + size])
            held += size
            if len(parts) == limits.COPY_RUNS:  # One system call takes only so many buffers.
                sockets.send_all(connection, parts, held)
                parts, held = [], 0
        if held:
            sockets.send_all(connection, parts, held)

    def batches(self, spans: Sequence[Span]) -> Iterator[list[Bytes]]:
        """The bytes of `spans`, for a connection that cannot take them straight from the file."""
        yield [self._view[offset : offset + size] for offset, size in spans]

    def fill(self, offset: int, size: int, source: Source) -> memoryview:
        """Has `source` supply these bytes of the file, and returns them."""
        source(part := self._view[offset : offset + size])
        return part


class DiskStorage:
    is_on_disk = True

    def __init__(self, descriptor: int) -> None:
        self.failed_syncs = 0
        self._failed_at: float | None = None
        self._is_dirty = False
        self._descriptor = descriptor
        self._syncing = threading.Lock()

    @property
    def fails(self) -> bool:
        """Whether a write or a sync has failed, and the disk has not passed a trial since."""
        return self._failed_at is not None

    def read(self, offset: int, size: int) -> Bytes:
        data = os.pread(self._descriptor, size, offset)
        if len(data) < size:
            raise OSError(errno.EIO, f"the arena cannot be read at byte {offset + len(data)}")
        return data

    def write(self, offset: int, data: Bytes) -> None:
        try:
            write_at(self._descriptor, memoryview(data), offset)
        except OSError:
            self._failed_at = time.monotonic()
            raise
        if data:
            self._is_dirty = True

    def sync(self, failed_before: int | None = None) -> None:
        """Makes what was written outlast a power cut, or raises.

        Linux reports a failed write-back only once, perhaps to another thread. So a writer notes
        `failed_syncs` before it writes, and passes that as `failed_before`.
        """
        with self._syncing:
            # If it is clean, a sync that began after the caller's last write has done the work.
            was_dirty, self._is_dirty = self._is_dirty, False
            try:
                if was_dirty:
                    os.fdatasync(self._descriptor)
            except OSError as error:
                log.error("cannot sync the arena: %s", describe(error))
                self.failed_syncs += 1
                self._failed_at = time.monotonic()
                raise
            if failed_before not in (None, self.failed_syncs):
                raise OSError(errno.EIO, "the disk has failed a write")

    def keep_syncing(self) -> None:
        """Bounds what a power cut can cost when writers do not wait for a sync.

        Nobody writes to a disk that fails, so this also tries one now and then.
        """
        while True:
            time.sleep(_SYNC_SECONDS)
            failed_at = self._failed_at
            with contextlib.suppress(OSError):
                self.sync()
                if failed_at is not None and time.monotonic() - failed_at > _RETRY_SECONDS:
                    self.write(PAGE - 1, b"\0")  # The header does not use the end of its page.
                    self.sync()
                    if self._failed_at == failed_at:
                        self._failed_at = None

    def send(self, connection: socket.socket, spans: Sequence[Span]) -> None:
        for index, (offset, size) in enumerate(spans):
            is_large = size >= _SENDFILE_FROM
            sent = _send_file(connection, self._descriptor, offset, size) if is_large else 0
            if sent < size:
                for parts in self.batches([(offset + sent, size - sent), *spans[index + 1 :]]):
                    connection.sendall(b"".join(parts))
                return

    def batches(self, spans: Sequence[Span]) -> Iterator[list[Bytes]]:
        parts: list[Bytes] = []
        held = 0
        for offset, size in chunks_of(spans):
            parts.append(self._read_or_zeros(offset, size))
            if (held := held + size) >= _CHUNK:
                yield parts
                parts, held = [], 0
        if parts:
            yield parts

    def fill(self, offset: int, size: int, source: Source) -> memoryview:
        source(part := memoryview(bytearray(size)))
        try:
            self.write(offset, part)
        except OSError as error:
            log.error("cannot write to the arena at byte %d: %s", offset, describe(error))
            raise
        return part

    def _read_or_zeros(self, offset: int, size: int) -> Bytes:
        """Zeros fail the reader's check, so it takes another copy and has this one replaced."""
        try:
            return self.read(offset, size)
        except OSError as error:
            log.error("cannot read the arena at byte %d: %s", offset, describe(error))
            return bytes(size)


Storage = MemoryStorage | DiskStorage


def chunks_of(spans: Sequence[Span]) -> Iterator[Span]:
    for offset, size in spans:
        for at in range(offset, offset + size, _CHUNK):
            yield at, min(_CHUNK, offset + size - at)


def _send_file(connection: socket.socket, descriptor: int, offset: int, size: int) -> int:
    """Sends pages without copying them, as far as that works, and returns how many bytes."""
    out, sent = connection.fileno(), 0
    # hugetlbfs has no sendfile, so the caller sends the rest. Any other error shows there too.
    with contextlib.suppress(OSError):
        while sent < size and (count := os.sendfile(out, descriptor, offset + sent, size - sent)):
            sent += count
    return sent

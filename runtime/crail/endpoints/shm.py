"""A DataNode on this host: reads come straight from its arena, writes go through its socket.

The arena is mapped read-only, since the DataNode must be able to cut a writer off. Mapped pages
count in this process's resident set. A file that is streamed once should not pile up there, but
one that is read again should not be faulted in each time. So a large read drops its pages from the
mapping after the first time, and keeps them after the second.
"""

import contextlib
import mmap
import os
from collections.abc import Callable

from crail.endpoints import tcp
from crail.endpoints.base import Access, Lane, Unavailable
from crail.net import sockets
from crail.net.mapping import Mapping
from crail.wire.arena import PAGE, STAMP, data_offset, stamp_offset
from crail.wire.blocks import Copy, matches
from crail.wire.errors import ProtocolError, describe
from crail.wire.records import Peer
from crail.wire.transfers import MAP_REQUEST

_LARGE = 64 << 10


def connect(peer: Peer, access: Access) -> "MappedEndpoint":
    def dial() -> sockets.Connection:
        return tcp.greet(sockets.connect_unix(peer.contact.socket, access.timeout), peer, access)

    try:
        return MappedEndpoint(dial)
    except (FileNotFoundError, ConnectionRefusedError, PermissionError) as error:
        raise Unavailable(
            f"its socket {peer.contact.socket} is out of reach ({describe(error)}); shm needs the "
            "same host and, on Kubernetes, localAccess and a mount of /run/crail"
        ) from None


class MappedEndpoint:
    transport = "shm"

    def __init__(self, dial: Callable[[], sockets.Connection]) -> None:
        connection = dial()
        try:
            connection.write(MAP_REQUEST)
            reply, descriptor = connection.read_descriptor(STAMP.size)
            try:
                # `close` does not unmap this, because another thread may be reading from it.
                # It is unmapped when the last reference goes.
                self._mapping = Mapping(descriptor, writable=False)
            finally:
                os.close(descriptor)
        except BaseException:
            connection.close()
            raise
        # This stays open and unused, so that its end shows when the DataNode has gone.
        self._watch = connection
        self._writes = tcp.pooled("shm", dial)
        self._arena = self._mapping.view
        self._data_offset = data_offset(STAMP.unpack(reply)[0])
        # For each _LARGE bytes of the arena, a hash of the generation that was last read there.
        self._last_read = mmap.mmap(-1, len(self._arena) // _LARGE + 1, flags=mmap.MAP_PRIVATE)

    def read(self, copy: Copy, offset: int, into: memoryview, checksum: int | None = None) -> bool:
        if len(copy.runs) == 1:
            start = self._start_of(copy.runs[0][0] * PAGE + offset, len(into))
            stored = self._arena[start : start + len(into)]
            # The checksum goes first, because it brings the bytes into the cache for the copy.
            intact = matches(stored, checksum)
            into[:] = stored
            if len(into) >= _LARGE:
                self._drop_if_first_read(start, len(into), copy.generation)
        else:
            self._gather(copy, offset, into)
            intact = matches(into, checksum)
        return intact and self._is_stamped(copy)

    def read_bytes(self, copy: Copy, offset: int, size: int, checksum: int | None) -> bytes | None:
        """As `read`, into new `bytes`. None if they are wrong, or not in the copy's first run."""
        page, pages = copy.runs[0]
        start = self._data_offset + page * PAGE + offset
        if offset + size > pages * PAGE or start + size > len(self._arena):
            return None
        stored = self._arena[start : start + size]
        intact = matches(stored, checksum)
        data = stored.tobytes()
        if size >= _LARGE:
            self._drop_if_first_read(start, size, copy.generation)
        return data if intact and self._is_stamped(copy) else None

    def lane(self, lease: int = 0) -> Lane:
        return self._writes.lane(lease)

    def is_gone(self) -> bool:
        return self._watch.has_ended()

    def close(self) -> None:
        self._writes.close()
        self._watch.close()

    def _gather(self, copy: Copy, offset: int, into: memoryview) -> None:
        filled = 0
        for at, size in copy.spans(offset, len(into)):
            start = self._start_of(at, size)
            into[filled : filled + size] = self._arena[start : start + size]
            filled += size
            if len(into) >= _LARGE:
                self._drop_if_first_read(start, size, copy.generation)

    def _start_of(self, offset: int, size: int) -> int:
        if self._data_offset + offset + size > len(self._arena):
            raise ProtocolError("a block lies outside its arena")
        return self._data_offset + offset

    def _is_stamped(self, copy: Copy) -> bool:
        stamp: int = STAMP.unpack_from(self._arena, stamp_offset(copy.runs[0][0]))[0]
        return stamp == copy.generation

    def _drop_if_first_read(self, start: int, size: int, generation: int) -> None:
        slot, mark = start // _LARGE, generation % 255 + 1
        if self._last_read[slot] != mark:
            self._last_read[slot] = mark
            # A fault also maps the pages around it, so a margin is dropped too. hugetlbfs refuses
            # this call, but its pages do not count as resident anyway.
            first = max(0, slot - 1) * _LARGE
            with contextlib.suppress(OSError):
                self._mapping.advise(mmap.MADV_DONTNEED, first, start - first + size + _LARGE)

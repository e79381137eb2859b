"""A DataNode on this host: reads come straight from its arena, writes go through its socket.

The arena is mapped read-only, since the DataNode must be able to cut a writer off. Mapped pages
count in this process's resident set. A file that is streamed once should not pile up there, but
one that is read again should not be faulted in each time. So a large read drops its pages from the
mapping after the first time, and keeps them after the second.

An arena on a disk is read through the socket too. A failing disk would kill a process that had it
mapped, by SIGBUS, or hold it in a page fault that no time-out can end.
"""

import contextlib
import mmap
import os
from collections.abc import Callable

from crail.endpoints import tcp
from crail.endpoints.base import Access, Endpoint, Lane, Unavailable
from crail.net import sockets
from crail.net.mapping import Mapping
from crail.wire.arena import PAGE, data_offset, stamps_span
from crail.wire.blocks import Copy
from crail.wire.blocks import checksum as checksum_of
from crail.wire.errors import ProtocolError, describe
from crail.wire.records import Peer
from crail.wire.stamps import are_stamped, pages_around
from crail.wire.transfers import ANSWER, MAP_REQUEST

_LARGE = 64 << 10


def connect(peer: Peer, access: Access) -> Endpoint:
    def dial() -> sockets.Connection:
        connection = sockets.connect_unix(peer.contact.socket, access.timeout)
        tcp.greet(connection, peer, access)
        return connection

    try:
        connection = dial()
    except (FileNotFoundError, ConnectionRefusedError, PermissionError) as error:
        raise Unavailable(
            f"its socket {peer.contact.socket} is out of reach ({describe(error)}); shm needs the "
            "same host and, on Kubernetes, localAccess and a mount of /run/crail"
        ) from None
    try:
        connection.write(MAP_REQUEST)
        answer, descriptor = connection.read_descriptor(ANSWER.size)
        try:
            if capacity := ANSWER.unpack(answer)[0]:
                return MappedEndpoint(dial, connection, descriptor, capacity)
        finally:
            os.close(descriptor)
    except BaseException:
        connection.close()
        raise
    connection.close()
    endpoint = tcp.pooled("shm", dial)
    endpoint.lane().release()
    return endpoint


class MappedEndpoint:
    """Bytes are checked after they have been copied, since the arena may change at any time."""

    transport = "shm"

    def __init__(
        self,
        dial: Callable[[], sockets.Connection],
        connection: sockets.Connection,
        descriptor: int,
        capacity: int,
    ) -> None:
        self._is_closed = False
        self._mapping = Mapping(descriptor, writable=False)
        # This stays open and unused, so that its end shows when the DataNode has gone.
        self._watch = connection
        self.writes = tcp.pooled("shm", dial)
        self._arena = self._mapping.view
        self._data_offset = data_offset(capacity)
        # For each _LARGE bytes of the arena, a hash of the generation that was last read there.
        self._last_read = mmap.mmap(-1, len(self._arena) // _LARGE + 1, flags=mmap.MAP_PRIVATE)

    def read(self, copy: Copy, offset: int, into: memoryview, checksum: int | None = None) -> bool:
        is_good = self._read(copy, offset, into, checksum)
        if not is_good and self._is_closed:
            raise sockets.hung_up()  # It read zeros, which says nothing about the copy.
        return is_good

    def read_bytes(self, copy: Copy, offset: int, size: int, checksum: int | None) -> bytes | None:
        """As `read`, into new `bytes`. None if they are wrong, or not in the copy's first run."""
        arena, (page, pages) = self._arena, copy.runs[0]
        first, length = pages_around(offset, size) if checksum is None else (offset, size)
        start = self._data_offset + page * PAGE + first
        if first + length > pages * PAGE or start + length > len(arena):
            return None
        data = arena[start : start + length].tobytes()
        if size >= _LARGE:
            self._drop_if_first_read(start, length, copy.generation)
        if checksum is not None:
            return data if checksum_of(data) == checksum else None
        at, count = stamps_span(page * PAGE + first, length)
        if are_stamped(data, arena[at : at + count], copy.generation):
            return data[offset - first : offset - first + size]
        return None

    def drop_pages(self) -> None:
        """Takes all of the arena out of this process's resident set. Reads bring it back."""
        with contextlib.suppress(OSError):
            self._mapping.advise(mmap.MADV_DONTNEED, 0, len(self._arena))

    def lane(self, lease: int = 0) -> Lane:
        return self.writes.lane(lease)

    def is_gone(self) -> bool:
        return self._watch.has_ended()

    def close(self) -> None:
        # A traceback, or a thread that a fork left behind, may keep this object for ever.
        self._is_closed = True
        self._mapping.detach()
        self.writes.close()
        self._watch.close()

    def _read(self, copy: Copy, offset: int, into: memoryview, checksum: int | None) -> bool:
        if checksum is not None:
            self._gather(copy, offset, into)
            return checksum_of(into) == checksum
        start, size = pages_around(offset, len(into))
        pages = into if size == len(into) else memoryview(bytearray(size))
        self._gather(copy, start, pages)
        if pages is not into:
            into[:] = pages[offset - start : offset - start + len(into)]
        places = (stamps_span(*span) for span in copy.spans(start, size))
        stamps = b"".join([self._arena[at : at + length] for at, length in places])
        return are_stamped(pages, stamps, copy.generation)

    def _gather(self, copy: Copy, offset: int, into: memoryview) -> None:
        filled = 0
        for at, size in copy.spans(offset, len(into)):
            start = self._data_offset + at
            if start + size > len(self._arena):
                raise ProtocolError("a block lies outside its arena")
            into[filled : filled + size] = self._arena[start : start + size]
            filled += size
            if len(into) >= _LARGE:
                self._drop_if_first_read(start, size, copy.generation)

    def _drop_if_first_read(self, start: int, size: int, generation: int) -> None:
        slot, mark = start // _LARGE, generation % 255 + 1
        if self._last_read[slot] != mark:
            self._last_read[slot] = mark
            # A fault also maps the pages around it, so a margin is dropped too. hugetlbfs refuses
            # this call, but its pages do not count as resident anyway.
            first = max(0, slot - 1) * _LARGE
            with contextlib.suppress(OSError):
                self._mapping.advise(mmap.MADV_DONTNEED, first, start - first + size + _LARGE)

"""A DataNode on this host: reads come straight from its arena, writes go through its socket."""

import contextlib
import mmap
import os
import select
import socket

from crail.endpoints import tcp
from crail.endpoints.base import Access, Lane, Unavailable
from crail.endpoints.pool import PooledEndpoint
from crail.net import sockets
from crail.net.mapping import Mapping
from crail.wire.arena import PAGE, STAMP, data_offset, stamp_offset
from crail.wire.blocks import Copy, matches
from crail.wire.errors import ProtocolError, describe
from crail.wire.records import Peer
from crail.wire.transfers import MAP_REQUEST

# A file that is streamed once must not pile up in this process's resident set, and one that is
# read again should not be faulted in again. So large reads let go of their pages the first time.
_LARGE = 64 << 10


def connect(peer: Peer, access: Access) -> "MappedEndpoint":
    def dial() -> sockets.Connection:
        return tcp.greet(sockets.connect_unix(peer.contact.socket, access.timeout), peer, access)

    try:
        return MappedEndpoint(tcp.pooled("shm", dial))
    except (FileNotFoundError, ConnectionRefusedError, PermissionError) as error:
        raise Unavailable(
            f"its socket {peer.contact.socket} is out of reach ({describe(error)}); shm needs the "
            "same host and, on Kubernetes, localAccess and a mount of /run/crail"
        ) from None


class MappedEndpoint:
    transport = "shm"

    def __init__(self, writes: PooledEndpoint[tcp.SocketLane]) -> None:
        self._writes = writes
        lane = writes.lane()
        try:
            sockets.send(lane.socket, MAP_REQUEST)
            sockets.wait(lane.socket, select.POLLIN)
            reply, descriptors, _, _ = socket.recv_fds(lane.socket, STAMP.size, 1)
            if len(reply) != STAMP.size or not descriptors:
                raise sockets.hung_up()
        except BaseException:
            lane.socket.close()
            raise
        lane.release()
        try:
            # Another thread may be reading when `close` is called, so this goes with its last user.
            self._mapping = Mapping(descriptors[0], writable=False)
        finally:
            os.close(descriptors[0])
        self._arena = self._mapping.view
        self._data = data_offset(STAMP.unpack(reply)[0])
        # For each stretch of the arena, a byte of the generation that was last read there.
        self._seen = mmap.mmap(-1, len(self._arena) // _LARGE + 1, flags=mmap.MAP_PRIVATE)

    def read(self, copy: Copy, offset: int, into: memoryview, checksum: int | None = None) -> bool:
        if len(copy.runs) == 1:
            start = self._start_of(copy.runs[0][0] * PAGE + offset, len(into))
            stored = self._arena[start : start + len(into)]
            # Summing first costs the least: it brings the bytes into the cache for the copy.
            intact = matches(stored, checksum)
            into[:] = stored
            if len(into) >= _LARGE:
                self._let_go(start, len(into), copy.generation)
        else:
            self._gather(copy, offset, into)
            intact = matches(into, checksum)
        return intact and self._is_stamped(copy)

    def read_bytes(self, copy: Copy, offset: int, size: int, checksum: int | None) -> bytes | None:
        """The quickest way to new `bytes`. None unless they lie in one run and are the block's."""
        page, pages = copy.runs[0]
        start = self._data + page * PAGE + offset
        if offset + size > pages * PAGE or start + size > len(self._arena):
            return None
        stored = self._arena[start : start + size]
        intact = matches(stored, checksum)
        data = stored.tobytes()
        if size >= _LARGE:
            self._let_go(start, size, copy.generation)
        return data if intact and self._is_stamped(copy) else None

    def lane(self, lease: int = 0) -> Lane:
        return self._writes.lane(lease)

    def is_gone(self) -> bool:
        return self._writes.is_gone()

    def close(self) -> None:
        self._writes.close()

    def _gather(self, copy: Copy, offset: int, into: memoryview) -> None:
        filled = 0
        for at, size in copy.spans(offset, len(into)):
            start = self._start_of(at, size)
            into[filled : filled + size] = self._arena[start : start + size]
            filled += size
            if len(into) >= _LARGE:
                self._let_go(start, size, copy.generation)

    def _start_of(self, offset: int, size: int) -> int:
        if self._data + offset + size > len(self._arena):
            raise ProtocolError("a block lies outside its arena")
        return self._data + offset

    def _is_stamped(self, copy: Copy) -> bool:
        stamp: int = STAMP.unpack_from(self._arena, stamp_offset(copy.runs[0][0]))[0]
        return stamp == copy.generation

    def _let_go(self, start: int, size: int, generation: int) -> None:
        stretch, mark = start // _LARGE, generation % 255 + 1
        if self._seen[stretch] != mark:
            self._seen[stretch] = mark
            # A fault maps the pages around it too. hugetlbfs refuses, but its pages do not count.
            first = max(0, stretch - 1) * _LARGE
            with contextlib.suppress(OSError):
                self._mapping.advise(mmap.MADV_DONTNEED, first, start - first + size + _LARGE)

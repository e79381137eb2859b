"""A DataNode on this host: reads come straight from its arena, writes go through its socket."""

import contextlib
import errno
import mmap
import os
import select
import socket
from collections import deque

from crail.endpoints import tcp
from crail.endpoints.base import Access, Lane, Unavailable
from crail.endpoints.pool import PooledEndpoint
from crail.net import sockets
from crail.wire.arena import PAGE, STAMP, data_offset, stamp_offset
from crail.wire.blocks import Copy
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
            self._mapping = mmap.mmap(descriptors[0], 0, prot=mmap.PROT_READ)
        finally:
            os.close(descriptors[0])
        self._arena = memoryview(self._mapping)
        self._data = data_offset(STAMP.unpack(reply)[0])
        # For each stretch of the arena, a byte of the generation that was last read there.
        self._seen = mmap.mmap(-1, len(self._arena) // _LARGE + 1, flags=mmap.MAP_PRIVATE)

    def read(self, copy: Copy, offset: int, into: memoryview) -> bool:
        filled = 0
        for start, size in copy.spans(offset, len(into)):
            start += self._data
            if start + size > len(self._arena):
                raise ProtocolError("a block lies outside its arena")
            into[filled : filled + size] = self._arena[start : start + size]
            filled += size
            if len(into) >= _LARGE:
                self._let_go(start, size, copy.generation)
        stamp: int = STAMP.unpack_from(self._arena, stamp_offset(copy.runs[0][0]))[0]
        return stamp == copy.generation

    def read_bytes(self, copy: Copy, offset: int, size: int) -> bytes | None:
        """The quickest way to new `bytes`. None unless they lie in one run and are the block's."""
        page, pages = copy.runs[0]
        start = self._data + page * PAGE + offset
        if offset + size > pages * PAGE or start + size > len(self._arena):
            return None
        data = self._mapping[start : start + size]
        if size >= _LARGE:
            self._let_go(start, size, copy.generation)
        stamp = STAMP.unpack_from(self._arena, stamp_offset(page))[0]
        return data if stamp == copy.generation else None

    def lane(self, lease: int = 0) -> Lane:
        return self._writes.lane(lease) if lease else _MappedLane(self)

    def is_gone(self) -> bool:
        return self._writes.is_gone()

    def close(self) -> None:
        self._writes.close()

    def _let_go(self, start: int, size: int, generation: int) -> None:
        stretch, mark = start // _LARGE, generation % 255 + 1
        if self._seen[stretch] != mark:
            self._seen[stretch] = mark
            # A fault maps the pages around it too. Huge pages refuse, and are not counted anyway.
            first = max(0, stretch - 1) * _LARGE
            with contextlib.suppress(OSError):
                self._mapping.madvise(mmap.MADV_DONTNEED, first, start - first + size + _LARGE)


class _MappedLane:
    """Nothing is in flight in memory: a read is done when it is finished."""

    ticket = 0

    def __init__(self, endpoint: MappedEndpoint) -> None:
        self._endpoint = endpoint
        self._reads: deque[tuple[Copy, int]] = deque()

    def begin_read(self, copy: Copy, offset: int, size: int, into: memoryview | None) -> None:
        self._reads.append((copy, offset))

    def finish_read(self, into: memoryview) -> bool:
        return self._endpoint.read(*self._reads.popleft(), into)

    def begin_write(self, copy: Copy, data: memoryview) -> None:
        raise PermissionError(errno.EACCES, "writing takes a lease")

    def finish_write(self) -> None:
        raise PermissionError(errno.EACCES, "writing takes a lease")

    def release(self) -> None:
        self._reads.clear()

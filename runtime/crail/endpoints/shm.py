"""A DataNode on this host: reads come straight from its arena, writes go through its socket."""

import errno
import mmap
import os
import socket
import weakref
from collections import deque

from crail.endpoints import tcp
from crail.endpoints.base import Access, Lane, Unavailable
from crail.endpoints.pool import PooledEndpoint
from crail.net import sockets
from crail.wire.arena import STAMP, data_offset, stamp_offset
from crail.wire.blocks import Copy
from crail.wire.errors import ProtocolError, describe
from crail.wire.records import Peer
from crail.wire.transfers import MAP_REQUEST

# From this size the kernel does the copy: other threads run meanwhile, no page is faulted in,
# and a streamed file does not pile up in this process's resident set.
_KERNEL_COPY = 64 << 10


def connect(peer: Peer, access: Access) -> "MappedEndpoint":
    def dial() -> socket.socket:
        return tcp.greet(sockets.connect_unix(peer.contact.socket, access.timeout), peer, access)

    try:
        return MappedEndpoint(tcp.pooled(dial))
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
            lane.socket.sendall(MAP_REQUEST, socket.MSG_NOSIGNAL)
            reply, descriptors, _, _ = socket.recv_fds(lane.socket, STAMP.size, 1)
            if len(reply) != STAMP.size or not descriptors:
                raise sockets.hung_up()
        except BaseException:
            lane.socket.close()
            raise
        lane.release()
        # Another thread may be reading when `close` is called, so these go with the last user.
        self._descriptor = descriptors[0]
        weakref.finalize(self, os.close, self._descriptor)
        os.set_inheritable(self._descriptor, False)
        self._arena = memoryview(mmap.mmap(self._descriptor, 0, prot=mmap.PROT_READ))
        self._data = data_offset(STAMP.unpack(reply)[0])

    def read(self, copy: Copy, offset: int, into: memoryview) -> bool:
        arena, filled = self._arena, 0
        for start, size in copy.spans(offset, len(into)):
            start += self._data
            if start + size > len(arena):
                raise ProtocolError("a block lies outside its arena")
            if size < _KERNEL_COPY:
                into[filled : filled + size] = arena[start : start + size]
            elif os.preadv(self._descriptor, [into[filled : filled + size]], start) != size:
                raise OSError(errno.EIO, "the arena was cut short")
            filled += size
        stamp: int = STAMP.unpack_from(arena, stamp_offset(copy.runs[0][0]))[0]
        return stamp == copy.generation

    def lane(self, lease: int = 0) -> Lane:
        return self._writes.lane(lease) if lease else _MappedLane(self)

    def is_gone(self) -> bool:
        return self._writes.is_gone()

    def close(self) -> None:
        self._writes.close()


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

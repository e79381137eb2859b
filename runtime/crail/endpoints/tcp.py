"""Block bytes over a socket, straight between the caller's buffer and the arena."""

import select
from collections import deque
from collections.abc import Callable

from crail.endpoints.base import Access, LeaseRefused, new_ticket
from crail.endpoints.pool import PooledEndpoint
from crail.net import sockets
from crail.rpc.channel import SocketChannel, shake_hands
from crail.wire.addresses import parse_address
from crail.wire.arena import STAMP
from crail.wire.blocks import Copy, matches
from crail.wire.errors import ProtocolError
from crail.wire.handshake import expect
from crail.wire.records import Peer
from crail.wire.transfers import Op, bind_request, transfer_request


def greet(connection: sockets.Connection, peer: Peer, access: Access) -> sockets.Connection:
    """Proves the token, and checks that `peer` is who answers."""
    greeting = shake_hands(SocketChannel(connection), access.token)
    try:
        expect(greeting, "DataNode", access.cluster, peer.id)
    except OSError:
        connection.close()
        raise
    return connection


def connect(peer: Peer, access: Access) -> "PooledEndpoint[SocketLane]":
    address = parse_address(peer.contact.address)
    return pooled("tcp", lambda: greet(sockets.connect(address, access.timeout), peer, access))


def pooled(transport: str, dial: Callable[[], sockets.Connection]) -> "PooledEndpoint[SocketLane]":
    return PooledEndpoint(transport, lambda put_back, lease: SocketLane(dial(), put_back))


class SocketLane:
    may_write = True

    def __init__(
        self, connection: sockets.Connection, put_back: Callable[["SocketLane"], None]
    ) -> None:
        self.socket = connection
        self.lease = self.ticket = 0
        self._put_back = put_back
        self._stamp = memoryview(bytearray(STAMP.size))
        # An entry goes only when its transfer has ended cleanly, so any left mean a broken stream.
        self._generations: deque[int] = deque()
        self._checksums: deque[int | None] = deque()

    def bind(self, lease: int) -> None:
        ticket = new_ticket()
        self._begin(1, bind_request(lease, ticket))
        self._receive((self._stamp,), STAMP.size)
        if not self._finish():
            self.lease = 0
            raise LeaseRefused
        self.lease, self.ticket = lease, ticket

    def begin_read(
        self, copy: Copy, offset: int, size: int, into: memoryview | None, checksum: int | None
    ) -> None:
        op = Op.READ if checksum is None else Op.READ_SUMMED
        self._checksums.append(checksum)
        self._begin(copy.generation, transfer_request(op, copy, offset, size))

    def finish_read(self, into: memoryview) -> bool:
        self._receive((into, self._stamp), len(into) + STAMP.size)
        checksum = self._checksums.popleft()
        return self._finish() and matches(into, checksum)

    def begin_write(self, copy: Copy, data: memoryview) -> None:
        request = transfer_request(Op.WRITE, copy, 0, len(data))
        self._generations.append(copy.generation)
        sockets.send_all(self.socket, (request, data), len(request) + len(data))

    def finish_write(self) -> None:
        self._receive((self._stamp,), STAMP.size)
        if not self._finish():
            raise ProtocolError("the DataNode confirmed another write than the one sent")

    def flush(self) -> None:
        pass

    def release(self) -> None:
        if self._generations:
            self.socket.close()
        else:
            self._put_back(self)

    def close(self) -> None:
        self.socket.close()

    def hung_up(self) -> bool:
        """An idle lane has nothing to read, unless its connection has ended."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(0))

    def _begin(self, generation: int, request: bytes) -> None:
        self._generations.append(generation)
        sockets.send(self.socket, request)

    def _receive(self, parts: tuple[memoryview, ...], size: int) -> None:
        sockets.receive_all(self.socket, parts, size, self.socket.spin)

    def _finish(self) -> bool:
        stamp: int = STAMP.unpack(self._stamp)[0]
        return stamp == self._generations.popleft()

"""Block bytes over a socket, straight between the caller's buffer and the arena."""

from collections import deque
from collections.abc import Callable
from typing import TypeVar

from crail.endpoints.base import Access, LeaseRefused, new_ticket
from crail.endpoints.pool import PooledEndpoint, PutBack
from crail.net import sockets
from crail.net.stream import Stream
from crail.rpc.channel import SocketChannel, shake_hands
from crail.wire.addresses import parse_address
from crail.wire.arena import STAMP
from crail.wire.blocks import Copy, matches
from crail.wire.errors import ProtocolError
from crail.wire.handshake import expect
from crail.wire.records import Peer
from crail.wire.transfers import Op, bind_request, transfer_request

S = TypeVar("S", bound=Stream)


def greet(connection: S, peer: Peer, access: Access) -> S:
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
    endpoint = pooled("tcp", lambda: greet(sockets.connect(address, access.timeout), peer, access))
    endpoint.lane().release()
    return endpoint


def pooled(transport: str, dial: Callable[[], Stream]) -> "PooledEndpoint[SocketLane]":
    return PooledEndpoint(transport, lambda put_back, lease: SocketLane(dial(), put_back))


class SocketLane:
    """A lane on a stream. The DataNode ends each reply with the stamp of the copy."""

    may_write = True
    was_idle = False

    def __init__(self, stream: Stream, put_back: PutBack["SocketLane"]) -> None:
        self._stream = stream
        self.lease = self.ticket = 0
        self._put_back = put_back
        self._stamp = memoryview(bytearray(STAMP.size))
        # The stamp and checksum that each unfinished transfer expects. If any is left at
        # `release`, a reply is still on its way or was cut short, so the stream cannot be reused.
        self._expected: deque[tuple[int, int | None]] = deque()

    def bind(self, lease: int) -> None:
        self.lease, ticket = 0, new_ticket()
        # The DataNode answers 1 in place of a stamp if it accepts the lease.
        self._begin(1, bind_request(lease, ticket))
        self._stream.read_parts((self._stamp,), STAMP.size)
        if not self._stamp_matches():
            raise LeaseRefused
        self.lease, self.ticket = lease, ticket

    def begin_read(
        self, copy: Copy, offset: int, size: int, into: memoryview | None, checksum: int | None
    ) -> None:
        op = Op.READ if checksum is None else Op.READ_SUMMED
        self._begin(copy.generation, transfer_request(op, copy, offset, size), checksum)

    def finish_read(self, into: memoryview) -> bool:
        self._stream.read_parts((into, self._stamp), len(into) + STAMP.size)
        generation, checksum = self._expected.popleft()
        return STAMP.unpack(self._stamp)[0] == generation and matches(into, checksum)

    def begin_write(self, copy: Copy, data: memoryview) -> None:
        request = transfer_request(Op.WRITE, copy, 0, len(data))
        self._expected.append((copy.generation, None))
        self._stream.write_parts((request, data), len(request) + len(data))

    def finish_write(self) -> None:
        self._stream.read_parts((self._stamp,), STAMP.size)
        if not self._stamp_matches():
            raise ProtocolError("the DataNode confirmed another write than the one sent")

    def flush(self) -> None:
        """Every request was sent when it began."""

    def release(self) -> None:
        if self._expected:
            self._stream.close()
        self._put_back(None if self._expected else self)

    def close(self) -> None:
        self._stream.close()

    def hung_up(self) -> bool:
        return self._stream.has_ended()

    def _begin(self, generation: int, request: bytes, checksum: int | None = None) -> None:
        self._expected.append((generation, checksum))
        self._stream.write(request)

    def _stamp_matches(self) -> bool:
        stamp: int = STAMP.unpack(self._stamp)[0]
        return stamp == self._expected.popleft()[0]

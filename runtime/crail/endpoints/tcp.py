"""Block bytes over a socket, straight between the caller's buffer and the arena."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from crail.endpoints import striped
from crail.endpoints.base import Access, Endpoint, Lane, LeaseRefused, new_ticket
from crail.endpoints.pool import PooledEndpoint, PutBack
from crail.net import sockets
from crail.net.stream import Stream
from crail.net.tls import TlsConnection
from crail.rpc.channel import SocketChannel, shake_hands
from crail.wire.addresses import parse_address
from crail.wire.arena import PAGE, STAMP_BYTES
from crail.wire.blocks import Copy
from crail.wire.blocks import checksum as checksum_of
from crail.wire.errors import ProtocolError
from crail.wire.handshake import expect
from crail.wire.records import Peer
from crail.wire.stamps import BlockData, are_stamped, pages_around
from crail.wire.transfers import ANSWER, Op, bind_request, transfer_request

# With this many connections to a DataNode in use, other threads keep the cores busy already.
_MOST_FOR_STRIPES = 8


def greet(connection: sockets.Connection, peer: Peer, access: Access) -> Stream:
    """Proves the token, checks that `peer` is who answers, and returns the stream to use."""
    greeting = shake_hands(channel := SocketChannel(connection), access.token)
    try:
        expect(greeting, "DataNode", access.cluster, peer.id)
    except OSError:
        connection.close()
        raise
    return channel.stream


def connect(peer: Peer, access: Access) -> Endpoint:
    address = parse_address(peer.contact.address)
    endpoint = pooled("tcp", lambda: greet(sockets.connect(address, access.timeout), peer, access))
    endpoint.lane().release()
    may_stripe = striped.senders() > 1 and not access.is_awaited
    return StripingEndpoint(endpoint) if may_stripe else endpoint


def pooled(transport: str, dial: Callable[[], Stream]) -> "PooledEndpoint[SocketLane]":
    return PooledEndpoint(transport, lambda put_back, lease: SocketLane(dial(), put_back))


class StripingEndpoint:
    """An `Endpoint` whose long writes use several connections, if those are encrypted."""

    def __init__(self, lanes: "PooledEndpoint[SocketLane]") -> None:
        self.transport = lanes.transport
        self._lanes = lanes

    def read(self, copy: Copy, offset: int, into: memoryview, checksum: int | None = None) -> bool:
        return self._lanes.read(copy, offset, into, checksum)

    def lane(self, lease: int = 0) -> Lane:
        lane = self._lanes.lane(lease)
        if lease and lane.is_encrypted:
            return striped.StripedLane(lane, functools.partial(self._borrow, lease, lane.ticket))
        return lane

    def is_gone(self) -> bool:
        return self._lanes.is_gone()

    def close(self) -> None:
        self._lanes.close()

    def _borrow(self, lease: int, family: int) -> Lane | None:
        if self._lanes.in_use >= _MOST_FOR_STRIPES:
            return None
        lane = self._lanes.lane()
        try:
            lane.bind(lease, family)
        except BaseException:
            lane.release()
            raise
        return lane


class SocketLane:
    """A lane on a stream. crail.wire.transfers describes what it sends."""

    may_write = True
    was_idle = False

    def __init__(self, stream: Stream, put_back: PutBack["SocketLane"]) -> None:
        self.stream = stream
        self.is_encrypted = isinstance(stream, TlsConnection)
        self.lease = self.ticket = 0
        self._put_back = put_back
        self.answer = memoryview(bytearray(ANSWER.size))
        # What each unfinished transfer expects. If any is left at `release`, a reply is still on
        # its way or was cut short, so the stream cannot be reused. A read expects a checksum, or
        # else the stamps of a generation on the pages around the caller's bytes.
        self._expected: deque[Any] = deque()

    def bind(self, lease: int, family: int = 0) -> None:
        self.lease, ticket = 0, new_ticket(family)
        self._expected.append(lease)
        self.stream.write(bind_request(lease, ticket))
        self.stream.read_parts((self.answer,), ANSWER.size)
        self._expected.popleft()
        if not ANSWER.unpack(self.answer)[0]:
            raise LeaseRefused
        # One that joins another's family must be bound anew for its next use.
        self.lease, self.ticket = 0 if family else lease, ticket

    def begin_read(
        self, copy: Copy, offset: int, size: int, into: memoryview | None, checksum: int | None
    ) -> None:
        if checksum is None:
            start, size = pages_around(offset, size)
            self._expected.append((copy.generation, offset - start, size))
            self.stream.write(transfer_request(Op.READ_PAGES, copy, start, size))
        else:
            self._expected.append(checksum)
            self.stream.write(transfer_request(Op.READ, copy, offset, size))

    def finish_read(self, into: memoryview) -> bool:
        parts = self.room_for_reply(into)
        self.stream.read_parts(parts, sum(map(len, parts)))
        return self.check_reply(into, parts)

    def begin_write(self, copy: Copy, data: BlockData) -> None:
        request = self.write_request(copy, data)
        self.stream.write_parts((request, data.view), len(request) + len(data.view))

    def finish_write(self) -> None:
        self._expected[0].checksum()  # It is taken while the DataNode is at work.
        self.stream.read_parts((self.answer,), ANSWER.size)
        self.check_confirmation()

    # The steps of those three, for a caller that has its own way to wait for the stream.

    def room_for_reply(self, into: memoryview) -> tuple[memoryview, ...]:
        if isinstance(expected := self._expected[0], int):
            return (into,)
        size = expected[2]
        pages = into if size == len(into) else memoryview(bytearray(size))
        stamps = self.answer if size == PAGE else memoryview(bytearray(size // PAGE * STAMP_BYTES))
        return pages, stamps

    def check_reply(self, into: memoryview, parts: tuple[memoryview, ...]) -> bool:
        if isinstance(expected := self._expected.popleft(), int):
            return checksum_of(into) == expected
        (generation, skipped, _), (pages, stamps) = expected, parts
        if pages is not into:
            into[:] = pages[skipped : skipped + len(into)]
        return are_stamped(pages, stamps, generation)

    def write_request(self, copy: Copy, data: BlockData) -> bytes:
        self._expected.append(data)
        return transfer_request(
            Op.WRITE if data.needs_sync else Op.WRITE_UNSYNCED, copy, 0, len(data.view)
        )

    def check_confirmation(self) -> None:
        if ANSWER.unpack(self.answer)[0] != self._expected.popleft().checksum():
            raise ProtocolError("a block changed on its way, or in the buffer that it came from")

    def flush(self) -> None:
        """Every request was sent when it began."""

    def release(self) -> None:
        if self._expected:
            self.stream.close()
        self._put_back(None if self._expected else self)

    def close(self) -> None:
        self.stream.close()

    def hung_up(self) -> bool:
        return self.stream.has_ended()

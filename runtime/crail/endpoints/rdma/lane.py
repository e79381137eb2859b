"""One caller's one-sided transfers, on a connection of their own.

A transfer is a request for each piece of its bytes, followed by requests for the block's stamp.
Requests gather in a batch and are posted together. A connection completes them in order, so they
are numbered, and one completion settles all up to its number.
"""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from crail.endpoints.base import LeaseRefused, new_ticket
from crail.endpoints.pool import PutBack
from crail.endpoints.rdma.active import CompletionThread
from crail.endpoints.rdma.checksums import Checksummer
from crail.endpoints.rdma.memory import POOL_BUFFER, RegisteredMemory
from crail.net.mapping import address_of
from crail.net.rdma.connection import FENCE, READ, SIGNALED, WRITE
from crail.net.rdma.library import Segment, Work
from crail.net.rdma.settings import GroupSettings
from crail.net.rdma.verbs import Region, closed_error
from crail.rpc.rdma_channel import ONE_SIDED, RdmaChannel
from crail.wire import grants
from crail.wire.arena import STAMP, data_offset, stamp_offset
from crail.wire.blocks import Copy, matches
from crail.wire.calls import Call
from crail.wire.errors import ProtocolError
from crail.wire.framing import decode_reply, encode

P = ParamSpec("P")
R = TypeVar("R")

# The most that one request moves, so that a large block needs no more locked memory than this.
_PIECE = 1 << 20
# Below this, copying costs less than registering.
_IN_PLACE_FROM = 128 << 10
# The lane's own buffer. It serves small transfers, and any when no other memory can be registered.
_OWN_BYTES = 20 << 10

# The requests for the stamp, in reverse order. After a read, FENCE makes the device read the stamp
# only once it has the bytes. After a write, reading the stamp back proves that both have arrived.
_AFTER_READ = ((READ, FENCE),)
_AFTER_WRITE = ((READ, 0), (WRITE, 0))


class _Transfer:
    __slots__ = (
        "checksum",
        "copy",
        "is_intact",
        "last",
        "operation",
        "posted",
        "registered",
        "size",
        "spans",
        "stamp",
        "steps",
        "view",
        "waiting",
    )

    def __init__(
        self,
        operation: int,
        copy: Copy,
        offset: int,
        size: int,
        view: memoryview | None,
        checksum: int | None = None,
    ) -> None:
        self.operation, self.copy, self.size, self.view = operation, copy, size, view
        # What its bytes must match, or None if they need no check or have had it already.
        self.checksum, self.is_intact = checksum, True
        self.spans = deque(copy.spans(offset, size) if size else ())
        self.steps = list(_AFTER_READ if operation == READ else _AFTER_WRITE)
        self.posted = 0
        # The number of its last request, once that is posted.
        self.last = 0
        self.stamp: int | None = None
        # Pieces that were read before the caller named its buffer.
        self.waiting: list[_Piece] = []
        # Its latest piece of the caller's memory. That stays registered until the transfer is
        # finished, so that the next transfers into the same buffer can share the registration.
        self.registered: _Piece | None = None

    def bytes_read(self) -> list[memoryview]:
        if self.view is not None:
            return [self.view]
        return [part for piece in self.waiting for part in piece.parts]


class _Piece:
    """The local memory of one request: the caller's own, or buffers to copy through."""

    __slots__ = ("buffers", "in_place", "parts", "segments", "size", "start")

    def __init__(self, start: int, size: int, buffers: list[Region]) -> None:
        self.start, self.buffers, self.size = start, buffers, 0
        self.in_place: Region | None = None
        # The used part of each buffer: as a view to copy with, and as a segment for the device.
        self.parts: list[memoryview] = []
        self.segments: list[Segment] = []
        for buffer in buffers:
            taken = min(size - self.size, buffer.size)
            self.parts.append(buffer.view[:taken])
            self.segments.append((buffer.address, taken, buffer.key))
            self.size += taken

    @classmethod
    def within(cls, region: Region, start: int, size: int, address: int) -> "_Piece":
        piece = cls(start, size, [])
        piece.in_place, piece.size, piece.segments = region, size, [(address, size, region.key)]
        return piece

    def copy(self, view: memoryview, operation: int) -> None:
        start = self.start
        for part in self.parts:
            if operation == READ:
                view[start : start + len(part)] = part
            else:
                part[:] = view[start : start + len(part)]
            start += len(part)


class RdmaLane:
    """Posts what `max_wr` and its memory allow, and the rest as earlier requests complete."""

    was_idle = _usable = False

    def __init__(
        self,
        channel: RdmaChannel,
        memory: RegisteredMemory,
        checksummer: Checksummer,
        settings: GroupSettings,
        completion_thread: CompletionThread | None,
        put_back: PutBack["RdmaLane"],
        lease: int,
        ticket: int,
    ) -> None:
        self.lease, self.ticket, self.may_write = lease, ticket, bool(lease)
        self._channel, self._memory, self._settings = channel, memory, settings
        self._checksummer, self._put_back = checksummer, put_back
        self._begun: deque[_Transfer] = deque()
        self._unposted: deque[_Transfer] = deque()
        self._in_flight: deque[tuple[_Transfer, _Piece | None]] = deque()
        self._batch: list[Work] = []
        self._count = 0
        self._hang_up = channel.close
        self._grant = self._call(grants.grant)
        self._data = self._grant.address + data_offset(self._grant.capacity)
        # After the buffer comes a stamp for each request that can be in flight.
        self._own = Region.allocate(channel.device, _OWN_BYTES + settings.max_wr * STAMP.size)
        self._own_is_free = self._usable = True
        if completion_thread:
            watch = completion_thread.watch(channel)
            self._hang_up = lambda: completion_thread.close(watch)

    def bind(self, lease: int) -> None:
        self.lease, ticket = 0, new_ticket()
        if not self._or_close(self._call, grants.change_lease, lease, ticket):
            raise LeaseRefused
        self.lease, self.ticket = lease, ticket

    def begin_read(
        self, copy: Copy, offset: int, size: int, into: memoryview | None, checksum: int | None
    ) -> None:
        self._or_close(self._begin, _Transfer(READ, copy, offset, size, into, checksum))

    def finish_read(self, into: memoryview) -> bool:
        return self._or_close(self._finish, into)

    def begin_write(self, copy: Copy, data: memoryview) -> None:
        self._or_close(self._begin, _Transfer(WRITE, copy, 0, len(data), data))

    def finish_write(self) -> None:
        if not self._or_close(self._finish, None):
            self.close()
            raise ProtocolError("the DataNode holds another stamp than the one written")

    def flush(self) -> None:
        if self._batch:
            self._or_close(self._post_batch)

    def release(self) -> None:
        if self._begun and self._usable:
            if any(transfer.operation == WRITE for transfer in self._begun):
                self.close()
            else:
                # Waiting for the reads in flight is quicker than making a new connection.
                with contextlib.suppress(OSError):
                    self._or_close(self._abandon)
        self._put_back(self if self._usable else None)

    def hung_up(self) -> bool:
        return self._channel.pair.closed or self._channel.ending() is not None

    def close(self) -> None:
        if not self._usable:
            return
        self._usable = False
        self._hang_up()
        for _, piece in self._in_flight:
            if piece:
                self._free(piece)
        self._in_flight.clear()
        self._forget_transfers()
        self._own.close()

    __del__ = close

    def _or_close(self, step: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Closes the connection on any exception, so the device stops using the buffers."""
        try:
            if self._channel.pair.closed:
                raise closed_error()
            return step(*args, **kwargs)
        except BaseException:
            self.close()
            raise

    def _call(self, call: Call[..., R], *arguments: Any) -> R:
        self._channel.send(encode((call.name, arguments)))
        return call.check_result(decode_reply(self._channel.receive()))

    def _begin(self, transfer: _Transfer) -> None:
        for start, size in transfer.spans:
            if start + size > self._grant.capacity:
                raise ProtocolError("a block lies outside its arena")
        self._begun.append(transfer)
        self._unposted.append(transfer)
        self._fill_batch()

    def _finish(self, into: memoryview | None) -> bool:
        transfer = self._begun[0]
        if transfer.view is None and into is not None:
            transfer.view = into
            while transfer.waiting:
                self._deliver(transfer, transfer.waiting.pop())
        while True:
            if self._unposted:
                self._fill_batch()
            # While the device is ahead of the caller, requests gather into larger batches.
            if transfer.stamp is None or 2 * len(self._batch) >= self._settings.max_wr:
                self._post_batch()
            if transfer.stamp is not None:
                if transfer.checksum is not None:
                    self._check(transfer)
                self._keep_registered(self._begun.popleft(), None)
                return transfer.stamp == transfer.copy.generation and transfer.is_intact
            self._await_completion()

    def _check(self, first: _Transfer) -> None:
        """Checks a read's checksum and, if many more have arrived, theirs at the same time."""
        arrived = [t for t in self._begun if t.stamp is not None and t.checksum is not None]
        if not self._checksummer.is_worth_sharing(sum([transfer.size for transfer in arrived])):
            first.is_intact = matches(first.bytes_read()[0], first.checksum)
            return
        found = self._checksummer.checksums([transfer.bytes_read() for transfer in arrived])
        for transfer, checksum in zip(arrived, found, strict=True):
            transfer.is_intact, transfer.checksum = checksum == transfer.checksum, None

    def _abandon(self) -> None:
        self._unposted.clear()
        self._post_batch()
        while self._in_flight:
            self._await_completion()
        self._forget_transfers()

    def _forget_transfers(self) -> None:
        self._unposted.clear()
        while self._begun:
            self._keep_registered(transfer := self._begun.pop(), None)
            for piece in transfer.waiting:
                self._free(piece)

    def _fill_batch(self) -> None:
        unposted, most = self._unposted, self._settings.max_wr
        while unposted and len(self._in_flight) < most:
            transfer = unposted[0]
            if transfer.spans:
                if not self._add_piece(transfer):
                    return
            else:
                self._add_stamp(transfer)
                if not transfer.steps:
                    transfer.last = self._count
                    unposted.popleft()

    def _add_piece(self, transfer: _Transfer) -> bool:
        start, size = transfer.spans[0]
        piece = self._find_memory(transfer, min(size, _PIECE))
        if piece is None:
            return False
        self._in_flight.append((transfer, piece))
        if transfer.operation == WRITE and transfer.view is not None:
            piece.copy(transfer.view, WRITE)
        transfer.posted += piece.size
        if piece.size < size:
            transfer.spans[0] = start + piece.size, size - piece.size
        else:
            transfer.spans.popleft()
        self._request(transfer, transfer.operation, 0, piece.segments, self._data + start)
        return True

    def _add_stamp(self, transfer: _Transfer) -> None:
        operation, flags = transfer.steps.pop()
        own, place = self._own, self._stamp_place(self._count + 1)
        STAMP.pack_into(own.view, place, transfer.copy.generation if operation == WRITE else 0)
        self._in_flight.append((transfer, None))
        remote = self._grant.address + stamp_offset(transfer.copy.stamp_page)
        segment = own.address + place, STAMP.size, own.key
        self._request(transfer, operation, flags, [segment], remote)

    def _request(
        self, transfer: _Transfer, operation: int, flags: int, segments: list[Segment], remote: int
    ) -> None:
        # Ask for a completion, unless a request for the stamp can follow at once and cover this.
        if transfer.spans or not transfer.steps or len(self._in_flight) == self._settings.max_wr:
            flags |= SIGNALED
        self._count += 1
        work_id = ONE_SIDED | self._count
        self._batch.append((work_id, operation, flags, segments, self._grant.key, remote))

    def _post_batch(self) -> None:
        if batch := self._batch:
            self._batch = []
            self._channel.pair.post_all(batch)

    def _find_memory(self, transfer: _Transfer, size: int) -> _Piece | None:
        view, start, memory = transfer.view, transfer.posted, self._memory
        may_use_own = view is not None and self._own_is_free
        if size > _OWN_BYTES or not may_use_own:
            if view is not None and size >= _IN_PLACE_FROM:
                address = address_of(part := view[start : start + size])
                if region := memory.register(part, address):
                    return _Piece.within(region, start, size, address)
            if buffers := memory.borrow(min(-(-size // POOL_BUFFER), self._channel.segments)):
                return _Piece(start, size, buffers)
            if not may_use_own or self._in_flight:
                return None
        self._own_is_free = False
        return _Piece(start, min(size, _OWN_BYTES), [self._own])

    def _await_completion(self) -> None:
        """Waits for a completion, and settles every request up to it."""
        channel, in_flight = self._channel, self._in_flight
        channel.advance()
        for count in range(self._count - len(in_flight) + 1, channel.completed + 1):
            transfer, piece = in_flight.popleft()
            if piece is None:
                if count == transfer.last:
                    transfer.stamp = STAMP.unpack_from(self._own.view, self._stamp_place(count))[0]
            elif piece.in_place:
                self._keep_registered(transfer, piece)
            elif transfer.view is None:
                transfer.waiting.append(piece)
            else:
                self._deliver(transfer, piece)

    def _keep_registered(self, transfer: _Transfer, piece: _Piece | None) -> None:
        earlier, transfer.registered = transfer.registered, piece
        if earlier:
            self._free(earlier)

    def _deliver(self, transfer: _Transfer, piece: _Piece) -> None:
        try:
            if transfer.operation == READ and transfer.view is not None:
                piece.copy(transfer.view, READ)
        finally:
            self._free(piece)

    def _free(self, piece: _Piece) -> None:
        if piece.in_place:
            self._memory.unregister(piece.in_place)
        for buffer in piece.buffers:
            if buffer is self._own:
                self._own_is_free = True
            else:
                self._memory.give_back(buffer)

    def _stamp_place(self, count: int) -> int:
        return _OWN_BYTES + count % self._settings.max_wr * STAMP.size

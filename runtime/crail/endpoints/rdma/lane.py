"""One caller's one-sided transfers, on a connection of their own.

A transfer is a request for each piece of its bytes, followed by small requests: for the stamps of
its pages, unless it reads a whole block, and after a write to confirm it.
Requests gather in a batch and are posted together. A connection completes them in order, so they
are numbered, and one completion settles all up to its number.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from crail.endpoints.base import LeaseRefused, new_ticket
from crail.endpoints.pool import PutBack
from crail.endpoints.rdma.active import CompletionThread
from crail.endpoints.rdma.checksums import Checksummer
from crail.endpoints.rdma.memory import POOL_BUFFER, RegisteredMemory
from crail.endpoints.rdma.transfer import Piece, RingSlot, SmallRequest, Transfer
from crail.net.mapping import address_of
from crail.net.rdma.connection import READ, SIGNALED, WRITE
from crail.net.rdma.library import Segment, Work
from crail.net.rdma.settings import GroupSettings
from crail.net.rdma.verbs import Region, closed_error
from crail.rpc.client import result_of
from crail.rpc.rdma_channel import ONE_SIDED, RdmaChannel
from crail.wire import grants
from crail.wire.arena import PAGE, STAMP_BYTES, data_offset
from crail.wire.blocks import Copy
from crail.wire.blocks import checksum as checksum_of
from crail.wire.calls import Call
from crail.wire.errors import ProtocolError
from crail.wire.framing import encode
from crail.wire.stamps import ZERO_PAGE, BlockData, are_stamped, pages_around

P = ParamSpec("P")
R = TypeVar("R")

# The most that one request moves, so that a large block needs no more locked memory than this.
_PIECE = 1 << 20
# Below this, copying costs less than registering.
_IN_PLACE_FROM = 128 << 10
# The lane's own buffer. It serves small transfers, and any when no other memory can be registered.
_OWN_BYTES = 20 << 10
# After it comes a ring for the small requests in flight. A writer's holds the stamps of all its
# 1 MiB blocks in flight, or the device would stand idle while the next are hashed.
_READER_RING_BYTES, _WRITER_RING_BYTES = 8 << 10, 36 << 10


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
        self._begun: deque[Transfer] = deque()
        self._unposted: deque[Transfer] = deque()
        self._in_flight: deque[tuple[Transfer, Piece | RingSlot]] = deque()
        self._batch: list[Work] = []
        self._count = 0
        self._hang_up = channel.close
        self._grant = self._call(grants.grant)
        self._data = self._grant.address + data_offset(self._grant.capacity)
        self._ring_next = self._ring_used = 0
        self._ring_size = _WRITER_RING_BYTES if lease else _READER_RING_BYTES
        self._own = Region.allocate(channel.device, _OWN_BYTES + self._ring_size)
        self._own_is_free = self._usable = True
        if completion_thread:
            watch = completion_thread.watch(channel)
            self._hang_up = lambda: completion_thread.close(watch)

    @property
    def channel(self) -> RdmaChannel:
        return self._channel

    def bind(self, lease: int) -> None:
        self.lease, ticket = 0, new_ticket()
        if not self._or_close(self._call, grants.change_lease, lease, ticket):
            raise LeaseRefused
        self.lease, self.ticket = lease, ticket

    def begin_read(
        self, copy: Copy, offset: int, size: int, into: memoryview | None, checksum: int | None
    ) -> None:
        if checksum is not None:
            transfer = Transfer(READ, copy, offset, size, into, checksum)
        else:
            start, length = pages_around(offset, size)
            transfer = Transfer(READ, copy, start, length, into)
            if length != size:
                transfer.view, transfer.skipped = memoryview(bytearray(length)), offset - start
            transfer.add_stamps(start, length)
        self._or_close(self._begin, transfer)

    def finish_read(self, into: memoryview) -> bool:
        transfer = self._or_close(self._finish, into)
        if transfer.checksum is not None:
            return bool(transfer.is_intact)
        pages = transfer.bytes_read()[0]
        if transfer.skipped is not None:
            into[:] = pages[transfer.skipped : transfer.skipped + len(into)]
        return are_stamped(pages, transfer.stamps, transfer.copy.generation)

    def begin_write(self, copy: Copy, data: BlockData) -> None:
        size = len(data.view)
        transfer = Transfer(WRITE, copy, 0, size, data.view)
        if padding := -size % PAGE:
            start = data_offset(self._grant.capacity) + copy.spans(size, padding)[0][0]
            transfer.small.append(SmallRequest(start, padding, ZERO_PAGE[:padding]))
        transfer.add_stamps(0, size + padding, data.stamps(copy.generation))
        # A read is answered only after the writes before it, so it proves that they have landed.
        transfer.small.append(SmallRequest(transfer.small[-1].offset_in_arena, STAMP_BYTES, None))
        self._or_close(self._begin, transfer)

    def finish_write(self) -> None:
        self._or_close(self._finish, None)

    def flush(self) -> None:
        if self._batch:
            self._or_close(self._post_batch)

    def can_finish(self, into: memoryview | None) -> bool:
        """Whether the next finish would not wait. If it would, wait for `channel.descriptors`."""
        return self._or_close(self._advance, into, may_wait=False)

    def close_if_busy(self) -> None:
        """After this, `release` does not wait."""
        if self._begun:
            self.close()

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
            if isinstance(piece, Piece):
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
        return result_of(call, self._channel.receive())

    def _begin(self, transfer: Transfer) -> None:
        for start, size in transfer.spans:
            if start + size > self._grant.capacity:
                raise ProtocolError("a block lies outside its arena")
        self._begun.append(transfer)
        self._unposted.append(transfer)
        self._fill_batch()

    def _finish(self, into: memoryview | None) -> Transfer:
        self._advance(into, may_wait=True)
        transfer = self._begun[0]
        if transfer.checksum is not None and transfer.is_intact is None:
            self._check(transfer)
        self._keep_registered(self._begun.popleft(), None)
        return transfer

    def _advance(self, into: memoryview | None, may_wait: bool) -> bool:
        """Works towards the end of the oldest transfer, and says whether it is complete."""
        transfer = self._begun[0]
        if transfer.view is None and into is not None:
            transfer.view = into
            while transfer.waiting:
                self._deliver(transfer, transfer.waiting.pop())
        while True:
            if self._unposted:
                self._fill_batch()
            # While the device is ahead of the caller, requests gather into larger batches.
            if not transfer.is_complete or 2 * len(self._batch) >= self._settings.max_wr:
                self._post_batch()
            if transfer.is_complete:
                return True
            if may_wait:
                self._await_completion()
            elif self._channel.advance_now():
                self._settle_completed()
            else:
                return False

    def _check(self, first: Transfer) -> None:
        """Checks a read's checksum and, if many more have arrived, theirs at the same time."""
        complete = itertools.takewhile(lambda transfer: transfer.is_complete, self._begun)
        arrived = [t for t in complete if t.checksum is not None and t.is_intact is None]
        if not self._checksummer.is_worth_sharing(sum([transfer.size for transfer in arrived])):
            first.is_intact = checksum_of(first.bytes_read()[0]) == first.checksum
            return
        found = self._checksummer.checksums([transfer.bytes_read() for transfer in arrived])
        for transfer, checksum in zip(arrived, found, strict=True):
            transfer.is_intact = checksum == transfer.checksum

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
            if not (self._add_piece if transfer.spans else self._add_small)(transfer):
                return
            if not transfer.spans and not transfer.small:
                transfer.last = self._count
                unposted.popleft()

    def _add_piece(self, transfer: Transfer) -> bool:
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
        self._request(transfer, transfer.operation, piece.segments, self._data + start)
        return True

    def _add_small(self, transfer: Transfer) -> bool:
        """False if the ring has no room for it yet."""
        offset, size, data = transfer.small[0]
        at = self._ring_next if self._ring_used else 0
        # A request does not wrap around, so what is left at the ring's end may go unused.
        unused, at = (0, at) if at + size <= self._ring_size else (self._ring_size - at, 0)
        if self._ring_used + unused + size > self._ring_size:
            return False
        transfer.small.popleft()
        self._ring_next, self._ring_used = at + size, self._ring_used + unused + size
        own, start = self._own, _OWN_BYTES + at
        if data is not None:
            own.view[start : start + size] = data
        slot = RingSlot(start, size if data is None else 0, unused + size)
        self._in_flight.append((transfer, slot))
        operation, segment = READ if data is None else WRITE, (own.address + start, size, own.key)
        self._request(transfer, operation, [segment], self._grant.address + offset)
        return True

    def _request(
        self, transfer: Transfer, operation: int, segments: list[Segment], remote: int
    ) -> None:
        # Ask for a completion, unless a small request follows at once and will cover this one.
        flags = SIGNALED if transfer.spans or not transfer.small else 0
        self._count += 1
        work_id = ONE_SIDED | self._count
        self._batch.append((work_id, operation, flags, segments, self._grant.key, remote))

    def _post_batch(self) -> None:
        if batch := self._batch:
            self._batch = []
            work_id, operation, flags, *rest = batch[-1]
            if not flags:  # The request that would have covered it has had to wait.
                batch[-1] = work_id, operation, SIGNALED, *rest  # type: ignore[assignment]
            self._channel.pair.post_all(batch)

    def _find_memory(self, transfer: Transfer, size: int) -> Piece | None:
        view, start, memory = transfer.view, transfer.posted, self._memory
        may_use_own = view is not None and self._own_is_free
        if size > _OWN_BYTES or not may_use_own:
            if view is not None and size >= _IN_PLACE_FROM:
                address = address_of(part := view[start : start + size])
                if region := memory.register(part, address):
                    return Piece.within(region, start, size, address)
            if buffers := memory.borrow(min(-(-size // POOL_BUFFER), self._channel.segments)):
                return Piece(start, size, buffers)
            if not may_use_own or self._in_flight:
                return None
        self._own_is_free = False
        return Piece(start, min(size, _OWN_BYTES), [self._own])

    def _await_completion(self) -> None:
        self._channel.advance()
        self._settle_completed()

    def _settle_completed(self) -> None:
        channel, in_flight = self._channel, self._in_flight
        for count in range(self._count - len(in_flight) + 1, channel.completed + 1):
            transfer, piece = in_flight.popleft()
            transfer.is_complete = count == transfer.last
            if isinstance(piece, RingSlot):
                transfer.stamps += self._own.view[piece.start : piece.start + piece.bytes_to_read]
                self._ring_used -= piece.taken
            elif piece.in_place:
                self._keep_registered(transfer, piece)
            elif transfer.view is None:
                transfer.waiting.append(piece)
            else:
                self._deliver(transfer, piece)

    def _keep_registered(self, transfer: Transfer, piece: Piece | None) -> None:
        earlier, transfer.registered = transfer.registered, piece
        if earlier:
            self._free(earlier)

    def _deliver(self, transfer: Transfer, piece: Piece) -> None:
        try:
            if transfer.operation == READ and transfer.view is not None:
                piece.copy(transfer.view, READ)
        finally:
            self._free(piece)

    def _free(self, piece: Piece) -> None:
        if piece.in_place:
            self._memory.unregister(piece.in_place)
        for buffer in piece.buffers:
            if buffer is self._own:
                self._own_is_free = True
            else:
                self._memory.give_back(buffer)

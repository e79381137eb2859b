"""Sends a file's blocks to DataNodes, several at a time, and publishes them as one."""

import contextlib
import errno
import time
from collections import deque
from typing import NamedTuple

from crail.client.blocking.session import ClientSession
from crail.client.core.trouble import describe_failure
from crail.endpoints.base import Endpoint, Lane, LeaseRefused, Unavailable
from crail.net.backoff import Backoff
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.blocks import Block, checksum, unpack_block
from crail.wire.errors import path_error
from crail.wire.records import AllocationRequest, Condition, Peer, Policy, ReleasedBlocks

_BYTES_IN_FLIGHT = 16 << 20
_BLOCKS_IN_FLIGHT = 32
_MOST_SPARES = 63
_MOST_GUESSED = 31


class _Flight(NamedTuple):
    data: memoryview
    block: Block
    checksum: int = 0


class _Broken(Exception):
    def __init__(self, member: int, error: OSError | LeaseRefused) -> None:
        self.member, self.error = member, error


class Upload:
    """A block is written once, over one connection. If that fails it is sent anew, to new pages."""

    def __init__(
        self, link: ClientSession, path: str, policy: Policy | None, condition: Condition | None
    ) -> None:
        self._lease = 0
        self.block_size = link.namenode.greeting.block_size
        self._link = link
        self._path = path
        self._policy = policy
        self._condition = condition
        self._group = link.group
        self._leases = link.leases
        self._holder = object()
        self._window = max(2, min(_BLOCKS_IN_FLIGHT, _BYTES_IN_FLIGHT // self.block_size))
        self._waiting: deque[memoryview] = deque()
        self._flying: deque[_Flight] = deque()
        self._written: list[tuple[int, int]] = []
        self._spares: deque[Block] = deque()
        self._peers: dict[int, Peer] = {}
        self._lanes: dict[int, tuple[Endpoint, Lane]] = {}
        self._avoid: set[int] = set()
        # The connections, by member and ticket, that may still deliver a block in flight.
        self._tickets: set[tuple[int, int]] = set()
        self._is_ending = False
        self._progress_at = 0.0
        self._backoff: Backoff | None = None
        # Whether the lease holds no block that this object does not know of.
        self._accounted = True

    def add(self, data: memoryview) -> None:
        """Sends more bytes, which must not change until `settle`. Only the last block is short."""
        for start in range(0, len(data), self.block_size):
            self._waiting.append(data[start : start + self.block_size])
        self._pump(self._window)

    def settle(self) -> None:
        self._pump(0)

    def publish(self, rest: memoryview) -> int:
        """Sends the file's last bytes, and makes it visible."""
        self._is_ending = True
        self.add(rest)
        self.settle()
        self._give_back()
        written = tuple(self._written)
        id = self._link.ask(
            self._path,
            calls.publish,
            self._lease,
            self._path,
            written,
            self._policy,
            self._condition,
        )
        self._written.clear()
        self._let_go()
        return id

    def abandon(self, cause: BaseException | None = None) -> None:
        """Publishes nothing. The space returns now or, failing that, a little later."""
        try:
            # After a time-out, asking again would only double the wait.
            if self._lease and not isinstance(cause, TimeoutError):
                with contextlib.suppress(OSError, ValueError):
                    self._give_back(written_too=True)
        finally:
            self._let_go()

    def __del__(self) -> None:
        self._let_go()

    def _let_go(self) -> None:
        if self._lease:
            self._release_lanes()
            self._leases.release(self._holder, self._accounted, self._unused(written_too=True))
            self._lease = 0

    def _pump(self, leave_in_flight: int) -> None:
        self._progress_at = time.monotonic()
        while self._waiting or len(self._flying) > leave_in_flight:
            try:
                if self._waiting and len(self._flying) < self._window:
                    self._begin()
                else:
                    self._finish()
            except _Broken as broken:
                self._recover(broken.member, broken.error)
        if not self._flying:
            self._tickets.clear()
            self._release_lanes()

    def _begin(self) -> None:
        block = self._next_block(len(self._waiting[0]))
        data = self._waiting.popleft()
        self._flying.append(_Flight(data, block))
        for copy in block.copies:
            try:
                lane = self._lane(copy.member)
                self._tickets.add((copy.member, lane.ticket))
                lane.begin_write(copy, data)
            except (OSError, LeaseRefused) as error:
                raise _Broken(copy.member, error) from None
        if len(self._flying) == 1 and not self._waiting:
            self._flush()
        # Only now: sending has brought the bytes into the cache, and the DataNodes are at work.
        self._flying[-1] = _Flight(data, block, checksum(data))

    def _flush(self) -> None:
        """Sets the DataNodes to work, while this thread sums a block or waits for one of them."""
        for member, (_, lane) in self._lanes.items():
            try:
                lane.flush()
            except OSError as error:
                raise _Broken(member, error) from None

    def _finish(self) -> None:
        if len(self._lanes) > 1:
            self._flush()
        flight = self._flying[0]
        for copy in flight.block.copies:
            endpoint, lane = self._lanes[copy.member]
            try:
                lane.finish_write()
            except (OSError, LeaseRefused) as error:
                raise _Broken(copy.member, error) from None
            self._group.moved[endpoint.transport] += len(flight.data)
        self._written.append((flight.block.key, flight.checksum))
        self._flying.popleft()
        self._progress_at, self._backoff = time.monotonic(), None

    def _recover(self, member: int, error: OSError | LeaseRefused) -> None:
        peer = self._peers[member]
        if isinstance(error, Unavailable) and member in self._avoid:
            raise path_error(errno.ENOTSUP, self._path, error.strerror)
        if isinstance(error, OSError):
            # One broken connection is no reason to shun a member: it may just have been idle.
            if isinstance(error, Unavailable | TimeoutError) or self._group.failed_lately(peer):
                self._avoid.add(member)
            self._group.failed(peer, self._lanes[member][0] if member in self._lanes else None)
        unconfirmed = [flight.data for flight in self._flying]
        self._give_back()
        self._waiting.extendleft(reversed(unconfirmed))
        self._backoff = self._backoff or Backoff(self._link.settings.timeout, self._progress_at)
        if not self._backoff.pause():
            raise self._link.gave_up(self._path, describe_failure(peer, error))

    def _unused(self, written_too: bool) -> ReleasedBlocks:
        """The spares and all that is in flight, with the connections that must be cut for that."""
        keys = [flight.block.key for flight in self._flying] + [block.key for block in self._spares]
        if written_too:
            keys += (key for key, _ in self._written)
        return ReleasedBlocks(tuple(keys), tuple(self._tickets))

    def _give_back(self, written_too: bool = False) -> None:
        self._release_lanes()
        returned = self._unused(written_too)
        if returned.keys:
            self._link.ask(self._path, calls.give_back, self._lease, returned)
        self._flying.clear()
        self._spares.clear()
        self._tickets.clear()
        if written_too:
            self._written.clear()

    def _next_block(self, size: int) -> Block:
        if self._spares and size == self.block_size:
            return self._spares.popleft()
        if self._spares:
            keys = tuple(block.key for block in self._spares)
            self._link.ask(self._path, calls.give_back, self._lease, ReleasedBlocks(keys))
            self._spares.clear()
        try:
            self._allocate(size)
        except OSError as error:
            # A lease that lapsed before anything was written under it costs nothing.
            if error.errno != errno.ESTALE or self._written or self._flying:
                raise
            self._leases.release(self._holder, clean=False)
            self._lease = 0
            self._release_lanes()
            self._allocate(size)
        return self._spares.popleft()

    def _allocate(self, size: int) -> None:
        link, path = self._link, self._path
        if not self._lease:
            self._lease = self._leases.current()
            if not self._lease:
                self._lease, seconds = link.ask(path, calls.open_lease)
                self._leases.opened(self._lease, seconds)
            self._leases.hold(self._holder, self._lease, link.namenode)
        # Asks for the blocks that are known to follow and, in a stream, for some that may.
        guess = min((len(self._written) + len(self._flying)) // 2, _MOST_GUESSED)
        spare = max(len(self._waiting) - 1, 0 if self._is_ending else guess)
        want = AllocationRequest(
            size=size,
            spare=min(spare, _MOST_SPARES) if size == self.block_size else 0,
            append=self._condition is not None and self._condition.append,
            location=link.settings.location,
            avoid=tuple(self._avoid)[: limits.BATCH],
        )
        accounted, self._accounted = self._accounted, False
        try:
            page = link.ask(path, calls.allocate, self._lease, path, self._policy, want)
        except OSError as error:
            self._accounted = accounted and not isinstance(error, TimeoutError)
            raise
        self._spares += map(unpack_block, page.blocks)
        self._peers.update({peer.number: peer for peer in page.peers})
        self._accounted = accounted

    def _lane(self, member: int) -> Lane:
        if member not in self._lanes:
            peer = self._peers[member]
            endpoint = self._group.endpoint(peer)
            try:
                self._lanes[member] = endpoint, endpoint.lane(self._lease)
            except OSError:
                self._group.failed(peer, endpoint)
                raise
        return self._lanes[member][1]

    def _release_lanes(self) -> None:
        lanes, self._lanes = self._lanes, {}
        for _, lane in lanes.values():
            lane.release()

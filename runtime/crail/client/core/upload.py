"""Sends a file's blocks to DataNodes, several at a time, and publishes them as one.

A block is written once, over one connection for each copy. If a connection fails, its bytes may
still arrive later, so the same pages are never tried again. All unconfirmed blocks are given back,
with the tickets of the connections that the NameNode must have cut, and are sent anew to new pages.
"""

import errno
import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple, TypeVar

from crail.client.core.driver import Backoff, Driver
from crail.client.core.failures import describe_failure, timed_out
from crail.client.core.requests import Publisher, ask
from crail.endpoints.base import LeaseRefused, Unavailable
from crail.endpoints.copies import OpenLane
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.blocks import Block, PlacedBlock, WrittenBlock, pack_placed, unpack_block
from crail.wire.errors import path_error
from crail.wire.records import (
    Allocation,
    AllocationRequest,
    Condition,
    Peer,
    Policy,
    ReleasedBlocks,
)
from crail.wire.signals import ignoring, raise_if_from_handler, raised_by_handler
from crail.wire.stamps import BlockData

R = TypeVar("R")

_BYTES_IN_FLIGHT = 16 << 20
_BLOCKS_IN_FLIGHT = 32
# Spares are blocks that are allocated before their turn, to save calls.
_MOST_SPARES = 63
_MOST_GUESSED_SPARES = 31


class _BlockWrite(NamedTuple):
    data: BlockData
    block: Block


class _MemberFailed(Exception):
    def __init__(self, member: int, error: OSError | LeaseRefused) -> None:
        self.member, self.error = member, error


class Upload:
    """For one caller at a time. Dropping it unpublished gives its blocks back."""

    lease = 0
    # It is set first, since an interrupt can come between getting a lease and noting it.
    _has_asked_for_lease = False

    def __init__(
        self,
        driver: Driver,
        block_size: int,
        path: str,
        policy: Policy | None,
        condition: Condition | None,
    ) -> None:
        self.block_size = block_size
        self._driver = driver
        self.path = path
        self.policy = policy
        self.condition = condition
        self._datanodes = driver.datanodes
        self._leases = driver.leases
        self._permits = driver.permits.write_behind
        # Stands for this upload in `_leases` and `_permits`, which must not keep it alive.
        self._holder = object()
        self._window = max(2, min(_BLOCKS_IN_FLIGHT, _BYTES_IN_FLIGHT // block_size))
        self._unsent: deque[memoryview] = deque()
        self._in_flight: deque[_BlockWrite] = deque()
        # The key and checksum of each confirmed block, in the file's order.
        self._written: list[WrittenBlock] = []
        # The keys of confirmed blocks whose places in the file the caller keeps track of.
        self._taken: set[int] = set()
        self._spares: deque[Block] = deque()
        self._peers: dict[int, Peer] = {}
        # What DataNodes call the lease of the latest blocks. It changes when the NameNode restarts.
        self._alias = 0
        self._needs_sync = True
        self._lanes: dict[int, OpenLane] = {}
        self._avoid: set[int] = set()
        # The connections, by member and ticket, that may still deliver a block in flight.
        self._tickets: set[tuple[int, int]] = set()
        self._has_all_data = False
        self._progress_at = 0.0
        self._backoff: Backoff | None = None
        # False once an allocation has gone unanswered: the lease may hold blocks that we never saw.
        self._knows_all_blocks = True

    async def add(self, data: memoryview, most_in_flight: int = _BLOCKS_IN_FLIGHT) -> None:
        """Sends more bytes, which must not change until they are confirmed.

        Only the file's last block may be short.
        """
        self._queue(data)
        # Blocks in flight hold connections, so only a few of a client's files may leave any.
        may_leave = self._permits.take(self._holder, self._driver.now())
        await self._send(leave_in_flight=min(self._window, most_in_flight) if may_leave else 0)

    async def wait_until_confirmed(self) -> None:
        await self._send(leave_in_flight=0)

    async def take_written(self) -> list[WrittenBlock]:
        """Waits for the blocks that were added, and leaves it to the caller to place them."""
        await self.wait_until_confirmed()
        return self.take_confirmed()

    def take_confirmed(self) -> list[WrittenBlock]:
        """The same without waiting, for those that are confirmed so far."""
        self._taken.update(key for key, _ in self._written)
        written, self._written = self._written, []
        return written

    async def send_blocks(self, blocks: list[memoryview]) -> list[WrittenBlock]:
        """Sends blocks of any sizes, for the caller to place."""
        self._unsent += blocks
        return await self.take_written()

    async def drop(self, keys: list[int]) -> None:
        """Gives back blocks that the caller has taken, and no longer needs."""
        for dropped in ReleasedBlocks(tuple(keys)).pages():
            await ask(self._driver, self.path, calls.give_back, self.lease, dropped)
            self._taken.difference_update(dropped.keys)

    async def publish(self, rest: memoryview) -> int:
        """Sends the file's last bytes and makes it visible."""

        def publish(written: list[WrittenBlock]) -> Awaitable[int]:
            if len(written) > limits.PAGE_OF_BLOCKS:
                full = self.block_size
                size = full * len(written) - (-len(rest) % full)
                starts = zip(range(0, size, full), written, strict=True)
                placed = (PlacedBlock(at, min(full, size - at), *block) for at, block in starts)
                return self.publish_in_pages(placed, size)
            arguments = self.lease, self.path, tuple(written), self.policy, self.condition
            return ask(self._driver, self.path, calls.publish, *arguments)

        return await self.commit(rest, publish)

    async def publish_in_pages(
        self, placed: Iterator[PlacedBlock], size: int, rewrites: int = 0, publish: Publisher = ask
    ) -> int:
        """A call for `commit`, for more blocks than the NameNode takes at once."""
        driver, path, draft = self._driver, self.path, 0
        while page := pack_placed(itertools.islice(placed, limits.PAGE_OF_BLOCKS)):
            draft = await ask(driver, path, calls.stage, self.lease, path, draft, page, rewrites)
        arguments = self.lease, path, draft, size, self.policy, self.condition
        return await publish(driver, path, calls.publish_draft, *arguments)

    async def commit(
        self, rest: memoryview, call: Callable[[list[WrittenBlock]], Awaitable[R]]
    ) -> R:
        """Sends the last bytes, and has `call` put all the blocks to use. A failure abandons it."""
        try:
            self._has_all_data = True
            self._queue(rest)
            await self.wait_until_confirmed()
            await self._give_back()
            result = await call(self._written)
            self._written.clear()
            self._taken.clear()
        except BaseException as error:
            await self.abandon(error)
            raise
        self._release_lease()
        return result

    async def abandon(self, cause: BaseException | None = None) -> None:
        """Publishes nothing. The space returns now or, failing that, a little later."""
        # After a time-out, asking again would only double the wait. After an interrupt, the program
        # wants to end now.
        may_wait = isinstance(cause, Exception | None) and not isinstance(cause, TimeoutError)
        is_failure = isinstance(cause, OSError) and not raised_by_handler(cause)
        # An interrupt may have come while a block was on its way from one list to the next.
        self._knows_all_blocks &= cause is None or is_failure
        try:
            if self.lease and may_wait:
                with ignoring(OSError, ValueError):
                    await self._give_back(written_too=True)
        finally:
            self._release_lease()

    def __del__(self) -> None:
        self._release_lease()

    def _release_lease(self) -> None:
        if self._has_asked_for_lease:
            self._release_lanes()
            self._permits.give_back(self._holder)
            unused = self._unused(written_too=True)
            self._leases.release(self._holder, self._knows_all_blocks, unused)
            self.lease, self._has_asked_for_lease = 0, False

    def _queue(self, data: memoryview) -> None:
        for start in range(0, len(data), self.block_size):
            self._unsent.append(data[start : start + self.block_size])

    async def _send(self, leave_in_flight: int) -> None:
        self._progress_at = self._driver.now()
        while self._unsent or len(self._in_flight) > leave_in_flight:
            try:
                if self._unsent and len(self._in_flight) < self._window:
                    await self._begin_block()
                else:
                    await self._finish_block()
            except _MemberFailed as failure:
                await self._recover(failure.member, failure.error)
        if not self._in_flight:
            self._release_lanes()
            self._tickets.clear()
            self._permits.give_back(self._holder)

    async def _begin_block(self) -> None:
        block = await self._next_block(len(self._unsent[0]))
        data = BlockData(self._unsent.popleft(), self._needs_sync)
        self._in_flight.append(_BlockWrite(data, block))
        # A stream is quickest if the checksum brings each block into the cache before it is sent.
        # A lone block is quickest if the checksum is taken while the DataNodes are at work.
        if not (is_alone := len(self._in_flight) == 1 and not self._unsent):
            data.checksum()
        for copy in block.copies:
            try:
                lane = self._lanes.get(copy.member) or await self._open_lane(copy.member)
                await lane.begin_write(copy, data)
            except (OSError, LeaseRefused) as error:
                raise_if_from_handler(error)
                raise _MemberFailed(copy.member, error) from None
        if is_alone:
            await self._flush()
            data.checksum()

    async def _flush(self) -> None:
        """Sets all DataNodes to work, before a wait for one of them."""
        for member, lane in self._lanes.items():
            try:
                await lane.flush()
            except OSError as error:
                raise_if_from_handler(error)
                raise _MemberFailed(member, error) from None

    async def _finish_block(self) -> None:
        if len(self._lanes) > 1:
            await self._flush()
        write = self._in_flight[0]
        for copy in write.block.copies:
            try:
                await self._lanes[copy.member].finish_write(len(write.data.view))
            except (OSError, LeaseRefused) as error:
                raise_if_from_handler(error)
                raise _MemberFailed(copy.member, error) from None
        self._written.append((write.block.key, write.data.checksum()))
        self._in_flight.popleft()
        self._progress_at, self._backoff = self._driver.now(), None

    async def _recover(self, member: int, error: OSError | LeaseRefused) -> None:
        driver, peer = self._driver, self._peers[member]
        if isinstance(error, Unavailable) and member in self._avoid:
            raise path_error(errno.ENOTSUP, self.path, error.strerror)
        if isinstance(error, OSError):
            # One broken connection is no reason to avoid a member: it may just have been idle.
            if isinstance(error, Unavailable | TimeoutError) or self._datanodes.failed_lately(peer):
                self._avoid.add(member)
            if member in self._lanes:
                self._lanes[member].fail()
            else:
                self._datanodes.failed(peer)
        unconfirmed = [write.data.view for write in self._in_flight]
        await self._give_back()
        self._unsent.extendleft(reversed(unconfirmed))
        self._backoff = self._backoff or driver.backoff(driver.timeout, self._progress_at)
        if not await driver.pause(self._backoff):
            raise timed_out(self.path, driver.timeout, describe_failure(peer, error))

    def _unused(self, written_too: bool) -> ReleasedBlocks:
        """The spares and all that is in flight, with the connections that must be cut for that."""
        keys = [write.block.key for write in self._in_flight]
        keys += (block.key for block in self._spares)
        if written_too:
            keys += (key for key, _ in self._written)
            keys += self._taken
        return ReleasedBlocks(tuple(keys), tuple(self._tickets))

    async def _give_back(self, written_too: bool = False) -> None:
        self._release_lanes()
        unused = self._unused(written_too)
        for page in unused.pages():
            await ask(self._driver, self.path, calls.give_back, self.lease, page)
        self._in_flight.clear()
        self._spares.clear()
        self._tickets.clear()
        if written_too:
            self._written.clear()
            self._taken.clear()

    async def _next_block(self, size: int) -> Block:
        if self._spares and size == self.block_size:
            return self._spares.popleft()
        if self._spares:
            # This block is short, and usually the last, so the full-sized spares are of no use.
            spares = ReleasedBlocks(tuple(block.key for block in self._spares))
            await ask(self._driver, self.path, calls.give_back, self.lease, spares)
            self._spares.clear()
        try:
            await self._allocate(size)
        except OSError as error:
            # A lease that lapsed before anything was written under it can simply be replaced.
            if error.errno != errno.ESTALE or self._written or self._taken or self._in_flight:
                raise
            if await self._has_lost_its_race():
                raise
            self._leases.release(self._holder, reusable=False)
            self.lease = 0
            self._release_lanes()
            await self._allocate(size)
        return self._spares.popleft()

    async def _has_lost_its_race(self) -> bool:
        """The other cause of ESTALE, for which a good lease must not be thrown away."""
        if self.condition is None or not self.condition.replaces:
            return False
        (stat,) = await ask(self._driver, self.path, calls.stat_many, (self.path,))
        return stat is None or stat.id != self.condition.replaces

    async def _allocate(self, size: int) -> None:
        driver, path = self._driver, self.path
        if not self.lease:
            self._has_asked_for_lease = True
            self.lease = await self._leases.acquire(driver, self._holder, path)
        knew_all_blocks, self._knows_all_blocks = self._knows_all_blocks, False
        try:
            self._alias, page, self._needs_sync = await self._ask_for_blocks(size)
        except OSError as error:
            self._knows_all_blocks = knew_all_blocks and not isinstance(error, TimeoutError)
            raise
        self._spares += map(unpack_block, page.blocks)
        self._peers.update({peer.number: peer for peer in page.peers})
        self._knows_all_blocks = knew_all_blocks

    async def _ask_for_blocks(self, size: int) -> Allocation:
        driver, path = self._driver, self.path
        # Ask too for the blocks that are known to follow. If more data may come, guess from how
        # much has come so far.
        so_far = len(self._taken) + len(self._written) + len(self._in_flight)
        guess = min(so_far // 2, _MOST_GUESSED_SPARES)
        spare = max(len(self._unsent) - 1, 0 if self._has_all_data else guess)
        request = AllocationRequest(
            size=size,
            spare=min(spare, _MOST_SPARES) if size == self.block_size else 0,
            append=self.condition is not None and self.condition.append,
            location=driver.location,
            avoid=tuple(self._avoid)[: limits.BATCH],
            replaces=self.condition.replaces if self.condition else None,
        )
        return await ask(driver, path, calls.allocate, self.lease, path, self.policy, request)

    async def _open_lane(self, member: int) -> OpenLane:
        asked_at = self._driver.now()
        lane = await self._datanodes.open_write_lane(self._peers[member], self._alias)
        self._lanes[member] = lane
        # Waiting for a turn behind other transfers is no lack of progress.
        self._progress_at += self._driver.now() - asked_at
        return lane

    def _release_lanes(self) -> None:
        self._tickets |= {(at, ticket) for at, it in self._lanes.items() if (ticket := it.ticket)}
        lanes, self._lanes = self._lanes, {}
        for lane in lanes.values():
            lane.release()

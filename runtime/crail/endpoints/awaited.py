"""Lets an event loop run the coroutines that decide on transfers.

It uses the same endpoints, pools and lanes as a thread does, but awaits their descriptors where a
thread would block. Only a new connection, or a new lease for one, is left to a thread.
"""

import asyncio
import contextlib
import errno
import select
import threading
import typing
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from crail.endpoints.base import Endpoint, Lane
from crail.endpoints.blocking import BlockingDataNodes
from crail.endpoints.copies import Miss
from crail.endpoints.group import EndpointGroup
from crail.endpoints.held import HeldLane
from crail.endpoints.pool import PooledEndpoint
from crail.endpoints.shm import MappedEndpoint
from crail.endpoints.tcp import SocketLane
from crail.net.awaited import AwaitedStream, TimeSlice, in_thread, until_ready
from crail.rpc.pool import MOST_IN_USE
from crail.wire.blocks import Copy
from crail.wire.records import Peer
from crail.wire.stamps import BlockData

if typing.TYPE_CHECKING:
    from crail.endpoints.rdma.lane import RdmaLane

R = TypeVar("R")

_LOOK_SECONDS = 0.005


class Turn:
    """A task's right to one connection."""

    def __init__(self, loop: asyncio.AbstractEventLoop, give_back: Callable[[], None]) -> None:
        self._loop, self._give_back = loop, [give_back]

    def end(self) -> None:
        """Any thread may call this, and a second call does nothing."""
        with contextlib.suppress(IndexError, RuntimeError):  # The loop may have been closed.
            if asyncio._get_running_loop() is self._loop:
                self._give_back.pop()()
            else:
                self._loop.call_soon_threadsafe(self._give_back.pop())

    __del__ = end

    async def in_thread(self, work: Callable[..., R], *arguments: Any) -> R:
        """If this is cancelled, the thread takes the turn over, so that threads cannot pile up."""
        working = in_thread(work, *arguments)
        try:
            return await asyncio.shield(working)
        except asyncio.CancelledError:
            give_back = self._give_back.pop()
            working.add_done_callback(lambda _: (working.exception(), give_back()))
            raise


class Turns:
    """Has tasks take turns on each DataNode's connections, by the rules of `rpc.pool`."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._free = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(MOST_IN_USE))
        self._held_by_task = Counter[int]()
        self._time_outs = Counter[str]()

    async def take(self, member: str) -> Turn:
        task, free = id(asyncio.current_task()), self._free[member]
        time_outs = self._time_outs[member]
        # A task that has a connection does not wait for another, so no two wait for each other.
        if is_counted := not (free.locked() and task in self._held_by_task):
            await free.acquire()
            if self._time_outs[member] != time_outs:
                free.release()
                raise ConnectionAbortedError(errno.ECONNABORTED, "no answer in time")
        self._held_by_task[task] += 1

        def give_back() -> None:
            self._held_by_task[task] -= 1
            if not self._held_by_task[task]:
                del self._held_by_task[task]
            if is_counted:
                free.release()

        return Turn(self._loop, give_back)

    def timed_out(self, member: str) -> None:
        """Turns away those who wait. Each would sit through a time-out of its own, in turn."""
        self._time_outs[member] += 1


class AwaitedDataNodes(BlockingDataNodes):
    """`DataNodes` for one event loop."""

    def __init__(self, group: EndpointGroup, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(group)
        self.time_slice = TimeSlice(loop)
        self.turns = Turns(loop)

    async def read(
        self, peer: Peer, copy: Copy, offset: int, into: memoryview, checksum: int | None
    ) -> Miss | None:
        await self.time_slice.wait_if_spent()
        while True:
            try:
                lane = await self.open_read_lane(peer)
            except OSError as error:
                self.failed(peer)
                return Miss(copy, peer, error)
            if lane is None:
                return self.read_now(peer, copy, offset, into, checksum)
            try:
                await lane.begin_read(copy, offset, len(into), into, checksum)
                return None if await lane.finish_read(into) else Miss(copy, peer, None)
            except OSError as error:
                lane.fail()
                if not lane.was_stale:
                    return Miss(copy, peer, error)
            finally:
                lane.release()

    def read_mapped(
        self, peer: Peer, copy: Copy, offset: int, size: int, checksum: int | None
    ) -> bytes | None:
        if self.time_slice.is_spent():
            return None
        return super().read_mapped(peer, copy, offset, size, checksum)

    async def open_read_lane(self, peer: Peer) -> "AwaitedLane | None":
        if isinstance(self.group.known_endpoint(peer), MappedEndpoint):
            return None
        lane = AwaitedLane(self, peer, 0)
        return lane if await lane.open() else None

    async def open_write_lane(self, peer: Peer, lease: int) -> "AwaitedLane":
        lane = AwaitedLane(self, peer, lease)
        await lane.open()
        return lane


class _AwaitedLock:
    """The thread that sets a lane aside may have its lock, and be waiting for the DataNode."""

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock

    async def __aenter__(self) -> None:
        while not self._lock.acquire(blocking=False):
            await asyncio.sleep(_LOOK_SECONDS)

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


class AwaitedLane(HeldLane):
    """An `OpenLane` that suspends. If its file goes idle, a thread sets it aside as any other."""

    _turn: Turn | None = None

    def __init__(self, datanodes: AwaitedDataNodes, peer: Peer, lease: int) -> None:
        self._turns, self._time_slice = datanodes.turns, datanodes.time_slice
        super().__init__(datanodes.group, peer, lease)
        self._awaited_lock = _AwaitedLock(self._lock)

    async def open(self) -> bool:
        """False if it is for reading, and the member's arena turns out to be mapped."""
        group, peer, lease = self._group, self._peer, self._lease
        self._may_be_stale = False
        turn = await self._turns.take(peer.id)
        endpoint = group.known_endpoint(peer)
        try:
            endpoint = endpoint or await turn.in_thread(group.endpoint, peer)
            if isinstance(endpoint, MappedEndpoint) and not lease:
                return False
            pool = _pool_of(endpoint)
            lane = pool.idle_lane(lease) or await turn.in_thread(pool.lane, lease, True)
            self._turn = turn
        except OSError as error:
            if endpoint is not None:
                group.failed(peer, endpoint)
            self._note(error)
            raise
        finally:
            if self._turn is not turn:
                turn.end()
        self._adopt(endpoint, lane)
        return True

    async def begin_read(
        self, copy: Copy, offset: int, size: int, into: memoryview | None, checksum: int | None
    ) -> None:
        async with self._awaited_lock:
            await super().begin_read(copy, offset, size, into, checksum)

    async def finish_read(self, into: memoryview) -> bool:
        async with self._awaited_lock:
            is_good = await self._attempt(self._finish_read, into)
            self._count(len(into) if is_good else 0)
        return is_good

    async def begin_write(self, copy: Copy, data: BlockData) -> None:
        async with self._awaited_lock:
            if self._was_set_aside:
                await self.open()
            await self._attempt(self._begin_write, copy, data)

    async def finish_write(self, size: int) -> None:
        async with self._awaited_lock:
            if not self._confirmed:
                await self._attempt(self._finish_write)
                self._note_confirmation()
            await super().finish_write(size)

    async def flush(self) -> None:
        async with self._awaited_lock:
            await super().flush()

    def _open(self) -> None:
        """The constructor cannot wait, so it leaves this to `open`."""

    def _let_go(self) -> None:
        if self._lane is not None and not isinstance(self._lane, SocketLane):
            _over_rdma(self._lane).close_if_busy()
        super()._let_go()
        if self._turn is not None:
            self._turn.end()

    async def _attempt(self, step: Callable[..., Awaitable[R]], *arguments: Any) -> R:
        lane = self._in_use()
        try:
            return await step(lane, *arguments)
        except OSError as error:
            self._note(error)
            raise

    def _note(self, error: OSError) -> None:
        # A copy has no traceback, which would keep this object alive.
        self._error = OSError(*error.args)
        if isinstance(error, TimeoutError):
            self._turns.timed_out(self._peer.id)

    async def _finish_read(self, lane: Lane, into: memoryview) -> bool:
        if isinstance(lane, SocketLane):
            parts = lane.room_for_reply(into)
            await AwaitedStream(lane.stream).read_parts(parts, self._time_slice)
            return lane.check_reply(into, parts)
        await self._until_complete(_over_rdma(lane), into)
        return lane.finish_read(into)

    async def _begin_write(self, lane: Lane, copy: Copy, data: BlockData) -> None:
        self._unconfirmed += 1
        if isinstance(lane, SocketLane):
            parts = lane.write_request(copy, data), data.view
            await AwaitedStream(lane.stream).write_parts(parts, self._time_slice)
        else:
            await self._time_slice.wait_if_spent()
            lane.begin_write(copy, data)

    async def _finish_write(self, lane: Lane) -> None:
        if isinstance(lane, SocketLane):
            await AwaitedStream(lane.stream).read_parts((lane.answer,), self._time_slice)
            lane.check_confirmation()
        else:
            await self._until_complete(_over_rdma(lane), None)
            lane.finish_write()

    async def _until_complete(self, lane: "RdmaLane", into: memoryview | None) -> None:
        await self._time_slice.wait_if_spent()
        while not lane.can_finish(into):
            await until_ready(lane.channel.descriptors, select.POLLIN, lane.channel.timeout)


def _pool_of(endpoint: Endpoint) -> "PooledEndpoint[Any]":
    pool = endpoint.writes if isinstance(endpoint, MappedEndpoint) else endpoint
    return typing.cast("PooledEndpoint[Any]", pool)


def _over_rdma(lane: Lane) -> "RdmaLane":
    """Its module is imported only where RDMA is used."""
    return typing.cast("RdmaLane", lane)

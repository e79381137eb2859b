"""A lane as an operation holds it, which for an open file may be across many calls.

A file that goes idle must not keep a connection from others. So the sweeper sets its lane aside.
Reads that were sent ahead are given up. Writes are seen through, and their confirmations kept for
the owner, whose next write takes a connection anew.
"""

import contextlib
import errno
import threading
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from crail.endpoints.base import Endpoint, Lane
from crail.endpoints.copies import IDLE_READ_SECONDS, IDLE_WRITE_SECONDS
from crail.endpoints.group import EndpointGroup
from crail.net import sweeper
from crail.wire.blocks import Copy
from crail.wire.records import Peer
from crail.wire.stamps import BlockData

R = TypeVar("R")
Arguments = TypeVarTuple("Arguments")


class HeldLane:
    """An `OpenLane` that blocks. It writes if it has a `lease`, and else reads."""

    def __init__(self, group: EndpointGroup, peer: Peer, lease: int) -> None:
        self.ticket = 0
        self.is_released = False
        self._group, self._peer, self._lease = group, peer, lease
        self._endpoint: Endpoint | None = None
        self._lane: Lane | None = None
        # Keeps the owner and the thread that sets the lane aside apart.
        self._lock = threading.RLock()
        self._idle_sweeps = 0
        # The writes that the lane has yet to finish, and those that it finished for the owner.
        self._unconfirmed = self._confirmed = 0
        self._error: OSError | None = None
        self._open()

    async def begin_read(
        self, copy: Copy, offset: int, size: int, into: memoryview | None, checksum: int | None
    ) -> None:
        with self._lock:
            self._try(self._in_use().begin_read, copy, offset, size, into, checksum)

    async def finish_read(self, into: memoryview) -> bool:
        with self._lock:
            is_good = self._try(self._in_use().finish_read, into)
            self._count(len(into) if is_good else 0)
        return is_good

    async def begin_write(self, copy: Copy, data: BlockData) -> None:
        with self._lock:
            if self._was_set_aside:
                self._try(self._open)
            lane = self._in_use()
            self._unconfirmed += 1
            self._try(lane.begin_write, copy, data)

    async def finish_write(self, size: int) -> None:
        with self._lock:
            if not self._confirmed:
                self._try(self._in_use().finish_write)
                self._note_confirmation()
            self._confirmed -= 1
            self._count(size)

    async def flush(self) -> None:
        with self._lock:
            if self._lane is not None:
                self._try(self._in_use().flush)

    def release(self) -> None:
        self.is_released = True
        # If the lock is taken, the lane is being set aside, which releases it too. That may take
        # long for writes. Reads are waited for, since they may be filling the caller's buffer.
        if self._lock.acquire(timeout=0 if self._lease else IDLE_READ_SECONDS):
            try:
                self._let_go()
            finally:
                self._lock.release()

    def fail(self) -> None:
        endpoint = self._endpoint
        self.release()
        if self._error and not self.was_stale:
            self._group.failed(self._peer, endpoint)

    @property
    def was_stale(self) -> bool:
        """Whether its failure may only mean that a crowded DataNode closed an idle connection."""
        return self._may_be_stale and isinstance(self._error, ConnectionError)

    def sweep(self) -> bool:
        self._idle_sweeps += 1  # There is one a second.
        if self._idle_sweeps >= (IDLE_WRITE_SECONDS if self._lease else IDLE_READ_SECONDS):
            sweeper.start_thread(self._set_aside)  # It may have to wait for the DataNode.
        return self._lane is not None

    def _open(self) -> None:
        self._may_be_stale = False
        endpoint = self._group.endpoint(self._peer)
        try:
            lane = endpoint.lane(self._lease)
        except OSError:
            self._group.failed(self._peer, endpoint)
            raise
        self._adopt(endpoint, lane)

    def _adopt(self, endpoint: Endpoint, lane: Lane) -> None:
        self._transport, self._may_be_stale = endpoint.transport, lane.was_idle
        self._endpoint, self._lane, self.ticket = endpoint, lane, lane.ticket
        sweeper.watch(self)

    @property
    def _was_set_aside(self) -> bool:
        return self._lane is None and self._error is None and not self.is_released

    def _note_confirmation(self) -> None:
        self._unconfirmed -= 1
        self._confirmed += 1

    def _in_use(self) -> Lane:
        self._idle_sweeps = 0
        if self._error is not None:
            raise OSError(*self._error.args)
        if self._lane is None:
            raise ConnectionAbortedError(errno.ECONNABORTED, "the connection was idle for too long")
        return self._lane

    def _try(self, step: Callable[[*Arguments], R], *arguments: *Arguments) -> R:
        try:
            return step(*arguments)
        except OSError as error:
            # A copy has no traceback, which would keep this object alive.
            self._error = OSError(*error.args)
            raise

    def _count(self, size: int) -> None:
        self._may_be_stale = False
        self._idle_sweeps = 0
        self._group.moved[self._transport] += size

    def _set_aside(self) -> None:
        if not self._lock.acquire(blocking=False):
            return  # Its owner is waiting on it.
        try:
            with contextlib.suppress(OSError):
                while self._lane and self._unconfirmed and not self._error:
                    self._try(self._lane.finish_write)
                    self._note_confirmation()
            if not self._unconfirmed:
                self.ticket = 0
        finally:
            self._let_go()
            self.is_released |= not self._lease
            self._lock.release()

    def _let_go(self) -> None:
        lane, self._lane, self._endpoint = self._lane, None, None
        if lane is not None:
            lane.release()

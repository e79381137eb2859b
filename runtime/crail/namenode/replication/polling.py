"""A member's dealings with its arbiter. They are made one at a time, so each is the latest news."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable

from crail.namenode.replication.arbiter import Arbiter
from crail.namenode.replication.clock import now
from crail.namenode.replication.protocol import Failover, Role, Swap
from crail.net.awaited import in_thread
from crail.wire.errors import describe
from crail.wire.leadership import Record

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
_READ_SECONDS, _LEADERLESS_READ_SECONDS = 1.0, 0.2
_RETRY_SECONDS = 0.25
_ANNOUNCE_SECONDS = 10.0


class Signal:
    """Cuts a task's pause short."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()
        self._event.clear()


class ArbiterPoller:
    def __init__(
        self,
        arbiter: Arbiter,
        failover: Failover,
        remember: Callable[[], Awaitable[None]],
        on_change: Callable[[], None],
    ) -> None:
        # Why the last request failed, if it did.
        self.error = ""
        self._cannot_swap = False
        self._arbiter = arbiter
        self._failover = failover
        self._remember = remember
        self._on_change = on_change
        self._read_at = -math.inf
        self._wake = Signal()

    def read_soon(self) -> None:
        self._read_at = -math.inf
        self._wake.set()

    async def run(self) -> None:
        failover = self._failover
        while True:
            is_calm = failover.role is Role.LEADER or failover.is_following
            if now() - self._read_at >= (_READ_SECONDS if is_calm else _LEADERLESS_READ_SECONDS):
                await self._read()
            elif swap := failover.propose(now(), time.time()):
                await self._swap(swap)
            else:
                await self._wake.wait(_TICK_SECONDS)

    async def keep_announcing(self, may_serve: Callable[[], bool]) -> None:
        """The repeats also undo an announcement that an earlier leader made too late."""
        last_error = ""
        while True:
            pause = _RETRY_SECONDS
            try:
                if may_serve():
                    await in_thread(self._arbiter.announce, self._failover.me.name)
                    pause, last_error = _ANNOUNCE_SECONDS, ""
            except OSError as error:
                if describe(error) != last_error:
                    log.warning("cannot send clients here: %s", last_error := describe(error))
            await asyncio.sleep(pause)

    async def _read(self) -> None:
        self._read_at = now()
        try:
            text, version = await in_thread(self._arbiter.read)
            found = None if text is None else Record.from_json(text)
        except (OSError, ValueError) as error:
            await self._failed(error)
        else:
            await self._observe(version, found)

    async def _swap(self, swap: Swap) -> None:
        await self._remember()
        try:
            text = swap.record.to_json()
            version = await in_thread(self._arbiter.swap, swap.version, text)
        except OSError as error:
            await self._failed(error, is_swap=True)
            return
        if version is None:
            self._read_at = -math.inf
            await asyncio.sleep(_TICK_SECONDS)
        else:
            await self._observe(version, swap.record)

    async def _observe(self, version: str, found: Record | None) -> None:
        failover = self._failover
        before = failover.found
        # A read says nothing of an arbiter that refuses only to be written.
        if self.error and (found != before or not self._cannot_swap):
            log.info("the arbiter answers again")
            self.error = ""
        failover.observe(version, found, now())
        self._on_change()
        if found and found == failover.record and _outline(found) != (before and _outline(before)):
            names = ", ".join(found.member(id).name for id in found.in_sync)
            leader = found.member(found.leader).name
            log.info("in epoch %d, %s leads; in sync: %s", found.epoch, leader, names)
        await self._remember()

    async def _failed(self, error: Exception, is_swap: bool = False) -> None:
        if describe(error) != self.error:
            log.warning("cannot use the arbiter: %s", describe(error))
        self.error, self._cannot_swap = describe(error), is_swap
        await asyncio.sleep(_RETRY_SECONDS)
        # Nothing more is proposed until a read has worked.
        self._read_at = -math.inf


def _outline(record: Record) -> tuple[int, set[str]]:
    return record.epoch, set(record.in_sync)

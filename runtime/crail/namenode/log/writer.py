"""The leader's end of the journal: it appends entries, and syncs them in groups.

An entry is *written* when the kernel has it, so that it outlasts this process. It is *committed*
when it would outlast a power cut too. Everything that must not happen too early, be it a reply or
the reuse of freed pages, waits for the one index `committed`.
"""

import asyncio
import contextlib
import logging
import os
from collections import deque
from collections.abc import Callable
from typing import Self

from crail.namenode.log.entries import pack_entry
from crail.namenode.log.journal import Journal
from crail.namenode.state.changes import LeaseLapsed
from crail.namenode.state.core import State
from crail.wire.errors import describe

log = logging.getLogger(__name__)

_SYNC_SECONDS = 0.04


class JournalWriter:
    def __init__(self, state: State, journal: Journal) -> None:
        self.written = self.committed = state.clock.index - len(state.unwritten)
        self.on_commit: Callable[[], None] = lambda: None
        # Held during a sync, so that the segment is not swapped meanwhile.
        self.segment_lock = asyncio.Lock()
        self._state = state
        self._journal = journal
        self._sync_now = asyncio.Event()
        # Each with the index that it waits for, in rising order.
        self._waiters: deque[tuple[int, asyncio.Future[None]]] = deque()

    @classmethod
    def take_lead(cls, state: State, journal: Journal, now: float) -> Self:
        """Begins a new epoch on a state that has been replayed, and commits its first entry."""
        state.take_lead(now)
        if journal.lost_power:
            # A writer may hold pages whose grant was undone, and which now count as free.
            for lease in list(state.pool.leases):
                state.record(LeaseLapsed(lease))
        journal.begin_segment()
        writer = cls(state, journal)
        writer._append()
        journal.sync()
        writer.committed = writer.written
        return writer

    def write(self) -> None:
        """Appends the changes that have been recorded since the last call, as one entry."""
        if self._state.unwritten:
            try:
                self._append()
            except OSError as error:
                # The state is ahead of the journal, so not one more reply may come from it.
                log.critical("Error: cannot write the journal: %s", describe(error))
                os._exit(1)

    async def until_committed(self) -> None:
        """Waits for all that has been written so far."""
        if self.committed < self.written:
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append((self.written, waiter))
            self.sync_soon()
            await waiter

    def sync_soon(self) -> None:
        self._sync_now.set()

    async def keep_syncing(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SYNC_SECONDS):
                    await self._sync_now.wait()
            self._sync_now.clear()
            if (index := self.written) > self.committed:
                async with self.segment_lock:
                    await asyncio.to_thread(self._journal.sync)
                self.committed = index
            while self._waiters and self._waiters[0][0] <= self.committed:
                if not (waiter := self._waiters.popleft()[1]).cancelled():
                    waiter.set_result(None)
            self.on_commit()

    def _append(self) -> None:
        clock, changes = self._state.clock, self._state.unwritten
        self._journal.append(pack_entry(clock.epoch, clock.index, changes))
        changes.clear()
        self.written = clock.index

"""The leader's end of the journal: it appends entries, and syncs them in groups.

An entry is *written* when it has its place in the journal, and *committed* when it would outlast
a power cut. Everything that must not happen too early, be it a reply or the reuse of freed pages,
waits for the one index `committed`.

One thread does the syncs, and each takes all that was written during the one before. Syncing on
the event loop would save two wake-ups, but a disk that hung would then stop heartbeats and lease
renewals too. With `sync_always` nothing is acknowledged before its sync, so that thread also hands
the group to the kernel. Otherwise each entry is handed over at once, to outlast this process.
"""

import asyncio
import logging
import os
import queue
from collections import deque
from collections.abc import Callable
from typing import NoReturn, Self

from crail.namenode.log.entries import pack_entry
from crail.namenode.log.journal import Journal
from crail.namenode.state.core import State
from crail.wire.errors import describe

log = logging.getLogger(__name__)

_SYNC_SECONDS = 0.04
_WATERMARK_SECONDS = 0.2


class JournalWriter:
    def __init__(self, state: State, journal: Journal, sync_always: bool) -> None:
        self.sync_always = sync_always
        self.written = self.committed = state.clock.index - len(state.unwritten)
        self.on_commit: Callable[[], None] = lambda: None
        # While the compactor changes segments, nothing may be written.
        self.paused = False
        self._state = state
        self._journal = journal
        # Each with the index that it waits for, in rising order.
        self._waiters: deque[tuple[int, Callable[[], None]]] = deque()
        # For the thread: a sync and the index that it commits, or None to end.
        self._syncs: queue.SimpleQueue[tuple[Callable[[], None], int] | None] = queue.SimpleQueue()
        self._is_syncing = self._wants_sync = False
        self._loop: asyncio.AbstractEventLoop | None = None

    @classmethod
    def take_lead(
        cls, state: State, journal: Journal, now: float, sync_always: bool = False
    ) -> Self:
        """Begins a new epoch on a state that has been replayed, and commits its first entry."""
        state.take_lead(now)
        journal.open()
        writer = cls(state, journal, sync_always)
        writer._append()
        journal.sync()
        writer.committed = writer.written
        return writer

    def write(self) -> None:
        """Appends the changes that have been recorded since the last call, as one entry."""
        if not self._state.unwritten:
            return
        self._append()
        if self.sync_always:
            self.sync_soon()
            return
        try:
            self._journal.write()
        except OSError as error:
            _stop(error)

    def when_committed(self, callback: Callable[[], None]) -> None:
        """Calls back, later, once all that has been written so far is committed."""
        self._waiters.append((self.written, callback))
        self.sync_soon()

    async def until_committed(self) -> None:
        if self.committed < self.written:
            committed = asyncio.Event()
            self.when_committed(committed.set)
            await committed.wait()

    def sync_soon(self) -> None:
        self._wants_sync = True
        if self._loop and not self._is_syncing:
            self._is_syncing = True
            # The other calls of this turn of the loop join the group.
            self._loop.call_soon(self._begin_sync)

    async def keep_syncing(self) -> None:
        self._loop = asyncio.get_running_loop()
        thread = self._loop.run_in_executor(None, self._do_syncs, self._loop)
        try:
            while not thread.done():
                self.sync_soon()
                await asyncio.sleep(_SYNC_SECONDS)
            thread.result()
        finally:
            self._loop = None
            self._syncs.put(None)

    async def keep_watermark_synced(self) -> None:
        watermark = self._journal.watermark
        while True:
            await asyncio.sleep(_WATERMARK_SECONDS)
            if not watermark.is_synced:
                try:
                    await asyncio.to_thread(watermark.sync)
                except OSError as error:
                    _stop(error)

    def _append(self) -> None:
        assert not self.paused, "a change was made without asking the compactor for room"
        clock, changes = self._state.clock, self._state.unwritten
        self._journal.append(pack_entry(clock.epoch, clock.index, changes))
        changes.clear()
        self.written = clock.index

    def _begin_sync(self) -> None:
        self._wants_sync = False
        if self._loop and self.committed < self.written:
            self._syncs.put((self._journal.begin_sync(), self.written))
        else:
            self._commit(self.committed)

    def _do_syncs(self, loop: asyncio.AbstractEventLoop) -> None:
        for sync, index in iter(self._syncs.get, None):
            try:
                sync()
            except OSError as error:
                _stop(error)
            loop.call_soon_threadsafe(self._commit, index)

    def _commit(self, index: int) -> None:
        self.committed, self._is_syncing = index, False
        if self._wants_sync and self._loop and index < self.written:
            # The disk can work on the next group while this one's replies are sent.
            self._is_syncing = True
            self._begin_sync()
        waiters = self._waiters
        while waiters and waiters[0][0] <= index:
            waiters.popleft()[1]()
        self.on_commit()


def _stop(error: OSError) -> NoReturn:
    """The state is ahead of the journal, so not one more reply may come from it.

    Nor may a sync be tried again: the kernel drops what it could not write, and the second one
    would succeed without it.
    """
    remedy = "mend its disk, and start the NameNode again"
    log.critical("Error: cannot write the journal: %s; %s", describe(error), remedy)
    os._exit(1)

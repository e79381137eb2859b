"""Appends entries to the journal, and syncs them in groups.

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
from collections import deque
from collections.abc import Callable
from typing import NoReturn, Protocol, Self

from crail.namenode.log.entries import pack_entry
from crail.namenode.log.journal import Journal
from crail.namenode.state.core import State
from crail.wire.errors import describe

log = logging.getLogger(__name__)

_SYNC_SECONDS = 0.04
_WATERMARK_SECONDS = 0.2


class Commits(Protocol):
    """How far the journal is safe: on this NameNode's disk, or on those of its standbys too."""

    committed: int
    on_commit: Callable[[], None]

    def when_committed(self, callback: Callable[[], None]) -> None: ...

    async def until_committed(self) -> None: ...


class JournalWriter:
    def __init__(self, state: State, journal: Journal, sync_always: bool) -> None:
        self.sync_always = sync_always
        self.written = self.committed = state.clock.index - len(state.unwritten)
        self.on_commit: Callable[[], None] = lambda: None
        # Is given each new entry, with its last index.
        self.on_write: Callable[[int, bytes], None] | None = None
        # While the compactor changes segments, nothing may be written.
        self.paused = False
        self._state = state
        self._journal = journal
        # Each with the index that it waits for, in rising order.
        self._waiters: deque[tuple[int, Callable[[], None]]] = deque()
        # The eventfd that wakes the thread, while there is one.
        self._wake: int | None = None
        self._is_requested = False
        # Whether several calls waited for the last commit.
        self._is_crowded = False
        # How far the thread has got. The loop takes this over as `committed`.
        self._synced = self.committed

    @classmethod
    def take_lead(
        cls, state: State, journal: Journal, now: float, sync_always: bool = False
    ) -> Self:
        """Begins a new epoch on a state that has been replayed, and commits its first entry."""
        state.take_lead(now)
        journal.open()
        writer = cls(state, journal, sync_always)
        writer.write()
        writer._sync()
        writer.committed = writer.written
        return writer

    def write(self) -> None:
        """Appends the changes that have been recorded since the last call, as one entry."""
        clock, changes = self._state.clock, self._state.unwritten
        if not changes:
            return
        assert not self.paused, "a change was made without asking the compactor for room"
        self._journal.append(payload := pack_entry(clock.epoch, clock.index, changes))
        changes.clear()
        self.flush(clock.index)
        if self.on_write is not None:
            self.on_write(clock.index, payload)

    def flush(self, index: int) -> None:
        """Counts the entries that have been appended, up to this index, as written."""
        if self.sync_always:
            self.written = index
            self.sync_soon()
            return
        try:
            self._journal.write()
        except OSError as error:
            _stop(error)
        # The thread may read this at any moment, and takes it that the kernel has the entry.
        self.written = index

    def when_committed(self, callback: Callable[[], None]) -> None:
        """Calls back, later, once all that has been written so far is committed."""
        self._waiters.append((self.written, callback))
        if not self.sync_always:
            self.sync_soon()

    async def until_committed(self) -> None:
        if self.committed < self.written:
            await until_called_back(self.when_committed)

    def sync_soon(self) -> None:
        if self._is_requested or self._wake is None:
            return
        self._is_requested = True
        if self._is_crowded:
            # Let this turn's other calls join. The thread would only fight them for the GIL.
            asyncio.get_running_loop().call_soon(self._wake_thread)
        else:
            self._wake_thread()

    async def keep_syncing(self) -> None:
        loop = asyncio.get_running_loop()
        # Writing to an eventfd lets go of the GIL, so the other side starts at once. With a queue
        # and `call_soon_threadsafe`, it would wake only to wait for the GIL.
        wake = self._wake = os.eventfd(0)
        done = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._is_requested = False
        loop.add_reader(done, self._commit, done)
        thread = loop.run_in_executor(None, self._do_syncs, os.dup(wake), os.dup(done))
        try:
            while not thread.done():
                if self.committed < self.written:
                    self.sync_soon()
                self.on_commit()
                await asyncio.sleep(_SYNC_SECONDS)
            thread.result()
        finally:
            self._wake = None
            os.eventfd_write(wake, 1)
            loop.remove_reader(done)
            os.close(wake)
            os.close(done)

    async def keep_watermark_synced(self) -> None:
        watermark = self._journal.watermark
        while True:
            await asyncio.sleep(_WATERMARK_SECONDS)
            if not watermark.is_synced:
                try:
                    await asyncio.to_thread(watermark.sync)
                except OSError as error:
                    _stop(error)

    def _wake_thread(self) -> None:
        if self._wake is not None:
            os.eventfd_write(self._wake, 1)

    def _do_syncs(self, wake: int, done: int) -> None:
        """The thread. It has descriptors of its own, since it may outlast `keep_syncing`."""
        try:
            while os.eventfd_read(wake) and self._wake is not None:
                self._is_requested = False
                if self._synced < self.written:
                    self._sync()
                os.eventfd_write(done, 1)
        finally:
            os.close(wake)
            os.close(done)

    def _sync(self) -> None:
        index = self.written
        try:
            if self.sync_always:
                self._journal.write(for_sync=True)
            self._journal.sync()
        except OSError as error:
            _stop(error)
        self._synced = index

    def _commit(self, done: int) -> None:
        os.eventfd_read(done)
        index = self.committed = self._synced
        waiters = self._waiters
        self._is_crowded = len(waiters) > 1
        while waiters and waiters[0][0] <= index:
            waiters.popleft()[1]()
        self.on_commit()


async def until_called_back(register: Callable[[Callable[[], None]], None]) -> None:
    called = asyncio.Event()
    register(called.set)
    await called.wait()


def _stop(error: OSError) -> NoReturn:
    """The state is ahead of the journal, so not one more reply may come from it.

    Nor may a sync be tried again: the kernel drops what it could not write, and the second one
    would succeed without it.
    """
    remedy = "mend its disk, and start the NameNode again"
    log.critical("Error: cannot write the journal: %s; %s", describe(error), remedy)
    os._exit(1)

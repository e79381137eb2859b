"""A journal, the state that it builds, and the tasks that keep it synced and compact."""

import asyncio
import concurrent.futures
import time
from collections.abc import Sequence

from crail.namenode.garbage import free_old_state, keep_collecting
from crail.namenode.log.compaction import Compactor
from crail.namenode.log.entries import Entry, unpack_entry
from crail.namenode.log.files import LogWriter
from crail.namenode.log.journal import Journal
from crail.namenode.log.replay import apply_entry, replay
from crail.namenode.log.writer import JournalWriter
from crail.namenode.replication.protocol import Log
from crail.namenode.replication.tail import Position, Tail
from crail.namenode.state.core import State, StoreSettings
from crail.rpc.process import ServerProcess
from crail.wire.errors import ProtocolError

_POLL_SECONDS = 0.02
_SWEEP_AT_ONCE = 1000


class Replica:
    """Making one replays the journal, which takes long and may be done in a thread."""

    def __init__(
        self, journal: Journal, settings: StoreSettings, sync_always: bool, process: ServerProcess
    ) -> None:
        self.journal = journal
        self._sync_always = sync_always
        self._process = process
        self._tasks: list[asyncio.Task[None]] = []
        self._snapshot: LogWriter | None = None
        # False from the start of a snapshot to its end. The state is then of no use.
        self.is_whole = True
        self._adopt(replay(journal, settings))
        self._has_snapshot = bool(journal.recovery.snapshot_size)

    @property
    def position(self) -> Position:
        return Position(self.state.clock.epoch, self.state.clock.index)

    @property
    def log(self) -> Log:
        is_empty = not (self.state.clock.index or self._has_snapshot)
        return Log(self.journal.cluster, self.state.clock.epoch, is_empty)

    def open(self, cluster: str) -> None:
        """Makes it ready for entries, unless it is. An empty journal becomes that of `cluster`."""
        if not self.journal.is_open:
            self.journal.cluster = cluster
            self.journal.open()
        if not self._tasks:
            # It has threads of its own, so that it can wait for them before the journal closes.
            self._threads = concurrent.futures.ThreadPoolExecutor()
            asyncio.get_running_loop().set_default_executor(self._threads)
            syncing = self.writer.keep_syncing(), self.writer.keep_watermark_synced()
            upkeep = *syncing, self.compactor.keep_compacting(), keep_collecting(self.state)
            self._tasks = [self._process.task(work) for work in upkeep]

    async def take_lead(self, cluster: str, epoch: int | None = None) -> None:
        """Begins a new epoch, and returns when its first entry is on the disk."""
        self.open(cluster)
        await self.compactor.until_unpaused()
        self.state.take_lead(time.time(), epoch)
        self.writer.write()
        await self.writer.until_committed()

    def write(self, payloads: Sequence[bytes]) -> list[Entry]:
        """Journals a leader's entries. Pass the result to `apply` before the loop runs again."""
        entries, index = list(map(unpack_entry, payloads)), self.state.clock.index
        for entry in entries:
            if entry.last_index != (index := index + len(entry.changes)):
                raise ProtocolError(f"the leader sent change {entry.last_index} out of turn")
        for payload, entry in zip(payloads, entries, strict=True):
            self.journal.append(payload)
            self.tail.append(entry.epoch, entry.last_index, payload)
        self.writer.flush(index)
        return entries

    def apply(self, entries: list[Entry]) -> None:
        for entry in entries:
            apply_entry(self.state, entry)

    def tidy(self) -> bool:
        """Does a little of what a takeover would have to, and says whether more is left."""
        if not self.is_whole:
            return False
        self.state.names.sweep(_SWEEP_AT_ONCE)
        self.state.names.settle()
        self.state.retries.forget_old()
        return self.state.names.is_sweeping

    async def begin_snapshot(self) -> None:
        """Drops the state. The old journal stays on the disk until the snapshot has replaced it."""
        self.is_whole = False
        await self.writer.until_committed()
        await self.until_compacted()
        await self._stop_tasks()
        self._adopt(State(self.state.settings))
        free_old_state()
        self._snapshot = await asyncio.to_thread(self.journal.begin_compaction, 0, 0)

    async def add_to_snapshot(self, payload: bytes) -> None:
        assert self._snapshot is not None
        apply_entry(self.state, unpack_entry(payload))
        self._snapshot.append(payload)
        await asyncio.to_thread(self._snapshot.write_steadily)

    async def finish_snapshot(self) -> None:
        snapshot, self._snapshot = self._snapshot, None
        assert snapshot is not None
        await asyncio.to_thread(self.journal.finish_compaction, snapshot)
        self._adopt(self.state)
        self.is_whole = self._has_snapshot = True
        self.open(self.journal.cluster)

    async def until_compacted(self) -> None:
        """A compaction that is cancelled leaves its file open, which only an exit may do."""
        while self.compactor.is_under_way:
            await asyncio.sleep(_POLL_SECONDS)

    async def close(self) -> None:
        try:
            await self._stop_tasks()
            if self._snapshot is not None:
                self._snapshot.discard()
        finally:
            self.journal.close()

    def _adopt(self, state: State) -> None:
        self.state = state
        self.writer = JournalWriter(state, self.journal, self._sync_always)
        self.compactor = Compactor(state, self.journal, self.writer)
        self.tail = Tail(self.position)

    async def _stop_tasks(self) -> None:
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self.journal.is_open:
            threads, self._threads = self._threads, concurrent.futures.ThreadPoolExecutor()
            asyncio.get_running_loop().set_default_executor(self._threads)
            await asyncio.to_thread(threads.shutdown)

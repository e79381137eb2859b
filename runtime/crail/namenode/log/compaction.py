"""Keeps room in the journal: it holds space in advance, and replaces old segments by a snapshot.

Others may fill the disk at any time, and removals, which are the remedy, must still work. So an
ordinary update is refused unless it leaves two things allocated:

- A *reserve* in the segment, enough to remove every file and directory one by one. It is never
  given back to the file system, from which another program could take it.
- A *spare* for the next snapshot, so that a compaction can turn what was removed into room.
"""

import asyncio
import errno
import logging
import time
from collections.abc import Iterator

from crail.namenode.log.entries import pack_entry
from crail.namenode.log.journal import Journal
from crail.namenode.log.writer import JournalWriter
from crail.namenode.state.changes import (
    AttrsSet,
    BlocksListed,
    Change,
    FileCreated,
    Granted,
    SplitInputsAdded,
    Staged,
)
from crail.namenode.state.core import State
from crail.wire.errors import describe, path_error

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.04
_PAUSE_AFTER_FAILURE = 5.0
_SNAPSHOT_ENTRY_BYTES = 256 << 10
# What a change counts for in a slice of a snapshot, beside its bytes.
_CHANGE_BYTES = 400
_WORTH_RECLAIMING = 256 << 10
# The entry of one removal, with its call's outcome.
_REMOVAL_BYTES = 80
# For what else must go on: restarts, DataNodes that join, and leases that lapse.
_BASE_RESERVE = 256 << 10
# A margin, so that callers need not work out the size of most entries. It covers a small value, a
# grant of blocks, or the directories of a deep path.
_LARGEST_PLAIN_ENTRY = 128 << 10


class Compactor:
    def __init__(self, state: State, journal: Journal, writer: JournalWriter) -> None:
        self._state = state
        self._journal = journal
        self._writer = writer
        self._short_of_disk = False
        self._can_compact = True
        self.is_under_way = False
        # The space that the snapshot which is being written has taken over from the spare.
        self._in_snapshot = 0
        # Held while space is allocated, and while the segment is changed.
        self._lock = asyncio.Lock()

    def has_room(self, size: int, use_reserve: bool = False) -> bool:
        """Whether an entry of this size may be written now. It never waits for the disk."""
        room, spare = self._needed(size, use_reserve)
        journal = self._journal
        return room <= journal.room and spare <= journal.spare and not self._writer.paused

    async def make_room(self, size: int, use_reserve: bool = False) -> bool:
        """Returns True as soon as `has_room` does, or False if the disk is full."""
        async with self._lock:
            while not self.has_room(size, use_reserve):
                needed, was_compacting = self._needed(size, use_reserve), self.is_under_way
                is_allocated = await asyncio.to_thread(self._journal.allocate, *needed)
                # A compaction that has ended meanwhile may have freed what was lacking.
                if not is_allocated and (self.is_under_way or not was_compacting):
                    return False
        return True

    def snapshot_bytes(self) -> int:
        return self._state.footprint.snapshot + self._state.retries.snapshot_bytes

    def standby_reserve(self) -> int:
        """The room without which a standby is not fit to take over.

        It is less than a leader holds, so that a standby keeps up with removals on a full disk.
        """
        return self._reserve() - _BASE_RESERVE // 2

    async def until_unpaused(self) -> None:
        async with self._lock:
            pass

    def disk_full(self, path: str) -> OSError:
        """The error for a call that found no room. If compacting would make some, that begins."""
        self._short_of_disk = True
        # Near its end, a compaction no longer counts the old files, but has yet to delete them.
        if self._can_compact and (self.is_under_way or self._has_garbage()):
            return path_error(errno.EAGAIN, path, "the journal is being compacted")
        cause = "the disk of the NameNode's journal is full; remove files or give it more room"
        return path_error(errno.ENOSPC, path, cause)

    async def keep_compacting(self) -> None:
        state, not_before = self._state, 0.0
        while True:
            # The NameNode's own upkeep only asks whether there is room. The reserve comes first.
            if not await self.make_room(0):
                await self.make_room(self._reserve(), use_reserve=True)
            await asyncio.sleep(_CHECK_SECONDS)
            needed = self._short_of_disk and self._has_garbage()
            # While the trash is being emptied, its contents would only swell the snapshot.
            due = (
                self._journal.wants_compaction(state.footprint.snapshot)
                and not state.names.is_sweeping
            )
            if (needed or due) and time.monotonic() >= not_before:
                try:
                    await self.compact()
                    self._can_compact = True
                except OSError as error:
                    if self._can_compact:
                        log.warning("could not compact the journal: %s", describe(error))
                    self._can_compact = False
                    not_before = time.monotonic() + _PAUSE_AFTER_FAILURE
            self._short_of_disk = False

    async def compact(self) -> None:
        """Writes a snapshot in slices, between which calls are served."""
        state, writer, journal = self._state, self._writer, self._journal
        self.is_under_way = True
        try:
            # Updates wait for the new segment. Reads and session calls go on.
            async with self._lock:
                writer.write()
                entries = snapshot_entries(state)
                room, live = self._reserve(), self.snapshot_bytes()
                writer.paused = True
                try:
                    await writer.until_committed()
                    snapshot = await asyncio.to_thread(journal.begin_compaction, room, live)
                    self._in_snapshot = live
                finally:
                    writer.paused = False
            try:
                for payload in entries:
                    snapshot.append(payload)
                    await asyncio.to_thread(snapshot.write_steadily)
            except OSError:
                await asyncio.to_thread(snapshot.discard)
                raise
            await asyncio.to_thread(journal.finish_compaction, snapshot)
        finally:
            self.is_under_way, self._in_snapshot = False, 0
        # Hold the next spare at once, before another program takes what the old files have freed.
        await asyncio.to_thread(journal.allocate, 0, self.snapshot_bytes() + _BASE_RESERVE)

    def _needed(self, size: int, use_reserve: bool) -> tuple[int, int]:
        """The room in the segment, and the spare, without which such an entry is refused."""
        if use_reserve:
            return size, 0
        # Every update comes through here, so the two sums below are written out.
        footprint, size = self._state.footprint, size + _BASE_RESERVE
        spare = size + footprint.snapshot + self._state.retries.snapshot_bytes - self._in_snapshot
        return size + _LARGEST_PLAIN_ENTRY + _REMOVAL_BYTES * footprint.nodes, spare

    def _reserve(self) -> int:
        return _BASE_RESERVE + _REMOVAL_BYTES * self._state.footprint.nodes

    def _has_garbage(self) -> bool:
        """Whether compacting would give back enough of the disk to be worth the work."""
        return self._journal.size > self.snapshot_bytes() * 1.1 + _WORTH_RECLAIMING


def snapshot_entries(state: State) -> Iterator[bytes]:
    """The payloads of a snapshot of the state as it is now. Each takes little time to make."""
    epoch, index = state.clock.epoch, state.clock.index
    return (pack_entry(epoch, index, part) for part in _slices(state.snapshot()))


def _slices(changes: Iterator[Change]) -> Iterator[list[Change]]:
    part: list[Change] = []
    size = 0
    for change in changes:
        part.append(change)
        size += _CHANGE_BYTES
        if isinstance(change, FileCreated):
            size += len(change.head) + sum(map(len, change.blocks))
        elif isinstance(change, BlocksListed | Granted | Staged):
            size += sum(map(len, change.blocks))
        elif isinstance(change, AttrsSet):
            size += len(change.attrs)
        elif isinstance(change, SplitInputsAdded):
            size += sum(map(len, change.inputs))
        if size >= _SNAPSHOT_ENTRY_BYTES:
            yield part
            part, size = [], 0
    yield part

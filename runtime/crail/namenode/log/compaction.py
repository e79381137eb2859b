"""Keeps the journal small, by putting a snapshot in place of its older segments."""

import asyncio
import errno
import logging
from collections.abc import Iterator

from crail.namenode.log.entries import pack_entry
from crail.namenode.log.journal import Journal
from crail.namenode.log.writer import JournalWriter
from crail.namenode.state.changes import AttrsSet, BlocksListed, Change, FileCreated
from crail.namenode.state.core import State
from crail.wire.errors import describe, path_error

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.04
_PAUSE_AFTER_FAILURE = 5.0
_SNAPSHOT_ENTRY_BYTES = 256 << 10
# Rough sizes in a snapshot.
_CHANGE_BYTES, _BLOCK_BYTES, _ANSWER_BYTES = 400, 50, 100
_WORTH_RECLAIMING = 256 << 10


class Compactor:
    def __init__(self, state: State, journal: Journal, writer: JournalWriter) -> None:
        self._state = state
        self._journal = journal
        self._writer = writer
        self._short_of_disk = False
        self._can_compact = True
        self._under_way = False

    def has_room(self, size: int, use_reserve: bool = False) -> bool:
        """Whether an entry of this size may be written.

        Unless it may use the reserve, it must leave that and the room for the next snapshot.
        """
        if use_reserve:
            return self._journal.has_reserve(size)
        return self._journal.has_room(size, self._state.footprint.snapshot + size + 1)

    def disk_full(self, path: str) -> OSError:
        """The error for a call that found no room. If compacting would make some, that begins."""
        self._short_of_disk = True
        # Near its end, a compaction no longer counts the old files, but has yet to delete them.
        if self._can_compact and (self._under_way or self._has_garbage()):
            return path_error(errno.EAGAIN, path, "the journal is being compacted")
        cause = "the disk of the NameNode's journal is full; remove files or give it more room"
        return path_error(errno.ENOSPC, path, cause)

    async def keep_compacting(self) -> None:
        state = self._state
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            needed = self._short_of_disk and self._has_garbage()
            # While the trash is being emptied, its contents would only swell the snapshot.
            due = (
                self._journal.wants_compaction(state.footprint.snapshot)
                and not state.names.is_sweeping
            )
            if needed or due:
                try:
                    await self.compact()
                    self._can_compact = True
                except OSError as error:
                    log.warning("could not compact the journal: %s", describe(error))
                    self._can_compact = False
                    await asyncio.sleep(_PAUSE_AFTER_FAILURE)
            self._short_of_disk = False

    async def compact(self) -> None:
        """Writes a snapshot in slices, between which calls are served."""
        async with self._writer.segment_lock:
            await asyncio.to_thread(self._journal.sync)
            self._writer.write()
            self._journal.begin_segment()
            epoch, index = self._state.clock.epoch, self._state.clock.index
            changes = self._state.snapshot()
        snapshot = self._journal.begin_snapshot()
        self._under_way = True
        try:
            for part in _slices(changes):
                await asyncio.to_thread(snapshot.append, pack_entry(epoch, index, part))
            await asyncio.to_thread(self._journal.finish_snapshot, snapshot)
        except OSError:
            snapshot.discard()
            raise
        finally:
            self._under_way = False
        snapshot.close()

    def _has_garbage(self) -> bool:
        """Whether compacting would give back enough of the disk to be worth the work."""
        live = self._state.footprint.snapshot + _ANSWER_BYTES * len(self._state.retries)
        return self._journal.size > live * 1.1 + _WORTH_RECLAIMING


def _slices(changes: Iterator[Change]) -> Iterator[list[Change]]:
    part: list[Change] = []
    size = 0
    for change in changes:
        part.append(change)
        size += _CHANGE_BYTES
        if isinstance(change, FileCreated):
            size += len(change.head) + _BLOCK_BYTES * len(change.blocks)
        elif isinstance(change, BlocksListed):
            size += _BLOCK_BYTES * len(change.blocks)
        elif isinstance(change, AttrsSet):
            size += len(change.attrs)
        if size >= _SNAPSHOT_ENTRY_BYTES:
            yield part
            part, size = [], 0
    yield part

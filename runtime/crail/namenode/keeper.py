"""Keeps the state and its journal in step: recovery, writing, syncing and compaction."""

import asyncio
import contextlib
import errno
import gc
import logging
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from crail.namenode.journal import Journal
from crail.namenode.state import answers
from crail.namenode.state.changes import (
    Answered,
    Change,
    LeaseLapsed,
    Linked,
    from_stored,
    to_stored,
)
from crail.namenode.state.core import State, StoreSettings
from crail.rpc.dispatcher import Handler
from crail.wire.calls import CallId
from crail.wire.errors import describe, from_wire, path_error, to_wire
from crail.wire.framing import decode, encode

log = logging.getLogger(__name__)

_SYNC_SECONDS = 0.04
_SNAPSHOT_ENTRY_BYTES = 256 << 10
_SNAPSHOT_CHANGE_BYTES = 400
_COMPACTION_REST_SECONDS = 5.0
_WORTH_RECLAIMING = 256 << 10


def recover(journal: Journal, settings: StoreSettings) -> State:
    state = State(settings)
    gc.disable()  # Replay makes no cycles, and collecting would make it quadratic.
    try:
        for payload in journal.replay():
            for tag, fields in decode(payload):
                state.apply(from_stored(tag, fields))
        state.start(time.time())
        if journal.lost_power:
            # A writer may hold pages whose grant was undone, and which now count as free.
            for lease in list(state.leases):
                state.commit(LeaseLapsed(lease))
    finally:
        gc.freeze()
        gc.enable()
    journal.begin_segment()
    journal.append(encode(to_stored(state.unwritten)))
    state.unwritten.clear()
    journal.sync()
    return state


class Keeper:
    def __init__(self, state: State, journal: Journal, sync_always: bool) -> None:
        self.synced = state.sequence
        self.on_synced: Callable[[], None] = lambda: None
        self._state = state
        self._journal = journal
        self._sync_always = sync_always
        self._hurry = asyncio.Event()
        self._waiters: list[tuple[int, asyncio.Future[None]]] = []
        # A segment is not swapped while it is being synced.
        self._segment_lock = asyncio.Lock()
        self._short_of_disk = False
        self._can_compact = True

    def once(self, call_id: CallId, handler: Handler, arguments: tuple[Any, ...]) -> Any:
        """Runs a call at most once. Its changes and its outcome share one journal entry."""
        answered = answers.recall(self._state, call_id)
        if answered is None:
            try:
                result = handler(*arguments)
            except Exception as error:
                answers.remember(self._state, Answered(*call_id, to_wire(error), None))
                self.write()
                raise
            answers.remember(self._state, Answered(*call_id, None, result))
            return self.acknowledge(result)
        if answered.error is not None:
            raise from_wire(answered.error)
        return self.acknowledge(answered.result)

    def acknowledge(self, result: Any) -> Any:
        """Writes what has changed, and holds `result` back until it is as safe as was asked."""
        self.write()
        if self._sync_always and self.synced < self._state.sequence:
            return self.once_synced(result)
        return result

    async def once_synced(self, result: Any) -> Any:
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append((self._state.sequence, waiter))
        self.hurry()
        await waiter
        return result

    def write(self) -> None:
        if unwritten := self._state.unwritten:
            try:
                self._journal.append(encode(to_stored(unwritten)))
            except OSError as error:
                # The state is ahead of the journal, so not one more reply may come from it.
                log.critical("Error: cannot write the journal: %s", describe(error))
                os._exit(1)
            unwritten.clear()

    def hurry(self) -> None:
        self._hurry.set()

    def has_room(self, size: int = 0) -> bool:
        return self._journal.has_room(size, self._state.stored + size + 1)

    def has_reserve(self, size: int = 1024) -> bool:
        return self._journal.has_reserve(size)

    def require_room(self, path: str, size: int = 0) -> None:
        if not self.has_room(size):
            raise self._disk_full(path)

    def require_reserve(self, path: str, size: int = 1024) -> None:
        if not self._journal.has_reserve(size):
            raise self._disk_full(path)

    async def keep_syncing(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SYNC_SECONDS):
                    await self._hurry.wait()
            self._hurry.clear()
            sequence = self._state.sequence
            if sequence > self.synced:
                async with self._segment_lock:
                    await asyncio.to_thread(self._journal.sync)
                self.synced = sequence
            for needed, waiter in self._waiters:
                if needed <= self.synced and not waiter.done():
                    waiter.set_result(None)
            self._waiters = [entry for entry in self._waiters if not entry[1].done()]
            self.on_synced()

    async def keep_compacting(self) -> None:
        while True:
            await asyncio.sleep(_SYNC_SECONDS)
            needed = self._short_of_disk and self._has_garbage()
            # What is still in the trash would only go into the snapshot.
            due = self._journal.wants_compaction(self._state.stored) and not self._state.names.trash
            if needed or due:
                try:
                    await self.compact()
                    self._can_compact = True
                except OSError as error:
                    log.warning("could not compact the journal: %s", describe(error))
                    self._can_compact = False
                    await asyncio.sleep(_COMPACTION_REST_SECONDS)
            self._short_of_disk = False

    async def compact(self) -> None:
        """Writes a snapshot in slices, between which calls are served."""
        async with self._segment_lock:
            await asyncio.to_thread(self._journal.sync)
            self._journal.begin_segment()
            changes = self._state.snapshot()
        snapshot = self._journal.begin_snapshot()
        try:
            for payload in _slices(changes):
                await asyncio.to_thread(snapshot.append, payload)
            await asyncio.to_thread(self._journal.finish_snapshot, snapshot)
        except OSError:
            snapshot.discard()
            raise
        snapshot.close()

    def _has_garbage(self) -> bool:
        """Whether compacting would give back a part of the disk that is worth the work."""
        live = self._state.stored + 100 * len(self._state.answers)
        return self._journal.size > live * 1.1 + _WORTH_RECLAIMING

    def _disk_full(self, path: str) -> OSError:
        self._short_of_disk = True
        if self._can_compact and self._has_garbage():
            return path_error(errno.EAGAIN, path, "the journal is being compacted")
        cause = "the disk of the NameNode's journal is full; remove files or give it more room"
        return path_error(errno.ENOSPC, path, cause)


def _slices(changes: Iterator[Change]) -> Iterator[bytes]:
    batch: list[Change] = []
    size = 0
    for change in changes:
        batch.append(change)
        size += _SNAPSHOT_CHANGE_BYTES
        if isinstance(change, Linked):
            size += len(change.node.head) + 50 * len(change.node.blocks or ())
        if size >= _SNAPSHOT_ENTRY_BYTES:
            yield encode(to_stored(batch))
            batch, size = [], 0
    yield encode(to_stored(batch))

"""The NameNode's answers to clients. `wire/namenode.py` and `wire/splits.py` describe each call.

They only read and change the state. The commit gate sees to the journal.
"""

import asyncio
import functools
from collections.abc import Awaitable, Sequence

from crail.namenode import wallclock
from crail.namenode.state import (
    attributes,
    caching,
    edits,
    entries,
    files,
    holds,
    lookups,
    merges,
    policies,
    splitdrafts,
    splitepochs,
    splits,
    writers,
)
from crail.namenode.state.core import State
from crail.rpc.dispatcher import Caller
from crail.wire import limits
from crail.wire.blocks import WrittenBlock, unpack_placed
from crail.wire.records import (
    Allocation,
    AllocationRequest,
    AttrChanges,
    BlockPage,
    Condition,
    Entry,
    Holdings,
    Merge,
    Opened,
    Policy,
    PolicyField,
    ReleasedBlocks,
    Renewed,
    Stat,
    Usage,
)
from crail.wire.splits import (
    FileCuts,
    FoundSplits,
    NoSplit,
    SplitAssignment,
    SplitPlan,
    SplitsEpoch,
    SplitsStatus,
    Worker,
)

_SWEEP_AT_ONCE = 500
# The names in all the paths that one call looks up, and the changes that one makes.
_NAMES_AT_ONCE, _CHANGES_AT_ONCE = 20_000, 1500


def _first_few(paths: tuple[str, ...]) -> tuple[str, ...]:
    """As many as can be looked up without a stall, which is all of them unless they are deep."""
    names = "".join(paths).count("/")
    return paths if names <= _NAMES_AT_ONCE else paths[: _NAMES_AT_ONCE // limits.PATH_DEPTH]


class FileService:
    def __init__(self, state: State) -> None:
        self._state = state
        self._now = functools.partial(wallclock.now, state)

    def get(self, path: str) -> bytes | Opened:
        return lookups.value(self._state, path)

    def get_many(self, paths: tuple[str, ...]) -> Sequence[bytes | Opened | None]:
        return lookups.values(self._state, _first_few(paths))

    def open_file(self, path: str) -> Opened:
        return lookups.to_read(self._state, lookups.existing_file(self._state, path))

    def reopen(self, path: str, inode: int, offset: int) -> Opened:
        return lookups.reopened(self._state, path, inode, offset, lookups.FIRST_BLOCKS)

    def blocks(self, path: str, inode: int, offset: int) -> BlockPage:
        return lookups.blocks_from(self._state, path, inode, offset)

    def stat(self, path: str) -> Stat:
        return lookups.stat(self._state, lookups.existing(self._state, path))

    def stat_many(self, paths: tuple[str, ...]) -> list[Stat | None] | Awaitable[list[Stat | None]]:
        return self._stats(paths) if _first_few(paths) is paths else self._stats_in_turns(paths)

    async def _stats_in_turns(self, paths: tuple[str, ...]) -> list[Stat | None]:
        stats: list[Stat | None] = []
        while len(stats) < len(paths):
            stats += self._stats(_first_few(paths[len(stats) :]))
            await asyncio.sleep(0)
        return stats

    def _stats(self, paths: tuple[str, ...]) -> list[Stat | None]:
        nodes = list(map(self._state.names.find, paths))
        if (backings := self._state.backings).prefixes:
            for path, node in zip(paths, nodes, strict=True):
                if node is None:
                    backings.require_listed(path)
        return [lookups.stat(self._state, node) if node else None for node in nodes]

    def attrs(self, path: str) -> dict[str, bytes]:
        return attributes.of(self._state, lookups.existing(self._state, path))

    def list_names(self, path: str, after: str) -> list[str]:
        return lookups.names(self._state, path, after)

    def list_entries(self, path: str, after: str) -> list[tuple[str, Stat]]:
        return lookups.entries(self._state, path, after)

    def look_up(self, path: str) -> Entry | None:
        return entries.look_up(self._state, path)

    def list_with_attrs(self, path: str, after: str) -> list[tuple[str, Entry]]:
        return entries.listed(self._state, path, after)

    async def usage(self, path: str) -> Usage:
        steps = lookups.usage(self._state, path)
        while (answer := next(steps)) is None:
            await asyncio.sleep(0)
        return answer

    def put(
        self, path: str, value: bytes, policy: Policy | None, condition: Condition | None
    ) -> int:
        return files.put(self._state, path, value, policy, condition, self._now())

    def put_many(self, values: tuple[tuple[str, bytes], ...], policy: Policy | None) -> int:
        now, names = self._now(), 0
        for kept, (path, value) in enumerate(values):
            # The client sends the rest one by one, so that deep paths do not make this call long.
            names += path.count("/")
            if names > _NAMES_AT_ONCE // 4 or len(self._state.unwritten) > _CHANGES_AT_ONCE:
                return kept
            try:
                if not files.put(self._state, path, value, policy, None, now):
                    return kept
            except BlockingIOError:
                return kept
        return len(values)

    def put_each(
        self,
        paths: tuple[str, ...],
        values: tuple[bytes, ...],
        policy: Policy | None,
        condition: Condition | None,
    ) -> list[int | None]:
        state, now, ids = self._state, self._now(), list[int | None]()
        if len(paths) != len(values):
            raise ValueError("put_each takes a value for each path")
        # Deep paths must not make this call long.
        if "".join(paths).count("/") <= _CHANGES_AT_ONCE:
            for path, value in zip(paths, values, strict=True):
                try:
                    ids.append(files.put(state, path, value, policy, condition, now))
                except Exception:  # Any error of the whole call would have them all made again.
                    ids.append(None)
        return ids or [None] * len(paths)

    def put_after(
        self, path: str, value: bytes, replaces: int, values: tuple[tuple[str, bytes], ...]
    ) -> int:
        files.locate_file(self._state, path, condition := Condition(replaces=replaces))
        if self.put_many(values, None) < len(values):
            return 0
        return self.put(path, value, None, condition)

    def append(
        self, path: str, value: bytes, policy: Policy | None, condition: Condition
    ) -> tuple[bool, Merge | None]:
        if files.put(self._state, path, value, policy, condition, self._now()):
            return True, merges.plan(self._state, path, len(value))
        return False, None

    def put_and_hold(
        self, path: str, value: bytes, policy: None, condition: Condition
    ) -> int | Opened:
        return self._committed(path, self.put(path, value, policy, condition), condition)

    def rewrite_value(self, path: str, value: bytes, condition: Condition) -> int | Opened:
        id = edits.rewrite_value(self._state, path, value, condition, self._now())
        return self._committed(path, id, condition)

    def _committed(self, path: str, id: int, condition: Condition | None) -> int | Opened:
        """Takes the hold that a write asks for. A repeat of the call gets this same answer."""
        if not (id and condition and condition.hold):
            return id
        file = lookups.existing_file(self._state, path)
        if file.blocks:
            try:
                holds.hold(self._state, path, file, *condition.hold)
            except OSError:
                return id  # There are too many holds, but the write has landed.
        return Opened(id, file.inode, file.size, file.head, BlockPage((), ()))

    def mkdir(self, path: str, policy: Policy | None) -> None:
        files.mkdir(self._state, path, policy, self._now())

    def set_evictable(self, path: str, policy: Policy | None, evictable: bool) -> None:
        if evictable:
            caching.require_may_be_evictable(self._state, path)
        self.mkdir(path, policy)
        caching.set_evictable(self._state, lookups.existing(self._state, path), evictable)

    def make_directory(self, path: str, attrs: AttrChanges) -> Entry:
        return entries.make_directory(self._state, path, attrs, self._now())

    def configure(
        self, paths: tuple[str, ...], given: Policy, cleared: tuple[PolicyField, ...]
    ) -> int:
        found = policies.configure(self._state, paths, given, cleared, self._now())
        self._state.names.sweep(_SWEEP_AT_ONCE)
        return found

    def set_attrs(self, path: str, changes: AttrChanges) -> None:
        files.set_attrs(self._state, path, changes, self._now())

    def rename(self, old: str, new: str, replace: bool) -> None:
        files.rename(self._state, old, new, replace, self._now())

    def rename_new(self, old: str, new: str) -> None:
        entries.rename_new(self._state, old, new, self._now())

    def remove(self, path: str, recursive: bool) -> None:
        files.remove(self._state, path, recursive, self._now())
        self._state.names.sweep(_SWEEP_AT_ONCE)

    def open_lease(self, client: int) -> tuple[int, float]:
        return writers.open_lease(self._state, client), self._state.settings.lease_seconds

    def lease_is_live(self, alias: int) -> bool:
        return self._state.pool.alias(alias) in self._state.pool.leases

    def allocate(
        self, lease: int, path: str, policy: Policy | None, want: AllocationRequest
    ) -> Allocation:
        return writers.allocate(self._state, lease, path, policy, want)

    def give_back(self, lease: int, returned: ReleasedBlocks) -> None:
        writers.give_back(self._state, lease, returned)

    def publish(
        self,
        lease: int,
        path: str,
        written: tuple[tuple[int, int], ...],
        policy: Policy | None,
        condition: Condition | None,
    ) -> int:
        id = writers.publish(self._state, lease, path, written, policy, condition, self._now())
        self._state.names.sweep(_SWEEP_AT_ONCE)
        return id

    def leased_block(self, lease: int, path: str, key: int) -> BlockPage:
        (block,) = writers.written_blocks(self._state, lease, path, ((key, 0),))
        return lookups.page_of(self._state, (block.pack(),))

    def publish_placed(
        self,
        lease: int,
        path: str,
        placed: bytes,
        policy: Policy | None,
        condition: Condition | None,
    ) -> int | Opened:
        blocks = unpack_placed(placed)
        id = edits.create(self._state, lease, path, blocks, policy, condition, self._now())
        return self._committed(path, id, condition)

    def rewrite(
        self, lease: int, path: str, placed: bytes, size: int, condition: Condition
    ) -> int | Opened:
        blocks = unpack_placed(placed)
        id = edits.rewrite(self._state, lease, path, blocks, size, condition, self._now())
        return self._committed(path, id, condition)

    def stage(self, lease: int, path: str, draft: int, placed: bytes, rewrites: int) -> int:
        return edits.stage(self._state, lease, path, draft, unpack_placed(placed), rewrites)

    def publish_draft(
        self,
        lease: int,
        path: str,
        draft: int,
        size: int,
        policy: Policy | None,
        condition: Condition | None,
    ) -> int | Opened:
        state = self._state
        id = edits.publish_draft(state, lease, path, draft, size, policy, condition, self._now())
        return self._committed(path, id, condition)

    def plan_merge(self, path: str, added: int) -> Merge | None:
        return merges.plan(self._state, path, added)

    def merge_blocks(self, lease: int, path: str, merge: Merge, written: WrittenBlock) -> None:
        merges.merge(self._state, lease, path, merge, written)


class SplitService:
    def __init__(self, state: State) -> None:
        self._state = state

    def begin_splits(self, name: str, plan: SplitPlan, client: int) -> FoundSplits:
        return splitdrafts.begin(self._state, name, plan, client)

    def add_split_inputs(
        self, id: int, inputs: tuple[tuple[str, FileCuts | None], ...], is_last: bool
    ) -> bool:
        return splitdrafts.add_inputs(self._state, id, inputs, is_last)

    def compare_split_inputs(
        self, id: int, first: int, paths: tuple[str, ...], is_last: bool
    ) -> None:
        splitdrafts.compare_inputs(self._state, id, first, paths, is_last)

    def remove_splits(self, name: str, id: int) -> None:
        splits.remove(self._state, name, id)

    def take_split(
        self, name: str, id: int, worker: Worker, location: str | None
    ) -> SplitAssignment | NoSplit:
        return splits.take(self._state, name, id, worker, location)

    def settle_split(
        self, id: int, worker: Worker, number: int, done: bool, failure: str | None
    ) -> None:
        splits.settle(self._state, id, worker, number, done, failure)

    def has_absent_holder(self, id: int) -> bool:
        return splits.has_absent_holder(self._state, id)

    def find_epoch(self, name: str) -> SplitsEpoch:
        return splitepochs.find(self._state, name)

    def restart_splits(self, id: int, epoch: int, seed: int | None) -> int:
        return splitepochs.restart(self._state, id, epoch, seed)

    def finish_splits(self, id: int, numbers: tuple[int, ...]) -> None:
        splitepochs.finish(self._state, id, numbers)

    def hand_back_splits(self, id: int, worker: Worker, numbers: tuple[int, ...]) -> None:
        for number in numbers:
            splits.settle(self._state, id, worker, number, done=False)

    def splits_status(self, name: str) -> SplitsStatus:
        return splits.status(self._state, name)

    def list_splits(self, after: str) -> list[tuple[str, SplitsStatus]]:
        return splits.statuses(self._state, after)


class LeaseService:
    def __init__(self, state: State) -> None:
        self._state = state

    def renew(self, client: int, holdings: Holdings, is_last: bool, *, caller: Caller) -> Renewed:
        state = self._state
        for lease in holdings.writes:
            writers.renew(state, lease, client)
        removed = {split[0] for split in holdings.splits if not splits.renew(state, *split)}
        caller.watch()
        state.presence.report(client, caller, holdings.sessions, is_last)
        return Renewed(state.settings.lease_seconds, tuple(removed))

    def hold_file(self, path: str, client: int, number: int) -> Opened:
        file = lookups.existing_file(self._state, path)
        if file.blocks:
            holds.hold(self._state, path, file, client, number)
        return lookups.to_read(self._state, file)

    def renew_holds(self, client: int, released: tuple[int, ...]) -> int | None:
        return holds.renew(self._state, client, released)

    def begin_listing_holds(self, client: int) -> int:
        return holds.begin_listing(self._state, client)

    def list_holds(
        self, client: int, ticket: int, listed: tuple[tuple[int, int], ...], is_last: bool
    ) -> bool:
        return holds.add_listed(self._state, client, ticket, listed, is_last)

    def end_holds(self, client: int) -> None:
        holds.leave_if_idle(self._state, client)

    def lapsed_sessions(self, sessions: tuple[str, ...], lease_times: float) -> list[str]:
        presence, seconds = self._state.presence, lease_times * self._state.settings.lease_seconds
        return [session for session in sessions if presence.session_has_lapsed(session, seconds)]

    def live_sessions(self, sessions: tuple[str, ...]) -> list[str]:
        return self._state.presence.live_sessions(sessions, self._state.settings.lease_seconds)

    def session_group(self, group: str) -> list[str]:
        return self._state.presence.session_group(group, self._state.settings.lease_seconds)

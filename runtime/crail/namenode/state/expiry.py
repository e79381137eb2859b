"""When files and directories expire, and their removal.

A file with a ttl of its own goes that long after it was written. Any other entry of a directory
with a ttl goes as a whole, that long after its last change, but not before every ttl within it has
run out. An HDF5 container or a zarr store with a ttl of its own is one thing, and so goes itself.

Nothing is kept for each such entry, so a directory's ttl can be set at once however many it has.
The directory is scanned instead, for the entries that are due soon. Whatever changes after a scan
has a whole ttl ahead of it, so the next scan is in time for it.

Times here are steady times: see `Clock`.
"""

import heapq
import itertools
import math
import sys
from collections.abc import Iterator, Sequence

from crail.namenode.state import changes as c
from crail.namenode.state.containers import is_container
from crail.namenode.state.core import State
from crail.namenode.state.nodes import Directory, File, Node
from crail.namenode.state.tracking import path_of
from crail.namenode.state.tree import ROOT, TRASH
from crail.wire.blocks import unpack_block
from crail.wire.paths import names_of

# A unit of work is the settling of one directory, which takes a few microseconds.
_WORK_AT_ONCE, _REMOVAL_WORK = 1500, 4
_SCANNED_AT_ONCE = 2000
_SOON_SECONDS = 60.0
_MOST_DUE_SOON = 20_000
# A smaller difference between two clocks may just be the time that passed between their readings.
_LEAST_STEP = 0.25


def follow_clock(state: State, wall: float, monotonic: float) -> None:
    """Records a step of the wall clock, which it finds by comparing it with a monotonic one."""
    clock = state.clock
    if clock.monotonic_zero is None:
        # A step while the NameNode was down looks like an outage, which does count. But time never
        # runs backwards, and a clock that was behind may have been put right meanwhile.
        clock.monotonic_zero = max(wall - max(clock.wall_offset, 0), clock.last_change) - monotonic
    offset = wall - monotonic - clock.monotonic_zero
    if abs(offset - clock.wall_offset) > _LEAST_STEP:
        state.record(
            c.ClockStepped(offset if abs(offset) > _LEAST_STEP else 0.0, clock.last_change)
        )


def deadline(node: Node, parent: Directory) -> float:
    """When a node goes by its own ttl or its parent's. The tree must be settled."""
    if isinstance(node, File) and node.policy.ttl:
        return node.since + node.policy.ttl
    if not parent.policy.ttl or node.inode == ROOT:
        return math.inf
    if _goes_whole(parent):
        return _container_deadline(parent, parent.policy.ttl)
    if isinstance(node, File):
        return max(node.since, parent.since) + parent.policy.ttl
    changed, kept_until = node.summary.changed, node.summary.counted[2]
    return max(max(changed, parent.since) + parent.policy.ttl, kept_until)


def _goes_whole(directory: Directory) -> bool:
    return directory.inode != ROOT and is_container(directory)


def _container_deadline(container: Directory, ttl: float) -> float:
    changed, kept_until = container.summary.changed, container.summary.greatest()[2]
    return max(max(changed, container.since) + ttl, kept_until)


def expires(state: State, node: Node, known: dict[int, float | None] | None = None) -> float | None:
    """By the wall clock: when a node goes, alone or with a directory that it is in.

    `known` has the answers for some directories, which saves the way up from those.
    """
    names = state.names
    if not names.ttl_directories and not node.policy.ttl:
        return None
    names.settle()
    if isinstance(node, Directory) and node.policy.ttl and _goes_whole(node):
        at = _container_deadline(node, node.policy.ttl)
        return None if at == math.inf else at + state.clock.wall_offset
    while node.inode != ROOT:
        parent = names.directory(node.parent)
        # The nearest ttl decides, because a directory further up waits for it.
        if parent.policy.ttl or (node.policy.ttl and isinstance(node, File)):
            at = math.inf if _has_backing_beneath(state, node) else deadline(node, parent)
            return None if at == math.inf else at + state.clock.wall_offset
        if known and parent.inode in known:
            return known[parent.inode]
        node = parent
    return None


def _has_backing_beneath(state: State, node: Node) -> bool:
    if isinstance(node, File) or not (prefixes := state.backings.prefixes):
        return False
    start = f"{path_of(state, node)}/"
    return any(prefix.startswith(start) for prefix in prefixes)


def note_upload(state: State, lease: int, path: str, block: bytes) -> None:
    """While the lease holds that block, nothing on the way to `path` expires or is evicted."""
    names, evictable = state.names, state.caches.evictable
    may_go = names.ttl_directories or names.deadlines or evictable
    if may_go and not names.uploads.is_open(lease, path):
        way = names.descend(names_of(path))
        # A new entry of an evictable directory is not there yet, and so needs no note.
        is_in_entry = not evictable.isdisjoint([node.inode for node in way[:-1]])
        if is_in_entry or any(node.policy.ttl for node in way):
            state.record(c.UploadNoted(lease, path, unpack_block(block).key))


class Expiry:
    def __init__(self, state: State) -> None:
        self._state = state
        self._now = 0.0
        self._scans = self._scan_in_turn()
        # A heap of the deadlines and inodes that scans have found. They may be out of date.
        self._due_soon: list[tuple[float, int]] = []
        # What is overdue, but has a file being written into it.
        self._held_back: set[int] = set()

    def step(self, now: float) -> bool:
        """Does some milliseconds of work, and says whether more is due."""
        # A tree that has just moved under write-back is about to lose its ttls.
        if self._state.pending.trees:
            return False
        names = self._state.names
        names.settle()
        names.uploads.forget_ended()
        self._now = now = now - self._state.clock.wall_offset
        soon = self._due_soon
        is_scanning = self._is_due(soon) or self._scan_some()
        if not (self._held_back or self._is_due(soon) or self._is_due(names.deadlines)):
            return is_scanning
        # Like a mount point, a backed directory keeps those above it.
        paths = [path for _, path in names.uploads] + [
            b.path for b in names.backings.by_id.values()
        ]
        ways = (names.descend(names_of(path)) for path in paths)
        in_use = {node.inode for way in ways for node in way}
        for inode in self._held_back - in_use:
            heapq.heappush(soon, (now, inode))
        self._held_back &= in_use
        work = 0
        for inode in self._candidates(in_use):
            self._remove_if_due(inode, in_use)
            if (work := work + _REMOVAL_WORK + names.settle()) >= _WORK_AT_ONCE:
                return True
        return is_scanning

    def _is_due(self, queue: Sequence[tuple[float, int]]) -> bool:
        return bool(queue) and queue[0][0] <= self._now

    def _candidates(self, in_use: set[int]) -> Iterator[int]:
        """Takes turns between files with their own ttl and what scans have found."""
        overdue = self._state.names.deadlines.irange(maximum=(self._now, sys.maxsize))
        free = (inode for _, inode in overdue if inode not in in_use)
        own = list(itertools.islice(free, _WORK_AT_ONCE // _REMOVAL_WORK))
        while own or self._is_due(self._due_soon):
            if own:
                yield own.pop()
            if self._is_due(self._due_soon):
                yield heapq.heappop(self._due_soon)[1]

    def _remove_if_due(self, inode: int, in_use: set[int]) -> None:
        names = self._state.names
        node = names.nodes.get(inode)
        if node is None or node.parent == TRASH:
            return
        if deadline(node, parent := names.directory(node.parent)) <= self._now:
            has_own_ttl = isinstance(node, File) and node.policy.ttl
            if not has_own_ttl and _goes_whole(parent):
                node = parent
            if node.inode in in_use:
                self._held_back.add(inode)
            elif node.parent != TRASH:
                self._state.record(c.Removed(node.inode))

    def _scan_some(self) -> bool:
        return all(itertools.islice(self._scans, _SCANNED_AT_ONCE))

    def _scan_in_turn(self) -> Iterator[bool]:
        """Yields True after a unit of work, and False whenever no scan is due."""
        names = self._state.names
        while True:
            if is_due := bool(names.scans and names.scans[0][0] <= self._now):
                yield from self._scan(names.directory(names.scans[0][1]))
            yield is_due

    def _scan(self, directory: Directory) -> Iterator[bool]:
        names, ttl = self._state.names, directory.policy.ttl
        if not ttl or not directory.entries:
            names.schedule_scan(directory, None)
            return
        names.schedule_scan(directory, self._now + ttl)
        horizon, earliest_left = self._now + min(ttl, _SOON_SECONDS), math.inf
        for node in directory.entries.nodes():
            if not (isinstance(node, File) and node.policy.ttl):
                at = deadline(node, directory)
                if at <= self._now or (at < horizon and len(self._due_soon) < _MOST_DUE_SOON):
                    heapq.heappush(self._due_soon, (at, node.inode))
                else:
                    earliest_left = min(earliest_left, at)
            yield True
        # The directory may have gone meanwhile, or been given another ttl.
        if (planned := directory.summary.scan_at) is not None:
            names.schedule_scan(directory, min(planned, max(earliest_left, self._now + 1)))

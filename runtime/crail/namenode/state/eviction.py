"""Makes room by evicting what was least recently used, for a write that needs it.

Freed pages can be used only after a commit and a word with their DataNode. So when all DataNodes
are nearly full, a write also evicts somewhat ahead of its need, and the next ones need not wait.
Nothing is evicted while nobody writes.
"""

import errno
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence

from crail.namenode.state import caching, holds, residency
from crail.namenode.state import changes as c
from crail.namenode.state.core import State
from crail.namenode.state.member import Member
from crail.namenode.state.nodes import Directory, File, Node
from crail.namenode.state.placement import CopyRule
from crail.namenode.state.recency import Recency
from crail.wire.arena import PAGE
from crail.wire.blocks import unpack_block
from crail.wire.errors import path_error

# A unit of work is a look at a block, which takes a microsecond or two.
_WORK_AT_ONCE, _EVICTION_WORK = 2400, 12
_SHORT_FILE, _BLOCKS_AT_ONCE = 16, 64
# A DataNode is nearly full with less than this part of it free, and is then given twice as much.
_HEADROOM_SHARE, _MOST_HEADROOM = 32, (256 << 20) // PAGE
# The same for the NameNode's memory, which is free at once.
_MEMORY_SHARE, _MOST_MEMORY_AHEAD = 1024, 64 << 10
# A tree that changed this lately may be half written, so only a write that must takes it.
_WRITING_SECONDS = 5.0
# Fetched bytes have arrived before they are granted blocks, so storing them takes no longer.
_FILL_SECONDS = 2.0
# A writer that waits asks again within this time.
_WRITERS_TURN_SECONDS = 0.3


def make_room_for_copy(
    state: State, path: str, spared: str, pages: int, rule: CopyRule, beside: Sequence[Member]
) -> bool:
    """Whether one more copy now finds a member. It raises EAGAIN if it may soon.

    Nothing on the way to `spared` goes, since a writer would never notice that its tree had.
    """
    hosts = {member.registration.location for member in beside if rule[1] is None}
    members = [
        member
        for member in _members_for(state, rule)
        if member not in beside and member.registration.location not in hosts
    ]
    if not (members := [member for member in members if member.pages >= pages]):
        return False

    def lack() -> int:
        if any(member.will_have_free(pages) for member in members):
            return 0
        return max(1, pages - max(map(_room, members))) * PAGE

    return _Round(state, path, [spared], members).run([state.caches.with_blocks], lack)


def evict_ahead(state: State, path: str, rule: CopyRule, chosen: Member) -> None:
    if _room(chosen) >= headroom(chosen) or not state.caches.with_blocks:
        return
    members = _members_for(state, rule)
    if all(_room(member) < 2 * headroom(member) for member in members):
        wanted = 2 * sum(map(headroom, members))
        _Round(state, path, [path], members, is_ahead=True).run(
            [state.caches.with_blocks], lambda: (wanted - sum(map(_room, members))) * PAGE
        )


def headroom(member: Member) -> int:
    return min(member.pages // _HEADROOM_SHARE, _MOST_HEADROOM)


def make_room_in_memory(state: State, path: str, size: int, also_spared: str = "/") -> None:
    """Evicts until that much fits the NameNode's memory. It raises EAGAIN if it may soon."""
    footprint, most = state.footprint, state.settings.memory - size - 1
    _Round(state, path, [path, also_spared]).run(
        state.caches.orders, lambda: footprint.in_use - most, _memory_ahead(state)
    )


def make_room_for_value(state: State, path: str, size: int, budget: int) -> None:
    """Evicts for a small value, unless that had better go to a DataNode."""
    caches, footprint = state.caches, state.footprint
    has_pages = caches.with_blocks or any(map(_room, state.pool.placement.members))
    # If other files fill the budget, each new value would only push out the one before it.
    if has_pages and _estimate_small_values(state) < budget // 8:
        return
    most = budget - size
    orders = [caches.small_values] if has_pages else caches.orders
    _Round(state, path, [path]).run(
        orders, lambda: footprint.small_values - most, _memory_ahead(state)
    )


def require_turn_to_fill(state: State, path: str) -> None:
    """Fetches would take each block as it stops being fresh, and a writer would never get one."""
    if state.clock.uptime - state.caches.writer_waited_at < _WRITERS_TURN_SECONDS:
        raise path_error(errno.EAGAIN, path, "a write needs the room first")


def reason_to_wait(state: State, path: str) -> OSError | None:
    """Why a write that finds nothing to evict may find something soon."""
    if state.clock.uptime - state.caches.fill_granted_at < _FILL_SECONDS:
        return path_error(errno.EAGAIN, path, "fetches from a bucket hold the room")
    return None


def drop_blocks(state: State, file: File, first: int, last: int) -> int:
    """As `residency.drop`, but it leaves alone the blocks that a kept version may share."""
    if file.inode in state.names.kept.predecessors:
        return 0
    freed = residency.drop(state, file, first, last)
    if (origin := state.backings.origin(file.inode)) and origin.absent >= file.size:
        state.caches.forget(file.inode)
    return freed


class _Round:
    """One call's share of the work. `members` are those that lack room, if DataNodes do."""

    def __init__(
        self,
        state: State,
        path: str,
        spared: Iterable[str],
        members: Iterable[Member] = (),
        is_ahead: bool = False,
    ) -> None:
        self._state = state
        self._path = path
        self._spared = _on_the_way(state, spared)
        self._members = {member.number for member in members}
        self._is_for_memory = not self._members
        self._is_ahead = is_ahead
        self._being_written: set[int] | None = None
        self._work = 0
        self._has_evicted = self._has_met_fresh = False

    def run(self, orders: Collection[Recency], lack: Callable[[], int], more: int = 0) -> bool:
        """Evicts until `lack`, in bytes, is no longer positive, and if it can some `more`."""
        state = self._state
        caching.forget_old_fills(state)
        if self._members and not _have_cached_blocks(state, self._members):
            return self._give_up()
        self._evict_while(orders, lambda: lack() + more)
        if self._work >= _WORK_AT_ONCE and self._members and not self._has_evicted:
            # What lies on these members is far down the order, so all before it has to go.
            self._work, self._members = 0, set()
            self._evict_while(orders, lack)
        return lack() <= 0 or self._give_up()

    def _give_up(self) -> bool:
        if self._is_ahead:
            return False
        state = self._state
        if self._has_met_fresh and self._path + "/" not in state.backings.prefixes:
            state.caches.writer_waited_at = state.clock.uptime
        is_under_way = self._work >= _WORK_AT_ONCE or self._has_met_fresh or _is_freeing(state)
        if is_under_way or caching.is_incomplete(state):
            code = errno.EINPROGRESS if self._has_evicted else errno.EAGAIN
            raise path_error(code, self._path, "cached files are still being evicted")
        return False

    def _evict_while(self, orders: Collection[Recency], lack: Callable[[], int]) -> None:
        state = self._state
        candidates = {order: iter(order) for order in orders}
        while candidates and self._work < _WORK_AT_ONCE:
            self._finish_freeing()
            if (lacking := lack()) <= 0 or _is_freeing(state):
                return
            order = min(candidates, key=operator.attrgetter("oldest_tick"))
            if (inode := next(candidates[order], None)) is None:
                del candidates[order]
            elif (node := state.names.nodes.get(inode)) is None:
                state.caches.forget(inode)
            elif node.parent in state.caches.evictable:
                self._evict_entry(order, node)
            elif isinstance(node, File) and residency.is_clean(state, node):
                self._evict_clean(node, lacking)
            else:
                state.caches.forget(inode)
            self._work += 2
        self._finish_freeing()

    def _finish_freeing(self) -> None:
        """What has been evicted counts as room only once it is out of the trash."""
        names = self._state.names
        if names.kept.unchecked or names.kept_trees:
            searched = names.holders.total if names.kept_trees else 0
            holds.release_unheld(self._state)
            self._work += _EVICTION_WORK + searched
        while names.is_sweeping and self._work < _WORK_AT_ONCE:
            names.sweep(8)
            self._work += 24

    def _evict_entry(self, order: Recency, node: Node) -> None:
        state = self._state
        if node.inode in self._spared or node.inode in self._uploads():
            return
        if state.names.holders.counts.get(node.inode):
            order.use(node.inode)  # It is open, so its room would not come back.
            return
        if isinstance(node, Directory):
            state.names.settle()
            if self._is_ahead and state.clock.last_change - node.summary.changed < _WRITING_SECONDS:
                self._work = _WORK_AT_ONCE  # Those after it were used later still.
                return
        elif not self._is_of_use(node):
            return
        state.record(c.Removed(node.inode))
        state.caches.evictions += 1
        self._work += _EVICTION_WORK
        self._has_evicted = True

    def _evict_clean(self, file: File, lacking: int) -> None:
        """Its blocks go in turn, from where the last eviction left off. That trails a reader."""
        state, inode = self._state, file.inode
        origin, hands = state.backings.origin(inode), state.caches.hands
        if origin is None or state.backings.is_pinned(origin):
            state.caches.forget(inode)
            return
        # A call that lacks memory has already checked its change against the file's blocks.
        if (self._is_for_memory and inode in self._spared) or not self._is_of_use(file):
            return
        start = hands.get(inode, 0)
        for offset, end in (start, file.size), (0, start):
            while offset < end and lacking > 0 and self._work < _WORK_AT_ONCE:
                first, last, offset = self._next_run(file, offset, lacking)
                if freed := drop_blocks(state, file, first, last) if last or not file.blocks else 0:
                    state.backings.by_id[origin.backing].evictions += 1
                    self._work += 3 * _EVICTION_WORK
                    self._has_evicted, lacking = True, lacking - freed
                    file = state.names.file(inode) or file
                if inode in state.caches.with_blocks:
                    hands[inode] = offset

    def _next_run(self, file: File, offset: int, lacking: int) -> tuple[int, int, int]:
        """The indexes of blocks that may go, or 0 and 0, and the offset after those looked at."""
        first = last = file.block_index(offset)
        for packed in file.blocks[first : first + _BLOCKS_AT_ONCE]:
            block = unpack_block(packed)
            self._work += 1
            is_fresh = (file.inode, block.start) in self._state.caches.fresh
            if is_fresh or block.is_absent:
                self._has_met_fresh |= is_fresh and not block.is_absent
                if last > first:
                    return first, last, block.start
                first = last = last + 1
            else:
                last, lacking = last + 1, lacking - block.size
            offset = block.start + block.size
            if lacking <= 0:
                break
        if not file.blocks:
            return 0, 0, file.size
        return (first, last, offset) if last > first else (0, 0, offset)

    def _is_of_use(self, file: File) -> bool:
        """False if it is sure to free nothing on the members that lack room."""
        if not self._members or len(file.blocks) > _SHORT_FILE:
            return True
        self._work += len(file.blocks)
        blocks = map(unpack_block, file.blocks)
        return any(copy.member in self._members for block in blocks for copy in block.copies)

    def _uploads(self) -> set[int]:
        """The nodes on the way to a file that is being written."""
        if self._being_written is None:
            names = self._state.names
            paths = (path for lease, path in names.uploads if names.is_uploading(lease, path))
            self._being_written = _on_the_way(self._state, paths)
        return self._being_written


def _on_the_way(state: State, paths: Iterable[str]) -> set[int]:
    return {node.inode for path in paths for node in state.names.descend(path.split("/")[1:])}


def _members_for(state: State, rule: CopyRule) -> list[Member]:
    return [m for m in state.pool.placement.members if m.registration.tier >= (rule[0] or 0)]


def _room(member: Member) -> int:
    """The pages that are free, or soon will be."""
    return (member.free.pages if member.free else 0) + member.retired_pages


def _memory_ahead(state: State) -> int:
    return min(state.settings.memory // _MEMORY_SHARE, _MOST_MEMORY_AHEAD)


def _have_cached_blocks(state: State, members: set[int]) -> bool:
    """If not, no eviction could help them, and the whole cache would go for nothing."""
    return state.caches.has_replicated or any(state.pool.members[n].cached_pages for n in members)


def _is_freeing(state: State) -> bool:
    """Whether room is on its way back already, so that to evict more would be to evict too much."""
    names = state.names
    return bool(names.is_sweeping or names.kept_trees or names.holders.doubted)


def _estimate_small_values(state: State) -> int:
    order = state.caches.small_values
    files = filter(None, map(state.names.file, itertools.islice(order, 8)))
    return len(order) * max((len(file.head) for file in files), default=0)

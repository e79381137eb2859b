"""Goes through what was least recently used, and evicts it, for the length of one call."""

import errno
from collections.abc import Callable, Collection, Iterable

from crail.namenode.state import caching, holds, residency
from crail.namenode.state import changes as c
from crail.namenode.state.core import State
from crail.namenode.state.member import Member
from crail.namenode.state.nodes import Directory, File, Node
from crail.namenode.state.recency import Recency
from crail.wire.blocks import unpack_block
from crail.wire.errors import path_error

# A unit of work is a look at a block, which takes a microsecond or two.
_WORK_AT_ONCE, _EVICTION_WORK = 2400, 12
_SHORT_FILE, _BLOCKS_AT_ONCE = 16, 64
# A tree that changed this lately may be half written, so only a write that must takes it.
_WRITING_SECONDS = 5.0


class EvictionRound:
    """`members` are those that lack room, if DataNodes do."""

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
        self._candidates = sum(map(len, state.caches.orders))

    def run(self, orders: Collection[Recency], lack: Callable[[], int], more: int = 0) -> bool:
        """Evicts until `lack`, in bytes, is no longer positive, and if it can some `more`."""
        state = self._state
        caching.forget_old_fills(state)
        if self._members and not _have_cached_blocks(state, self._members):
            return self._give_up()
        self._evict_while(orders, lambda: lack() + more)
        state.caches.wants_commit |= self._has_evicted and not self._is_for_memory
        if self._work >= _WORK_AT_ONCE and self._members and not self._has_evicted:
            # What lies on these members is far down the order, so all before it has to go.
            self._work, self._members = 0, set()
            self._evict_while(orders, lack)
        return lack() <= 0 or self._give_up()

    @property
    def _has_shrunk(self) -> bool:
        """It is progress too to strike off what has been pinned, or has become dirty."""
        return sum(map(len, self._state.caches.orders)) < self._candidates

    def _give_up(self) -> bool:
        if self._is_ahead:
            return False
        state = self._state
        if self._has_met_fresh and self._path + "/" not in state.backings.prefixes:
            state.caches.writer_waited_at = state.clock.uptime
        is_under_way = self._work >= _WORK_AT_ONCE or self._has_met_fresh or _is_freeing(state)
        is_under_way |= _has_unchecked_versions(state)
        # Holders that have been silent since a restart give way only if they are asked to.
        if is_under_way:
            holds.reason_to_wait(state)
            code = errno.EINPROGRESS if self._has_evicted or self._has_shrunk else errno.EAGAIN
            raise path_error(code, self._path, "cached files are still being evicted")
        if error := caching.reason_to_wait(state, self._path):
            raise error
        return False

    def _evict_while(self, orders: Collection[Recency], lack: Callable[[], int]) -> None:
        state = self._state
        candidates = {order: iter(order) for order in orders}
        held: dict[int, None] = {}
        while candidates and self._work < _WORK_AT_ONCE:
            self._finish_freeing()
            if lack() <= 0 or _is_freeing(state):
                return
            order = next(iter(candidates))
            if len(candidates) > 1:
                order = min(candidates, key=lambda each: each.oldest_tick)
            if (inode := next(candidates[order], None)) is None:
                del candidates[order]
            elif (node := state.names.nodes.get(inode)) is None:
                state.caches.forget(inode)
            elif node.parent in state.caches.evictable:
                self._evict_entry(order, node)
            elif not (isinstance(node, File) and residency.is_clean(state, node)):
                state.caches.forget(inode)
            elif state.names.holders.counts.get(inode):
                order.use(inode)
                held[inode] = None
            else:
                self._evict_clean(node, lack)
            self._work += 2
        self._finish_freeing()
        # Open files go last: what they give up is lost to their readers if the object changes.
        # Blocks that were just fetched may go in a moment, so those are waited for.
        if held and not (self._has_met_fresh or (candidates and self._has_evicted)):
            spent, self._work = self._work, 0
            for file in filter(None, map(state.names.file, held)):
                if self._work >= _WORK_AT_ONCE or lack() <= 0:
                    break
                self._evict_clean(file, lack)
                self._work += 2
            self._work += spent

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
        if _has_unchecked_versions(state):
            return  # This one would be kept too, and free nothing yet.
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

    def _evict_clean(self, file: File, lack: Callable[[], int]) -> None:
        """Its blocks go in turn, from where the last eviction left off. That trails a reader."""
        state, inode = self._state, file.inode
        origin, hands = state.backings.origin(inode), state.caches.hands
        if origin is None or state.backings.is_pinned(origin):
            state.caches.forget(inode)
            return
        if state.backings.is_being_loaded(origin):
            return
        # A call that lacks memory has already checked its change against the file's blocks.
        if (self._is_for_memory and inode in self._spared) or not self._is_of_use(file):
            return
        start = hands.get(inode, 0)
        for offset, end in (start, file.size), (0, start):
            # The lack is measured anew, since a block may have lain on a member that has room.
            while offset < end and self._work < _WORK_AT_ONCE and (lacking := lack()) > 0:
                first, last, offset = self._next_run(file, offset, lacking)
                may_go = last or not file.blocks
                if may_go and caching.drop_blocks(state, file, first, last):
                    state.backings.by_id[origin.backing].evictions += 1
                    self._work += 3 * _EVICTION_WORK
                    self._has_evicted = True
                    self._finish_freeing()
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
        is_any_member = len(self._members) in (0, len(self._state.pool.members))
        if is_any_member or len(file.blocks) > _SHORT_FILE:
            return True
        self._work += len(file.blocks)
        blocks = map(unpack_block, file.blocks)
        return any(copy.member in self._members for block in blocks for copy in block.copies)

    def _uploads(self) -> set[int]:
        """The nodes on the way to a file that is being written."""
        if self._being_written is None:
            names = self._state.names
            paths = (path for lease, path in names.uploads if names.uploads.is_open(lease, path))
            self._being_written = _on_the_way(self._state, paths)
        return self._being_written


def _on_the_way(state: State, paths: Iterable[str]) -> set[int]:
    return {node.inode for path in paths for node in state.names.descend(path.split("/")[1:])}


def _have_cached_blocks(state: State, members: set[int]) -> bool:
    """If not, no eviction could help them, and the whole cache would go for nothing."""
    return state.caches.has_replicated or any(state.pool.members[n].cached_pages for n in members)


def _is_freeing(state: State) -> bool:
    """Whether room is on its way back already, so that to evict more would be to evict too much."""
    names = state.names
    # A holder that is in doubt may stay silent for long, and clean files need not wait for that.
    return names.is_sweeping or (_has_unchecked_versions(state) and not names.holders.in_doubt)


def _has_unchecked_versions(state: State) -> bool:
    """Whether removed files are kept only until it is known that nobody holds them."""
    return bool(state.names.kept_trees or state.names.holders.doubted)

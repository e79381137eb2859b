"""Makes room by evicting what was least recently used, for a write that needs it.

Freed pages can be used only after a commit and a word with their DataNode. So when all DataNodes
are nearly full, a write also evicts somewhat ahead of its need, and the next ones need not wait.
Nothing is evicted while nobody writes.
"""

import errno
import itertools
from collections.abc import Sequence

from crail.namenode.state import caching
from crail.namenode.state.core import State
from crail.namenode.state.eviction_round import EvictionRound
from crail.namenode.state.member import Member
from crail.namenode.state.placement import CopyRule
from crail.wire.arena import PAGE
from crail.wire.errors import path_error

# A DataNode is nearly full with less than this part of it free, and is then given twice as much.
_HEADROOM_SHARE, _MOST_HEADROOM = 32, (256 << 20) // PAGE
# The same for the NameNode's memory, which is free at once.
_MEMORY_SHARE, _MOST_MEMORY_AHEAD = 1024, 64 << 10
# Fetched bytes have arrived before they are granted blocks, so storing them takes no longer.
_FILL_SECONDS = 2.0
# A backing server reports more often than this that its uploads move.
_UPLOAD_SECONDS = 2.0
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

    return EvictionRound(state, path, [spared], members).run([state.caches.with_blocks], lack)


def evict_ahead(state: State, path: str, rule: CopyRule, chosen: Member) -> None:
    if _room(chosen) >= headroom(chosen) or not state.caches.with_blocks:
        return
    members = _members_for(state, rule)
    if all(_room(member) < 2 * headroom(member) for member in members):
        wanted = 2 * sum(map(headroom, members))
        EvictionRound(state, path, [path], members, is_ahead=True).run(
            [state.caches.with_blocks], lambda: (wanted - sum(map(_room, members))) * PAGE
        )


def headroom(member: Member) -> int:
    return min(member.pages // _HEADROOM_SHARE, _MOST_HEADROOM)


def make_room_in_memory(state: State, path: str, size: int, also_spared: str = "/") -> None:
    """Evicts until that much fits the NameNode's memory. It raises EAGAIN if it may soon."""
    footprint, most = state.footprint, state.settings.memory - size - 1
    EvictionRound(state, path, [path, also_spared]).run(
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
    EvictionRound(state, path, [path]).run(
        orders, lambda: footprint.small_values - most, _memory_ahead(state)
    )


def require_turn_to_fill(state: State, path: str) -> None:
    """Fetches would take each block as it stops being fresh, and a writer would never get one."""
    if state.clock.uptime - state.caches.writer_waited_at < _WRITERS_TURN_SECONDS:
        raise path_error(errno.EAGAIN, path, "a write needs the room first")


def reason_to_wait(state: State, path: str, pages: int, members: list[Member]) -> OSError | None:
    """Why a write that finds nothing to evict may find something soon."""
    if state.clock.uptime - state.caches.fill_granted_at < _FILL_SECONDS:
        return path_error(errno.EAGAIN, path, "fetches from a bucket hold the room")
    uploads = [keys for keys in state.pending.by_backing.values() if keys.size > keys.conflict_size]
    # Each file may fill its last page only in part.
    coming = sum((keys.size - keys.conflict_size) // PAGE + keys.files for keys in uploads)
    if (uploads and coming + max(map(_room, members), default=0) >= pages) or state.pending.trees:
        is_moving = any(state.clock.uptime - keys.moved_at < _UPLOAD_SECONDS for keys in uploads)
        cause = "the store is full until files have been written back; see `crail status`"
        return path_error(errno.EINPROGRESS if is_moving else errno.EAGAIN, path, cause)
    return caching.reason_to_wait(state, path)


def _members_for(state: State, rule: CopyRule) -> list[Member]:
    return [m for m in state.pool.placement.members if m.registration.tier >= (rule[0] or 0)]


def _room(member: Member) -> int:
    """The pages that are free, or soon will be."""
    return (member.free.pages if member.free else 0) + member.retired_pages


def _memory_ahead(state: State) -> int:
    return min(state.settings.memory // _MEMORY_SHARE, _MOST_MEMORY_AHEAD)


def _estimate_small_values(state: State) -> int:
    order = state.caches.small_values
    files = filter(None, map(state.names.file, itertools.islice(order, 8)))
    return len(order) * max((len(file.head) for file in files), default=0)

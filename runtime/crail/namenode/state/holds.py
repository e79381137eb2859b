"""Holds, by which an open file keeps its version. The leader releases what nobody holds.

A new leader knows only who the holders are. Until each has listed its holds again it is *in doubt*,
and nothing that it could hold is released. As with a writer's lease, a holder that stays silent may
just be paused, so that doubt lasts until it is in the way.
"""

import errno
import itertools
from collections.abc import Iterable, Iterator

from crail.namenode.state import changes as c
from crail.namenode.state.blocklist import start_of, stretches
from crail.namenode.state.core import State
from crail.namenode.state.holders import Holder
from crail.namenode.state.kept import own_index
from crail.namenode.state.nodes import File
from crail.namenode.state.tree import ROOT, TRASH
from crail.wire import limits
from crail.wire.errors import path_error

_RECORDS_AT_ONCE = 200
_LOOKS_AT_ONCE = 2000
# A client reports a close within this time, and a writer that lacks room waits that long for one.
_CLOSE_SECONDS = 1.0
# A writer that is told to wait asks again sooner than this.
_RETRY_SECONDS = 2.0


def hold(state: State, path: str, file: File, client: int, number: int) -> None:
    holders = state.names.holders
    if (holder := holders.get(client)) is None:
        holder = _join(state, client)
        holders.in_doubt.discard(client)
    elif len(holder.holds) >= limits.HOLDS:
        cause = f"a client may hold {limits.HOLDS} files open; close some"
        raise path_error(errno.EMFILE, path, cause)
    holder.renewed_at = state.clock.uptime
    _add(state, holder, number, file.inode)


def renew(state: State, client: int, released: Iterable[int]) -> int | None:
    """How many holds the client has left, or None if that is not known."""
    holders = state.names.holders
    if (holder := holders.get(client)) is None:
        return None
    holder.renewed_at = state.clock.uptime
    for number in released:
        _uncount(state, holder.holds.pop(number, 0))
    return None if holder.ticket or client in holders.in_doubt else len(holder.holds)


def begin_listing(state: State, client: int) -> int:
    holder = state.names.holders.get(client) or _join(state, client)
    holder.renewed_at, holder.ticket = state.clock.uptime, state.new_id()
    if holder.holds:
        holder.earlier.append(holder.holds)
        holder.holds = {}
    return holder.ticket


def add_listed(
    state: State, client: int, ticket: int, holds: Iterable[tuple[int, int]], is_last: bool
) -> bool:
    holders = state.names.holders
    if (holder := holders.get(client)) is None or holder.ticket != ticket:
        return False
    holder.renewed_at = state.clock.uptime
    for number, inode in itertools.islice(holds, max(0, limits.HOLDS - len(holder.holds))):
        _add(state, holder, number, inode)
    if is_last:
        holders.ended += holder.earlier
        holder.ticket, holder.earlier = 0, []
        holders.in_doubt.discard(client)
    return True


def leave_if_idle(state: State, client: int) -> None:
    if renew(state, client, ()) == 0:
        state.record(c.HolderLeft(client))


def lapse(state: State) -> None:
    has_lapsed, seconds = state.presence.has_lapsed, state.settings.lease_seconds
    due = (
        client
        for client, holder in state.names.holders.items()
        if holder.renewed_at is not None and has_lapsed(client, holder.renewed_at, seconds)
    )
    for client in list(itertools.islice(due, _RECORDS_AT_ONCE)):
        state.record(c.HolderLeft(client))
    blocks_drain = any(member.draining and member.lacking for member in state.pool.members.values())
    if blocks_drain or state.clock.uptime > limits.PAUSE_SECONDS:
        _give_up_on_silent(state)


def release_unheld(state: State) -> bool:
    """Does some milliseconds of work, and says whether more is due."""
    names = state.names
    holders, unchecked = names.holders, names.kept.unchecked
    if holders.ended:
        ended = holders.ended[0]
        for _ in range(min(len(ended), _LOOKS_AT_ONCE)):
            _uncount(state, ended.popitem()[1])
        if not ended:
            holders.ended.popleft()
    if not holders.in_doubt:
        for _ in range(min(len(holders.doubted), _RECORDS_AT_ONCE)):
            unchecked[holders.doubted.pop()] = None
        # Write-back must first have seen every file of a removed tree.
        if holders.search is None and names.kept_trees and not state.pending.trees:
            holders.search = _search_trees(state)
        if holders.search is not None and next(holders.search, True):
            holders.search = None
    work = 0
    while unchecked and work < _RECORDS_AT_ONCE:
        work += _release_if_unheld(state, unchecked.popitem()[0])
    return _has_work(state)


def reason_to_wait(state: State) -> str | None:
    """Why a write that lacks room may find some soon. Holders in doubt give way to it."""
    names, now = state.names, state.clock.uptime
    holders = names.holders
    if _has_work(state):
        return "removed files are still being freed"
    if holders.in_doubt and (holders.doubted or names.kept_trees):
        _give_up_on_silent(state)
        return "removed files may still be open since before the NameNode's restart"
    if not names.kept.versions.shards:
        return None
    if now - holders.short_at > _RETRY_SECONDS:
        holders.short_since = now
    if now - holders.short_since < _CLOSE_SECONDS:
        holders.short_at = now
        return "removed files are still open"
    return None


def blocks_from(state: State, inode: int, offset: int, most: int) -> tuple[bytes, ...] | None:
    """A kept version's next blocks, from the one that holds `offset`. None if it has gone."""
    if (found := owner(state, inode, offset)) is None:
        return None
    file, index, end = found
    # A kept version's own list has gaps, where its successor has the blocks.
    own = file.blocks[index : min(index + most, file.index_from(end))]
    return tuple(stretches(own)[0].blocks)


def owner(state: State, inode: int, offset: int) -> tuple[File, int, int] | None:
    """The file that lists a kept version's block, the index there, and where its share ends."""
    versions = state.names.kept.versions
    if (version := versions.get(inode)) is None or not version.is_whole:
        return None
    end = version.file.size
    while True:
        file = version.file if version else state.names.file(inode)
        if file is None or offset >= end:
            return None
        if (index := own_index(file, offset)) is not None:
            return file, index, end
        if version is None:
            return None
        if (following := file.index_from(offset)) < len(file.blocks):
            end = min(end, start_of(file.blocks[following]))
        version = versions.get(inode := version.successor)


def _has_work(state: State) -> bool:
    names, holders = state.names, state.names.holders
    is_due = not holders.in_doubt and (holders.doubted or names.kept_trees)
    return bool(is_due or holders.ended or names.kept.unchecked)


def _join(state: State, client: int) -> Holder:
    if len(state.names.holders) >= limits.WATCHED_CONNECTIONS:
        cause = f"{limits.WATCHED_CONNECTIONS} clients hold files open already, which is the most"
        raise OSError(errno.ENFILE, cause)
    state.record(c.HolderJoined(client))
    return state.names.holders[client]


def _add(state: State, holder: Holder, number: int, inode: int) -> None:
    holders = state.names.holders
    holders.counts[inode] = (holders.counts.get(inode) or 0) + 1
    holders.total += 1
    # A call that is sent again may find another file than it did at first.
    _uncount(state, holder.holds.get(number, 0))
    holder.holds[number] = inode


def _uncount(state: State, inode: int) -> None:
    holders, kept = state.names.holders, state.names.kept
    if not (count := holders.counts.get(inode)):
        return
    holders.total -= 1
    if count > 1:
        holders.counts[inode] = count - 1
        return
    del holders.counts[inode]
    if kept.versions.get(inode):
        kept.unchecked[inode] = None


def _release_if_unheld(state: State, inode: int) -> int:
    """Returns the work that it took, in records."""
    holders, kept = state.names.holders, state.names.kept
    version = kept.versions.get(inode)
    if version is None or (version.is_whole and holders.counts.get(inode)):
        return 1
    if version.is_whole and holders.in_doubt and inode < state.first_id:
        holders.doubted.append(inode)
        return 1
    earlier = kept.versions.get(kept.predecessors.get(inode, 0))
    # One that is half released cannot tell which blocks it shares. This one's turn comes after it.
    if earlier is None or earlier.is_whole:
        state.record(c.VersionReleased(inode))
    return 1 + (min(len(version.file.blocks), limits.PAGE_OF_BLOCKS) if earlier else 0)


def _search_trees(state: State) -> Iterator[None]:
    """Takes the held files out of the kept trees, and then lets those go to the trash.

    It goes by the holds, since a tree may have millions of files. Nothing in one can be opened.
    """
    names = state.names
    trees = tuple(itertools.islice(names.kept_trees, _RECORDS_AT_ONCE))
    is_removed, work = {ROOT: False, TRASH: False} | dict.fromkeys(trees, True), 0
    for inode in itertools.chain(list(names.kept.predecessors), names.holders.counts):
        if file := names.file(inode):
            way = [file.parent]
            while way[-1] not in is_removed:
                way.append(names.nodes[way[-1]].parent)
            is_removed.update(dict.fromkeys(way, is_removed[way[-1]]))
            if is_removed[file.parent]:
                state.record(c.Removed(inode))
                work += _LOOKS_AT_ONCE // _RECORDS_AT_ONCE
            work += len(way) - 1
        if (work := work + 1) >= _LOOKS_AT_ONCE:
            work = 0
            yield
    state.record(c.TreesReleased(trees))


def _give_up_on_silent(state: State) -> None:
    """Lets the holders in doubt lapse that have had the time to report, and have not."""
    holders = state.names.holders
    if state.clock.uptime > state.settings.lease_seconds:
        silent = [client for client in holders.in_doubt if holders[client].renewed_at is None]
        for client in silent[:_RECORDS_AT_ONCE]:
            state.record(c.HolderLeft(client))

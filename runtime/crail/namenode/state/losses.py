"""Gives up a cached block that is out of reach or damaged, in place of waiting or repairing.

A clean file's block becomes absent, and is fetched again. An evictable entry goes whole. The blocks
of a DataNode that is down go only as readers miss them, so a quick restart costs the cache little.
"""

import errno
from collections.abc import Iterable

from crail.namenode.state import caching, residency
from crail.namenode.state import changes as c
from crail.namenode.state.core import State
from crail.namenode.state.nodes import File
from crail.namenode.state.placement import DISPOSABLE
from crail.wire.blocks import unpack_block
from crail.wire.errors import path_error

_MOST_WAITING = 1 << 16
_AT_ONCE = 200


def may_give_up(state: State, file: File) -> bool:
    names = state.names
    if names.file(file.inode) is None:
        return False
    if caching.entries_of(state, file):
        return True
    if file.policy.replication != DISPOSABLE and not residency.is_clean(state, file):
        return False
    is_shared = file.inode in names.kept.predecessors or names.drafts.of_file(file.inode)
    # One that has only been renamed can still be fetched from its old key.
    origin = state.backings.origin(file.inode)
    return not is_shared and origin is not None and origin.id == file.id


def give_up(state: State, file: File, offset: int) -> bool:
    """False if the block is not a cache's to lose."""
    if not may_give_up(state, file):
        return False
    if entries := caching.entries_of(state, file):
        state.record(c.Removed(entries[0].inode))
    else:
        index = file.block_index(offset)
        caching.drop_blocks(state, file, index, index + 1)
    return True


def give_up_soon(state: State, file: File, offset: int) -> bool:
    """The same, for a call that may not write to the journal."""
    lost = state.caches.lost
    if may := len(lost) < _MOST_WAITING and may_give_up(state, file):
        lost[file.inode, offset] = None
    return may


def require_within_reach(state: State, file: File, packed: Iterable[bytes]) -> None:
    """Has a reader ask again in a moment, if any of these blocks is to be given up first."""
    lost, offline = state.caches.lost, state.pool.placement.offline
    if not ((lost or offline) and may_give_up(state, file)):
        return
    starts = [
        block.start
        for block in map(unpack_block, packed)
        if block.is_stored
        and ((file.inode, block.start) in lost or offline >= {it.member for it in block.copies})
    ]
    if sum(give_up_soon(state, file, start) for start in starts):
        raise path_error(errno.EAGAIN, file.name, "a cached block has been lost")


def step(state: State) -> bool:
    """Does some milliseconds of work, and says whether more is due."""
    lost = state.caches.lost
    for _ in range(min(len(lost), _AT_ONCE)):
        inode, offset = lost.popitem()[0]
        if file := state.names.file(inode):
            give_up(state, file, offset)
    return bool(lost)

"""Keeps track of what may be evicted, and of when it was last used.

What may be evicted also needs no more than one copy. So wherever it would have the default number,
its replication is `DISPOSABLE`, and that goes back to the default once it must be kept. Trees are
brought in line by a walk between calls. A new leader goes through all nodes, which also finishes
any walk that was cut short.
"""

import errno
import itertools
from collections.abc import Iterator

from crail.namenode.state import changes as c
from crail.namenode.state import residency
from crail.namenode.state.containers import is_container, is_marker
from crail.namenode.state.core import State
from crail.namenode.state.nodes import Directory, File, Node
from crail.namenode.state.placement import DISPOSABLE
from crail.namenode.state.recency import Recency
from crail.namenode.state.tree import ROOT, TRASH
from crail.wire import limits
from crail.wire.blocks import Block
from crail.wire.errors import path_error
from crail.wire.paths import names_of

# A fetched block is not evicted for this long, so that the reader who waits for it gets it.
FRESH_SECONDS = 0.25
_NODES_AT_ONCE = 400


def entries_of(state: State, node: Node) -> list[Node]:
    """The entries of evictable directories that a node is or lies in, the nearest first."""
    entries: list[Node] = []
    if evictable := state.caches.evictable:
        nodes, is_sole = state.names.nodes, len(evictable) == 1
        while node.inode != ROOT and (parent := node.parent) != TRASH:
            if parent in evictable:
                entries.append(node)
                if is_sole:
                    break
            node = nodes[parent]
    return entries


def is_in_evictable(state: State, path: str) -> bool:
    """Whether a path, which need not exist, is an evictable directory or lies in one."""
    way = state.names.descend(names_of(path))
    return not state.caches.evictable.isdisjoint([node.inode for node in way])


def note_use(state: State, node: Node) -> None:
    """It has been read or written."""
    caches = state.caches
    if entries := entries_of(state, node):
        for entry in entries:
            _order_for(state, entry, node).use(entry.inode)
    elif node.inode in caches.with_blocks:
        caches.with_blocks.use(node.inode)
    elif node.inode in caches.small_values:
        caches.small_values.use(node.inode)


def note_fill(state: State, file: File, blocks: list[Block]) -> None:
    caches, now = state.caches, state.clock.uptime
    origin = state.backings.origin(file.inode)
    if origin is None or state.backings.is_pinned(origin):
        return
    _order_for(state, file, file).use(file.inode)
    forget_old_fills(state)
    for block in blocks:
        caches.fresh.pop((file.inode, block.start), None)
        caches.fresh[file.inode, block.start] = now


def forget_old_fills(state: State) -> None:
    fresh, oldest = state.caches.fresh, state.clock.uptime - FRESH_SECONDS
    while fresh and next(iter(fresh.values())) < oldest:
        fresh.popitem(last=False)


def drop_blocks(state: State, file: File, first: int, last: int) -> int:
    """As `residency.drop`, but it leaves alone the blocks that a kept version may share."""
    if file.inode in state.names.kept.predecessors:
        return 0
    freed = residency.drop(state, file, first, last)
    if (origin := state.backings.origin(file.inode)) and origin.absent >= file.size:
        state.caches.forget(file.inode)
    return freed


def note_change(state: State, inode: int) -> None:
    """A node has moved, or has become clean or dirty."""
    node = state.names.nodes[inode]
    _classify(state, node, is_recent=True)
    if isinstance(node, Directory) and node.entries:
        state.caches.to_walk[inode] = None


def note_replication(state: State, inode: int) -> None:
    """A node's replication has been set, or put back to the default."""
    _classify(state, state.names.nodes[inode], is_recent=False)


def note_move(state: State, old: Node) -> None:
    """`old` is the node as it was. A tree is walked only if its move may have changed its lot."""
    if not _may_have_caches(state):
        return
    caches, new = state.caches, state.names.nodes[old.inode]
    is_backed = _is_in_backed(state, old) or _is_in_backed(state, new)
    if is_backed or _is_walking(state) or entries_of(state, old) or entries_of(state, new):
        caches.forget(old.inode)
        note_change(state, old.inode)


def require_may_be_evictable(state: State, path: str) -> None:
    for backing in filter(None, [state.backings.covering(path), *state.backings.within(path)]):
        cause = f"{backing.path} is backed by {backing.url}, so its files are evicted already"
        raise path_error(errno.EINVAL, path, f"{cause}; choose a directory apart from it")
    way = state.names.descend(names_of(path))
    if any(isinstance(node, Directory) and is_container(node) for node in way[1:]):
        cause = "eviction would take an HDF5 container or zarr store apart; choose one above it"
        raise path_error(errno.EINVAL, path, cause)
    evictable = state.caches.evictable
    if len(evictable) >= limits.EVICTABLE_DIRECTORIES and way[-1].inode not in evictable:
        cause = f"{limits.EVICTABLE_DIRECTORIES} directories are evictable, which is the most"
        raise path_error(errno.ENOSPC, path, f"{cause}; put caches together in one")


def require_no_marker(state: State, path: str, parent: int, name: str, first_bytes: bytes) -> None:
    """For a file that is to appear in `parent`. zarr would read evicted chunks as fill values."""
    if parent in state.caches.evictable and is_marker(name, first_bytes):
        cause = "eviction would take an HDF5 container or zarr store apart"
        raise path_error(errno.EINVAL, path, f"{cause}; put it in a subdirectory of the cache")


def require_none_beneath(state: State, node: Node, new: str) -> None:
    """A backed directory must lose nothing but by a client's wish, so no cache may move there."""
    if isinstance(node, Directory) and state.backings.covering(new):
        for inode in state.caches.evictable:
            if any(above.inode == node.inode for above in _way_up(state, inode)):
                cause = "an evictable directory cannot move into a backed one; copy it instead"
                raise path_error(errno.EINVAL, new, cause)


def require_apart_from_evictable(state: State, path: str) -> None:
    """For a directory that is to be backed."""
    for other in evictable_paths(state):
        if f"{other}/".startswith(f"{path}/") or path.startswith(other.rstrip("/") + "/"):
            cause = f"{other} is evictable, and a backed directory must lie apart from it"
            raise path_error(errno.EINVAL, path, cause)


def set_evictable(state: State, directory: Node, evictable: bool) -> None:
    if (directory.inode in state.caches.evictable) != evictable:
        state.record(c.EvictableSet(directory.inode, evictable))
        note_change(state, directory.inode)


def evictable_paths(state: State) -> list[str]:
    ways = (list(_way_up(state, inode)) for inode in state.caches.evictable)
    named = (reversed(way[:-1]) for way in ways if way[-1].inode == ROOT)
    return sorted("/" + "/".join(node.name for node in way) for way in named)


def reason_to_wait(state: State, path: str) -> OSError | None:
    """An error if there may be more to evict than is known yet."""
    if not state.caches.is_surveyed and _may_have_caches(state):
        return path_error(errno.EINPROGRESS, path, "the NameNode is looking for files to evict")
    if _is_walking(state):
        return path_error(errno.EAGAIN, path, "moved trees may have files to evict")
    return None


def step(state: State) -> bool:
    """Does some milliseconds of work, and says whether more is due."""
    caches = state.caches
    if caches.walk is None and not caches.is_surveyed:
        caches.walk = _survey(state)
    if caches.walk is None and caches.to_walk:
        caches.walk = _walk(state)
    if caches.walk and next(itertools.islice(caches.walk, _NODES_AT_ONCE, None), True):
        caches.walk = None
    return _is_walking(state)


def _survey(state: State) -> Iterator[None]:
    """Inodes rise with time, so what was written first is taken to have been used first."""
    nodes = state.names.nodes
    state.caches.is_active |= _may_have_caches(state)
    for inode in nodes if _may_have_caches(state) else ():
        if node := nodes.get(inode):
            _classify(state, node, is_recent=False)
        yield
    state.caches.is_surveyed = True


def _walk(state: State) -> Iterator[None]:
    to_walk = state.caches.to_walk
    while to_walk:
        directory = state.names.nodes.get(to_walk.popitem()[0])
        for node in directory.entries.nodes() if isinstance(directory, Directory) else ():
            note_change(state, node.inode)
            yield
        yield


def _classify(state: State, node: Node, is_recent: bool) -> None:
    entries = entries_of(state, node)
    is_disposable = bool(entries) or node.inode in state.caches.evictable
    if isinstance(node, File) and residency.is_clean(state, node):
        is_disposable, origin = True, state.backings.origin(node.inode)
        has_bytes = origin and origin.absent < node.size and not state.backings.is_pinned(origin)
        if not (entries := [node] if has_bytes else []):
            state.caches.forget(node.inode)
    replication, default = node.policy.replication, state.settings.replication
    if is_disposable and replication in (None, default):
        replication = DISPOSABLE
    elif not is_disposable and replication == DISPOSABLE:
        above = state.names.nodes.get(node.parent, node)
        replication = above.policy.replication if above else None
        if replication in (None, DISPOSABLE):
            replication = default if isinstance(node, File) else None
    if replication != node.policy.replication:
        *_, top = _way_up(state, node.inode)
        if top.inode != ROOT:
            return  # It lies in a removed tree, which a standby may have swept by now.
        policy = c.shared_policy(node.policy._replace(replication=replication))
        state.record(c.PolicySet(node.inode, policy))
        node = state.names.nodes[node.inode]
    for entry in entries:
        order = _order_for(state, entry, node)
        (order.use if is_recent else order.add_earlier)(entry.inode)


def _order_for(state: State, entry: Node, used: Node) -> Recency:
    """The order for an entry in which `used` lies. It takes the entry out of any other."""
    caches = state.caches
    caches.is_active = True
    if type(used) is File and used.blocks:
        caches.has_replicated |= used.policy.replication != DISPOSABLE
        (caches.small_values if type(entry) is File else caches.small_trees).discard(entry.inode)
        return caches.with_blocks
    if type(entry) is File:
        return caches.small_values
    return caches.with_blocks if entry.inode in caches.with_blocks else caches.small_trees


def _way_up(state: State, inode: int) -> Iterator[Node]:
    """The node, and those above it up to the root or to the top of a removed tree."""
    yield (node := state.names.nodes[inode])
    while node.inode != ROOT and node.parent != TRASH:
        yield (node := state.names.nodes[node.parent])


def _is_in_backed(state: State, node: Node) -> bool:
    backed = {backing.inode for backing in state.backings.by_id.values()}
    return bool(backed) and any(above.inode in backed for above in _way_up(state, node.parent))


def _is_walking(state: State) -> bool:
    return state.caches.walk is not None or bool(state.caches.to_walk)


def _may_have_caches(state: State) -> bool:
    return state.caches.had_evictable or bool(state.backings.prefixes)

"""Changes to names and files. Each is checked whole before any part of it is recorded."""

import errno
import functools
import re
from typing import NamedTuple

from crail.namenode.state import admission, attributes, caching, eviction, holds, tracking
from crail.namenode.state import changes as c
from crail.namenode.state.changes import shared_policy
from crail.namenode.state.core import State
from crail.namenode.state.drafts import Draft
from crail.namenode.state.lookups import existing
from crail.namenode.state.nodes import Directory, File, Node
from crail.namenode.state.placement import DISPOSABLE
from crail.namenode.state.sizes import utf8_length
from crail.namenode.state.tree import ROOT
from crail.wire import limits
from crail.wire.attrs import TIMES
from crail.wire.blocks import Block, unpack_block
from crail.wire.errors import path_error
from crail.wire.paths import names_of
from crail.wire.quantities import format_size
from crail.wire.records import AttrChanges, Condition, Policy

_MOST_UNMERGED = 8
_DEEP = 12
# Small values may take one part in this many of the NameNode's memory.
_SMALL_VALUES_SHARE = 4
# A directory and a name that break no rule for paths, are not deep, and are quick to check.
_PLAIN_NAME = rf"[ -.0-~]{{1,{limits.NAME_BYTES}}}+"
# The group is not possessive, since Python before 3.11.5 matches such groups wrongly.
_PLAIN_PATH = re.compile(rf"((?:/{_PLAIN_NAME}(?=/)){{0,{_DEEP - 1}}})/(?!\.\.?$)({_PLAIN_NAME})")


class Target(NamedTuple):
    """Where a path leads: to `found`, or to `missing` names below the directory `above`."""

    above: Node
    missing: list[str]
    found: Node | None

    @property
    def file(self) -> File | None:
        return self.found if isinstance(self.found, File) else None


def locate(state: State, path: str) -> Target:
    names = names_of(path)
    if len(names) > _DEEP:
        # A change takes a step to settle for each name, so those of deep ones must not pile up.
        state.names.settle()
    way = state.names.descend(names)
    node, depth = way[-1], len(way) - 1
    # Every write comes through here, and a named tuple's own constructor is slow.
    if depth == len(names):
        return tuple.__new__(Target, (way[depth - 1], [], node))
    if isinstance(node, File):
        raise path_error(errno.ENOTDIR, path, f"Not a directory: /{'/'.join(names[:depth])}")
    return tuple.__new__(Target, (node, names[depth:], None))


def locate_file(state: State, path: str, condition: Condition | None = None) -> Target:
    """Where a file may be written, if `condition` allows it."""
    state.backings.require_writable(path)
    target = locate(state, path)
    found = target.found
    if isinstance(found, Directory):
        raise path_error(errno.EISDIR, path)
    if condition is None:
        return target
    if condition.continues and found is None and caching.is_in_evictable(state, path):
        cause = "it has been evicted or removed, so nothing was appended; write all of it again"
        raise path_error(errno.ESTALE, path, cause)
    if condition.replaces not in (None, found.id if found else 0):
        if condition.replaces == 0:
            raise path_error(errno.EEXIST, path)
        now = f"is {found.id} now" if found else "has been removed"
        raise path_error(errno.ESTALE, path, f"the file to replace, {condition.replaces}, {now}")
    return target


def policy_for(state: State, target: Target, asked: Policy | None, append: bool) -> Policy:
    """A file's policy, with what was left out filled in from the file before it, or the defaults.

    A ttl of the file's own belongs to its contents, so only an append keeps it.
    """
    inherited, keeps_ttl = (target.found or target.above).policy, append and bool(target.found)
    if inherited.replication == DISPOSABLE:
        # A clean file's successor is dirty, and needs the copies that its directory asks for.
        inherited = inherited._replace(replication=target.above.policy.replication)
    return _resolve(asked, inherited, keeps_ttl, state.settings.replication)


@functools.lru_cache(maxsize=1024)
def _resolve(asked: Policy | None, old: Policy, keeps_ttl: bool, replication: int | None) -> Policy:
    inherited = Policy(old.tier, old.replication or replication, old.ttl if keeps_ttl else None)
    return shared_policy((asked or inherited).over(inherited))


def put(
    state: State,
    path: str,
    value: bytes,
    policy: Policy | None,
    condition: Condition | None,
    now: float,
) -> int:
    """Keeps a small value and returns its id, or 0 if it belongs on a DataNode."""
    if condition is None and (id := _put_plainly(state, path, value, policy, now)):
        return id
    target = locate_file(state, path, condition)
    append = condition is not None and condition.append
    growth = len(value)
    if isinstance(old := target.found, File):
        if not append:
            growth -= len(old.head)
        elif value and _awaits_merging(old):
            return 0
    if growth > 0 and not find_room_for_value(state, path, growth):
        return 0
    return write(state, path, target, value, [], 0, policy, condition, now)


def _put_plainly(state: State, path: str, value: bytes, asked: Policy | None, now: float) -> int:
    """The commonest `put`, in few steps: its directory is there, and memory is not short.

    In any other case it does nothing, and returns 0.
    """
    if (backed := state.backings.prefixes) and (path.startswith(backed) or state.pending.trees):
        return 0
    if not (match := _PLAIN_PATH.fullmatch(path)):
        return 0
    above, name = match.groups()
    directory = state.names.find(above) if above else state.names.nodes[ROOT]
    if type(directory) is not Directory or not has_room_for_value(state, len(value) + 1):
        return 0
    if type(old := directory.entries.get(name)) is Directory:
        return 0
    if state.caches.evictable:
        caching.require_no_marker(state, path, directory.inode, name, value)
    policy = _resolve(asked, (old or directory).policy, False, state.settings.replication)
    id = state.new_id()
    fields = id, directory.inode, name, now, policy, id, len(value), value, (), 0, None
    state.record(tuple.__new__(c.FileCreated, fields))
    if state.caches.evictable:
        caching.note_use(state, state.names.nodes[id])
    return id


def has_room_for_value(state: State, growth: int) -> bool:
    footprint, memory = state.footprint, state.settings.memory
    return growth <= 0 or (
        footprint.small_values + growth <= memory // _SMALL_VALUES_SHARE
        and footprint.in_use + growth <= memory
    )


def find_room_for_value(state: State, path: str, growth: int) -> bool:
    """Evicts if need be, but nothing on the way to `path`."""
    if state.caches.is_active and not has_room_for_value(state, growth):
        budget = state.settings.memory // _SMALL_VALUES_SHARE
        if state.footprint.small_values + growth > budget:
            eviction.make_room_for_value(state, path, growth, budget)
        if state.footprint.in_use + growth > state.settings.memory:
            eviction.make_room_in_memory(state, path, growth)
    return has_room_for_value(state, growth)


def write(
    state: State,
    path: str,
    target: Target,
    head: bytes,
    blocks: list[Block],
    lease: int,
    policy: Policy | None,
    condition: Condition | None,
    now: float,
    draft: Draft | None = None,
) -> int:
    """Makes a file, or adds to one, of `head`, a lease's `blocks` or a draft. Its new id."""
    old, append = target.file, condition is not None and condition.append
    kept = old if append else None
    attrs = None if condition is None else attrs_after_write(state, path, kept, condition.attrs)
    if old is None:
        require_memory(state, path)
    if blocks or draft:
        count = len(draft.blocks if draft else blocks) + (len(kept.blocks) if kept else 0)
        require_room_for_blocks(state, path, count, len(old.blocks) if old else 0)
    size = len(head) + (kept.size if kept else 0) + (draft.end if draft else 0)
    packed = []
    for block in blocks:
        packed.append(Block(size, *block[1:]).pack())
        size += block.size
    if is_tracked := state.backings.prefixes:
        admission.require_fit(state, path, policy)
        if kept:
            admission.require_whole(state, path, kept)
        elif old:
            tracking.dropping(state, path, old, now)
    policy = policy_for(state, target, policy, append)
    parent, name = (old.parent, old.name) if old else make_parents(state, target, now)
    if state.caches.evictable:
        caching.require_no_marker(state, path, parent, name, head)
    id = state.new_id()
    if kept:
        state.record(c.Appended(kept.inode, id, now, policy, size, head, tuple(packed), lease))
    else:
        fields = id, parent, name, now, policy, id, size, head, tuple(packed), lease, None
        state.record(tuple.__new__(c.FileCreated, fields))
    if draft:
        state.record(c.DraftUsed(kept.inode if kept else id, draft.id, size - draft.end))
    if attrs is not None:
        state.record(c.AttrsSet(kept.inode if kept else id, attrs))
    if is_tracked:
        tracking.changed(state, path, now)
    if state.caches.evictable:
        caching.note_use(state, state.names.nodes[kept.inode if kept else id])
    return id


def mkdir(state: State, path: str, policy: Policy | None, now: float) -> None:
    target = locate(state, path)
    if target.found is None or policy is not None:
        state.backings.require_writable(path)
        state.backings.require_no_ttl(path, policy)
    if target.found is None:
        require_memory(state, path)
        own = shared_policy((policy or Policy()).over(_handed_down(target)))
        made = _make_directory(state, *make_parents(state, target, now), own, now)
        if state.caches.evictable:
            caching.note_use(state, state.names.nodes[made])
    elif target.file:
        raise path_error(errno.EEXIST, path)
    elif policy is not None:
        own = shared_policy(policy.over(target.found.policy))
        # Jobs make sure of their directory as they start, which must not keep its entries for ever.
        at = None if own.ttl == target.found.policy.ttl else now
        state.record(c.PolicySet(target.found.inode, own, at))


def set_attrs(state: State, path: str, changes: AttrChanges, now: float) -> None:
    node = existing(state, path)
    state.backings.require_writable(path)
    state.record(c.AttrsSet(node.inode, checked_attrs(state, path, node, changes), now))


def rename(state: State, old: str, new: str, replace: bool, now: float) -> None:
    node = existing(state, old)
    if old == new:
        return
    if isinstance(node, Directory) and (node.inode == ROOT or new.startswith(old + "/")):
        raise path_error(errno.EINVAL, old, f"a directory cannot move into itself, to {new}")
    state.backings.require_removable(old)
    state.backings.require_removable(new)
    caching.require_none_beneath(state, node, new)
    target = locate(state, new)
    if isinstance(node, Directory):
        _require_paths_to_fit(state, node, old, new)
    if is_tracked := state.backings.prefixes:
        admission.require_may_move(state, old, new, node, target.found)
    if (found := target.found) is None:
        if len(target.missing) > 1:
            require_memory(state, new, also_spared=old)
    elif found.inode == ROOT:
        raise path_error(errno.EINVAL, new, "the root cannot be replaced")
    elif not replace and type(found) is not type(node):
        raise path_error(errno.ENOTDIR if target.file else errno.EISDIR, new)
    elif not replace and isinstance(found, Directory) and found.entries:
        cause = "Directory not empty; remove it first, or rename with replace=True"
        raise path_error(errno.ENOTEMPTY, new, cause)
    if is_tracked:
        admission.require_whole(state, old, node)
    parent, name = (found.parent, found.name) if found else make_parents(state, target, now)
    if isinstance(node, File):
        caching.require_no_marker(state, new, parent, name, node.head)
    if is_tracked:
        tracking.moving(state, old, new, node, found, now)
    state.record(c.Moved(node.inode, parent, name, now))
    if is_tracked:
        tracking.changed(state, new, now, old)
    caching.note_move(state, node)


def remove(state: State, path: str, recursive: bool, now: float) -> None:
    node = existing(state, path)
    if node.inode == ROOT:
        raise path_error(errno.EINVAL, path, "the root cannot be removed")
    state.backings.require_removable(path)
    if not recursive and isinstance(node, Directory) and node.entries:
        raise path_error(errno.ENOTEMPTY, path)
    if is_tracked := state.backings.prefixes:
        admission.require_turn(state, path, node)
        tracking.dropping(state, path, node, now)
    state.record(c.Removed(node.inode, now))
    if is_tracked:
        tracking.changed(state, path, now)


def require_memory(state: State, path: str, size: int = 0, also_spared: str = "/") -> None:
    """It may evict, but nothing on the way to the paths that it is given."""
    if state.footprint.in_use + size >= state.settings.memory:
        if state.caches.is_active:
            eviction.make_room_in_memory(state, path, size, also_spared)
            if state.footprint.in_use + size < state.settings.memory:
                return
        if state.names.is_sweeping:
            raise path_error(errno.EAGAIN, path, "removed files are still being freed")
        if reason := holds.reason_to_wait(state):
            raise path_error(errno.EAGAIN, path, reason)
        cause = f"the NameNode's {format_size(state.settings.memory)} of memory for names is full"
        raise path_error(errno.ENOSPC, path, f"{cause}; remove files or raise its --memory")


def checked_attrs(state: State, path: str, node: Node | None, changes: AttrChanges) -> bytes:
    attrs = attributes.changed(state, path, node, changes)
    if len(attrs) > len((node and state.names.attrs.get(node.inode)) or b""):
        require_memory(state, path, len(attrs))
    return attrs


def attrs_after_write(
    state: State, path: str, kept: File | None, changes: AttrChanges
) -> bytes | None:
    """The packed attributes of a file whose content changes, or None if they stay as they are."""
    if kept is not None and state.names.attrs.has_times(kept.inode):
        changes = ((TIMES, None), *changes)
    return checked_attrs(state, path, kept, changes) if changes else None


def _require_paths_to_fit(state: State, directory: Directory, old: str, new: str) -> None:
    """Release 0.1.0 let trees pass the limits, so a move that makes nothing worse is allowed."""
    state.names.settle()
    path_bytes, depth, _ = directory.summary.greatest()
    for beneath, before, after, limit, unit in (
        (path_bytes, utf8_length(old), utf8_length(new), limits.PATH_BYTES, "bytes"),
        (depth, old.count("/"), new.count("/"), limits.PATH_DEPTH, "names"),
    ):
        if after > before and after + beneath > limit:
            cause = f"a path beneath it would have {after + beneath} {unit}, and may have {limit}"
            remedy = "move it to a shorter path"
            raise path_error(errno.ENAMETOOLONG, old, f"File name too long: {cause}; {remedy}")


def _handed_down(target: Target) -> Policy:
    """A new directory gets no ttl from above, since that applies to it as a whole."""
    return shared_policy((*target.above.policy[:2], None))


def require_room_for_blocks(state: State, path: str, count: int, count_before: int) -> None:
    if count > limits.FILE_BLOCKS:
        raise path_error(errno.EFBIG, path, f"a file may have {limits.FILE_BLOCKS} blocks")
    if count > count_before:
        require_memory(state, path)


def _awaits_merging(file: File) -> bool:
    """Whether it should take no more inline blocks. One log must not use up the whole budget."""
    count = len(file.blocks)
    last = (unpack_block(file.blocks[count - back]) for back in range(_MOST_UNMERGED, 0, -1))
    return count >= limits.FILE_BLOCKS or (count >= _MOST_UNMERGED and all(b.inline for b in last))


def make_parents(state: State, target: Target, now: float) -> tuple[int, str]:
    """Makes all the missing names but the last, and returns that with its parent."""
    parent = target.above.inode
    for name in target.missing[:-1]:
        parent = _make_directory(state, parent, name, _handed_down(target), now)
    return parent, target.missing[-1]


def _make_directory(state: State, parent: int, name: str, policy: Policy, now: float) -> int:
    id = state.new_id()
    state.record(c.DirectoryCreated(id, parent, name, now, policy))
    return id

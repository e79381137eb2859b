"""What a mount asks about names: each answer has all that `stat` needs, attributes included."""

import errno

from crail.namenode.state import attributes, files, lookups
from crail.namenode.state import changes as c
from crail.namenode.state.core import State
from crail.namenode.state.nodes import Directory, Node
from crail.wire.errors import path_error
from crail.wire.paths import join
from crail.wire.records import AttrChanges, Entry


def look_up(state: State, path: str) -> Entry | None:
    node = state.names.find(path)
    if node is None:
        state.backings.require_listed(path)
        return None
    return _entry(state, node, path)


def listed(state: State, path: str, after: str) -> list[tuple[str, Entry]]:
    directory = lookups.existing(state, path)
    if not isinstance(directory, Directory):
        raise path_error(errno.ENOTDIR, path)
    state.backings.require_listed(path)
    nodes = filter(None, map(directory.entries.get, directory.entries.page(after)))
    return [(node.name, _entry(state, node, join(path, node.name))) for node in nodes]


def make_directory(state: State, path: str, attrs: AttrChanges, now: float) -> Entry:
    target = files.locate(state, path)
    if target.found is not None:
        raise path_error(errno.EEXIST, path)
    if len(target.missing) > 1:
        raise path_error(errno.ENOENT, path)
    packed = files.checked_attrs(state, path, None, attrs)
    files.mkdir(state, path, None, now)
    made = lookups.existing(state, path)
    if packed:
        state.record(c.AttrsSet(made.inode, packed))
    return _entry(state, made, path)


def rename_new(state: State, old: str, new: str, now: float) -> None:
    if state.names.find(new) is not None:
        raise path_error(errno.EEXIST, new)
    files.rename(state, old, new, False, now)


def _entry(state: State, node: Node, path: str) -> Entry:
    attrs, backings = attributes.of(state, node), state.backings
    backing = backings.covering(path) if f"{path}/".startswith(backings.prefixes) else None
    is_read_only = backing is not None and not backing.write_back
    if not isinstance(node, Directory):
        return Entry(node.inode, node.id, node.size, False, node.mtime, attrs, is_read_only)
    state.names.settle()
    changed = node.summary.changed + state.clock.wall_offset
    return Entry(node.inode, node.inode, 0, True, changed, attrs, is_read_only)

"""Notes which keys a client's change concerns, so that write-back can make the bucket follow.

Only clients' own writes, renames and removals come here. So no eviction, refresh or detaching can
ever lead to the deletion of an object.

A tree moves or goes in one step, however large. Its keys are noted afterwards, a few at a time, and
a removed tree is not swept until then. Meanwhile no bucket is changed, because it is not yet known
which objects the tree's files still need.
"""

import errno
from collections.abc import Iterator

from crail.namenode.state import caching, residency
from crail.namenode.state import changes as c
from crail.namenode.state.backed import Backing, Origin
from crail.namenode.state.changes import KeyPending, shared_policy
from crail.namenode.state.core import State
from crail.namenode.state.nodes import Directory, File, Node
from crail.namenode.state.tree import ROOT, TRASH
from crail.wire.errors import path_error

MARKER = ""
"""Stands for the version of any empty object whose key is a directory's, with a final slash."""

_MOST_REMEMBERED = 4096
# A unit of work is the noting of one short key.
_WORK_IN_CALL, WORK_IN_UPKEEP = 24, 100


def key_of(state: State, path: str) -> tuple[Backing, str] | None:
    """Where a path is written back to, if anywhere."""
    backing = state.backings.covering(path)
    if backing is None or not backing.write_back or backing.is_detaching:
        return None
    return backing, path[len(backing.prefix) :]


def path_of(state: State, node: Node) -> str | None:
    """None if it lies in a removed tree."""
    names = []
    while node.inode != ROOT:
        if node.parent == TRASH:
            return None
        names.append(node.name)
        node = state.names.directory(node.parent)
    return "/" + "/".join(reversed(names))


def file_at(state: State, backing: Backing, key: str) -> File | None:
    node = state.names.find(backing.prefix + key)
    return node if isinstance(node, File) else None


def is_dirty(state: State, file: File) -> bool:
    if residency.is_clean(state, file):
        return False
    return state.backings.covering(path_of(state, file) or "") is not None


def owed_since(pending: KeyPending) -> int:
    """An id from the moment of the oldest change that the key has yet to bring to the bucket."""
    return min(filter(None, (pending.id, pending.carried, pending.carried_earlier)))


def require_noted(state: State, path: str) -> None:
    if state.pending.trees:
        raise path_error(errno.EINPROGRESS, path, "a moved or removed tree is being gone through")


def dropping(state: State, path: str, node: Node, now: float) -> None:
    """Call it just before a client removes a node, or puts another in its place."""
    if isinstance(node, Directory):
        _note_tree(state, node, now, path)
    elif origin := state.backings.origin(node.inode):
        _note_origin(state, origin, 0, now)


def moving(state: State, old: str, new: str, node: Node, found: Node | None, now: float) -> None:
    """Call it just before a client renames a node, in place of `found` if any."""
    if found is not None:
        dropping(state, new, found, now)
    if isinstance(node, Directory):
        _note_tree(state, node, now, old, new)


def changed(state: State, path: str, now: float, old: str = "") -> None:
    """Call it once a client has changed what is at a path, or has renamed `old` to it."""
    if isinstance(file := state.names.find(path), File):
        _note_file(state, file, path, now, old)
        if old:
            _note_vacancy(state, old, _destination(state, old, path, state.new_id()))
    else:
        _note_vacancy(state, path, None)
    if old:
        _remember(state, old)
    if file is None:
        _remember(state, path)
    # A small tree is done at once, so that a stream of them cannot hold the uploads up.
    note_trees(state, _WORK_IN_CALL)


def attached(state: State, backing: Backing, now: float) -> None:
    """A directory has come under write-back, so the files that it had are dirty."""
    _note_tree(state, state.names.directory(backing.inode), now)


def note_trees(state: State, work: int) -> None:
    pending = state.pending
    while work > 0 and pending.trees:
        tree = next(iter(pending.trees.values()))
        pending.walk = pending.walk or _walk(state, tree)
        if (done := next(pending.walk, None)) is None:
            pending.walk = None
            state.record(c.TreeNoted(tree.id))
        work -= done or 1


def update(state: State, pending: KeyPending) -> None:
    if state.pending.of(pending.backing).get(pending.key) != pending:
        state.record(pending)


def _note_tree(
    state: State, directory: Directory, now: float, old: str = "", new: str = ""
) -> None:
    # Any directory may have come out of a tree that has not been gone through yet.
    if not old or state.pending.trees or key_of(state, old) or key_of(state, new):
        state.record(c.TreeChanged(state.new_id(), directory.inode, now, old, new))


def _walk(state: State, tree: c.TreeChanged) -> Iterator[int]:
    """Yields the work that it has done. Clients go on meanwhile, so it goes by where things are."""
    place, moved_to = key_of(state, tree.old), _destination(state, tree.old, tree.new, tree.id)
    # For each directory from the top down: the key that it had, and the rest of its entries.
    waiting: list[tuple[str, Iterator[Node]]] = [("", iter([state.names.nodes[tree.inode]]))]
    while waiting:
        above, rest = waiting[-1]
        if (node := next(rest, None)) is None:
            waiting.pop()
            continue
        path = path_of(state, node)
        if isinstance(node, Directory):
            key = f"{above}{node.name}/" if above else f"{place[1] if place else ''}/"
            waiting.append((key, node.entries.nodes()))
            if path and key_of(state, path):
                _clear_ttl(state, node)
            if place:
                marker = _pending(state, place[0], key, tree.at)
                update(state, marker._replace(version=MARKER, is_removed=True))
        elif path is not None:
            old = place[0].prefix + above + node.name if place else ""
            _note_file(state, node, path, tree.at, old)
        elif origin := state.backings.origin(node.inode):
            _note_origin(state, origin, 0, tree.at)
            # Its key takes about as much memory as it did, so a removal needs none.
            state.record(c.Removed(node.inode))
        yield 1 + len(path or above) // 64
    if place:
        for key in state.pending.of(place[0].id).keys.under(place[1]):
            _note_vacancy(state, place[0].prefix + key, moved_to)
            yield 1 + len(key) // 64


def _note_file(state: State, file: File, path: str, now: float, old: str) -> None:
    """`old` is where the file has been renamed from, if anywhere."""
    place, left = key_of(state, path), key_of(state, old)
    source = state.pending.of(left[0].id).get(left[1]) if left else None
    # A clean file may have come back to where it was.
    if residency.is_clean(state, file) and not (place and _is_pending(state, *place)):
        return
    if origin := state.backings.origin(file.inode):
        _note_origin(state, origin, file.inode, now)
        caching.note_change(state, file.inode)  # It must have its copies before its object goes.
    if place:
        _clear_ttl(state, file)
        pending = _pending(state, *place, now)
        if source:
            # Whoever waits for the old key must now wait for this one.
            first = owed_since(source)
            pending = pending._replace(carried=min(first, pending.carried or first))
        update(state, pending._replace(size=file.size, is_removed=False, moved_to=None))
        # Its bytes may have changed though its record has not.
        state.pending.of(place[0].id).on_change(place[1])


def _note_origin(state: State, origin: Origin, heir: int, now: float) -> None:
    """Keeps what is known of an object, whose file has changed, moved or gone."""
    backing = state.backings.by_id.get(origin.backing)
    if backing is None or backing.is_detaching:
        return
    there, pending = file_at(state, backing, origin.key), _pending(state, backing, origin.key, now)
    its = state.backings.origin(there.inode) if there else None
    seen = its.version if its and its[:2] == origin[:2] else None
    # After a conflict, a file may be left with an origin that a later version has replaced.
    if {seen, pending.version} <= {None, origin.version}:
        pending = pending._replace(version=origin.version, heir=heir, is_removed=not there)
        update(state, pending._replace(size=there.size if there else None))


def _note_vacancy(state: State, path: str, moved_to: tuple[str, int] | None) -> None:
    """A client has taken away whatever was at this path."""
    if (place := key_of(state, path)) and file_at(state, *place) is None:
        pending = state.pending.of(place[0].id).get(place[1])
        if pending:
            moved_to = moved_to or pending.moved_to
            update(state, pending._replace(size=None, is_removed=True, moved_to=moved_to))


def _destination(state: State, old: str, new: str, id: int) -> tuple[str, int] | None:
    """What has to be uploaded before the objects at `old` are deleted.

    For a tree that another has replaced, it is that other one.
    """
    source, target = key_of(state, old), key_of(state, new or old)
    return (target[1], id) if source and target and source[0] is target[0] else None


def _is_pending(state: State, backing: Backing, key: str) -> bool:
    return state.pending.of(backing.id).get(key) is not None


def _pending(state: State, backing: Backing, key: str, now: float) -> KeyPending:
    found = state.pending.of(backing.id).get(key)
    return found or KeyPending(state.new_id(), backing.id, key, now)


def _clear_ttl(state: State, node: Node) -> None:
    """It would take what the bucket has yet to get, and a refresh would bring back the rest."""
    if (policy := state.names.nodes[node.inode].policy).ttl:
        state.record(c.PolicySet(node.inode, shared_policy(policy._replace(ttl=None))))


def _remember(state: State, path: str) -> None:
    """`persist` must tell a path that has just been removed from one that was mistyped."""
    if key_of(state, path):
        paths = state.pending.removed_paths
        paths[path] = paths.pop(path, None)
        if len(paths) > _MOST_REMEMBERED:
            del paths[next(iter(paths))]

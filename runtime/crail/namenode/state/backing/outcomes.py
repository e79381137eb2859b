"""What becomes of a pending key when the bucket has taken a change, or a conflict is decided."""

from crail.namenode.state import caching, residency, tracking
from crail.namenode.state import changes as c
from crail.namenode.state.backed import Backing, Origin
from crail.namenode.state.backing.merging import Merge
from crail.namenode.state.backing.ordering import heir_of
from crail.namenode.state.changes import KeyPending
from crail.namenode.state.core import State
from crail.namenode.state.nodes import File
from crail.wire.backing import ListedObject


def landed(state: State, backing: Backing, pending: KeyPending, version: str | None) -> None:
    """The key's attempt has made this version of the object, or has deleted it."""
    inode, id, size, _ = pending.attempt or (0, 0, 0, "")
    there = tracking.file_at(state, backing, pending.key)
    # No object is overwritten for any file but its heir, so the new one has the heir's bytes too.
    heir = there if there and there.inode == inode else heir_of(state, pending)
    if heir and version is not None:
        old = state.backings.origin(heir.inode)
        new = Origin(backing.id, pending.key, version, id, size, old.absent if old else 0)
        if old and old[:2] != new[:2]:
            release(state, heir)
        state.record(c.OriginSet(heir.inode, new.pack()))
        caching.note_change(state, heir.inode)
    if there and residency.is_clean(state, there):
        state.record(c.KeySettled(backing.id, pending.key))
    else:
        inode = heir.inode if heir else 0
        state.record(pending._replace(version=version, heir=inode, upload=None, attempt=None))


def disown(state: State, file: File) -> None:
    """Makes a file an ordinary one, which needs its object no more."""
    release(state, file)
    state.record(c.OriginSet(file.inode, b""))


def release(state: State, file: File) -> None:
    """Lets the file's old object be overwritten or deleted."""
    origin = state.backings.origin(file.inode)
    pending = origin and state.pending.of(origin.backing).get(origin.key)
    if pending and pending.heir == file.inode:
        state.record(pending._replace(heir=0))


def keep_store(state: State, pending: KeyPending) -> None:
    """Lets the change go over the object that was in its way, but over no later one."""
    theirs = pending.conflict[1] if pending.conflict else None
    version = theirs[2] if theirs else None
    state.record(pending._replace(version=version, conflict=None))
    if version != pending.version:
        _disown_if_whole(state, pending)


def keep_bucket(state: State, backing: Backing, pending: KeyPending, now: float) -> None:
    """Drops the store's change, and shows the object that was in its way."""
    shown = [pending.conflict[1]] if pending.conflict and pending.conflict[1] else []
    if file := tracking.file_at(state, backing, pending.key):
        shown += _undo_rename(state, backing, file, pending.key, now)
        state.record(c.Removed(file.inode))
    _disown_if_whole(state, pending)
    state.record(c.KeySettled(backing.id, pending.key))
    keys = state.pending.of(backing.id)
    merge = Merge(state, backing, lambda key: keys.get(key) is None)
    merge.now = now
    for listed in shown:
        merge.take(listed, may_defer=False)


def _undo_rename(
    state: State, backing: Backing, file: File, key: str, now: float
) -> list[ListedObject]:
    """Spares the object of a renamed file that is given up, since nothing else has its bytes."""
    origin = state.backings.origin(file.inode)
    if origin is None or origin.backing != backing.id or origin.key == key:
        return []
    source = state.pending.of(backing.id).get(origin.key)
    if source is None or source.size is not None or source.attempt or source.upload:
        return []
    state.record(c.KeySettled(backing.id, origin.key))
    return [(origin.key, origin.size, origin.version, now)]


def _disown_if_whole(state: State, pending: KeyPending) -> None:
    """An heir that lacks bytes keeps its origin, so that its upload says why it fails."""
    heir, origin = heir_of(state, pending), state.backings.origin(pending.heir)
    if heir and origin and not origin.absent:
        disown(state, heir)

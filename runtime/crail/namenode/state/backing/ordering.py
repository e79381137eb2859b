"""What a pending key needs next, and which other key must go first. Nothing here changes the state.

A renamed file's bytes may be only in its old object. So that object is neither deleted nor
overwritten until the file is in the bucket under its new key. Where that will never be, because the
file has left the directory or two files have swapped names, it is first made whole in the store.
"""

import enum
import itertools
from typing import NamedTuple

from crail.namenode.state import residency, tracking
from crail.namenode.state.backed import Backing
from crail.namenode.state.changes import KeyPending
from crail.namenode.state.core import State
from crail.namenode.state.nodes import Directory, File

# A longer chain of keys that wait for each other is taken for a circle.
LONGEST_CHAIN = 16


class Need(enum.Enum):
    NOTHING = "the bucket is as it should be, or must be left as it is"
    CHECK = "an earlier job may have left an upload, or have made its change"
    UPLOAD = "there is a dirty file"
    DELETE = "a client has removed the file"
    DECISION = "there is a conflict"
    TURN = "another key must go first"
    WHOLE_HEIR = "a file that was here must first have all its bytes and copies in the store"


class Next(NamedTuple):
    need: Need
    file: File | None = None
    after: str = ""


def next_for(state: State, backing: Backing, pending: KeyPending) -> Next:
    if pending.attempt or pending.upload:
        return Next(Need.CHECK)
    file = tracking.file_at(state, backing, pending.key)
    if residency.is_clean(state, file) if file else not _is_to_be_deleted(state, backing, pending):
        return Next(Need.NOTHING)
    if pending.conflict:
        return Next(Need.DECISION, file)
    if (other := _blocker(state, backing, pending)) is not None:
        heir = departed_heir(state, backing, pending)
        if heir and not _chain_ends(state, backing, other):
            return Next(Need.WHOLE_HEIR, heir)
        return Next(Need.TURN, file, other)
    other = _unsure_source(state, backing, file) if file else _successor(state, backing, pending)
    if other is not None:
        return Next(Need.TURN, file, other)
    return Next(Need.UPLOAD, file) if file else Next(Need.DELETE)


def heir_of(state: State, pending: KeyPending) -> File | None:
    """The file that has this key's object as its origin, unless it has been removed."""
    file, origin = state.names.file(pending.heir), state.backings.origin(pending.heir)
    if file is None or origin is None or origin[:2] != (pending.backing, pending.key):
        return None
    return None if tracking.path_of(state, file) is None else file


def departed_heir(state: State, backing: Backing, pending: KeyPending) -> File | None:
    heir = heir_of(state, pending)
    return None if heir is tracking.file_at(state, backing, pending.key) else heir


def _is_to_be_deleted(state: State, backing: Backing, pending: KeyPending) -> bool:
    key = pending.key
    if key.endswith("/") and isinstance(state.names.find(backing.prefix + key[:-1]), Directory):
        return False
    return pending.is_removed and pending.version is not None


def _blocker(state: State, backing: Backing, pending: KeyPending) -> str | None:
    """The key that must go first, or "" for a file that has left the directory."""
    if heir := departed_heir(state, backing, pending):
        path = tracking.path_of(state, heir) or ""
        return path[len(backing.prefix) :] if path.startswith(backing.prefix) else ""
    if pending.size is None:
        return None
    # A file cannot take the name of a directory, or the reverse, until the other has gone.
    keys, key = state.pending.of(backing.id).keys, pending.key
    above = (key[:at] for at, letter in enumerate(key) if letter == "/")
    beneath = itertools.islice(keys.under(key), 1, 2)
    return next(itertools.chain(filter(keys.id_of, above), beneath), None)


def _chain_ends(state: State, backing: Backing, key: str) -> bool:
    """Whether this key's turn will come by itself."""
    keys = state.pending.of(backing.id)
    for _ in range(LONGEST_CHAIN):
        if (pending := keys.get(key)) is None:
            return False
        if (following := _blocker(state, backing, pending)) is None:
            return True
        key = following
    return False


def _unsure_source(state: State, backing: Backing, file: File) -> str | None:
    """The old key of a file that was renamed during its upload, until the outcome is known."""
    origin = state.backings.origin(file.inode)
    if origin is None or origin.backing != backing.id or not origin.absent:
        return None
    source = state.pending.of(backing.id).get(origin.key)
    has_left = tracking.file_at(state, backing, origin.key) is not file
    return origin.key if source and source.attempt and has_left else None


def _successor(state: State, backing: Backing, pending: KeyPending) -> str | None:
    """An upload that a deletion waits for, so that the bucket has the old tree or the new one.

    The last one is likely to be the last to end. One that waits itself may be waiting for this.
    """
    if pending.moved_to is None:
        return None
    (top, moment), keys = pending.moved_to, state.pending.of(backing.id)
    for other in filter(None, map(keys.get, keys.uploads.last_under(top, LONGEST_CHAIN))):
        file = tracking.file_at(state, backing, other.key)
        if file and file.id < moment and _blocker(state, backing, other) is None:
            return other.key
    return None

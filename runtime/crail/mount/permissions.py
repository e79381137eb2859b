"""Owners and modes.

The store has no users: its token gives every right. So a file belongs to whoever asks, and each
caller but root is held to the owner's bits of its mode. The kernel cannot make these checks, since
it remembers one owner for all callers.
"""

import errno
import os
import stat

from crail.mount.libfuse import Caller
from crail.mount.metadata import Metadata
from crail.mount.nodes import Node
from crail.wire.errors import path_error

CHANGE_NAMES = os.W_OK | os.X_OK
_FOR_OPEN = {os.O_RDONLY: os.R_OK, os.O_WRONLY: os.W_OK}


def require(caller: Caller, node: Node, rights: int) -> None:
    """`rights` are as for `access`."""
    mode = node.metadata.mode
    if caller.uid:
        is_allowed = not rights & ~(mode >> 6)
    else:
        is_allowed = not rights & os.X_OK or bool(mode & 0o111) or stat.S_ISDIR(mode)
    if not is_allowed:
        raise path_error(errno.EACCES, node.name)


def rights_to_open(flags: int) -> int:
    rights = _FOR_OPEN.get(flags & os.O_ACCMODE, os.R_OK | os.W_OK)
    return rights | os.W_OK if flags & os.O_TRUNC else rights


def with_owner(old: Metadata, caller: Caller, uid: int | None, gid: int | None) -> Metadata:
    """After `chown`. A file that a caller gives to itself goes back to being everybody's."""
    if caller.uid and uid not in (None, caller.uid, old.uid):
        raise OSError(errno.EPERM, "only root may give a file away")
    return old._replace(
        uid=old.uid if uid is None else None if uid == caller.uid else uid,
        gid=old.gid if gid is None else None if gid == caller.gid else gid,
    )

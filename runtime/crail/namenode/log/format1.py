"""Reads the entries of format 1, which release 0.1.0 wrote. The next compaction rewrites them.

An entry was a bare list of records, with no epoch or index. One record, with tag 2, stood for both
files and directories. All others are as in format 2.
"""

from typing import Any

from crail.namenode.log.entries import TAGS, unpack_change
from crail.namenode.state import changes as c
from crail.namenode.state.changes import Change
from crail.wire.framing import decode

_LINKED = 2


def unpack_changes(payload: bytes) -> list[Change]:
    return [unpack_change(*_upgraded(tag, fields)) for tag, fields in decode(payload)]


def _upgraded(tag: int, fields: tuple[Any, ...]) -> tuple[int, tuple[Any, ...]]:
    if tag != _LINKED:
        return tag, fields
    (inode, id, parent, name, mtime, policy, size, head, blocks), lease = fields
    if blocks is None:
        return TAGS[c.DirectoryCreated], (inode, parent, name, mtime, policy)
    return TAGS[c.FileCreated], (inode, parent, name, mtime, policy, id, size, head, blocks, lease)

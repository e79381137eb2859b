"""Reads the entries of format 1, which release 0.1.0 wrote. The next compaction rewrites them.

An entry was a bare list of records, with no epoch or index. One record, with tag 2, stood for both
files and directories. All others are laid out as in format 2.
"""

import math
from collections.abc import Iterator
from typing import Any

from crail.namenode.log.entries import TAGS, unpack_change
from crail.namenode.state import changes as c
from crail.namenode.state.changes import Change, shared_policy
from crail.namenode.state.core import State
from crail.namenode.state.namespace import FOR_GOOD
from crail.namenode.state.nodes import Directory, File, Node
from crail.namenode.state.tree import ROOT
from crail.wire.framing import decode

_LINKED = 2


def unpack_changes(payload: bytes) -> list[Change]:
    return [unpack_change(*_upgraded(tag, fields)) for tag, fields in decode(payload)]


def _upgraded(tag: int, fields: tuple[Any, ...]) -> tuple[int, tuple[Any, ...]]:
    if tag == TAGS[c.Appended]:
        return tag, (*fields[:3], _file_policy(*fields[3]), *fields[4:])
    if tag != _LINKED:
        return tag, fields
    (inode, id, parent, name, mtime, policy, size, head, blocks), lease = fields
    if blocks is None:
        return TAGS[c.DirectoryCreated], (inode, parent, name, mtime, policy)
    policy = _file_policy(*policy)
    return TAGS[c.FileCreated], (inode, parent, name, mtime, policy, id, size, head, blocks, lease)


def _file_policy(tier: int, replication: int, ttl: float | None) -> tuple[Any, ...]:
    """Every file had a tier, 0 by default. Now only one that was asked for has copies moved."""
    return tier or None, replication, ttl


def migrate_ttls(state: State) -> None:
    """Gives the ttls their present meaning, once the last entry of format 1 has been applied.

    A directory's ttl was copied into each new child, and only files expired, each by its copy. Now
    the directory's ttl governs its entries, so the copies go, and what had none is kept for good.
    No file expires earlier for it. Every replay comes to the same result, so nothing is recorded.
    """
    # These times are the wall clock's. One that was wrongly in the future must not become the
    # present, or every file with a ttl would be overdue.
    state.clock.last_change = 0.0
    if not state.names.ttl_directories:
        return
    copies: list[Node] = []
    for node, ttl_above in list(_beneath_a_ttl(state.names.directory(ROOT))):
        if node.policy.ttl is None:
            _set_ttl(state, node, FOR_GOOD)
        elif node.policy.ttl == ttl_above:
            copies.append(node)
    state.names.settle()
    # A subdirectory that holds something for good can never go as a whole. With a ttl of its own,
    # its other entries still expire.
    for node in [n for n in copies if isinstance(n, File) or n.summary.counted[2] < math.inf]:
        _set_ttl(state, node, None)


def _beneath_a_ttl(root: Directory) -> Iterator[tuple[Node, float]]:
    """The entries of all directories that have a ttl, each with that ttl."""
    directories = [root]
    while directories:
        directory = directories.pop()
        for node in directory.entries.nodes():
            if isinstance(node, Directory):
                directories.append(node)
            if directory.policy.ttl:
                yield node, directory.policy.ttl


def _set_ttl(state: State, node: Node, ttl: float | None) -> None:
    state.apply(c.PolicySet(node.inode, shared_policy((*node.policy[:2], ttl))))

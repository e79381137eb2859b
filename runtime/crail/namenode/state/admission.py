"""Refuses the changes that write-back could not carry out, while the client can still be told."""

import errno
from collections.abc import Iterator

from crail.namenode.state import sizes, tracking
from crail.namenode.state.core import State
from crail.namenode.state.nodes import Directory, Node
from crail.wire.errors import path_error
from crail.wire.quantities import format_size
from crail.wire.records import Policy

_S3_KEY_BYTES = 1024
_MOST_TREES = 256
_COUNTED_AT_ONCE, _MOST_COUNTS = 50_000, 8
# What a pending key's texts are taken to add.
_USUAL_TEXTS = 100


def require_fit(state: State, path: str, policy: Policy | None) -> None:
    """For a file that is to be written, or anything that is to be moved, to `path`."""
    state.backings.require_no_ttl(path, policy)
    if (place := tracking.key_of(state, path)) and place[0].url.startswith("s3://"):
        whole = f"{place[0].url}/{place[1]}".split("/", 3)[3]
        if len(whole.encode()) > _S3_KEY_BYTES:
            cause = f"File name too long: a key of S3 may have {_S3_KEY_BYTES} bytes"
            raise path_error(errno.ENAMETOOLONG, path, cause)


def require_whole(state: State, path: str, node: Node) -> None:
    """For a rename, or a change that keeps bytes. Call it last, since a later retry counts anew."""
    if backing := state.backings.covering(path):
        origin = state.backings.origin(node.inode)
        if backing.absent if isinstance(node, Directory) else origin and origin.absent:
            state.pending.of(backing.id).require_fetched(path)


def require_turn(state: State, path: str, *nodes: Node | None) -> None:
    """Call it before these are moved or dropped."""
    if len(state.pending.trees) >= _MOST_TREES and Directory in map(type, nodes):
        raise path_error(errno.EINPROGRESS, path, "earlier changes to trees are still being noted")


def require_may_move(state: State, old: str, new: str, node: Node, found: Node | None) -> None:
    require_fit(state, new, None)
    require_turn(state, old, node, found)
    # Until a tree that has moved is noted, the keys that its files had could not be found again.
    if any(tree.new and old.startswith(f"{tree.new}/") for tree in state.pending.trees.values()):
        tracking.require_noted(state, old)
    if keys_each := sum(tracking.key_of(state, path) is not None for path in (old, new)):
        require_memory_to_note(state, old, node, keys_each)


def require_memory_to_note(state: State, path: str, tree: Node, keys_each: int) -> None:
    """A tree's keys are all noted before any is settled, so they must all fit.

    No directory knows how much lies beneath it. A large one is counted over several calls.
    """
    free = state.settings.memory - state.footprint.in_use
    most = max(0, free) // (keys_each * (sizes.PENDING_KEY + _USUAL_TEXTS))
    if not isinstance(tree, Directory) or state.footprint.nodes <= most:
        return
    # An earlier tree's keys are yet to take their share.
    tracking.require_noted(state, path)
    counts = state.pending.counts
    count, rest = counts.pop(tree.inode, (0, _count(tree)))
    enough = count + _COUNTED_AT_ONCE
    for more in rest:
        if (count := count + more) > most:
            memory = format_size(state.settings.memory)
            cause = f"the NameNode's {memory} of memory has room to write back {most:,} more files"
            remedy = "move a part at a time and `crail persist` each, or raise its --memory"
            raise path_error(errno.ENOSPC, path, f"{cause}, and this tree has more; {remedy}")
        if count >= enough:
            counts[tree.inode] = count, rest
            if len(counts) > _MOST_COUNTS:
                del counts[next(iter(counts))]
            raise path_error(errno.EINPROGRESS, path, "its files are being counted")


def _count(tree: Directory) -> Iterator[int]:
    """Yields the number of nodes in each part of each directory."""
    parts = list(tree.entries.parts)
    while parts:
        nodes = parts.pop().values()
        parts += [part for node in nodes if type(node) is Directory for part in node.entries.parts]
        yield len(nodes)

"""Publishes files that were written at any offset: new ones, and new versions of old ones."""

import errno
import itertools

from crail.namenode.state import changes as c
from crail.namenode.state import files, writers
from crail.namenode.state.core import State
from crail.namenode.state.nodes import File, stretches
from crail.wire import limits
from crail.wire.blocks import Block, PlacedBlock
from crail.wire.errors import path_error
from crail.wire.records import Condition, Policy


def create(
    state: State,
    lease: int,
    path: str,
    placed: list[PlacedBlock],
    policy: Policy | None,
    condition: Condition | None,
    now: float,
) -> int:
    blocks = _blocks(state, lease, path, placed)
    ends = [0, *(block.start + block.size for block in blocks)]
    if any(block.start != end for block, end in zip(blocks, ends, strict=False)):
        raise ValueError(f"{path}: its blocks leave a gap")
    target = files.locate_file(state, path, condition)
    return files.write(state, path, target, b"", blocks, lease, policy, condition, now)


def rewrite(
    state: State,
    lease: int,
    path: str,
    placed: list[PlacedBlock],
    size: int,
    condition: Condition,
    now: float,
) -> int:
    """Puts blocks into the file that `condition` names, and cuts it to `size`. Its new id."""
    blocks, old = _blocks(state, lease, path, placed), _file(state, path, condition)
    packed = tuple(block.pack() for block in blocks)
    changed = stretches(packed)
    end = changed[-1].end if changed else 0
    if not size or end > size:
        raise ValueError(f"{path}: its blocks do not fit its size of {size} bytes")
    # Old and new bytes may meet only at the edge of an old block.
    seams = [stretch.start for stretch in changed]
    seams += [stretch.end for stretch in changed if stretch.end < size]
    if not all(map(old.has_edge_at, seams if end == size else [*seams, size])):
        cause = "an append was still being stored when the file was opened; nothing was published"
        raise path_error(errno.ESTALE, path, cause)
    replaced = sum(old.index_from(each.end) - old.index_from(each.start) for each in changed)
    count = old.index_from(size) - replaced + len(blocks)
    files.require_room_for_blocks(state, path, count, len(old.blocks))
    return _record(state, path, old, condition, c.Rewritten(old.inode, 0, now, size, packed, lease))


def rewrite_value(state: State, path: str, value: bytes, condition: Condition, now: float) -> int:
    """The same for a file that is now a small value. 0 if that belongs on a DataNode."""
    old = _file(state, path, condition)
    if not files.has_room_for_value(state, len(value) - len(old.head)):
        return 0
    change = c.Rewritten(old.inode, 0, now, len(value), (), 0, value)
    return _record(state, path, old, condition, change)


def _record(state: State, path: str, old: File, condition: Condition, change: c.Rewritten) -> int:
    attrs = files.checked_attrs(state, path, old, condition.attrs) if condition.attrs else None
    state.record(change._replace(id=(id := state.new_id())))
    if attrs is not None:
        state.record(c.AttrsSet(id, attrs))
    return id


def _file(state: State, path: str, condition: Condition) -> File:
    file = files.locate_file(state, path, condition).file
    if file is None:
        raise path_error(errno.ENOENT, path)
    return file


def _blocks(state: State, lease: int, path: str, placed: list[PlacedBlock]) -> list[Block]:
    written = tuple((each.key, each.checksum) for each in placed if each.key)
    # A file of nothing but holes has no lease.
    held = iter(writers.written_blocks(state, lease, path, written) if written else ())
    blocks = [
        next(held)._replace(start=each.start) if each.key else Block.hole(each.start, each.size)
        for each in placed
    ]
    if any(left.start + left.size > right.start for left, right in itertools.pairwise(blocks)):
        raise ValueError(f"{path}: its blocks overlap")
    if not all(0 < block.size <= limits.FILE_BYTES - block.start for block in blocks):
        raise ValueError(f"{path}: one of its blocks is empty, or lies beyond the largest file")
    return blocks

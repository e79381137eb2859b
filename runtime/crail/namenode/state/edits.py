"""Publishes files that were written at any offset: new ones, and new versions of old ones."""

import errno
import itertools

from crail.namenode.state import admission, caching, files, residency, tracking, writers
from crail.namenode.state import changes as c
from crail.namenode.state.blocklist import stretches
from crail.namenode.state.core import State
from crail.namenode.state.drafts import Draft
from crail.namenode.state.nodes import File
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
    _require_no_gap(path, 0, blocks)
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
    _require_fit(path, end, size)
    seams = [stretch.start for stretch in changed]
    seams += [stretch.end for stretch in changed if stretch.end < size]
    old = _with_edges(state, path, old, seams if end == size else [*seams, size])
    admission.require_whole(state, path, old)
    replaced = sum(old.index_from(each.end) - old.index_from(each.start) for each in changed)
    count = old.index_from(size) - replaced + len(blocks)
    files.require_room_for_blocks(state, path, count, len(old.blocks))
    return _record(state, path, old, condition, c.Rewritten(old.inode, 0, now, size, packed, lease))


def stage(
    state: State, lease: int, path: str, id: int, placed: list[PlacedBlock], rewrites: int
) -> int:
    """Adds blocks to a draft, or begins one if `id` is 0. Returns its id.

    `rewrites` is the id of the file that the draft will change, or 0 if it will stand alone.
    """
    draft = writers.draft_of(state, lease, path, id) if id else None
    blocks = _blocks(state, lease, path, placed)
    id, end = id or next((each.key for each in placed if each.key), 0), draft.end if draft else 0
    if not id or not blocks or blocks[0].start < end or (draft and draft.version != rewrites):
        raise ValueError(f"{path}: these blocks do not go on from those before them")
    count = len(blocks) + len(draft.blocks if draft else ())
    # The lease's blocks are counted already, but holes take memory of their own.
    files.require_room_for_blocks(state, path, count, count - sum(b.is_hole for b in blocks))
    packed, base = tuple(block.pack() for block in blocks), 0
    if rewrites:
        old = _file(state, path, Condition(replaces=rewrites))
        *seams, last = (edge for stretch in stretches(packed) for edge in stretch[:2])
        # The end of the last stretch is a seam only if the next page does not go on from it.
        old = _with_edges(state, path, old, seams[1:] if seams[0] == end else [end, *seams], id)
        residency.cut(state, old, [last], id)
        if draft is None:  # Once there is one, nothing of the file is fetched or evicted.
            admission.require_whole(state, path, old)
        base = old.inode
    else:
        _require_no_gap(path, end, blocks)
    state.record(c.Staged(id, lease, base, rewrites, packed, lease))
    return id


def publish_draft(
    state: State,
    lease: int,
    path: str,
    id: int,
    size: int,
    policy: Policy | None,
    condition: Condition | None,
    now: float,
) -> int:
    """Makes a file of a draft, appends it to one, or has it rewrite its own to `size` bytes."""
    draft = writers.draft_of(state, lease, path, id)
    if draft.base:
        return _rewrite_by(state, path, draft, size, condition or Condition(), now)
    if draft.end != size:
        raise ValueError(f"{path}: its blocks have {draft.end} bytes, not {size}")
    target = files.locate_file(state, path, condition)
    return files.write(state, path, target, b"", [], 0, policy, condition, now, draft)


def _rewrite_by(
    state: State, path: str, draft: Draft, size: int, condition: Condition, now: float
) -> int:
    old = _file(state, path, Condition(replaces=draft.version))
    _require_fit(path, draft.end, size)
    old = _with_edges(state, path, old, [] if draft.end == size else [draft.end, size], draft.id)
    count = len(draft.splice.listed) + old.index_from(size) - draft.splice.passed
    files.require_room_for_blocks(state, path, count, len(old.blocks))
    change = c.Rewritten(old.inode, 0, now, size, (), 0, draft=draft.id)
    return _record(state, path, old, condition, change)


def rewrite_value(state: State, path: str, value: bytes, condition: Condition, now: float) -> int:
    """The same for a file that is now a small value. 0 if that belongs on a DataNode."""
    old = _file(state, path, condition)
    if not files.find_room_for_value(state, path, len(value) - len(old.head)):
        return 0
    change = c.Rewritten(old.inode, 0, now, len(value), (), 0, value)
    return _record(state, path, old, condition, change)


def _record(state: State, path: str, old: File, condition: Condition, change: c.Rewritten) -> int:
    attrs = files.attrs_after_write(state, path, old, condition.attrs)
    state.record(change._replace(id=(id := state.new_id())))
    if attrs is not None:
        state.record(c.AttrsSet(id, attrs))
    if state.backings.prefixes:
        tracking.changed(state, path, change.mtime)
    if state.caches.evictable or state.backings.prefixes:
        caching.note_change(state, id)
    return id


def _require_no_gap(path: str, start: int, blocks: list[Block]) -> None:
    ends = [start, *(block.start + block.size for block in blocks)]
    if any(block.start != end for block, end in zip(blocks, ends, strict=False)):
        raise ValueError(f"{path}: its blocks leave a gap")


def _require_fit(path: str, end: int, size: int) -> None:
    if not size or end > size:
        raise ValueError(f"{path}: its blocks do not fit its size of {size} bytes")


def _with_edges(state: State, path: str, old: File, seams: list[int], draft: int = 0) -> File:
    """Old and new bytes may meet only at the edge of an old block."""
    for seam in [seam for seam in seams if not old.has_edge_at(seam)]:
        # Its block has been evicted meanwhile, and fetched again with other edges.
        if residency.is_clean(state, old):
            caching.drop_blocks(state, old, index := old.block_index(seam), index + 1)
            old = state.names.file(old.inode) or old
    old = residency.cut(state, old, seams, draft)
    if not all(map(old.has_edge_at, seams)):
        cause = "an append was still being stored when the file was opened; nothing was published"
        raise path_error(errno.ESTALE, path, cause)
    return old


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

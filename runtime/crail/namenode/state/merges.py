"""Joins the short blocks that appends leave, so that a log takes about its own size.

A small append goes into an inline block, whose bytes the NameNode keeps. The appender that fills
one copies it to a DataNode, together with the short blocks before it. That is a step of its own,
after the append has landed. It changes no byte and no id, so it conflicts with no other append, and
nothing is lost if it fails: a later merge takes those blocks in too.

A block joins a merge only once what follows it is at least as large. Blocks so double in size until
they are full, and a byte is copied a few times at most, however long the file grows.
"""

import errno

from crail.namenode.state import changes as c
from crail.namenode.state import writers
from crail.namenode.state.core import State
from crail.namenode.state.nodes import INLINE_BLOCK, File
from crail.wire.arena import PAGE
from crail.wire.blocks import Block, unpack_block
from crail.wire.errors import path_error
from crail.wire.records import Merge

# An appender waits for its merge, so that is kept short even where blocks are larger.
_MOST_BYTES = 1 << 20
_MOST_BLOCKS = 64
# Blocks that are on DataNodes already are not worth merging until there are this many.
_FEWEST_BLOCKS = 8


def plan(state: State, path: str, added: int) -> Merge | None:
    """The merge that is due, now that `added` bytes have been appended to a file."""
    file = state.names.find(path)
    if not isinstance(file, File) or not file.blocks or not added:
        return None
    # A kept version may share some of the blocks, and would see the others through the merged one.
    if file.inode in state.names.kept.predecessors:
        return None
    newest = len(file.blocks) - 1
    # An inline block that the append has filled, or has left behind, will grow no more.
    for index in file.block_index(file.size - added), file.block_index(file.size - added - 1):
        block = unpack_block(file.blocks[index])
        is_done = index < newest or block.size == INLINE_BLOCK
        if block.inline and block.size >= PAGE and is_done:
            return _ending_at(state, file, index, fewest=1)
    if unpack_block(file.blocks[newest]).inline is not None:
        return None
    return _ending_at(state, file, newest, _FEWEST_BLOCKS)


def merge(state: State, lease: int, path: str, planned: Merge, written: tuple[int, int]) -> None:
    (block,) = writers.written_blocks(state, lease, path, (written,))
    if block.size != planned.size:
        raise ValueError(f"{path}: the merged block has {block.size} bytes, not {planned.size}")
    # Going by the path passes over a file in the trash, which replay may have swept by then.
    file, edges = state.names.find(path), (planned.start, planned.start + planned.size)
    if (
        not isinstance(file, File)
        or file.inode != planned.inode
        or state.names.drafts.of_file(file.inode)
        or file.inode in state.names.kept.predecessors
        or planned.start < len(file.head)
        or not all(map(file.has_edge_at, edges))
    ):
        raise path_error(errno.ESTALE, path, "the blocks to merge have changed meanwhile")
    state.record(c.Merged(file.inode, block._replace(start=planned.start).pack(), lease))


def _ending_at(state: State, file: File, last: int, fewest: int) -> Merge | None:
    # The new block needs room beside the old ones, so merges shrink as the store fills up.
    free = (member.pages - member.used_pages for member in state.pool.placement.members)
    most = min(_MOST_BYTES, state.settings.block_size, max(free, default=0) * PAGE // 2)
    start = size = count = 0
    for index in range(last, max(last - _MOST_BLOCKS, -1), -1):
        block = unpack_block(file.blocks[index])
        is_too_large = count and not block.inline and block.size > size
        if is_too_large or size + block.size > most or not _is_readable(state, block):
            break
        start, size, count = block.start, size + block.size, count + 1
    return Merge(file.inode, start, size) if count >= fewest else None


def _is_readable(state: State, block: Block) -> bool:
    """Whether its bytes can be had without waiting. A hole has none."""
    return bool(block.inline) or any(state.pool.members[c.member].online for c in block.copies)

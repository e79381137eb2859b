"""Fills ranges of backed files in, and gives them up again.

Neither changes a file's bytes, inode or id, so an open reader goes on. Absent blocks that touch are
joined, so a file costs the NameNode memory only for what is here.
"""

from collections.abc import Iterator

from crail.namenode.state import changes as c
from crail.namenode.state.core import State
from crail.namenode.state.nodes import File
from crail.wire.blocks import Block, unpack_block


def is_clean(state: State, file: File) -> bool:
    """Whether the bucket has these bytes, under the key that the file's path stands for."""
    origin = state.backings.origin(file.inode)
    if origin is None or origin.id != file.id:
        return False
    backing = state.backings.by_id.get(origin.backing)
    return backing is not None and state.names.find(backing.prefix + origin.key) is file


def blocks_between(file: File, start: int, end: int) -> Iterator[Block]:
    """The blocks that overlap a range."""
    for index in range(file.block_index(start), len(file.blocks)):
        if (block := unpack_block(file.blocks[index])).start >= end:
            return
        if block.start + block.size > start:
            yield block


def fill(state: State, file: File, blocks: list[Block], lease: int) -> bool:
    """Puts a lease's blocks, which follow one another, in place of a range that is absent.

    It does nothing, and returns False, if the range is not absent, or cannot change for now.
    """
    start, end = blocks[0].start, blocks[-1].start + blocks[-1].size
    old = list(blocks_between(file, start, end))
    if not old or not all(block.is_absent for block in old) or _is_being_rewritten(state, file):
        return False
    before, after = start - old[0].start, old[-1].start + old[-1].size - end
    if before < 0 or after < 0:
        return False
    new = [Block.absent(start - before, before), *blocks, Block.absent(end, after)]
    packed = tuple(block.pack() for block in new if block.size)
    state.record(c.ResidencyChanged(file.inode, packed, lease))
    return True


def drop(state: State, file: File, first: int, last: int) -> int:
    """Makes a clean file's blocks from `first` up to `last` absent. Returns the bytes that frees.

    With the first block goes the file's head. Pass a few hundred blocks at most.
    """
    if _is_being_rewritten(state, file):
        return 0
    old = [unpack_block(packed) for packed in file.blocks[first:last]]
    head = len(file.head) if first == 0 else 0
    if not (freed := head + sum(block.size for block in old if not block.is_absent)):
        return 0
    start, end = 0 if head else old[0].start, old[-1].start + old[-1].size if old else head
    for block in blocks_between(file, max(0, start - 1), end + 1):
        if block.is_absent:
            start, end = min(start, block.start), max(end, block.start + block.size)
    state.record(c.ResidencyChanged(file.inode, (Block.absent(start, end - start).pack(),), 0))
    return freed


def cut(state: State, file: File, offsets: list[int], draft: int) -> File:
    """Divides absent blocks at these offsets, which eviction has joined while a writer was at work.

    They lie beyond what that writer's `draft` has passed. Returns the file as it is then.
    """
    origin = state.backings.origin(file.inode)
    if not (origin and origin.absent) or any(
        other.id != draft for other in state.names.drafts.of_file(file.inode)
    ):
        return file
    for offset in offsets:
        block = unpack_block(file.blocks[file.block_index(offset)])
        if block.is_absent and 0 < (size := offset - block.start) < block.size:
            halves = Block.absent(block.start, size), Block.absent(offset, block.size - size)
            state.record(c.ResidencyChanged(file.inode, tuple(half.pack() for half in halves), 0))
            file = state.names.file(file.inode) or file
    return file


def _is_being_rewritten(state: State, file: File) -> bool:
    """A draft goes by the places of the old blocks in their list, so those must stay."""
    return bool(state.names.drafts.of_file(file.inode))

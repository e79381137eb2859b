"""Tells the block pool which blocks the files hold, and counts the memory that they take."""

import functools
import itertools

from crail.namenode.state import sizes
from crail.namenode.state.blocklist import Blocks, one_by_one
from crail.namenode.state.blockpool import BlockPool
from crail.namenode.state.clock import Footprint
from crail.namenode.state.placement import CopyRule
from crail.wire.blocks import Block, unpack_block


class PublishedBlocks:
    """A `rule` of None is for the blocks of a draft, which repair leaves alone."""

    def __init__(self, pool: BlockPool, footprint: Footprint) -> None:
        self._pool = pool
        self._footprint = footprint

    def adopt(self, blocks: Blocks, rule: CopyRule | None, lease: int) -> None:
        """A file takes blocks on. They were granted under `lease`, unless that is 0."""
        for packed in blocks:
            self._pool.adopt(block := unpack_block(packed), rule, lease)
            self._count(packed, block, 1)

    def release(self, blocks: Blocks, rule: CopyRule | None) -> None:
        if blocks:
            steps = map(self._release, one_by_one(blocks), itertools.repeat(rule))
            self._pool.backlog.add(len(blocks), steps)

    def change_rule(self, blocks: Blocks, old: CopyRule | None, new: CopyRule) -> None:
        if blocks and old != new:
            change = functools.partial(self._pool.change_rule, old=old, new=new)
            self._pool.backlog.add(len(blocks), map(change, map(unpack_block, one_by_one(blocks))))

    def change_copies(self, old: bytes, new: bytes, rule: CopyRule) -> None:
        before, after = unpack_block(old), unpack_block(new)
        self._pool.replace(before, after, rule)
        self._count(old, before, -1)
        self._count(new, after, 1)

    def _release(self, packed: bytes, rule: CopyRule | None) -> None:
        self._pool.release(block := unpack_block(packed), rule)
        self._count(packed, block, -1)

    def _count(self, packed: bytes, block: Block, sign: int) -> None:
        footprint, size = self._footprint, sizes.block_bytes(packed)
        footprint.memory += sign * (size + sizes.BLOCK)
        footprint.snapshot += sign * size
        if block.inline:
            footprint.small_values += sign * block.size

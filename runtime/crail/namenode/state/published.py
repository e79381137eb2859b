"""Tells the block pool which blocks the files hold, and under which rule.

A file can have a million blocks, and each takes some microseconds. So long lists wait in a backlog
that is worked off between calls. The lists never change and the pool only adds and subtracts, so
the order does not matter. A restart needs no backlog: it counts the blocks that files have then.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence

from crail.namenode.state import sizes
from crail.namenode.state.blockpool import BlockPool
from crail.namenode.state.clock import Footprint
from crail.namenode.state.nodes import inline_size
from crail.namenode.state.placement import CopyRule
from crail.wire.blocks import unpack_block

RELEASED_AT_ONCE = 8


class PublishedBlocks:
    def __init__(self, pool: BlockPool, footprint: Footprint) -> None:
        # How many blocks wait in the backlog.
        self.waiting = 0
        # Each item does the work for one block whenever it is advanced.
        self._backlog: deque[Iterator[None]] = deque()
        self._pool = pool
        self._footprint = footprint

    def adopt(self, blocks: Sequence[bytes], rule: CopyRule, lease: int) -> None:
        """A file takes blocks on. They were granted under `lease`, unless that is 0."""
        for packed in blocks:
            self._pool.adopt(unpack_block(packed), rule, lease)
            self._count(packed, 1)

    def release(self, blocks: Sequence[bytes], rule: CopyRule) -> None:
        if len(blocks) > RELEASED_AT_ONCE:
            self._defer(len(blocks), map(self._release, blocks, itertools.repeat(rule)))
        else:
            for packed in blocks:
                self._release(packed, rule)

    def change_rule(self, blocks: Sequence[bytes], old: CopyRule, new: CopyRule) -> None:
        if blocks and old != new:
            replace = self._pool.replace
            self._defer(len(blocks), (replace(b, old, b, new) for b in map(unpack_block, blocks)))

    def change_copies(self, old: bytes, new: bytes, rule: CopyRule) -> None:
        self._pool.replace(unpack_block(old), rule, unpack_block(new), rule)
        self._count(old, -1)
        self._count(new, 1)

    def work(self, most: int) -> int:
        """Does up to `most` blocks of the backlog, and says how many it did."""
        done = 0
        while self._backlog and done < most:
            done += len(list(itertools.islice(self._backlog[0], most - done)))
            if done < most:
                self._backlog.popleft()
        self.waiting -= done
        return done

    def _defer(self, count: int, steps: Iterator[None]) -> None:
        self._backlog.append(steps)
        self.waiting += count

    def _release(self, packed: bytes, rule: CopyRule) -> None:
        self._pool.release(unpack_block(packed), rule)
        self._count(packed, -1)

    def _count(self, packed: bytes, sign: int) -> None:
        self._footprint.memory += sign * (len(packed) + sizes.BLOCK)
        self._footprint.snapshot += sign * len(packed)
        self._footprint.small_values += sign * inline_size(packed)

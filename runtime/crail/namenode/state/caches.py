"""Which directories are evictable, and what a leader knows of all that may be evicted.

Two things may be: an *entry* of an evictable directory, which goes whole, and a clean file of a
backed directory, which gives up blocks. Only the marks on directories are journalled.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator

from crail.namenode.state import changes as c
from crail.namenode.state.nodes import Node
from crail.namenode.state.recency import Recency
from crail.namenode.state.table import ShardedTable
from crail.namenode.state.tree import ROOT


class Caches:
    def __init__(self, nodes: ShardedTable[Node]) -> None:
        self.evictable: set[int] = set()
        # Whether a directory has ever been. If not, a new leader has nothing to look for.
        self.had_evictable = False
        # Whether anything may be evictable. This is all that other clusters' calls pay for.
        self.is_active = False
        self.evictions = 0
        # Whether pages have been freed that writers will soon need. They wait for a commit.
        self.wants_commit = False

        # Each thing is in one order, so that a shortage passes over what would not relieve it.
        ticks = itertools.count(1)
        self.with_blocks, self.small_values, self.small_trees = self.orders = (
            Recency(ticks),
            Recency(ticks),
            Recency(ticks),
        )
        # Whether any has blocks of more than one copy, which the pool cannot tell from others.
        self.has_replicated = False
        # For a clean file that has given up some blocks: the offset from which the next go.
        self.hands: dict[int, int] = {}
        # By inode and offset: when each block was fetched whose reader may not have had it yet.
        self.fresh: OrderedDict[tuple[int, int], float] = OrderedDict()
        # When a writer last had to wait for fresh blocks, and when a fetch was last granted any.
        self.writer_waited_at = self.fill_granted_at = -math.inf
        # The inode and offset of blocks that a reader could not have, until they are given up.
        self.lost: dict[tuple[int, int], None] = {}
        # The directories that are yet to be gone through, and the steps of the current walk.
        self.to_walk: dict[int, None] = {}
        self.walk: Iterator[None] | None = None
        self.is_surveyed = False

        self._nodes = nodes
        self.appliers: dict[type, Callable[..., None]] = {c.EvictableSet: self._evictable_set}

    def forget(self, inode: int) -> None:
        """It cannot be evicted, or has nothing left to give."""
        for order in self.orders:
            order.discard(inode)
        self.hands.pop(inode, None)

    def snapshot(self) -> list[c.EvictableSet]:
        """These must follow the directories."""
        marks = [c.EvictableSet(inode, True) for inode in self.evictable]
        return marks or [c.EvictableSet(ROOT, False)] * self.had_evictable

    def _evictable_set(self, inode: int, evictable: bool) -> None:
        self.had_evictable = self.is_active = True
        if evictable and self._nodes.get(inode):
            self.evictable.add(inode)
        else:
            self.evictable.discard(inode)

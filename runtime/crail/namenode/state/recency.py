"""Inodes in the order of their last use.

One OrderedDict would stop the server each time that it grew. So the order is cut into parts of a
thousand, and an inode that is used moves to the newest part.
"""

import itertools
import math
from collections.abc import Iterator

from crail.namenode.state.table import ShardedTable, is_sparse

_PART = 1024
# The ticks of uses that this leader has not seen begin this far below those that it has.
_BEFORE_START = 1 << 60


class Recency:
    def __init__(self, ticks: Iterator[int]) -> None:
        self._ticks = ticks
        self._count = 0
        # By the tick of each part's first use: its inodes, with the ticks of theirs.
        self._earlier: dict[int, dict[int, int]] = {}
        self._recent: dict[int, dict[int, int]] = {}
        self._part_of = ShardedTable[int]()

    def __len__(self) -> int:
        return self._count

    def __contains__(self, inode: int) -> bool:
        return self._part_of.get(inode) is not None

    def __iter__(self) -> Iterator[int]:
        """The least recently used come first. The order may change meanwhile."""
        for parts in self._earlier, self._recent:
            # Most callers stop within the first part, and must not pay for a list of them all.
            first = list(itertools.islice(parts, 1))
            for key in first:
                yield from list(parts[key])
            for key in list(parts):
                if key not in first:
                    yield from list(parts.get(key, ()))

    @property
    def oldest_tick(self) -> float:
        parts = itertools.chain(self._earlier.values(), self._recent.values())
        return next((tick for part in parts for tick in part.values()), math.inf)

    def use(self, inode: int) -> None:
        self.discard(inode)
        self._append(self._recent, inode, next(self._ticks))

    def add_earlier(self, inode: int) -> None:
        """For one whose last use is not known. It goes before all that `use` has been given."""
        if (self._part_of.get(inode) or 0) <= 0:
            self.discard(inode)
            self._append(self._earlier, inode, next(self._ticks) - _BEFORE_START)

    def discard(self, inode: int) -> None:
        if (key := self._part_of.get(inode)) is None:
            return
        parts = self._recent if key > 0 else self._earlier
        part = parts[key]
        del part[inode], self._part_of[inode]
        self._count -= 1
        if not part:
            del parts[key]
        elif not len(part) % 16 and is_sparse(part):
            parts[key] = dict(part.items())

    def _append(self, parts: dict[int, dict[int, int]], inode: int, tick: int) -> None:
        key = next(reversed(parts), 0)
        if not key or len(parts[key]) >= _PART:
            parts[key := tick] = {}
        parts[key][inode] = tick
        self._part_of[inode] = key
        self._count += 1

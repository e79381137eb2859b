"""The clients that hold files open. Who they are is journalled, but not what they hold."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from crail.namenode.state import changes as c
from crail.namenode.state import sizes
from crail.namenode.state.clock import Footprint
from crail.namenode.state.table import ShardedTable


@dataclass(slots=True)
class Holder:
    # None until it has been heard by this leader.
    renewed_at: float | None = None
    # Inodes, by the numbers that the client has given to its holds.
    holds: dict[int, int] = field(default_factory=dict)
    # While it lists its holds anew: the number of that listing, and the holds from before.
    ticket: int = 0
    earlier: list[dict[int, int]] = field(default_factory=list)


class Holders(dict[int, Holder]):
    """By the client's id."""

    def __init__(self, footprint: Footprint) -> None:
        # Those that have yet to tell this leader what they hold, which may be any older file.
        self.in_doubt: set[int] = set()
        # The kept versions that wait for that doubt to end.
        self.doubted: list[int] = []
        # How many holds each inode has, and their sum.
        self.counts = ShardedTable[int]()
        self.total = 0
        # Holds that have ended and are still counted. There can be too many for one step.
        self.ended: deque[dict[int, int]] = deque()
        # The steps of the search for held files in removed trees.
        self.search: Iterator[None] | None = None
        # When writers began to find no room beside kept versions, and when one last did.
        self.short_since = self.short_at = -math.inf
        self._footprint = footprint
        self.appliers: dict[type, Callable[..., None]] = {
            c.HolderJoined: self._joined,
            c.HolderLeft: self._left,
        }

    def snapshot(self) -> list[c.HolderJoined]:
        return list(map(c.HolderJoined, self))

    def _joined(self, client: int) -> None:
        self[client] = Holder()
        self.in_doubt.add(client)
        self._count(1)

    def _left(self, client: int) -> None:
        holder = self.pop(client)
        self.ended += filter(None, [holder.holds, *holder.earlier])
        self.in_doubt.discard(client)
        self._count(-1)

    def _count(self, sign: int) -> None:
        self._footprint.memory += sign * sizes.LEASE
        self._footprint.snapshot += sign * sizes.LEASE_SNAPSHOT

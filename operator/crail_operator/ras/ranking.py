"""Finds the best of many racks or nodes without looking at them all.

Every placement changes the parent's free amounts, and with them every item's share, so no sorted
order lasts. The items are kept in a k-d tree instead. Each branch knows the most that any item
under it has of each resource, which bounds their rank, and a best-first search opens few branches.
"""

import heapq
import math
from collections.abc import Mapping

from crail_operator.ras.amounts import Amounts, add, is_extended, largest

Rank = tuple[float, int, float, float, str]


def shares(free: Amounts, parent: Amounts, needs: Amounts) -> tuple[float, float]:
    """The effective resource, which is the smallest share of the parent's amounts, and the mean."""
    each = [free.get(name, 0) / parent[name] for name in needs if parent.get(name)]
    return (min(each), sum(each) / len(each)) if each else (0, 0)


def _extended(free: Amounts) -> Amounts:
    return {name: amount for name, amount in free.items() if is_extended(name)}


class _Branch:
    __slots__ = ("children", "first", "least", "most", "parent")

    def __init__(self, parent: "_Branch | None", first: str) -> None:
        self.parent = parent
        self.first = first  # The first name, in order, under this branch.
        self.children: tuple[_Branch, ...] = ()
        self.most: Amounts = {}  # The most that any item under it has free, of each resource.
        self.least: Amounts = {}  # The least, of extended resources only.

    def set_free(self, free: Amounts) -> None:
        self.most = free
        self.least = _extended(free)

    def recompute(self) -> None:
        left, right = self.children
        self.most = largest([left.most, right.most])
        self.least = {name: min(n, right.least.get(name, 0)) for name, n in left.least.items()}


class Pool:
    """The free amounts of a parent's items: the racks of the cluster, or the nodes of a rack."""

    def __init__(self, items: Mapping[str, Amounts]) -> None:
        self.free = add(*items.values())
        self.leaves: dict[str, _Branch] = {}
        self._devices = {name: sum(_extended(free).values()) for name, free in items.items()}
        self.root = self._grow(None, sorted(items.items()), 0) if items else None

    def _grow(
        self, parent: _Branch | None, items: list[tuple[str, Amounts]], depth: int
    ) -> _Branch:
        branch = _Branch(parent, min(name for name, _ in items))
        if len(items) == 1:
            branch.set_free(items[0][1])
            self.leaves[branch.first] = branch
            return branch
        axis = ("memory", "cpu")[depth % 2]
        items = sorted(items, key=lambda item: (self._devices[item[0]], item[1].get(axis, 0)))
        halves = items[: len(items) // 2], items[len(items) // 2 :]
        branch.children = tuple(self._grow(branch, half, depth + 1) for half in halves)
        branch.recompute()
        return branch

    def take(self, name: str, amounts: Amounts) -> None:
        taken = {resource: -amount for resource, amount in amounts.items()}
        self.free = add(self.free, taken)
        branch = self.leaves[name]
        branch.set_free(add(branch.most, taken))
        while branch.parent:
            branch = branch.parent
            before = branch.most, branch.least
            branch.recompute()
            if before == (branch.most, branch.least):
                return


class Ranking:
    """A pool's items in the order in which one resource's members want them."""

    def __init__(self, pool: Pool, needs: Amounts) -> None:
        self._pool = pool
        self._needs = needs
        # An item's crowding is the first key of its rank: how many related members it has, negated
        # for Pack. For each branch with any crowding under it, this holds the lowest crowding
        # there, and the most that the items with that crowding have free.
        self._front: dict[_Branch, tuple[float, Amounts]] = {}

    def add_crowding(self, name: str, change: float) -> None:
        """Changes an item's crowding. It also refreshes its amounts, so call it after `take`."""
        branch = self._pool.leaves[name]
        self._front[branch] = self._front_of(branch)[0] + change, branch.most
        while branch.parent:
            branch = branch.parent
            left, right = map(self._front_of, branch.children)
            if left[0] == right[0]:
                self._front[branch] = left[0], largest([left[1], right[1]])
            else:
                self._front[branch] = left if left[0] < right[0] else right

    def _front_of(self, branch: _Branch) -> tuple[float, Amounts]:
        return self._front.get(branch) or (0, branch.most)

    def exclude(self, name: str) -> None:
        self.add_crowding(name, math.inf)

    def rank_of(self, name: str) -> Rank | None:
        """Lower is better. It is None for an item that has no room, or is excluded."""
        return self._rank(self._pool.leaves[name])

    def best(self) -> str | None:
        """The first item that has room for a member."""
        frontier: list[tuple[Rank, _Branch]] = []
        opened: tuple[_Branch, ...] = (self._pool.root,) if self._pool.root else ()
        while True:
            for branch in opened:
                if rank := self._rank(branch):
                    heapq.heappush(frontier, (rank, branch))
            if not frontier:
                return None
            _, branch = heapq.heappop(frontier)
            if not branch.children:
                return branch.first
            opened = branch.children

    def _rank(self, branch: _Branch) -> Rank | None:
        """An item's rank, or a lower bound on the ranks under a branch. Lower is better."""
        needs, most, (crowding, front) = self._needs, branch.most, self._front_of(branch)
        if crowding == math.inf or any(most.get(name, 0) < need for name, need in needs.items()):
            return None
        unwanted = sum(amount for name, amount in branch.least.items() if name not in needs)
        effective, mean = shares(front, self._pool.free, needs)
        return crowding, unwanted, -effective, -mean, branch.first

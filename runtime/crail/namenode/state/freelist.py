"""The free pages of one arena."""

from collections.abc import Iterable, Iterator

from sortedcontainers import SortedList

from crail.namenode.state.table import ShardedTable
from crail.wire import limits
from crail.wire.blocks import Run


class FreeList:
    """Gives out the run that fits best or, where none is long enough, several."""

    def __init__(self) -> None:
        self.pages = 0
        self._by_length: SortedList[tuple[int, int]] = SortedList()
        self._length_at = ShardedTable[int]()
        self._start_before = ShardedTable[int]()

    def __iter__(self) -> Iterator[Run]:
        return iter(self._length_at.items())

    @property
    def runs(self) -> int:
        return len(self._by_length)

    def fits(self, pages: int) -> bool:
        if pages > self.pages:
            return False
        if min(pages, len(self._by_length)) <= limits.COPY_RUNS or self._by_length[-1][0] >= pages:
            return True
        return sum(length for length, _ in self._by_length[-limits.COPY_RUNS :]) >= pages

    def take(self, pages: int) -> tuple[Run, ...]:
        """Pages that `fits` has said are there."""
        runs = []
        while pages:
            length, start = next(self._by_length.irange((pages, 0)), None) or self._by_length[-1]
            self._remove(start, length)
            taken = min(length, pages)
            if length > taken:
                self._insert(start + taken, length - taken)
            runs.append((start, taken))
            pages -= taken
        return tuple(runs)

    def give(self, start: int, length: int) -> None:
        if (before := self._start_before.get(start)) is not None:
            self._remove(before, start - before)
            start, length = before, start - before + length
        if (after := self._length_at.get(start + length)) is not None:
            self._remove(start + length, after)
            length += after
        self._insert(start, length)

    def _insert(self, start: int, length: int) -> None:
        self._by_length.add((length, start))
        self._length_at[start] = length
        self._start_before[start + length] = start
        self.pages += length

    def _remove(self, start: int, length: int) -> None:
        self._by_length.remove((length, start))
        del self._length_at[start], self._start_before[start + length]
        self.pages -= length


class OwnedPages:
    """Which pages of an arena belong to blocks, for a NameNode that does not lead yet.

    It keeps only the places where owned and other pages meet. So a takeover costs a step for each
    gap and not for each block, and runs may come and go in any order.
    """

    def __init__(self) -> None:
        self._edges: set[int] = set()

    def toggle(self, runs: Iterable[Run]) -> None:
        """A block has taken these on, or has let them go."""
        for start, length in runs:
            self._edges ^= {start, start + length}

    def gaps(self, pages: int) -> Iterator[Run]:
        """The runs that are not owned, in an arena of this size."""
        edges = iter(sorted(self._edges ^ {0, pages}))
        return ((start, end - start) for start, end in zip(edges, edges, strict=True))

"""The parts of a directory that change in place: its entries, and a summary of all beneath it."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from sortedcontainers import SortedList

from crail.namenode.state.table import is_sparse
from crail.wire import limits

T = TypeVar("T")

# How far a node and all beneath it reach: the bytes of the longest path and the names in the
# deepest, both from the directory above, and when the last ttl in it runs out, or 0 if it has none.
Extent = tuple[int, int, float]

# Half of this is what a dict of 1,024 slots holds, so the halves of a part waste no memory.
_LARGEST_PART = 1364


class Entries(Generic[T]):
    """Nodes by name, in parts that each cover a range of names.

    So neither growing nor listing ever handles more than a few thousand names at once.
    """

    __slots__ = ("bounds", "parts")

    def __init__(self) -> None:
        # The lowest name that belongs in each part but the first. Only a sole part can be empty.
        self.bounds: Sequence[str] = ()
        self.parts: list[dict[str, T]] = [{}]

    def __bool__(self) -> bool:
        return bool(self.parts[0])

    def get(self, name: str) -> T | None:
        return self.parts[bisect_right(self.bounds, name)].get(name)

    def get_each(self, names: Iterable[str]) -> list[T | None]:
        parts, bounds = self.parts, self.bounds
        if not bounds:
            return list(map(parts[0].get, names))
        return [parts[bisect_right(bounds, name)].get(name) for name in names]

    def put(self, name: str, node: T) -> None:
        index = bisect_right(self.bounds, name)
        part = self.parts[index]
        part[name] = node
        if len(part) >= _LARGEST_PART:
            names, half = sorted(part), len(part) // 2
            halves = names[:half], names[half:]
            self.parts[index : index + 1] = ({name: part[name] for name in h} for h in halves)
            self.bounds = bounds = self.bounds if isinstance(self.bounds, list) else []
            bounds.insert(index, names[half])

    def discard(self, name: str) -> None:
        index = bisect_right(self.bounds, name)
        part = self.parts[index]
        del part[name]
        if not part and self.bounds and isinstance(self.bounds, list):
            del self.parts[index], self.bounds[max(0, index - 1)]
        elif not len(part) % 16 and is_sparse(part):
            self.parts[index] = dict(part.items())

    def any(self) -> T:
        return next(reversed(self.parts[-1].values()))

    def page(self, after: str) -> list[str]:
        """The next names, in order. A page that is not full is the last."""
        names: list[str] = []
        for index in range(bisect_right(self.bounds, after), len(self.parts)):
            names += sorted([name for name in self.parts[index] if name > after])
            if len(names) >= limits.BATCH:
                break
        return names[: limits.BATCH]

    def nodes(self) -> Iterator[T]:
        """Each node as it is when its turn comes. The directory may change meanwhile."""
        after = ""
        while names := self.page(after):
            yield from filter(None, map(self.get, names))
            after = names[-1]


class Summary:
    """Counts the extents of a directory's entries, so that the greatest is known after removals."""

    __slots__ = (
        "_depths",
        "_kept_until",
        "_path_bytes",
        "changed",
        "charged",
        "counted",
        "scan_at",
    )

    def __init__(self) -> None:
        # When anything at or beneath the directory last changed.
        self.changed = 0.0
        # The directory's own extent, as the summary of the one above has counted it.
        self.counted: Extent = 0, 0, 0
        # What the footprint has been charged for `memory`.
        self.charged = 0
        # When its entries are next looked through for those that have expired.
        self.scan_at: float | None = None
        self._path_bytes: dict[int, int] = {}
        # Most directories need neither of these. A depth of 1 and a time of 0 are not counted.
        self._depths: dict[int, int] | None = None
        self._kept_until: SortedList[float] | None = None

    @property
    def memory(self) -> int:
        """The bytes that the directory takes beyond an empty one's, apart from its entries."""
        counts = 290 * bool(self._path_bytes) + 270 * bool(self._depths)
        return counts + 40 * (len(self._path_bytes) & ~3) + 520 * bool(self._kept_until)

    def add(self, path_bytes: int, depth: int, kept_until: float) -> None:
        self._path_bytes[path_bytes] = self._path_bytes.get(path_bytes, 0) + 1
        if depth > 1:
            depths = self._depths = self._depths or {}
            depths[depth] = depths.get(depth, 0) + 1
        if kept_until:
            if self._kept_until is None:
                self._kept_until = SortedList()
            self._kept_until.add(kept_until)

    def remove(self, path_bytes: int, depth: int, kept_until: float) -> None:
        _count_down(self._path_bytes, path_bytes)
        if depth > 1 and self._depths:
            _count_down(self._depths, depth)
        if kept_until and self._kept_until:
            self._kept_until.remove(kept_until)
            self._kept_until = self._kept_until or None

    def greatest(self) -> Extent:
        if not self._path_bytes:
            return 0, 0, 0
        depth = max(self._depths) if self._depths else 1
        return max(self._path_bytes), depth, self._kept_until[-1] if self._kept_until else 0


def _count_down(counts: dict[int, int], key: int) -> None:
    if counts[key] == 1:
        del counts[key]
    else:
        counts[key] -= 1

"""Which split goes to which worker: the three modes, behind one interface."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Protocol

from sortedcontainers import SortedSet

# The locations at which a split is stored.
Locate = Callable[[int], tuple[str, ...]]

_LOCATE_AT_ONCE = 1024


class SplitQueue:
    """Which of `count` splits are free, held and done. It keeps nothing for one that is done."""

    def __init__(self, count: int) -> None:
        self.count = count
        # Every split below the cursor has been handed out, and those in `ahead` too.
        self.cursor = 0
        self.ahead: set[int] = set()
        self.returned: SortedSet[int] = SortedSet()
        self.held: dict[int, int] = {}
        self.holdings: Counter[int] = Counter()

    def is_free(self, index: int) -> bool:
        return (index >= self.cursor and index not in self.ahead) or index in self.returned

    def first_free(self) -> int | None:
        if self.returned and self.returned[0] < self.cursor:
            return self.returned[0]
        if self.cursor < self.count:
            return self.cursor
        return None

    def hold(self, index: int, holder: int) -> None:
        if index in self.returned:
            self.returned.remove(index)
        elif index >= self.cursor:
            self.ahead.add(index)
            while self.cursor in self.ahead:
                self.ahead.remove(self.cursor)
                self.cursor += 1
        self.held[index] = holder
        self.holdings[holder] += 1

    def settle(self, index: int, done: bool) -> None:
        if (holder := self.held.pop(index, None)) is not None:
            self.holdings[holder] -= 1
            if not self.holdings[holder]:
                del self.holdings[holder]
        if done:
            self.returned.discard(index)
        else:
            self.returned.add(index)


class Organizer(Protocol):
    def queue_name(self, worker: str) -> str:
        """Workers with the same queue share the splits between them."""

    def pick(self, queue: SplitQueue, location: str | None, locate: Locate) -> int | None:
        """A free split, if there is one."""

    def returned(self, index: int) -> None: ...


class InOrder:
    """Each split goes to one worker, in order."""

    def queue_name(self, worker: str) -> str:
        return ""

    def pick(self, queue: SplitQueue, location: str | None, locate: Locate) -> int | None:
        return queue.first_free()

    def returned(self, index: int) -> None:
        pass


class Broadcast(InOrder):
    """Each worker has a queue of all the splits to itself."""

    def queue_name(self, worker: str) -> str:
        return worker


class Local(InOrder):
    """A queue that gives a worker the splits at its own location first.

    Splits are located a batch at a time, when a worker has none nearby, so no call takes long.
    """

    def __init__(self) -> None:
        self._locations: list[tuple[str, ...]] = []
        self._nearby: defaultdict[str, deque[int]] = defaultdict(deque)

    def pick(self, queue: SplitQueue, location: str | None, locate: Locate) -> int | None:
        if location is None:
            return queue.first_free()
        index = self._pick_nearby(queue, location)
        if index is None:
            for later in range(len(self._locations), queue.count)[:_LOCATE_AT_ONCE]:
                self._locations.append(locate(later))
                self.returned(later)
            index = self._pick_nearby(queue, location)
        return queue.first_free() if index is None else index

    def returned(self, index: int) -> None:
        if index < len(self._locations):
            for location in self._locations[index]:
                self._nearby[location].append(index)

    def _pick_nearby(self, queue: SplitQueue, location: str) -> int | None:
        nearby = self._nearby.get(location)
        while nearby:
            if queue.is_free(index := nearby.popleft()):
                return index
        return None


ORGANIZERS: dict[str, Callable[[], Organizer]] = {
    "broadcast": Broadcast,
    "queue": InOrder,
    "local": Local,
}

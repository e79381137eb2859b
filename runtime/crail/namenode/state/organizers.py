"""Which split goes to which worker: the three modes, behind one interface."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from typing import Protocol

from sortedcontainers import SortedSet

# The locations at which a split is stored.
Locate = Callable[[int], tuple[str, ...]]

_LOCATE_AT_ONCE = 1024
# Only the first splits that are set aside keep the cause of their failure.
NAMED_FAILURES = 3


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
        # How often each split that is not done has failed.
        self.failures: dict[int, int] = {}
        # Splits that have failed, and go out again after all others.
        self.postponed: OrderedDict[int, None] = OrderedDict()
        # Splits that have had all their attempts, with why the last one failed.
        self.set_aside: dict[int, str] = {}

    @property
    def done(self) -> int:
        return self.cursor + len(self.ahead) - sum(map(len, self._open_groups))

    @property
    def has_free(self) -> bool:
        return self.first_free() is not None

    @property
    def is_finished(self) -> bool:
        """Whether every split is done or set aside."""
        return not (self.held or self.has_free)

    def is_open(self, index: int) -> bool:
        """Whether a split has been handed out, and is not done."""
        return any(index in group for group in self._open_groups)

    def is_free(self, index: int) -> bool:
        return (index >= self.cursor and index not in self.ahead) or index in self.returned

    def first_free(self) -> int | None:
        if self.returned and self.returned[0] < self.cursor:
            return self.returned[0]
        if self.cursor < self.count:
            return self.cursor
        return next(iter(self.postponed), None)

    def hold(self, index: int, holder: int) -> None:
        if index in self.returned:
            self.returned.remove(index)
        elif index in self.postponed:
            del self.postponed[index]
        elif index >= self.cursor:
            self.ahead.add(index)
            while self.cursor in self.ahead:
                self.ahead.remove(self.cursor)
                self.cursor += 1
        self.held[index] = holder
        self.holdings[holder] += 1

    def settle(self, index: int, done: bool) -> None:
        self._release(index)
        if done:
            self.returned.discard(index)
            for group in self.failures, self.postponed, self.set_aside:
                group.pop(index, None)
        else:
            self.returned.add(index)

    def fail(self, index: int, cause: str, attempts: int, keeps_place: bool) -> None:
        self._release(index)
        self.failures[index] = self.failures.get(index, 0) + 1
        if self.failures[index] >= attempts:
            self.set_aside[index] = cause if len(self.set_aside) < NAMED_FAILURES else ""
        elif keeps_place:
            self.returned.add(index)
        else:
            self.postponed[index] = None

    @property
    def _open_groups(self) -> tuple[Collection[int], ...]:
        return self.held, self.returned, self.postponed, self.set_aside

    def _release(self, index: int) -> None:
        if (holder := self.held.pop(index, None)) is not None:
            self.holdings[holder] -= 1
            if not self.holdings[holder]:
                del self.holdings[holder]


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
        # One object for equal tuples, since there is one for each split.
        self._shared: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._nearby: defaultdict[str, deque[int]] = defaultdict(deque)

    def pick(self, queue: SplitQueue, location: str | None, locate: Locate) -> int | None:
        if location is None:
            return queue.first_free()
        index = self._pick_nearby(queue, location)
        if index is None:
            for later in range(len(self._locations), queue.count)[:_LOCATE_AT_ONCE]:
                places = locate(later)
                self._locations.append(self._shared.setdefault(places, places))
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

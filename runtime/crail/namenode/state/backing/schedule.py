"""When each pending key is looked at next. A new leader looks at them all."""

import heapq
import itertools
from collections import OrderedDict, deque
from collections.abc import Iterator

from crail.namenode.state.clock import Clock

# A file that is renamed or changed again within this time is uploaded only once.
DELAY_SECONDS = 0.5


class Schedule:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # The keys that have changed, with when they are due. A plain dict makes a slow queue.
        self._changed: OrderedDict[str, float] = OrderedDict()
        # Batches of keys that are due now.
        self._due: deque[Iterator[str]] = deque()
        # Until when a key gets no job.
        self._resting: dict[str, float] = {}
        # A heap of times, each with a key that is due then.
        self._alarms: list[tuple[float, str]] = []
        # For each key, those that wait for it.
        self._waiting: dict[str, list[str]] = {}

    @property
    def is_idle(self) -> bool:
        return not (self._changed or self._due)

    def note_change(self, key: str) -> None:
        self._changed.setdefault(key, self._clock.uptime + DELAY_SECONDS)
        if waiting := self._waiting.pop(key, None):
            self._due.append(iter(waiting))

    def add(self, keys: Iterator[str]) -> None:
        self._due.append(keys)

    def wait_for(self, other: str, key: str) -> None:
        self._waiting.setdefault(other, []).append(key)

    def start_over(self, keys: Iterator[str]) -> None:
        self._waiting = {}
        self._due.append(keys)

    def rest(self, key: str, until: float) -> None:
        if until > max(self._resting.get(key, 0), self._clock.uptime):
            self._resting[key] = until
            self.remind(key, until)

    def remind(self, key: str, at: float) -> None:
        heapq.heappush(self._alarms, (at, key))

    def is_resting(self, key: str) -> bool:
        return self._resting.get(key, 0) > self._clock.uptime

    def take_due(self, count: int) -> list[str]:
        return list(itertools.islice(self._due_keys(), count))

    def _due_keys(self) -> Iterator[str]:
        now = self._clock.uptime
        while self._alarms and self._alarms[0][0] <= now:
            key = heapq.heappop(self._alarms)[1]
            if not self.is_resting(key):
                self._resting.pop(key, None)
                yield key
        while self._changed and next(iter(self._changed.values())) <= now:
            yield self._changed.popitem(last=False)[0]
        while self._due:
            if (following := next(self._due[0], None)) is None:
                self._due.popleft()
            else:
                yield following

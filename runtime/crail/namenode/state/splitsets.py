"""Named sets of splits and their progress, as the journal's changes build them."""

import bisect
import itertools
from collections.abc import Callable, Iterator

from crail.namenode.state import changes as c
from crail.namenode.state.changes import Change, Input
from crail.namenode.state.clock import Clock, Footprint
from crail.namenode.state.organizers import ORGANIZERS, SplitQueue
from crail.namenode.state.presence import LeaseTable
from crail.wire.records import SplitPlan

_SET_BYTES, _INPUT_BYTES, _SPLIT_BYTES = 1000, 250, 100
_QUEUE_BYTES = 2000


def count_splits(file_size: int, split_size: int | None) -> int:
    return max(1, -(-file_size // split_size)) if split_size else 1


def cost(inputs: tuple[Input, ...], count: int) -> int:
    """What a set takes of the NameNode's memory."""
    return _SET_BYTES + count * _SPLIT_BYTES + sum(_INPUT_BYTES + len(i[0]) for i in inputs)


class SplitSet:
    def __init__(self, id: int, name: str, plan: SplitPlan, inputs: tuple[Input, ...]) -> None:
        self.id, self.name, self.plan, self.inputs = id, name, plan, inputs
        counts = (count_splits(size, plan.size) for _, _, size in inputs)
        self._firsts = list(itertools.accumulate(counts, initial=0))
        self.count = self._firsts[-1]
        self.cost = cost(inputs, self.count)
        self.organizer = ORGANIZERS[plan.mode]()
        self.queues: dict[str, SplitQueue] = {}
        self.leases = LeaseTable[tuple[str, int]]()

    def extent(self, index: int) -> tuple[Input, int, int]:
        """A split's file, and its offset and size there."""
        number = bisect.bisect_right(self._firsts, index) - 1
        file = self.inputs[number]
        size = self.plan.size or file[2]
        offset = (index - self._firsts[number]) * size
        return file, offset, min(size, file[2] - offset)


class SplitSets:
    def __init__(self, clock: Clock, footprint: Footprint) -> None:
        self.by_name: dict[str, SplitSet] = {}
        self.by_id: dict[int, SplitSet] = {}
        self._clock = clock
        self._footprint = footprint
        self.appliers: dict[type, Callable[..., None]] = {
            c.SplitsCreated: self._created,
            c.SplitsRemoved: self._removed,
            c.SplitTaken: self._taken,
            c.SplitSettled: self._settled,
            c.SplitsProgressed: self._progressed,
        }

    def snapshot(self) -> Iterator[Change]:
        for id, splits in self.by_id.items():
            yield c.SplitsCreated(id, splits.name, splits.plan, splits.inputs)
            for name, queue in splits.queues.items():
                sets = tuple(queue.ahead), tuple(queue.returned), tuple(queue.held.items())
                yield c.SplitsProgressed(id, name, queue.cursor, *sets)

    def _created(self, id: int, name: str, plan: SplitPlan, inputs: tuple[Input, ...]) -> None:
        self.by_id[id] = self.by_name[name] = splits = SplitSet(id, name, plan, inputs)
        self._account(splits.cost)

    def _removed(self, id: int) -> None:
        splits = self.by_name.pop(self.by_id.pop(id).name)
        self._account(-splits.cost - _QUEUE_BYTES * len(splits.queues))

    def _taken(self, id: int, queue: str, index: int, holder: int) -> None:
        self._queue(id, queue).hold(index, holder)
        self.by_id[id].leases.renew((queue, index), None, self._clock.uptime)

    def _settled(self, id: int, queue: str, index: int, done: bool) -> None:
        splits = self.by_id[id]
        splits.queues[queue].settle(index, done)
        splits.leases.discard((queue, index))
        if not done:
            splits.organizer.returned(index)

    def _progressed(
        self,
        id: int,
        name: str,
        cursor: int,
        ahead: tuple[int, ...],
        returned: tuple[int, ...],
        held: tuple[tuple[int, int], ...],
    ) -> None:
        queue = self._queue(id, name)
        queue.cursor, queue.ahead = cursor, set(ahead)
        queue.returned.update(returned)
        for index, holder in held:
            self._taken(id, name, index, holder)

    def _queue(self, id: int, name: str) -> SplitQueue:
        splits = self.by_id[id]
        if name not in splits.queues:
            splits.queues[name] = SplitQueue(splits.count)
            self._account(_QUEUE_BYTES)
        return splits.queues[name]

    def _account(self, size: int) -> None:
        self._footprint.memory += size
        self._footprint.snapshot += size // 2

"""Named sets of splits and their progress, as the journal's changes build them.

A split's *index* is its place in the input, and its *number* its place in the order in which splits
are handed out. They differ only in a set that is shuffled.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator

from sortedcontainers import SortedDict

from crail.namenode.state import changes as c
from crail.namenode.state.changes import Change
from crail.namenode.state.clock import Clock, Footprint
from crail.namenode.state.organizers import ORGANIZERS, SplitQueue
from crail.namenode.state.presence import LeaseTable
from crail.namenode.state.splitinputs import Input, SplitInputs, memory_of, shuffled
from crail.wire import limits
from crail.wire.splits import SplitPlan

# Stands for a draft in its own set's table of leases.
DRAFT = "", -1

_SET_BYTES, _QUEUE_BYTES, _FAILURE_BYTES = 2000, 2000, 200
# The mode "local" remembers where each split is stored.
_LOCATED_SPLIT_BYTES = 30
_MOST_LAST_ERRORS = 256


class SplitSet:
    """Until it `is_complete` it is a draft, and hands nothing out."""

    def __init__(self, id: int, name: str, plan: SplitPlan) -> None:
        self.id, self.name, self.plan = id, name, plan
        # A trainer may begin the set anew, with another id, epoch and order.
        self.first_id, self.epoch, self.seed = id, 0, plan.seed
        self.inputs = SplitInputs(plan.size)
        self.is_complete = False
        self.organizer = ORGANIZERS[plan.mode]()
        self.queues: dict[str, SplitQueue] = {}
        # By the name of a queue and the number of a split.
        self.leases = LeaseTable[tuple[str, int]]()
        # What it takes of the NameNode's memory, and of a snapshot.
        self.memory = self.stored = 0
        # Whether it has lost its name, and when a worker last took or renewed one of its splits.
        self.lingers = False
        self.used_at = 0.0

    @property
    def is_finished(self) -> bool:
        """Whether it has been begun, and no worker that has begun has anything left to do."""
        return bool(self.queues) and all(queue.is_finished for queue in self.queues.values())

    def index(self, number: int) -> int:
        return number if self.seed is None else shuffled(number, self.inputs.splits, self.seed)

    def extent(self, number: int) -> tuple[Input, int, int]:
        """A split's file, and its offset and size there."""
        return self.inputs.extent(self.index(number))

    def memory_for(self, inputs: tuple[bytes, ...], splits: int) -> int:
        is_located = self.plan.mode == "local"
        return sum(map(memory_of, inputs)) + splits * _LOCATED_SPLIT_BYTES * is_located


class SplitSets:
    def __init__(self, clock: Clock, footprint: Footprint) -> None:
        self.by_name: SortedDict[str, SplitSet] = SortedDict()
        self.by_id: dict[int, SplitSet] = {}
        # For the latest sets that were removed before all was done: each queue's error. Workers
        # that are still in their loops are told of it. This is not journalled.
        self.last_errors: OrderedDict[int, dict[str, str]] = OrderedDict()
        self._clock = clock
        self._footprint = footprint
        self.appliers: dict[type, Callable[..., None]] = {
            c.SplitsCreated: self._created,
            c.SplitInputsAdded: self._inputs_added,
            c.SplitsRemoved: self._removed,
            c.SplitsRestarted: self._restarted,
            c.SplitTaken: self._taken,
            c.SplitSettled: self._settled,
            c.SplitFailed: self._failed,
            c.SplitsProgressed: self._progressed,
        }

    def note_errors(self, id: int, errors: dict[str, str]) -> None:
        self.last_errors[id] = errors
        if len(self.last_errors) > _MOST_LAST_ERRORS:
            self.last_errors.popitem(last=False)

    def snapshot(self) -> Iterator[Change]:
        for id, splits in self.by_id.items():
            yield c.SplitsCreated(splits.first_id, splits.name, splits.plan, (), is_complete=False)
            if id != splits.first_id:
                yield c.SplitsRestarted(splits.first_id, id, splits.epoch, splits.seed)
            packed = splits.inputs.packed
            for start in range(0, len(packed), limits.BATCH):
                yield c.SplitInputsAdded(id, tuple(packed[start : start + limits.BATCH]), False)
            yield c.SplitInputsAdded(id, (), splits.is_complete)
            for name, queue in splits.queues.items():
                yield c.SplitsProgressed(
                    id,
                    name,
                    queue.cursor,
                    ahead=tuple(queue.ahead),
                    returned=tuple(queue.returned),
                    held=tuple(queue.held.items()),
                    failures=tuple(queue.failures.items()),
                    postponed=tuple(queue.postponed),
                    set_aside=tuple(queue.set_aside.items()),
                )
            if splits.lingers:
                # This comes before the set that has taken its name, since that one is younger.
                yield c.SplitsRemoved(id, lingers=True)

    def _created(
        self,
        id: int,
        name: str,
        plan: SplitPlan,
        inputs: tuple[tuple[str, int, int], ...],
        is_complete: bool,
    ) -> None:
        self.by_id[id] = self.by_name[name] = splits = SplitSet(id, name, plan)
        splits.leases.renew(DRAFT, None, self._clock.uptime)
        self._account(splits, _SET_BYTES)
        self._inputs_added(id, tuple(Input(*file).pack() for file in inputs), is_complete)

    def _inputs_added(self, id: int, inputs: tuple[bytes, ...], is_last: bool) -> None:
        splits = self.by_id[id]
        before = splits.inputs.splits
        for packed in inputs:
            splits.inputs.add(packed)
        memory = splits.memory_for(inputs, splits.inputs.splits - before)
        self._account(splits, memory, stored=sum(len(packed) + 5 for packed in inputs))
        if is_last:
            splits.is_complete = True
            splits.leases.discard(DRAFT)

    def _removed(self, id: int, lingers: bool) -> None:
        splits = self.by_id[id]
        if not splits.lingers:
            del self.by_name[splits.name]
        if lingers:
            splits.lingers, splits.used_at = True, self._clock.uptime
        else:
            del self.by_id[id]
            self._account(splits, -splits.memory, -splits.stored)

    def _restarted(self, id: int, new_id: int, epoch: int, seed: int | None) -> None:
        splits = self.by_id[new_id] = self.by_id.pop(id)
        splits.id, splits.epoch, splits.seed = new_id, epoch, seed
        for queue in splits.queues.values():
            self._account(splits, -_QUEUE_BYTES - _FAILURE_BYTES * len(queue.failures))
        splits.queues, splits.leases = {}, LeaseTable()
        splits.organizer = ORGANIZERS[splits.plan.mode]()

    def _taken(self, id: int, queue: str, number: int, holder: int) -> None:
        self._queue(id, queue).hold(number, holder)
        self.by_id[id].leases.renew((queue, number), None, self._clock.uptime)

    def _settled(self, id: int, queue: str, number: int, done: bool) -> None:
        splits = self.by_id[id]
        if done and number in splits.queues[queue].failures:
            self._account(splits, -_FAILURE_BYTES)
        splits.queues[queue].settle(number, done)
        splits.leases.discard((queue, number))
        if not done:
            splits.organizer.returned(number)

    def _failed(self, id: int, queue: str, number: int, cause: str, keeps_place: bool) -> None:
        splits = self.by_id[id]
        if number not in splits.queues[queue].failures:
            self._account(splits, _FAILURE_BYTES)
        splits.queues[queue].fail(number, cause, splits.plan.attempts, keeps_place)
        splits.leases.discard((queue, number))

    def _progressed(
        self,
        id: int,
        name: str,
        cursor: int,
        ahead: tuple[int, ...],
        returned: tuple[int, ...],
        held: tuple[tuple[int, int], ...],
        failures: tuple[tuple[int, int], ...],
        postponed: tuple[int, ...],
        set_aside: tuple[tuple[int, str], ...],
    ) -> None:
        queue = self._queue(id, name)
        queue.cursor, queue.ahead = cursor, set(ahead)
        queue.returned.update(returned)
        queue.failures, queue.set_aside = dict(failures), dict(set_aside)
        queue.postponed = OrderedDict.fromkeys(postponed)
        self._account(self.by_id[id], _FAILURE_BYTES * len(failures))
        for number, holder in held:
            self._taken(id, name, number, holder)

    def _queue(self, id: int, name: str) -> SplitQueue:
        splits = self.by_id[id]
        if name not in splits.queues:
            splits.queues[name] = SplitQueue(splits.inputs.splits)
            self._account(splits, _QUEUE_BYTES)
        return splits.queues[name]

    def _account(self, splits: SplitSet, memory: int, stored: int | None = None) -> None:
        stored = memory // 2 if stored is None else stored
        splits.memory, splits.stored = splits.memory + memory, splits.stored + stored
        self._footprint.memory += memory
        self._footprint.snapshot += stored

"""Named sets of splits and their progress, as the journal's changes build them."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator

from crail.namenode.state import changes as c
from crail.namenode.state.changes import Change, Input
from crail.namenode.state.organizers import ORGANIZERS, Ledger
from crail.wire.records import SplitPlan

_SET_BYTES, _INPUT_BYTES, _SPLIT_BYTES = 1000, 250, 100
_LEDGER_BYTES = 2000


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
        self.ledgers: dict[str, Ledger] = {}
        # When each held split was last renewed, the longest ago first.
        self.renewals: OrderedDict[tuple[str, int], float] = OrderedDict()

    def extent(self, index: int) -> tuple[Input, int, int]:
        """A split's file, and its offset and size there."""
        number = bisect.bisect_right(self._firsts, index) - 1
        file = self.inputs[number]
        size = self.plan.size or file[2]
        offset = (index - self._firsts[number]) * size
        return file, offset, min(size, file[2] - offset)


class SplitSets:
    def __init__(self, uptime: Callable[[], float], account: Callable[[int], None]) -> None:
        self.by_name: dict[str, SplitSet] = {}
        self.by_id: dict[int, SplitSet] = {}
        self._uptime = uptime
        self._account = account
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
            for name, ledger in splits.ledgers.items():
                sets = tuple(ledger.ahead), tuple(ledger.returned), tuple(ledger.held.items())
                yield c.SplitsProgressed(id, name, ledger.cursor, *sets)

    def _created(self, id: int, name: str, plan: SplitPlan, inputs: tuple[Input, ...]) -> None:
        self.by_id[id] = self.by_name[name] = splits = SplitSet(id, name, SplitPlan(*plan), inputs)
        self._account(splits.cost)

    def _removed(self, id: int) -> None:
        splits = self.by_name.pop(self.by_id.pop(id).name)
        self._account(-splits.cost - _LEDGER_BYTES * len(splits.ledgers))

    def _taken(self, id: int, ledger: str, index: int, holder: int) -> None:
        self._ledger(id, ledger).hold(index, holder)
        self.by_id[id].renewals[ledger, index] = self._uptime()

    def _settled(self, id: int, ledger: str, index: int, done: bool) -> None:
        splits = self.by_id[id]
        splits.ledgers[ledger].settle(index, done)
        splits.renewals.pop((ledger, index), None)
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
        ledger = self._ledger(id, name)
        ledger.cursor, ledger.ahead = cursor, set(ahead)
        ledger.returned.update(returned)
        for index, holder in held:
            self._taken(id, name, index, holder)

    def _ledger(self, id: int, name: str) -> Ledger:
        splits = self.by_id[id]
        if name not in splits.ledgers:
            splits.ledgers[name] = Ledger(splits.count)
            self._account(_LEDGER_BYTES)
        return splits.ledgers[name]

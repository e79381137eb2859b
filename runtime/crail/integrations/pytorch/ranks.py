"""Keeps the ranks of a job in step, so that each gets as many batches as the others.

Before each step the ranks tell each other whether they have a batch, and which splits it completes.
So every rank knows the whole job's progress, and any one can save it. Towards the end, a rank that
has run out is sent batches by those that have some left.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from crail.client.internal import Mark
from crail.integrations.pytorch.batching import Delivery

T = TypeVar("T")

# A rank's report of up to this many numbers takes one exchange, and a longer one two.
_SHORT_REPORT = 31
_FAILED = -1

# Our own group beside each default one: that may lack a CPU backend, or be in use by `async_save`.
_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


class Ranks:
    """All ranks must make the same calls. If one's own work raises, the call raises in all."""

    def __init__(self, group: Any, no_dist: bool) -> None:
        self._rank, self._size = 0, 1
        if not no_dist and dist.is_available() and dist.is_initialized():
            self._rank, self._size = dist.get_rank(group), dist.get_world_size(group)
            if self._rank < 0:
                raise ValueError("this rank is not in the loader's process_group")
        if self._size > 1 and group is None:
            if (world := dist.group.WORLD) not in _groups:
                _groups[world] = dist.new_group(backend="gloo")
            group = _groups[world]
        self._group = group

    def from_first(self, work: Callable[[], T]) -> T:
        """The first rank does the work once all have come, and all get its result or error."""
        if self._size == 1:
            return work()
        self._gather(list)
        outcome: list[Any] = [None]
        if self._rank == 0:
            try:
                outcome[0] = work()
            except Exception as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, self._global(0), self._group)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        result: T = outcome[0]
        return result

    def step(self, pull: Callable[[], Delivery]) -> Delivery:
        """This rank's batch, and all ranks' marks. It has no batch only if no rank has one."""
        if self._size == 1:
            return pull()
        own, marks = list[Any](), list[Mark]()

        def report() -> list[int]:
            delivery = pull()
            own.extend(delivery.batches)
            return [len(delivery.batches), *itertools.chain.from_iterable(delivery.marks)]

        def pull_in(ranks: list[int]) -> list[int]:
            """Returns those of the ranks that have got a batch."""
            reports = self._gather(report if self._rank in ranks else list)
            for numbers in reports:
                marks.extend(zip(numbers[1::2], numbers[2::2], strict=True))
            return [rank for rank in ranks if reports[rank][0]]

        if served := pull_in(list(range(self._size))):
            needy = sorted(set(range(self._size)).difference(served))
            for giver, taker, is_copy in list(_batch_transfers(served, needy, pull_in)):
                if self._rank == giver:
                    batch = own[0] if is_copy else own.pop(1)
                    dist.send_object_list([batch], self._global(taker), self._group)
                elif self._rank == taker:
                    own.append(None)
                    dist.recv_object_list(own, self._global(giver), self._group)
        return Delivery(own, marks)

    def _gather(self, work: Callable[[], list[int]]) -> list[list[int]]:
        try:
            numbers = work()
        except Exception:
            self._exchange([_FAILED], _SHORT_REPORT + 1)
            raise
        rows = self._exchange([len(numbers), *numbers[:_SHORT_REPORT]], _SHORT_REPORT + 1)
        lengths = [row.pop(0) for row in rows]
        if _FAILED in lengths:
            failed = self._global(lengths.index(_FAILED))
            raise RuntimeError(f"the SplitLoader of rank {failed} has failed; see its error")
        if max(lengths) > _SHORT_REPORT:
            rows = self._exchange(numbers, max(lengths))
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]

    def _exchange(self, numbers: list[int], width: int) -> list[list[int]]:
        own = torch.tensor(numbers + [0] * (width - len(numbers)), dtype=torch.int64, device="cpu")
        table = own.new_empty(self._size, width)
        dist.all_gather(list(table), own, self._group)
        rows: list[list[int]] = table.tolist()
        return rows

    def _global(self, rank: int) -> int:
        return int(dist.get_global_rank(self._group, rank))


def _batch_transfers(
    served: list[int], needy: list[int], pull_in: Callable[[list[int]], list[int]]
) -> Iterator[tuple[int, int, bool]]:
    """Who sends a batch to whom, and whether that is a copy of its own, for want of another."""
    givers = served
    while needy and givers:
        asked, givers = givers[: len(needy)], givers[len(needy) :]
        for giver in pull_in(asked):
            givers.append(giver)
            yield giver, needy.pop(), False
    for giver, taker in zip(itertools.cycle(served), needy):
        yield giver, taker, True

"""What runs in a loader's workers: it turns splits into batches, and says what each completes."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import IterableDataset, default_collate, default_convert

from crail.client.blocking.client import Client
from crail.client.internal import ALL, LoaderSplit, Mark, Split, describe_error, session_of
from crail.wire.splits import SplitAssignment

_END = object()


class Task(NamedTuple):
    """A split to read, and how many of its first samples the trainer has had already."""

    assignment: SplitAssignment
    skip: int


class Tasks(Protocol):
    def take(self) -> Task | None: ...

    def fail(self, number: int, cause: str) -> None: ...


class Delivery(NamedTuple):
    """One batch or none, and how far the trainer is in some splits once it has had that."""

    batches: list[Any]
    marks: list[Mark]


@dataclass(frozen=True)
class Recipe:
    """How splits become batches. The fields are `SplitLoader`'s arguments."""

    client: Client
    read: Callable[[Split], Iterable[Any]]
    batch_size: int | None
    collate_fn: Callable[[Any], Any] | None
    drop_last: bool
    buffer_size: int
    repeatable: bool

    def collate(self, samples: list[Any]) -> Any:
        if self.batch_size is None:
            return (self.collate_fn or default_convert)(samples[0])
        return (self.collate_fn or default_collate)(samples)


@dataclass(eq=False)
class _Reading:
    """One split, whose samples may leave the shuffle buffer in any order."""

    number: int
    delivered: int
    """All samples before this position have gone into batches, and those in `ahead` too."""
    ahead: set[int] = field(default_factory=set)
    total: int | None = None

    def deliver(self, position: int) -> None:
        self.ahead.add(position)
        while self.delivered in self.ahead:
            self.ahead.remove(self.delivered)
            self.delivered += 1

    @property
    def mark(self) -> Mark:
        return self.number, ALL if self.delivered == self.total else self.delivered


_Sample = tuple[Any, _Reading, int]


class Deliveries(IterableDataset):  # type: ignore[misc]
    def __init__(self, recipe: Recipe, tasks: Tasks) -> None:
        self.recipe = recipe
        self.tasks = tasks

    def __iter__(self) -> Iterator[Delivery]:
        recipe, touched = self.recipe, set[_Reading]()
        samples, size = self._samples(touched), recipe.batch_size or 1
        if recipe.buffer_size > 1:
            # This follows torch.manual_seed, and differs for each worker and each epoch.
            seed = torch.empty((), dtype=torch.int64, device="cpu").random_().item()
            samples = _shuffled(samples, recipe.buffer_size, random.Random(seed))
        while (taken := list(itertools.islice(samples, size))) or touched:
            for _, reading, position in taken:
                reading.deliver(position)
                touched.add(reading)
            marks = [it.mark for it in touched if recipe.repeatable or it.mark[1] == ALL]
            touched.clear()
            is_kept = len(taken) == size or (taken and not recipe.drop_last)
            yield Delivery([recipe.collate([it[0] for it in taken])] if is_kept else [], marks)

    def _samples(self, touched: set[_Reading]) -> Iterator[_Sample]:
        while task := self.tasks.take():
            reading = _Reading(task.assignment.number, task.skip)
            try:
                yield from self._read(task, reading)
            except Exception as error:
                self.tasks.fail(reading.number, describe_error(error))
                error.add_note(f"in split {task.assignment.input_index}, of {task.assignment.path}")
                raise
            if reading.total is None:
                reading.total = task.skip
                touched.add(reading)

    def _read(self, task: Task, reading: _Reading) -> Iterator[_Sample]:
        """It looks one sample ahead, so that the batch with a split's last sample can say so."""
        split = LoaderSplit(task.assignment, session_of(self.recipe.client))
        samples = itertools.islice(self.recipe.read(split), task.skip, None)
        pairs = itertools.pairwise(itertools.chain(samples, [_END]))
        for position, (sample, following) in enumerate(pairs, task.skip):
            if following is _END:
                reading.total = position + 1
            yield sample, reading, position


def _shuffled(samples: Iterator[_Sample], size: int, dice: random.Random) -> Iterator[_Sample]:
    buffer = list(itertools.islice(samples, size))
    for sample in samples:
        at = dice.randrange(size)
        yield buffer[at]
        buffer[at] = sample
    dice.shuffle(buffer)
    yield from buffer

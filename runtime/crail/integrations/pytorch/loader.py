"""A data loader whose splits are done only when the trainer has had all their samples."""

import contextlib
import itertools
import os
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

from crail.client.blocking.client import Client
from crail.client.internal import (
    ALL,
    EpochConsumer,
    Mark,
    Progress,
    Split,
    begin_epoch,
    checked_label,
    default_client,
    run,
    session_of,
    whole_number,
)
from crail.integrations.pytorch.batching import Delivery, Recipe
from crail.integrations.pytorch.ranks import Ranks
from crail.integrations.pytorch.workers import HeldTasks, Workers
from crail.net.interrupts import run_unless_stuck
from crail.wire.signals import ignoring


class SplitLoader:
    """Batches of the samples that `read(split)` yields, for the set of splits `name`.

    Each loop over it is an epoch. Under torch.distributed the ranks share the splits, and all get
    the same number of batches. With `whole_epochs=False` a loop goes on where the set is, so
    separate trainers can share it. `options` are DataLoader's, such as `num_workers`.
    """

    def __init__(
        self,
        name: str,
        read: Callable[[Split], Iterable[Any]],
        batch_size: int | None = 1,
        *,
        shuffle: bool = False,
        buffer_size: int = 1000,
        repeatable: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        lookahead: int = 1,
        whole_epochs: bool = True,
        process_group: Any = None,
        no_dist: bool = False,
        client: Client | None = None,
        **options: Any,
    ) -> None:
        if not callable(read):
            raise TypeError(f"read is a function that yields a split's samples, not {read!r:.60}")
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        self._progress = Progress(checked_label("the name of splits", name))
        self._recipe = Recipe(
            client or default_client(),
            read,
            self.batch_size,
            collate_fn,
            drop_last,
            whole_number("buffer_size", buffer_size, 1) if shuffle else 1,
            repeatable,
        )
        self._shuffles, self._lookahead = shuffle, whole_number("lookahead", lookahead)
        self._whole_epochs = whole_epochs
        self._group, self._no_dist = process_group, no_dist
        # Whether a loop has used a batch since this epoch began, or since a state was loaded.
        self._is_under_way = False
        self._options = options
        self._workers: Workers | None = Workers(self._recipe, options)
        self._loop: Callable[[], Generator[Any, None, None] | None] | None = None

    @property
    def epoch(self) -> int:
        """How many epochs it has finished."""
        return self._progress.epoch

    def state_dict(self) -> dict[str, Any]:
        """What the trainer has had so far. It is the same in all ranks, and waits for none."""
        return self._progress.to_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next loop gets all that `state` had not seen. `{}` stands for the beginning."""
        progress = Progress.from_state(self._progress.name, state)
        self._end_loop()
        self._progress, self._is_under_way = progress, False

    def __iter__(self) -> Iterator[Any]:
        self._end_loop()
        if self._whole_epochs:
            if self._is_under_way:
                self._advance()
            # As after a restore, the set is made to agree, whatever others have done to it.
            self._progress.first_id = None
        loop = self._epoch()
        self._loop = weakref.ref(loop)
        return loop

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as for a rank that is spawned, starts workers of its own."""
        return vars(self) | {"_workers": None, "_loop": None}

    def _end_loop(self) -> None:
        if self._loop and (loop := self._loop()):
            loop.close()

    def _advance(self) -> None:
        self._progress, self._is_under_way = Progress(self._progress.name, self.epoch + 1), False

    def _epoch(self) -> Generator[Any, None, None]:
        ranks, session = Ranks(self._group, self._no_dist), session_of(self._recipe.client)
        is_new = self._progress.first_id is not None and self._progress.is_empty
        progress, id = ranks.from_first(
            lambda: run(begin_epoch(session, self._progress, self._shuffles))
        )
        self._progress = progress
        if id:
            workers, self._workers = self._workers, None
            # Ranks that were forked from one process must not share its pipes.
            if workers is None or workers.pid != os.getpid():
                workers = Workers(self._recipe, self._options)
            consumer = EpochConsumer(session, progress, id, os.getpid(), not self._whole_epochs)
            tasks = HeldTasks(consumer, skips=self._recipe.repeatable)
            batches = _Pass(ranks, workers, tasks, self._lookahead).batches()
            with contextlib.closing(batches):
                yield from itertools.islice(batches, self._lookahead)
                for batch in batches:
                    self._is_under_way = True
                    yield batch
            self._workers = workers
        if is_new and progress.is_empty:
            warnings.warn(
                f"other trainers have left nothing of epoch {progress.epoch} of the splits "
                f"{progress.name!r}; to start from the beginning, call load_state_dict({{}})",
                stacklevel=2,
            )
        self._advance()


class _Pass:
    """One loop over an epoch. It takes a further round for splits that others have let lapse."""

    def __init__(self, ranks: Ranks, workers: Workers, tasks: HeldTasks, lookahead: int) -> None:
        self._ranks, self._workers, self._tasks = ranks, workers, tasks
        self._consumer = tasks.consumer
        self._lookahead = lookahead
        self._pid = os.getpid()
        # The marks of the latest steps, whose batches the caller may have yet to use.
        self._unused: deque[list[Mark]] = deque()
        # Splits that will be done when the trainer comes back for another batch.
        self._used: list[int] = []
        self._round = workers.round(tasks)

    def batches(self) -> Generator[Any, None, None]:
        try:
            while True:
                while (step := self._ranks.step(self._pull)).batches:
                    self._unused.append(step.marks)
                    if len(self._unused) > self._lookahead:
                        self._consumer.progress.note(marks := self._unused.popleft())
                        self._used += _done(marks)
                    yield step.batches.pop()
                if self._unused:
                    self._unused[-1] += step.marks
                else:
                    self._consumer.progress.note(step.marks)
                run(self._consumer.finish(_done(step.marks, *self._unused)))
                if not (id := self._ranks.from_first(self._wait_for_more)):
                    break
                self._consumer.follow(id)
                self._round = self._workers.round(self._tasks)
        except BaseException:
            # A forked child that drops its copy of the loop must leave the parent's splits alone.
            if os.getpid() == self._pid and not sys.is_finalizing():
                self._give_up()
            raise
        for marks in self._unused:
            self._consumer.progress.note(marks)

    def _pull(self) -> Delivery:
        run(self._consumer.finish(self._used))
        self._used.clear()
        marks: list[Mark] = []
        for delivery in self._round:
            marks += delivery.marks
            if delivery.batches:
                return Delivery(delivery.batches, marks)
        return Delivery([], marks)

    def _wait_for_more(self) -> int:
        """Returns the set's id, or 0 at the end of the epoch."""
        if assignment := run(self._consumer.take_or_end()):
            self._tasks.taken.append(assignment)
        return self._consumer.id if assignment else 0

    def _give_up(self) -> None:
        def hand_back() -> None:
            self._workers.stop()
            run(self._consumer.hand_back_all(self._tasks.failures))

        with ignoring(OSError, ValueError):
            run_unless_stuck(hand_back)
        self._round.close()
        self._workers.close()


def _done(*marks: list[Mark]) -> list[int]:
    return [number for some in marks for number, count in some if count == ALL]

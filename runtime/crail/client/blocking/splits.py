"""The splits that a worker loops over."""

import os
import sys
import warnings
import weakref
from collections.abc import Iterator
from types import TracebackType
from typing import Self

from crail.client.core.driver import Driver
from crail.client.core.splits.consumer import SplitConsumer
from crail.client.core.splits.taken import TakenSplit
from crail.endpoints.blocking import run
from crail.net.interrupts import is_interrupt, run_unless_stuck
from crail.wire.signals import ignoring
from crail.wire.splits import SplitAssignment

_left_early: "weakref.WeakSet[SplitConsumer]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_left_early.clear)


class Split(TakenSplit):
    """A part of one file. Leaving `with` marks it done, or by an exception failed.

    With a delimiter, `offset` and `size` are those of its whole records, and may take a read.
    """

    @property
    def offset(self) -> int:
        return run(self._offset())

    @property
    def size(self) -> int:
        return run(self._size())

    @property
    def header(self) -> bytes:
        """A CSV file's first record if this split lacks it, and otherwise no bytes."""
        return run(self._input.header())

    def read(self) -> bytes:
        """Raises ESTALE if the file has been replaced or removed since the splits were made."""
        return run(self._read())

    def done(self) -> None:
        run(self._settle(done=True))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        _: TracebackType | None,
    ) -> None:
        if kind is None:
            self.done()
            return
        # If this fails too, the lease lapses a little later, to the same effect.
        with ignoring(OSError, ValueError):
            if is_interrupt(error):
                run_unless_stuck(lambda: run(self._settle(done=False)))
            else:
                run(self._settle(False, error))


class LoaderSplit(Split):
    """A split that a `SplitLoader` settles, so that `with` and `done` do nothing."""

    def __init__(self, assignment: SplitAssignment, driver: Driver) -> None:
        self._open(assignment, driver)


def _is_dataloader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def iterate_splits(consumer: SplitConsumer, wait: bool) -> Iterator[Split]:
    consumer.start(os.getpid())
    if _is_dataloader_worker():
        # A DataLoader asks its workers in turn, so one that waits for another would stop them all.
        consumer.waits_for_the_living = False
        cause = "a DataLoader's worker marks a split done before the trainer has had its samples"
        warnings.warn(f"{cause}; crail.torch.SplitLoader misses none", stacklevel=2)
    # What this process's earlier loops have dropped must be free before this one looks for work.
    for earlier in list(_left_early):
        run(earlier.hand_back_dropped(earlier.driver))
    try:
        while assignment := run(consumer.next_split(wait)):
            yield Split(assignment, consumer)
    except BaseException:
        consumer.was_left_early = True
        _left_early.add(consumer)
        raise

"""The splits that a worker loops over."""

import os
import traceback
import weakref
from collections.abc import Iterator
from types import TracebackType
from typing import Self

from crail.client.core.splits.consumer import SplitConsumer
from crail.client.core.splits.input import SplitInput
from crail.endpoints.blocking import run
from crail.net.interrupts import is_interrupt, run_unless_stuck
from crail.wire import limits
from crail.wire.records import SplitAssignment
from crail.wire.signals import ignoring

_left_early: "weakref.WeakSet[SplitConsumer]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_left_early.clear)


class Split:
    """A part of one file. Leaving `with` marks it done, or by an exception failed.

    With a delimiter, `offset` and `size` are those of its whole records, and may take a read.
    """

    # This is what `__del__` finds if `__init__` is interrupted.
    _is_settled = True

    def __init__(self, assignment: SplitAssignment, consumer: SplitConsumer) -> None:
        self.index = assignment.input_index
        self.path = assignment.path
        self._number = assignment.number
        self._consumer = consumer
        self._input = SplitInput(consumer.driver, assignment)
        self._was_read = self._is_settled = False
        consumer.note_received(self._number)

    @property
    def offset(self) -> int:
        return run(self._input.bounds())[0]

    @property
    def size(self) -> int:
        start, end = run(self._input.bounds())
        return end - start

    @property
    def header(self) -> bytes:
        """A CSV file's first record if this split lacks it, and otherwise no bytes."""
        return run(self._input.header())

    def read(self) -> bytes:
        """Raises ESTALE if the file has been replaced or removed since the splits were made."""
        self._was_read = True
        return run(self._input.read())

    def done(self) -> None:
        self._settle(done=True)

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
            # An interrupt, an exit or a generator's closing says nothing about the split.
            if is_interrupt(error):
                run_unless_stuck(lambda: self._settle(done=False))
            else:
                self._settle(False, _describe(error) if isinstance(error, Exception) else None)

    def __del__(self) -> None:
        if not self._is_settled:
            failure = "it was read, and then dropped without done()" if self._was_read else None
            self._consumer.note_dropped(self._number, failure)

    def __repr__(self) -> str:
        return f"<crail.Split {self.index} of {self.path!r}>"

    def _settle(self, done: bool, failure: str | None = None) -> None:
        if not self._is_settled:
            run(self._consumer.settle(self._number, done, failure))
            self._is_settled = True


def _describe(error: Exception) -> str:
    """One short line that any other worker can safely print."""
    line = "".join(traceback.format_exception_only(type(error), error)).partition("\n")[0]
    return repr(line[: limits.LABEL_LENGTH])[1:-1][: limits.LABEL_LENGTH]


def iterate_splits(consumer: SplitConsumer, wait: bool) -> Iterator[Split]:
    consumer.start(os.getpid())
    # What this process's earlier loops have dropped must be free before this one looks for work.
    for earlier in list(_left_early):
        run(earlier.hand_back_dropped())
    try:
        while assignment := run(consumer.next_split(wait)):
            yield Split(assignment, consumer)
    except BaseException:
        consumer.was_left_early = True
        _left_early.add(consumer)
        raise

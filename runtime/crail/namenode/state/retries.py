"""Remembers how each client's latest change ended, so that a repeat of it takes effect once."""

import errno
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from crail.namenode.state.changes import CallOutcome
from crail.namenode.state.clock import Clock
from crail.wire import limits
from crail.wire.calls import CallId

_MOST_SENDERS = 100_000


class RetryCache:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # By sender, with the uptime at which it was given. The oldest is first.
        self._answers: OrderedDict[int, tuple[CallOutcome, float]] = OrderedDict()
        self.appliers: dict[type, Callable[..., None]] = {CallOutcome: self.remember}

    def __len__(self) -> int:
        return len(self._answers)

    def recall(self, call_id: CallId) -> CallOutcome | None:
        """How this call ended before, if it has been carried out."""
        sender, number = call_id
        known = self._answers.get(sender)
        if known is None or known[0].number < number:
            return None
        if known[0].number > number:
            raise OSError(errno.ESTALE, "the caller has given this call up")
        return known[0]

    def remember(self, sender: int, number: int, error: Any, result: Any) -> None:
        self._answers[sender] = CallOutcome(sender, number, error, result), self._clock.uptime
        self._answers.move_to_end(sender)

    def forget_old(self) -> None:
        answers, oldest = self._answers, self._clock.uptime - limits.REMEMBER_SECONDS
        while answers and (
            len(answers) > _MOST_SENDERS or next(iter(answers.values()))[1] < oldest
        ):
            answers.popitem(last=False)

    def snapshot(self) -> Iterator[CallOutcome]:
        return (answer for answer, _ in list(self._answers.values()))

"""Remembers how each client's latest change ended, so that a repeat of it takes effect once."""

import errno
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from crail.namenode.state import sizes
from crail.namenode.state.changes import CallOutcome
from crail.namenode.state.clock import Clock
from crail.wire import limits
from crail.wire.calls import CallId
from crail.wire.framing import encode

_FEWEST_SENDERS, _MOST_SENDERS = 1000, 100_000
_FORGOTTEN_AT_ONCE = 10_000
# An outcome's record, without an error or a result that is more than a number.
_RECORD_BYTES = 40


class RetryCache:
    def __init__(self, clock: Clock, most_memory: int) -> None:
        self._clock = clock
        self._most_memory = most_memory
        # By sender, with the uptime at which it was given, and the packed size of what it holds.
        # The oldest is first.
        self._answers: OrderedDict[int, tuple[CallOutcome, float, int]] = OrderedDict()
        self._held_bytes = 0
        self.appliers: dict[type, Callable[..., None]] = {CallOutcome: self.remember}

    def __len__(self) -> int:
        return len(self._answers)

    @property
    def memory(self) -> int:
        return sizes.OUTCOME * len(self._answers) + 2 * self._held_bytes

    @property
    def snapshot_bytes(self) -> int:
        return _RECORD_BYTES * len(self._answers) + self._held_bytes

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
        is_plain = error is None and (result is None or type(result) is int)
        size = 0 if is_plain else len(encode((error, result)))
        # Taking the old one out puts the new one at the end.
        before = self._answers.pop(sender, None)
        self._held_bytes += size - (before[2] if before else 0)
        self._answers[sender] = CallOutcome(sender, number, error, result), self._clock.uptime, size

    def forget_old(self) -> None:
        answers, oldest = self._answers, self._clock.uptime - limits.REMEMBER_SECONDS
        for _ in range(min(len(answers), _FORGOTTEN_AT_ONCE)):
            is_full = len(answers) > _MOST_SENDERS or (
                len(answers) > _FEWEST_SENDERS and self.memory > self._most_memory
            )
            if not is_full and next(iter(answers.values()))[1] >= oldest:
                return
            self._held_bytes -= answers.popitem(last=False)[1][2]

    def snapshot(self) -> Iterator[CallOutcome]:
        return (answer[0] for answer in list(self._answers.values()))

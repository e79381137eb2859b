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

# The call's number, error and result; the uptime at which it ended; and the size of its record.
_Answer = tuple[int, Any, Any, float, int]


class RetryCache:
    def __init__(self, clock: Clock, most_memory: int) -> None:
        self._clock = clock
        self._most_memory = most_memory
        # By sender, the oldest first.
        self._answers: OrderedDict[int, _Answer] = OrderedDict()
        self.snapshot_bytes = 0
        self.appliers: dict[type, Callable[..., None]] = {CallOutcome: self.remember}

    def __len__(self) -> int:
        return len(self._answers)

    @property
    def memory(self) -> int:
        count = len(self._answers)
        return sizes.OUTCOME * count + 2 * (self.snapshot_bytes - _RECORD_BYTES * count)

    def recall(self, call_id: CallId) -> CallOutcome | None:
        """How this call ended before, if it has been carried out."""
        sender, number = call_id
        known = self._answers.get(sender)
        if known is None or known[0] < number:
            return None
        if known[0] > number:
            raise OSError(errno.ESTALE, "the caller has given this call up")
        return CallOutcome(sender, *known[:3])

    def remember(self, sender: int, number: int, error: Any, result: Any) -> None:
        is_plain = error is None and (result is None or type(result) is int)
        size = _RECORD_BYTES if is_plain else _RECORD_BYTES + len(encode((error, result)))
        # Taking the old one out puts the new one at the end.
        before = self._answers.pop(sender, None)
        self.snapshot_bytes += size - before[4] if before else size
        self._answers[sender] = number, error, result, self._clock.uptime, size

    def forget_old(self) -> None:
        answers, oldest = self._answers, self._clock.uptime - limits.REMEMBER_SECONDS
        for _ in range(min(len(answers), _FORGOTTEN_AT_ONCE)):
            is_full = len(answers) > _MOST_SENDERS or (
                len(answers) > _FEWEST_SENDERS and self.memory > self._most_memory
            )
            if not is_full and next(iter(answers.values()))[3] >= oldest:
                return
            self.snapshot_bytes -= answers.popitem(last=False)[1][4]

    def snapshot(self) -> Iterator[CallOutcome]:
        return (CallOutcome(sender, *answer[:3]) for sender, answer in list(self._answers.items()))

"""Polling for a moment before sleeping, since a wake-up costs more than a whole small call."""

import math
import select
import threading
from collections.abc import Callable
from time import perf_counter

from crail.net.host import cpu_quota

# Bytes that are owed are waited for longer than a request that may never come. That wait outlasts
# a sleeping peer's wake-up even on a slow virtual machine, so two sleepers find back to polling.
FOR_AN_ANSWER, FOR_A_REQUEST = 600e-6, 250e-6
_LONGEST_REST = 256

_last_waiter = 0


class SpinPolicy:
    """Learns whether polling pays. Each miss doubles the number of waits that then go without."""

    __slots__ = ("_penalty", "_rest")

    def __init__(self) -> None:
        self._penalty = 0
        # Polling would use up a small quota, and the process be held back for far longer.
        self._rest = math.inf if cpu_quota() < 2 else 0

    def favour_polling(self) -> bool:
        if self._rest:
            self._rest -= 1
            return False
        return True

    def hit(self) -> None:
        self._penalty //= 2

    def miss(self) -> None:
        self._rest = self._penalty
        self._penalty = min(2 * self._penalty + 1, _LONGEST_REST)


class SocketSpin:
    """Goes before a receive. True means that it need not block."""

    __slots__ = ("_odds", "_poll", "_seconds")

    def __init__(self, descriptor: int, seconds: float = FOR_AN_ANSWER) -> None:
        self._seconds = seconds
        self._odds = SpinPolicy()
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)

    def __call__(self) -> bool:
        global _last_waiter
        # Where threads take turns, one that polled would keep the GIL from the others.
        before, _last_waiter = _last_waiter, threading.get_ident()
        if before != _last_waiter or not self._odds.favour_polling():
            return False
        poll, deadline = self._poll.poll, perf_counter() + self._seconds
        while not poll(0) and perf_counter() < deadline:
            pass
        # An answer that is seen late counts as a miss too: this thread has lost its turn meanwhile.
        if perf_counter() < deadline:
            self._odds.hit()
            return True
        self._odds.miss()
        return False


class LoopSpin:
    """Keeps an event loop awake after a call, for the next. All else on the loop runs meanwhile."""

    def __init__(self, call_soon: Callable[[Callable[[], None]], object]) -> None:
        self._soon = call_soon
        self._odds = SpinPolicy()
        self._deadline = 0.0

    def __call__(self) -> None:
        if self._deadline:
            self._odds.hit()
        elif self._odds.favour_polling():
            self._soon(self._turn)
        else:
            return
        self._deadline = perf_counter() + FOR_A_REQUEST

    def _turn(self) -> None:
        if perf_counter() < self._deadline:
            self._soon(self._turn)
        else:
            self._deadline = 0.0
            self._odds.miss()

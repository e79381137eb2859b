"""Polling for a moment before sleeping, since a wake-up costs more than a whole small call."""

import math
import os
import select
import threading
from collections.abc import Callable
from configparser import ConfigParser
from time import perf_counter

from crail.net.host import cpu_quota

# How long to poll, in seconds. A reply is sure to come, so it gets longer than a request, which may
# not. Poll for a reply for longer than a peer takes to wake, even on a slow virtual machine.
# Otherwise, once both sides have slept, neither would ever see polling succeed.
FOR_AN_ANSWER, FOR_A_REQUEST = 600e-6, 250e-6
_MOST_SKIPPED = 256

# The thread that most recently began to wait for a socket.
_last_waiter = 0


def may_poll() -> bool:
    if not (text := os.environ.get("CRAIL_POLLING", "").strip()):
        # Polling would use up a small CPU quota, and the kernel would then throttle the process.
        return cpu_quota() >= 2
    try:
        return ConfigParser.BOOLEAN_STATES[text.lower()]
    except KeyError:
        raise ValueError(f"CRAIL_POLLING={text!r}: write true or false") from None


class SpinPolicy:
    """Learns whether polling pays.

    After a poll that found nothing, some waits sleep at once. Each further miss doubles their
    number, and each hit halves it.
    """

    __slots__ = ("_penalty", "_waits_to_skip")

    def __init__(self) -> None:
        self._penalty = 0
        self._waits_to_skip = 0 if may_poll() else math.inf

    def favour_polling(self) -> bool:
        if self._waits_to_skip:
            self._waits_to_skip -= 1
            return False
        return True

    def hit(self) -> None:
        self._penalty //= 2

    def miss(self) -> None:
        self._waits_to_skip = self._penalty
        self._penalty = min(2 * self._penalty + 1, _MOST_SKIPPED)

    def skip_next(self) -> None:
        self._waits_to_skip = self._waits_to_skip or 1


class SocketSpin:
    """Call it before a receive. It polls, and returns True if there is something to read."""

    __slots__ = ("_policy", "_poll", "_seconds")

    def __init__(self, descriptor: int, seconds: float = FOR_AN_ANSWER) -> None:
        self._seconds = seconds
        self._policy = SpinPolicy()
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)

    def __call__(self) -> bool:
        global _last_waiter
        # If another thread waited last, several are at work, and polling would hog the GIL.
        before, _last_waiter = _last_waiter, threading.get_ident()
        if before != _last_waiter or not self._policy.favour_polling():
            return False
        poll, deadline = self._poll.poll, perf_counter() + self._seconds
        while not poll(0) and perf_counter() < deadline:
            pass
        # Bytes that are seen after the deadline count as a miss: this thread was descheduled, so
        # the CPU is wanted for other work.
        if perf_counter() < deadline:
            self._policy.hit()
            return True
        self._policy.miss()
        return False

    def slept(self, seconds: float) -> None:
        """A long sleep shows that polling would have missed, without the cost of trying it."""
        if seconds > 2 * self._seconds:
            self._policy.skip_next()


class LoopSpin:
    """Keeps an event loop from sleeping for a moment after a call, since another often follows.

    It does so by scheduling an empty callback again and again, so the loop's other work goes on.
    """

    def __init__(self, call_soon: Callable[[Callable[[], None]], object]) -> None:
        self._call_soon = call_soon
        self._policy = SpinPolicy()
        self._deadline = 0.0
        self._is_scheduled = False

    def __call__(self) -> None:
        if self._deadline:
            self._policy.hit()
        elif not self._policy.favour_polling():
            return
        elif not self._is_scheduled:
            self._is_scheduled = True
            self._call_soon(self._keep_awake)
        self._deadline = perf_counter() + FOR_A_REQUEST

    def stop(self) -> None:
        """A call has come that takes a while, so the loop may sleep."""
        if self._deadline:
            self._deadline = 0.0
            self._policy.hit()

    def _keep_awake(self) -> None:
        if perf_counter() < self._deadline:
            self._call_soon(self._keep_awake)
            return
        self._is_scheduled = False
        if self._deadline:
            self._deadline = 0.0
            self._policy.miss()

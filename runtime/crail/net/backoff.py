"""Pauses between the attempts of an operation, for a bounded time."""

import random
import time

_FIRST_PAUSE = 0.002
_LONGEST_PAUSE = 0.25


class Backoff:
    """Spaces out the attempts of one operation, until it has made no progress for `timeout`."""

    def __init__(self, timeout: float, since: float | None = None) -> None:
        self._deadline = (time.monotonic() if since is None else since) + timeout
        self._pause = _FIRST_PAUSE

    @property
    def left(self) -> float:
        return self._deadline - time.monotonic()

    def next_pause(self) -> float | None:
        """How long to wait before the next attempt, or None if the time is up."""
        if (left := self.left) <= 0:
            return None
        # The length is random, so that clients that failed together do not return together.
        pause = min(self._pause * random.uniform(0.5, 1), left)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return pause

    def pause(self) -> bool:
        """Sleeps until the next attempt. False means that the time is up."""
        if (pause := self.next_pause()) is None:
            return False
        time.sleep(pause)
        return True


def attempt_timeout(timeout: float) -> float:
    """How much of an operation's `timeout` a single wait may use.

    A connection can die silently, so time must be left to try a new one.
    """
    return min(timeout, max(timeout / 4, 2.0))

"""Trying again, for a bounded time."""

import random
import time

_FIRST_PAUSE = 0.002
_LONGEST_PAUSE = 0.25


class Backoff:
    """Spaces out the tries of one operation, until it has made no progress for `timeout`."""

    def __init__(self, timeout: float, since: float | None = None) -> None:
        self._deadline = (time.monotonic() if since is None else since) + timeout
        self._pause = _FIRST_PAUSE

    @property
    def left(self) -> float:
        return self._deadline - time.monotonic()

    def pause(self) -> bool:
        """Waits before the next try. False means that the time is up."""
        if self.left <= 0:
            return False
        # Spread out, so that clients that failed together do not return together.
        time.sleep(max(0, min(self._pause * random.uniform(0.5, 1), self.left)))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return True


def one_try(timeout: float) -> float:
    """How long a single wait may last. A connection can die without a word, and another answer."""
    return min(timeout, max(timeout / 4, 2.0))

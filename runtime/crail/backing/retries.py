"""Retries of a bucket's requests, with exponential back-off and jitter, as S3's manual asks."""

import errno
import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 10.0


class Unavailable(OSError):
    """The bucket throttles, fails or cannot be reached. A later attempt may well succeed."""

    def __init__(self, cause: str, url: str, retry_after: float = 0.0) -> None:
        super().__init__(errno.EAGAIN, cause, url)
        self.retry_after = retry_after


class Retrier:
    """`on_trouble` gets the cause of each retry, and None once no request is failing."""

    def __init__(self, patience: float, on_trouble: Callable[[str | None], None] | None) -> None:
        self._patience = patience
        self._on_trouble = on_trouble or (lambda cause: None)
        self._is_troubled = False
        # The runs that are retrying. A bucket may well list, and still throttle writes.
        self._failing: set[object] = set()
        self._closed = threading.Event()

    def run(
        self,
        attempt: Callable[[], T],
        done: Callable[[], int] = int,
        patience: float | None = None,
    ) -> T:
        """Repeats `attempt` while it raises `Unavailable`, until `done` has long stood still."""
        patience = self._patience if patience is None else min(patience, self._patience)
        try:
            result = self._repeat(attempt, done, patience)
        finally:
            self._failing.discard(attempt)
        if self._is_troubled and not self._failing:
            self._is_troubled = False
            self._on_trouble(None)
        return result

    def close(self) -> None:
        self._closed.set()

    def _repeat(self, attempt: Callable[[], T], done: Callable[[], int], patience: float) -> T:
        deadline, ceiling, reached = time.monotonic() + patience, _FIRST_PAUSE, done()
        # Even a server that is stopping makes one attempt, so that it can abort its uploads.
        while True:
            try:
                return attempt()
            except Unavailable as error:
                self._failing.add(attempt)
                self._is_troubled = True
                self._on_trouble(f"{error.filename}: {error.strerror}")
                if done() != reached:
                    deadline, ceiling, reached = time.monotonic() + patience, _FIRST_PAUSE, done()
                if (left := deadline - time.monotonic()) <= 0:
                    raise
                pause = max(ceiling * random.uniform(0.5, 1), error.retry_after)
                ceiling = min(2 * ceiling, _LONGEST_PAUSE)
                if self._closed.wait(min(pause, left)):
                    raise OSError(errno.ECANCELED, "the backing server is stopping") from None

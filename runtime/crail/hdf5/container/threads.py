"""Runs work in the background.

A `ThreadPoolExecutor` does not suit the code that reads and closes files, for three reasons. It
refuses work once the main thread has ended, which is when files that were left open are committed.
A forked child inherits a pool whose threads are gone. And `submit` takes a global lock, so it would
deadlock if the garbage collector closed a file in the middle of it. Each piece of work here moves
megabytes, so starting a thread for it costs little. A `Future` is no better: an interrupt while it
is waited for can leave its lock held.
"""

import threading
from collections.abc import Callable

from crail.net.sweeper import start_thread

_this_thread = threading.local()


class Task:
    """Work that is done once: by a thread of its own or, failing that, by whoever waits for it.

    Keep it before you start it. Otherwise an interrupt could leave it running with nobody to wait.
    """

    def __init__(self, work: Callable[[], object]) -> None:
        self._work: Callable[[], object] | None = work
        self._errors: list[Exception] = []
        self._running = threading.RLock()

    def start(self) -> None:
        """Returns once the work has begun, for a thread that lacks the GIL might begin late."""
        begun = threading.Lock()
        begun.acquire()
        if start_thread(lambda: self._run_in_background(begun)):
            begun.acquire()

    def wait(self) -> None:
        with self._running:
            if self._work is not None:
                try:
                    self._work()
                except Exception as error:
                    self._errors.append(error)
                self._work = None

    def cancel(self) -> None:
        """Waits if the work has begun, and else sees that it never does."""
        with self._running:
            self._work = None

    def finish(self) -> None:
        """Waits, and raises the work's error. That is not kept, since it holds its frames alive."""
        self.wait()
        if self._errors:
            raise self._errors.pop()

    def _run_in_background(self, begun: "threading.Lock") -> None:
        _this_thread.is_in_background = True
        with self._running:
            begun.release()
            self.wait()


def is_in_background() -> bool:
    """Whether this is the thread of a task, for which a file's owner may be waiting."""
    return getattr(_this_thread, "is_in_background", False)

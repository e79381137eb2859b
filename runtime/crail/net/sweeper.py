"""One background thread that closes what a process has stopped using, even while it makes no call.

The thread is started through `_thread`, because `threading.Thread.start` waits for the new thread,
and an interrupt in that wait can leave it stuck. No flag says that the thread runs: it holds a lock
for as long as it does, and a second one that finds the lock taken just ends.
"""

import _thread
import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Protocol

log = logging.getLogger("crail")

SECONDS = 1.0


class Swept(Protocol):
    def sweep(self) -> bool:
        """Tidies up, without waiting for anything. False if it needs no more sweeps."""


_watched: "set[weakref.ref[Swept]]" = set()
_running = threading.Lock()


def watch(swept: Swept) -> None:
    """Has it swept every SECONDS, without keeping it alive."""
    _watched.add(weakref.ref(swept, _watched.discard))
    if not _running.locked():
        start_thread(_run)


def start_thread(work: Callable[[], object]) -> bool:
    """Runs `work` in a daemon thread. False if the process is ending or may start no more."""
    with contextlib.suppress(RuntimeError):
        _thread.start_new_thread(work, ())
        return True
    return False


def _run() -> None:
    running = _running
    # The outer loop sees to anything that was added just as the inner one ended.
    while _watched and running.acquire(blocking=False):
        try:
            while _watched:
                time.sleep(SECONDS)
                for reference in _watched.copy():
                    _sweep(reference)
        finally:
            running.release()


def _sweep(reference: "weakref.ref[Swept]") -> None:
    # It is removed first, so that a `watch` during its last sweep is not lost.
    _watched.discard(reference)
    try:
        if (swept := reference()) is not None and swept.sweep():
            _watched.add(reference)
    except Exception:
        log.exception("could not close an idle connection")


def _after_fork() -> None:
    global _running
    _running = threading.Lock()
    _watched.clear()


os.register_at_fork(after_in_child=_after_fork)

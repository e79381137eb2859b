"""Runs work in the background, and gives its result or its error as a standard `Future`.

A `ThreadPoolExecutor` does not suit the code that reads and closes files, for three reasons. It
refuses work once the main thread has ended, which is when files that were left open are committed.
A forked child inherits a pool whose threads are gone. And `submit` takes a global lock, so it would
deadlock if the garbage collector closed a file in the middle of it. Each piece of work here moves
megabytes, so starting a thread for it costs little.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_NAME = "crail-h5-io"


def run_in_thread(work: Callable[[], T]) -> Future[T]:
    """Runs `work` exactly once: in a new thread, or before returning if none can be started."""
    future = Future[T]()
    future.set_running_or_notify_cancel()
    try:
        threading.Thread(target=_run, args=(work, future), name=_NAME, daemon=True).start()
    except RuntimeError:  # The process has too many threads, or Python is exiting.
        _run(work, future)
    return future


def is_in_background() -> bool:
    """Whether this is one of those threads, for which a file's owner may be waiting."""
    return threading.current_thread().name == _NAME


def _run(work: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
    finally:
        # An error's traceback holds this frame. A cycle through the future would keep the caller's
        # frames alive too, and a file that is dropped would then not close at once.
        del future

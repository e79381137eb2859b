"""Tells interrupts from errors, and keeps the clean-up after one from waiting for a server."""

import contextlib
import queue
import sys
import threading
import time
from collections.abc import Callable

from crail.net.sweeper import start_thread
from crail.wire.signals import raised_by_handler

_PATIENCE = 2.0
# Once one clean-up is stuck, those after it most likely wait for the same server.
_PATIENCE_WHILE_STUCK = 0.05
# A clean-up that uses this share of a CPU is at work, and not just trying again and again.
_BUSY_SHARE = 0.05

_stuck_until = 0.0


def came_from_signal(error: BaseException | None) -> bool:
    """Whether it is Ctrl-C, or anything that a signal handler raised, such as SystemExit."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or raised_by_handler(error))


def is_interrupt(error: BaseException | None) -> bool:
    """Whether the program was told to stop, or is stopping of its own accord."""
    return isinstance(error, SystemExit) or came_from_signal(error)


def reentered(path: str) -> RuntimeError:
    """The error for a handler that uses the file whose call it has interrupted."""
    cause = f"{path} is in the middle of a call that a signal handler or finalizer has interrupted"
    return RuntimeError(f"{cause}; let the handler set a flag, and use the file after the call")


def ctrl_c_ended_the_program() -> bool:
    """For what runs at exit. A prompt or a notebook goes on after Ctrl-C, so it does not count."""
    uncaught = getattr(sys, "last_value", None)
    return isinstance(uncaught, KeyboardInterrupt) and not hasattr(sys, "ps1")


def run_unless_stuck(clean_up: Callable[[], object], progress: Callable[[], object] = int) -> bool:
    """Runs `clean_up` in a thread, and waits for as long as it computes or `progress` changes.

    False means that it was left to go on alone, for as long as the process lives. Otherwise its
    error, if any, is raised here.
    """
    global _stuck_until
    clocks: list[int] = []
    outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def run() -> None:
        clocks.append(time.pthread_getcpuclockid(threading.get_ident()))
        try:
            clean_up()
        except Exception as error:
            outcome.put(error)
        else:
            outcome.put(None)

    def cpu_seconds() -> float:
        with contextlib.suppress(IndexError, OSError):  # It has not begun, or has just ended.
            return time.clock_gettime(clocks[0])
        return 0.0

    if not start_thread(run):
        run()
    seconds = _PATIENCE_WHILE_STUCK if time.monotonic() < _stuck_until else _PATIENCE
    while True:
        before, used = progress(), cpu_seconds()
        try:
            error = outcome.get(timeout=seconds)
        except queue.Empty:
            if (
                outcome.empty()
                and progress() == before
                and (cpu_seconds() - used < _BUSY_SHARE * seconds)
            ):
                _stuck_until = time.monotonic() + _PATIENCE
                return False
            continue
        if error is not None:
            raise error
        return True

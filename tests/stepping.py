"""Disturbs an operation at each of its steps in turn, as a signal or a fork could.

A step is the start of a function or a line, or the return of a built-in. That takes in every place
at which Python runs a signal handler, and some at which it never does.
"""

import contextlib
import linecache
import os
import signal
import sys
import traceback
from collections import Counter

# How many of a step's repeats within one operation are tried. Raise it for a long run.
REPEATS = int(os.environ.get("CRAIL_TEST_REPEATS", "1"))

_OURS = ("/crail/", "/contextlib.py", "/threading.py", "/concurrent/")


class Alarm(TimeoutError):
    """What the handler of a program's own time limit raises."""


class Stepper:
    """`while stepper.goes_on: stepper.run(operation)` calls `handler` once at every step."""

    def __init__(self, handler, only=_OURS):
        self.goes_on = True
        self.place = None
        self._handler, self._only = handler, only
        self._tried = set()
        # Python 3.11 may still call a hook after `_stop`, and by then must not have freed it.
        self._hooks = self._profile, self._trace

    def run(self, operation):
        """Returns the operation's result, or the interrupt that ended it."""
        self.goes_on, self._seen = False, Counter()
        with _interrupted_finalizers_ignored() as self.ignored:
            try:
                sys.setprofile(self._hooks[0])
                sys.settrace(self._hooks[1])
                return operation()
            except (KeyboardInterrupt, Alarm) as interrupt:
                return interrupt
            finally:
                _stop()

    def _trace(self, frame, event, _):
        name = frame.f_code.co_filename
        if not any(part in name for part in self._only):
            return None
        if event == "call" or (event == "line" and not _is_with(name, frame.f_lineno)):
            self._step(frame)
        return self._trace

    def _profile(self, frame, event, _):
        if event == "c_return" and frame.f_trace:
            self._step(frame)

    def _step(self, frame):
        step = frame.f_code, frame.f_lasti
        self._seen[step] = repeat = min(self._seen[step] + 1, REPEATS)
        if not self.goes_on and (step, repeat) not in self._tried:
            _stop()
            self._tried.add((step, repeat))
            self.goes_on, self.place = True, f"{frame.f_code.co_filename}:{frame.f_lineno}"
            self._handler()


def interrupt():
    raise KeyboardInterrupt


@contextlib.contextmanager
def signals_go_to(handler):
    """Handles the signals of `signal.ITIMER_REAL`, which pytest-timeout may also use."""
    earlier, timer = signal.signal(signal.SIGALRM, handler), signal.getitimer(signal.ITIMER_REAL)
    try:
        with _interrupted_finalizers_ignored():
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, earlier)


@contextlib.contextmanager
def _interrupted_finalizers_ignored():
    """Yields a list, which gets an item for each interrupt that Python has had to ignore."""

    def note(it):
        if it.exc_type in (KeyboardInterrupt, Alarm):
            ignored.append(it.exc_type)
        else:
            hook(it)

    ignored, hook, sys.unraisablehook = [], sys.unraisablehook, note
    try:
        yield ignored
    finally:
        sys.unraisablehook = hook


def _is_with(name, line):
    return linecache.getline(name, line).lstrip().startswith("with ")


def _stop():
    sys.settrace(None)
    sys.setprofile(None)


def succeeds_in_child(work):
    """Runs `work` in a forked child, which is killed if it hangs."""
    if not (pid := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            work()
            os._exit(0)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0

"""Makes a fork wait while another thread imports a module.

A child has only the thread that forked. If another was importing, the child has half of that
module, and the module's lock is held for ever. Most of Crail is imported at once. What is imported
later, to spare those who do not need it, is imported under `postponed`.
"""

import contextlib
import logging  # noqa: F401  It has hooks for forks too, which must be there before one waits here.
import os
import threading
import time
from collections.abc import Iterator

# The importing thread may itself be waiting for the one that forks, so the wait needs an end.
_LONGEST_WAIT = 10.0
_POLL_SECONDS = 0.002

# The threads that are importing, and those that are about to fork.
_importing: set[int] = set()
_forking: set[int] = set()


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """No other thread forks until this ends."""
    me = threading.get_ident()
    if me in _importing:
        yield
        return
    try:
        deadline = time.monotonic() + _LONGEST_WAIT
        _importing.add(me)
        while _forking - {me} and time.monotonic() < deadline:
            _importing.discard(me)
            time.sleep(_POLL_SECONDS)
            _importing.add(me)
        yield
    finally:
        _importing.discard(me)


def _before_fork() -> None:
    me, deadline = threading.get_ident(), time.monotonic() + _LONGEST_WAIT
    _forking.add(me)
    while _importing - {me} and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _in_child() -> None:
    _forking.clear()
    _importing.intersection_update({threading.get_ident()})


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _forking.discard(threading.get_ident()),
    after_in_child=_in_child,
)

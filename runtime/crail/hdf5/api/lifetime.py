"""What becomes of an open file when it is dropped, or its process is interrupted, forks or ends."""

import atexit
import contextlib
import logging
import os
import threading
import weakref
from typing import Any

from crail.hdf5.api.arrays.guard import ChangeGuard
from crail.hdf5.api.externals import ExternalSessions
from crail.hdf5.container.directory import ContainerDirectory
from crail.hdf5.container.threads import is_in_background
from crail.net import interrupts

log = logging.getLogger("crail")

_open: "weakref.WeakSet[ClosedInTheEnd]" = weakref.WeakSet()


class ClosedInTheEnd:
    """The base of a session. Its changes are committed even if the program never closes it."""

    # This is what `__del__` finds if `__init__` fails.
    closed = True
    writable: bool
    directory: ContainerDirectory
    externals: ExternalSessions[Any]
    _guard: ChangeGuard

    def close(self) -> None:
        raise NotImplementedError

    def close_unless_stuck(self) -> None:
        """Closes after an interrupt. It commits too, but not if that must wait for a server."""
        _open.discard(self)
        path, moved = self.directory.path, self.directory.client.counters
        if not interrupts.run_unless_stuck(self.close, moved) and self.writable:
            log.warning("%s: no server answers, so its last changes may not be kept", path)

    def __del__(self) -> None:
        if not self.closed:
            # Leave linked containers open, since objects that were reached in them may be in use.
            self.externals.clear()
            if is_in_background():
                # Closing waits for the uploads, and the collector may have interrupted one of them.
                _open.add(self)
                threading.Thread(target=self.close, name="crail-h5-close").start()
            else:
                self._close_unasked()

    def _mark_open(self) -> None:
        self.closed = False
        _open.add(self)

    def _make_locks(self) -> None:
        """A forked child calls this again, since another thread may have held them at the fork."""
        self.lock: Any = threading.RLock() if self.writable else contextlib.nullcontext()
        # Serializes calls to the ObjectServer. Readers need it too, for `refresh` and `close`.
        self._commit_lock = self.lock if self.writable else threading.RLock()
        self._guard.thread = self._guard.calling_thread = 0

    def _close_unasked(self) -> None:
        if self._guard.was_interrupted or interrupts.ctrl_c_ended_the_program():
            self.close_unless_stuck()
        else:
            self.close()


@atexit.register
def _close_all() -> None:
    with contextlib.ExitStack() as stack:
        for session in list(_open):
            stack.callback(session._close_unasked)


def _after_fork() -> None:
    for session in list(_open):
        session._make_locks()


os.register_at_fork(after_in_child=_after_fork)

"""Keeps a signal handler out of a file whose change it has interrupted."""

from collections.abc import Callable
from threading import get_ident
from typing import TypeVarTuple

from crail.net.interrupts import came_from_signal, reentered

Arguments = TypeVarTuple("Arguments")


class ChangeGuard:
    """A file's lock keeps other threads out. It is reentrant, so it would let a handler in."""

    def __init__(self, path: str = "the container") -> None:
        self.path = path
        # The thread that is in one step of a change, or 0. A handler cannot even read.
        self.thread = 0
        # The thread that is in a call which takes several steps, or 0. Between two of them a
        # handler may read, but may neither add to the call's change nor commit a part of it.
        self.calling_thread = 0
        self.was_interrupted = False

    def check(self) -> None:
        if self.thread == get_ident():
            raise reentered(self.path)

    def check_between_calls(self) -> None:
        if get_ident() in (self.thread, self.calling_thread):
            raise reentered(self.path)

    def run(self, change: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        self.check()
        try:
            self.thread = get_ident()
            change(*arguments)
            self.thread, self.was_interrupted = 0, False
        except BaseException as error:
            self.thread = 0
            self.was_interrupted = came_from_signal(error)
            raise

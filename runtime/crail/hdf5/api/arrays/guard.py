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
        # The thread that is in the middle of a change, or 0.
        self.thread = 0
        self.was_interrupted = False

    def check(self) -> None:
        if self.thread == get_ident():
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

"""The connections to one server, on which callers take turns.

A signal handler may raise, or make a call of its own, between any two steps here. So there is no
lock and no counter. A slot is in use if it exists and is not idle, and one that its caller has lost
stops counting when it is garbage. Each step is one atomic operation on a list or a set. A race
between threads can let a caller too many in, which does no harm.

A thread that already has a connection, of any pool, does not wait for another. So no two threads
wait for each other, and none waits for its own files or for the call that a signal interrupted.
"""

import contextlib
import errno
import queue
import time
import weakref
from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import Any, Generic, TypeVar

from crail.net import sweeper

MOST_IN_USE = 32

# For how many sweeps an idle connection is kept. The one that was used last is kept for longer.
_IDLE_SWEEPS, _LAST_IDLE_SWEEPS = 15, 60
# Nobody tells a waiting caller of a slot that was lost, so it looks for itself this often.
_LOOK_SECONDS = 0.5
_NO_THREAD = 0

_pools: "set[weakref.ref[ConnectionPool[Any]]]" = set()


class Slot:
    """The right to one connection. A subclass holds the connection, once it has been made."""

    __slots__ = ("__weakref__", "idle_sweeps", "thread")

    idle_sweeps: int
    # The thread that took it, or _NO_THREAD.
    thread: int

    def has_ended(self) -> bool:
        """Whether it is known that the server has hung up. It does not wait."""
        return False

    def close(self) -> None:
        raise NotImplementedError


S = TypeVar("S", bound=Slot)


class ConnectionPool(Generic[S]):
    """With `keep_one` the last connection stays open, so a lone caller needs no sweeper."""

    def __init__(self, new_slot: Callable[[], S], keep_one: bool) -> None:
        self._new_slot = new_slot
        self._kept = int(keep_one)
        self._is_closed = False
        self._slots: set[weakref.ref[S]] = set()
        # The latest is last and is taken first, so those that are not needed grow old.
        self._idle: list[S] = []
        self._waiting: deque[queue.SimpleQueue[S]] = deque()
        _pools.add(weakref.ref(self, _pools.discard))

    @property
    def size(self) -> int:
        return len(self._slots)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def take(self, seconds: float, is_urgent: bool = False) -> S:
        """A slot, after waiting for up to `seconds` behind those who asked earlier."""
        idle = self._idle
        if self._waiting or len(self._slots) - len(idle) >= MOST_IN_USE:
            slot = self._any_slot() if is_urgent or _has_a_connection() else self._wait(seconds)
        else:
            try:
                slot = idle.pop()
            except IndexError:
                slot = self._add_slot()
        slot.thread = get_ident()
        return slot

    def put_back(self, slot: S) -> None:
        """Its connection, if it has one, must be ready for the next caller."""
        slot.thread, slot.idle_sweeps = _NO_THREAD, 0
        self._idle.append(slot)
        if self._is_closed:
            self.trim(0)
        elif self._waiting:
            self._serve_waiting()

    def discard(self, slot: S) -> None:
        """Closes a slot that is not idle. A second call does nothing."""
        self._slots.discard(weakref.ref(slot))
        slot.close()
        self._serve_waiting()

    def trim(self, keep: int) -> None:
        with contextlib.suppress(IndexError):
            while len(self._idle) > keep:
                self.discard(self._idle.pop(0))

    def close(self) -> None:
        """Closes what is idle now, and the rest as it comes back. Those who wait get an error."""
        self._is_closed = True
        self.trim(0)

    def sweep(self) -> bool:
        idle = self._idle.copy()
        for slot in idle[: len(idle) - self._kept]:
            slot.idle_sweeps += 1
            # One that was used since the last sweep is left alone, for its caller may be back.
            if slot.idle_sweeps > 1:
                self._close_if_spent(slot, _LAST_IDLE_SWEEPS if slot is idle[-1] else _IDLE_SWEEPS)
        return len(self._slots) > self._kept

    def _close_if_spent(self, slot: S, most_sweeps: int) -> None:
        try:
            place = self._idle.index(slot)
            self._idle.remove(slot)
        except ValueError:
            return  # A caller has just taken it.
        if slot.idle_sweeps > most_sweeps or slot.has_ended():
            self.discard(slot)
        else:
            self._idle.insert(place, slot)
            if self._is_closed:
                self.trim(0)

    def _any_slot(self) -> S:
        try:
            return self._idle.pop()
        except IndexError:
            return self._add_slot()

    def _add_slot(self) -> S:
        slot = self._new_slot()
        slot.thread, slot.idle_sweeps = _NO_THREAD, 0
        # The callback is built in, so no interrupt can cut it short.
        self._slots.add(weakref.ref(slot, self._slots.discard))
        if len(self._slots) > self._kept:
            sweeper.watch(self)
        return slot

    def _wait(self, seconds: float) -> S:
        deadline, turn = time.monotonic() + seconds, queue.SimpleQueue[S]()
        self._waiting.append(turn)
        try:
            while not self._is_closed:
                self._serve_waiting()
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(errno.ETIMEDOUT, "every connection to it stayed busy")
                with contextlib.suppress(queue.Empty):
                    return turn.get(timeout=min(left, _LOOK_SECONDS))
                if turn not in self._waiting and turn.empty():
                    self._waiting.appendleft(turn)  # The thread that served it was interrupted.
            raise ConnectionAbortedError(errno.ECONNABORTED, "the connections to it were given up")
        except BaseException:
            with contextlib.suppress(ValueError):
                self._waiting.remove(turn)
            raise

    def _serve_waiting(self) -> None:
        with contextlib.suppress(IndexError):
            while len(self._slots) - len(self._idle) < MOST_IN_USE and not self._is_closed:
                self._waiting.popleft().put(self._any_slot())


def _has_a_connection() -> bool:
    me = get_ident()
    for pool in [each() for each in _pools.copy()]:
        if pool is not None and pool.size > pool.idle:
            for each in pool._slots.copy():
                if (slot := each()) is not None and slot.thread == me:
                    return True
    return False

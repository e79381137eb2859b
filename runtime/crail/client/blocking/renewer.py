"""Renews all of a client's leases: its writers', its splits' and its HDF5 files'.

One thread keeps the schedule, and runs only while there is something to renew. It makes no call
itself, because a call can stall for longer than another lease lasts, for example on a connection
that has gone silent. Each renewal gets a thread for the moment that it takes.

The garbage collector can run a finalizer that writes, and so adds a renewal, in the middle of any
of this. Hence the reentrant lock, and a `SimpleQueue` in place of an `Event`.
"""

import contextlib
import logging
import math
import queue
import threading
import time
import weakref

from crail.client.core.driver import Driver, Renewal
from crail.endpoints.blocking import run

log = logging.getLogger("crail")

_UNDER_WAY = math.inf


class LeaseRenewer:
    def __init__(self, driver: Driver) -> None:
        self._driver = weakref.ref(driver)
        self._lock = threading.RLock()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._due_at: dict[Renewal, float] = {}
        self._is_running = False
        self._is_stopped = False

    def add(self, renewal: Renewal) -> None:
        """Its `is_needed` must be true already, since a renewal that is not needed is dropped."""
        with self._lock:
            if self._is_running and renewal in self._due_at:
                return
            self._due_at.setdefault(renewal, time.monotonic() + renewal.interval)
            was_running, self._is_running = self._is_running, True
        self._wake.put(None)
        if not was_running:
            try:
                threading.Thread(target=self._schedule, name="crail-leases", daemon=True).start()
            except RuntimeError:
                self._is_running = False
                raise

    def stop(self) -> None:
        self._is_stopped = True
        self._wake.put(None)

    def _schedule(self) -> None:
        while (seconds := self._start_next()) is not None:
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=None if seconds == _UNDER_WAY else seconds)

    def _start_next(self) -> float | None:
        """Starts a renewal if one is due. Returns how long to sleep, or None to end the thread."""
        driver = self._driver()
        with self._lock:
            if driver is None or self._is_stopped or not self._due_at:
                self._due_at.clear()
                self._is_running = False
                return None
            renewal, due_at = min(self._due_at.copy().items(), key=lambda entry: entry[1])
            if (early := due_at - time.monotonic()) > 0:
                return early
            if not renewal.is_needed:
                del self._due_at[renewal]
                return 0
            self._due_at[renewal] = _UNDER_WAY
        arguments = renewal, driver
        try:
            threading.Thread(
                target=self._renew, args=arguments, name="crail-renewal", daemon=True
            ).start()
        except RuntimeError:  # The process may start no more threads.
            self._renew(*arguments)
        return 0

    def _renew(self, renewal: Renewal, driver: Driver) -> None:
        try:
            run(renewal.renew(driver))
        except Exception:
            log.exception("could not renew a lease")
        with self._lock:
            self._due_at[renewal] = time.monotonic() + renewal.interval
        self._wake.put(None)

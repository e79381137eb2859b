"""The one thread that renews a client's leases: its writers', its splits' and its HDF5 files'.

They all go to the same NameNode, so if one renewal has to wait, the others would have too. The
thread runs only while there is something to renew, and does not keep its client alive.
"""

import logging
import threading
import time
import weakref

from crail.client.core.driver import Driver, Renewal
from crail.endpoints.blocking import run

log = logging.getLogger("crail")


class LeaseRenewer:
    def __init__(self, driver: Driver) -> None:
        self._driver = weakref.ref(driver)
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._due_at: dict[Renewal, float] = {}
        self._is_running = False
        self._is_stopped = False

    def add(self, renewal: Renewal) -> None:
        """Call it after `is_needed` has become true, or the thread may just be forgetting it."""
        with self._lock:
            if renewal in self._due_at:
                return
            if not self._is_running:
                threading.Thread(target=self._work, name="crail-leases", daemon=True).start()
                self._is_running = True
            self._due_at[renewal] = time.monotonic() + renewal.interval
            self._wake.set()

    def stop(self) -> None:
        """The thread ends when it next wakes. This takes no lock, so a finalizer may call it."""
        self._is_stopped = True

    def _work(self) -> None:
        while (seconds := self._renew_next()) is not None:
            self._wake.wait(seconds)

    def _renew_next(self) -> float | None:
        """Makes a renewal if one is due. Returns how long to sleep, or None to end the thread."""
        driver = self._driver()
        with self._lock:
            self._wake.clear()
            if driver is None or self._is_stopped or not self._due_at:
                self._due_at.clear()
                self._is_running = False
                return None
            renewal = min(self._due_at, key=self._due_at.__getitem__)
            if (early := self._due_at[renewal] - time.monotonic()) > 0:
                return early
            if not renewal.is_needed:
                del self._due_at[renewal]
                return 0
        try:
            run(renewal.renew(driver))
        except Exception:
            # The other leases depend on this thread, so it must go on.
            log.exception("could not renew a lease")
        with self._lock:
            self._due_at[renewal] = time.monotonic() + renewal.interval
        return 0

"""Bounds the memory of all open files together."""

import threading
from collections import OrderedDict

from crail.mount.files import OpenFile
from crail.net.host import memory_limit

# A little more than one file keeps by itself.
_MOST_BYTES = 40 << 20


class MemoryBudget:
    """When it is overdrawn, the files that were used longest ago send their changes away."""

    def __init__(self) -> None:
        self._most = min(_MOST_BYTES, memory_limit() // 8)
        self._lock = threading.Lock()
        self._charged: OrderedDict[OpenFile, int] = OrderedDict()
        self._total = 0

    def charge(self, file: OpenFile, size: int) -> None:
        """Notes what a file takes now. The caller has its lock."""
        with self._lock:
            self._total += size - self._charged.pop(file, 0)
            if size:
                self._charged[file] = size

    def make_room(self) -> None:
        """The caller has no file's lock."""
        while self._total > self._most and (file := self._lock_oldest()):
            try:
                file.shrink()
                self.charge(file, 0)
            finally:
                file.lock.release()

    def _lock_oldest(self) -> OpenFile | None:
        with self._lock:
            return next((file for file in self._charged if file.lock.acquire(False)), None)

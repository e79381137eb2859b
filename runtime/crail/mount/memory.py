"""Bounds the memory of all open files together."""

import ctypes
import itertools
import mmap
import threading
from collections import OrderedDict

from crail.client import internal
from crail.client.blocking.client import Client
from crail.mount.files import OpenFile
from crail.mount.spill import SpillFile
from crail.net.host import memory_limit

# A little more than one file keeps by itself.
_MOST_BYTES = 40 << 20
_MOST_SPARE_BYTES = 24 << 20
_TRANSFERS_PER_CHECK = 16


class MemoryBudget:
    """When it is overdrawn, the files that were used longest ago send their changes away."""

    def __init__(self, spill_file: SpillFile) -> None:
        self._most = min(_MOST_BYTES, memory_limit() // 8)
        self._lock = threading.Lock()
        self._charged: OrderedDict[OpenFile, int] = OrderedDict()
        self._total = 0
        self._spill_file = spill_file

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
                file.shrink(self._spill_file)
                self.charge(file, 0)
            finally:
                file.lock.release()

    def _lock_oldest(self) -> OpenFile | None:
        with self._lock:
            return next((file for file in self._charged if file.lock.acquire(False)), None)


class SparePages:
    """Gives back pages that count as this process's, though it has no more use for them.

    Those that were read by `shm` stay mapped, and the kernel has the bytes by now. And the C
    library keeps freed memory for the thread that took it, which may have ended.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._transfers = itertools.count()
        self._floor = _resident_bytes()
        # Only glibc has it.
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)

    def note_transfer(self) -> None:
        if next(self._transfers) % _TRANSFERS_PER_CHECK:
            return
        resident = _resident_bytes()
        if resident > self._floor + _MOST_SPARE_BYTES:
            internal.drop_mapped_pages(self._client)
            self._trim(0)
            self._floor = _resident_bytes()
        else:
            self._floor = min(self._floor, resident)


def _resident_bytes() -> int:
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read(256).split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0

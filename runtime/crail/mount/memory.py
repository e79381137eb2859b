"""Bounds the memory of all open files together."""

import itertools
import mmap
import threading
from collections import OrderedDict

from crail.client import internal
from crail.client.blocking.client import Client
from crail.mount.files import OpenFile
from crail.net.host import memory_limit

# A little more than one file keeps by itself.
_MOST_BYTES = 40 << 20
_MOST_MAPPED_BYTES = 32 << 20
_TRANSFERS_PER_LOOK = 16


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


class MappedPages:
    """Pages that were read by `shm` are the DataNode's, but count as this process's while mapped.

    The kernel keeps what the mount has read, so there is little to gain from keeping them.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._transfers = itertools.count()
        self._floor = _shared_bytes()

    def note_transfer(self) -> None:
        if next(self._transfers) % _TRANSFERS_PER_LOOK:
            return
        if _shared_bytes() > self._floor + _MOST_MAPPED_BYTES:
            internal.drop_mapped_pages(self._client)
            self._floor = _shared_bytes()


def _shared_bytes() -> int:
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read(256).split()[2]) * mmap.PAGESIZE
    except OSError:
        return 0

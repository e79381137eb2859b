"""Bounds the memory of all open files together."""

import threading
from collections import OrderedDict

from crail.client import internal
from crail.client.blocking.client import Client
from crail.mount.files import OpenFile
from crail.net.host import memory_limit

# A little more than one file keeps by itself.
_MOST_BYTES = 40 << 20
# Pages that were read by `shm` are the DataNode's, but count as this process's while mapped.
_MOST_MAPPED_BYTES = 32 << 20
_MAPPED_AT_ONCE = 64 << 10


class MemoryBudget:
    """When it is overdrawn, the files that were used longest ago send their changes away."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._most = min(_MOST_BYTES, memory_limit() // 8)
        self._lock = threading.Lock()
        self._charged: OrderedDict[OpenFile, int] = OrderedDict()
        self._total = self._mapped = 0

    def note_read(self, size: int) -> None:
        self._mapped += size + _MAPPED_AT_ONCE
        if self._mapped > _MOST_MAPPED_BYTES:
            self._mapped = 0
            internal.drop_mapped_pages(self._client)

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

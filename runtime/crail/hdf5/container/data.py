"""Data files. Clients write and read them at the DataNodes, past every other server."""

import errno
import functools
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from crail.client.blocking.reader import Reader
from crail.client.internal import read_ranges
from crail.hdf5.container.cache import BoundedCache
from crail.hdf5.container.directory import DATA, ContainerDirectory
from crail.hdf5.container.errand import Errand
from crail.hdf5.iod.records import DataExtent
from crail.hdf5.iod.regions import LARGEST_TILE
from crail.wire.framing import Bytes

# A file stays while any of its bytes is needed. So files are small, and fragments share one only if
# they are likely to be replaced together: they are of one dataset and size, or are mere crumbs.
_PACK_BYTES = LARGEST_TILE
_CRUMB_BYTES = 4 << 10
_LARGE_BYTES = 64 << 10
_WORTH_A_THREAD = 1 << 20
# While one file waits for the NameNode or a DataNode, another is being sent.
_IN_FLIGHT = 3
_OPEN_FILES = 512

Ranges = Sequence[tuple[int, memoryview]]


@dataclass
class _Pack:
    """A data file that is still in memory."""

    name: str
    buffer: NDArray[np.uint8]
    owner: object = None
    size: int = 0


class DataFiles:
    """Reads a container's data files, and packs one session's fragments into new ones.

    Full files are sent while the next is filled. If that fails, one is sent again by the next call
    that needs it gone, which calls `make_room` if the store is full, and raises what remains.
    """

    def __init__(
        self,
        directory: ContainerDirectory,
        session: str,
        make_room: Callable[[], None] = lambda: None,
    ) -> None:
        self._directory = directory
        self._session = session
        self._make_room = make_room
        self._readers = BoundedCache[str, Reader](_OPEN_FILES)
        self.count = 0
        # One for crumbs, and one for the rest.
        self._filling: dict[bool, _Pack] = {}
        self._spare: NDArray[np.uint8] | None = None
        self._leaving: deque[tuple[_Pack, Errand]] = deque()
        # The stored files that no version has taken over yet.
        self.uncommitted: set[str] = set()

    def read_into(self, file: str, ranges: Ranges) -> None:
        for pack in *self._filling.values(), *(pack for pack, _ in self._leaving):
            if file == pack.name:
                for offset, buffer in ranges:
                    buffer[:] = pack.buffer.data[offset : offset + len(buffer)]
                return
        try:
            reader = self._readers.get(file)
            if reader is None:
                path = self._directory.file(DATA, file)
                reader = self._readers.add(file, self._directory.client.open(path, "rb"))
            read_ranges(reader, ranges)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                raise self._directory.stale() from None
            raise

    def read(self, extent: DataExtent) -> memoryview:
        buffer = np.empty(extent.size, np.uint8).data
        self.read_into(extent.file, [(extent.offset, buffer)])
        return buffer

    def reserve(self, size: int, dataset: bytes = b"") -> tuple[DataExtent, NDArray[np.uint8]]:
        """Room in a file, to be filled before anything else is asked of this object."""
        crumb = size < _CRUMB_BYTES
        owner = None if crumb else (dataset, size >= _LARGE_BYTES)
        pack = self._filling.get(crumb)
        if pack and (pack.owner != owner or pack.size + size > len(pack.buffer)):
            self._finish_sending(leave=_IN_FLIGHT - 1)
            sending = self._send_off(crumb)
            if pack.size >= _WORTH_A_THREAD:
                sending.start()
            pack = None
        if pack is None:
            buffer, self._spare = self._spare, None
            if buffer is None or len(buffer) < size:
                buffer = np.empty(max(size, _PACK_BYTES), np.uint8)
            pack = self._filling[crumb] = _Pack(f"{self._session}-{self.count}", buffer, owner)
            self.count += 1
        start, pack.size = pack.size, pack.size + size
        return DataExtent(pack.name, start, size), pack.buffer[start : pack.size]

    def add(self, data: Bytes, dataset: bytes = b"") -> DataExtent:
        extent, room = self.reserve(len(data), dataset)
        room.data[:] = data
        return extent

    def upload(self, last: str = "") -> None:
        """Stores all that has been packed. If that fails, it can be tried again.

        `make_room` removes any stored file that no fragment needs, so a batch's file goes `last`.
        """
        self._finish_sending()
        for crumb in sorted(self._filling, key=lambda crumb: self._filling[crumb].name == last):
            self._send_off(crumb)
            self._finish_sending()

    def remove_uncommitted(self, keep: Collection[str] = ()) -> None:
        unwanted = self.uncommitted.difference(keep)
        self.uncommitted -= unwanted
        self._directory.remove(DATA, unwanted)

    def mark_committed(self) -> None:
        """After a commit, which took what was stored. The collector may take any file so far.

        So what an abandoned transaction has left in memory must get no more fragments.
        """
        self.uncommitted.clear()
        self.discard()

    def discard(self) -> None:
        while self._leaving:
            pack, sending = self._leaving.popleft()
            sending.wait()
            self.uncommitted.add(pack.name)
        self._filling.clear()
        self.remove_uncommitted()

    def _send_off(self, crumb: bool) -> Errand:
        pack, directory = self._filling.pop(crumb), self._directory
        path, data = directory.file(DATA, pack.name), pack.buffer.data[: pack.size]
        sending = Errand(functools.partial(directory.client.put, path, data))
        self._leaving.append((pack, sending))
        return sending

    def _finish_sending(self, leave: int = 0) -> None:
        while len(self._leaving) > leave:
            pack, sending = self._leaving[0]
            try:
                sending.finish()
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                self._make_room()
                sending.finish()
            self._leaving.popleft()
            self.uncommitted.add(pack.name)
            self._spare = pack.buffer if len(pack.buffer) == _PACK_BYTES else None

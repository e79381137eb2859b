"""Data files. Clients write and read them at the DataNodes, past every other server."""

import errno
from collections.abc import Callable, Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from crail.client.reader import Reader
from crail.container.cache import Cache
from crail.container.directory import DATA, Directory
from crail.iod.records import Extent
from crail.iod.regions import LARGEST_TILE
from crail.wire.framing import Bytes

# A file stays while any of its bytes is needed, so larger ones would waste more.
_PACK_BYTES = LARGEST_TILE
_OPEN_FILES = 512

Ranges = Sequence[tuple[int, memoryview]]


class DataFiles:
    """Reads a container's data files, and packs one session's pieces into new ones.

    `make_room` is called when the store is full, before one more try.
    """

    def __init__(
        self, directory: Directory, session: str, make_room: Callable[[], None] = lambda: None
    ) -> None:
        self._directory = directory
        self._session = session
        self._make_room = make_room
        self._readers = Cache[str, Reader](_OPEN_FILES)
        self._pack: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._filled = 0
        self.count = 0
        self._filling = f"{session}-0"
        # The size of each file that no version has taken over yet.
        self.unsettled: dict[str, int] = {}

    def read_into(self, file: str, ranges: Ranges) -> None:
        if file == self._filling:
            for offset, buffer in ranges:
                buffer[:] = self._pack.data[offset : offset + len(buffer)]
            return
        try:
            reader = self._readers.get(file)
            if reader is None:
                path = self._directory.file(DATA, file)
                reader = self._readers.add(file, self._directory.client.open(path, "rb"))
            reader.read_ranges(ranges)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                raise self._directory.stale() from None
            raise

    def read(self, extent: Extent) -> memoryview:
        buffer = np.empty(extent.size, np.uint8).data
        self.read_into(extent.file, [(extent.offset, buffer)])
        return buffer

    def reserve(self, size: int) -> tuple[Extent, NDArray[np.uint8]]:
        """Room in the next file, to be filled before anything else is asked of this object."""
        if self._filled + size > len(self._pack):
            self.upload()
            if size > len(self._pack):
                self._pack = np.empty(max(size, _PACK_BYTES), np.uint8)
        start, self._filled = self._filled, self._filled + size
        return Extent(self._filling, start, size), self._pack[start : self._filled]

    def add(self, data: Bytes) -> Extent:
        extent, room = self.reserve(len(data))
        room.data[:] = data
        return extent

    def upload(self) -> None:
        """Sends what has been packed. If that fails, it can be tried again."""
        if not self._filled:
            return
        path, data = self._directory.file(DATA, self._filling), self._pack.data[: self._filled]
        try:
            self._directory.client.put(path, data)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            self._make_room()
            self._directory.client.put(path, data)
        self.unsettled[self._filling] = self._filled
        self._next_file()

    def remove_unsettled(self, keep: Collection[str] = ()) -> None:
        unwanted = [file for file in self.unsettled if file not in keep]
        for file in unwanted:
            del self.unsettled[file]
        self._directory.remove(DATA, unwanted)

    def discard(self) -> None:
        self._next_file()
        self.remove_unsettled()

    def _next_file(self) -> None:
        self.count += 1
        self._filling = f"{self._session}-{self.count}"
        self._filled = 0

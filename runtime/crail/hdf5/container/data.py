"""Data files, which hold the values of datasets. Clients move them straight to and from DataNodes.

A data file is kept for as long as any of its bytes is needed. So files are small, and fragments
share one only if they are likely to be replaced together: they belong to one dataset and are of a
similar size. Tiny fragments of all datasets share a file too, since they waste little.
"""

import errno
import functools
import io
import logging
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from crail.client.internal import Reader, read_ranges
from crail.hdf5.container.cache import BoundedCache
from crail.hdf5.container.directory import DATA, ContainerDirectory
from crail.hdf5.container.threads import Task
from crail.hdf5.iod.records import DataExtent
from crail.hdf5.iod.regions import LARGEST_TILE
from crail.wire.errors import describe
from crail.wire.framing import Bytes

log = logging.getLogger("crail")

_FILE_BYTES = LARGEST_TILE
# Each file costs two calls to the NameNode and a thread, so a long run of values gets larger ones.
_LARGEST_FILE_BYTES = 8 << 20
_FILES_BEFORE_GROWING = 3
_TINY_BYTES = 4 << 10
_LARGE_BYTES = 64 << 10
_MIN_BACKGROUND_BYTES = 1 << 20
# Several uploads overlap, so that one is sending while another waits for a server's reply.
_MAX_UPLOADS = 3
_OPEN_FILES = 512

Ranges = Sequence[tuple[int, memoryview]]


@dataclass(eq=False)
class _BufferedFile:
    """A data file that is still in memory. Only fragments with an equal `owner` may join it."""

    name: str
    buffer: NDArray[np.uint8]
    owner: object = None
    size: int = 0
    is_full: bool = False
    upload: Task | None = None


class DataFiles:
    """Reads a container's data files, and packs one session's fragments into new ones.

    A full file is uploaded in the background while the next is filled. If the store fails that
    upload, the failure may be long past when a call needs the file stored, and a `close` that
    raised would lose it. So the failure is logged, and that call sends the file again or raises
    its own error. When the store is full, `make_room` is called first.
    """

    def __init__(
        self,
        directory: ContainerDirectory,
        session: str,
        make_room: Callable[[], None] = lambda: None,
        may_grow: bool = True,
    ) -> None:
        self._directory = directory
        self._session = session
        self._make_room = make_room
        self._readers = BoundedCache[str, Reader](_OPEN_FILES)
        self.count = 0
        self._pid = os.getpid()
        # The file for tiny fragments is under True, and the one for all others under False.
        self._filling: dict[bool, _BufferedFile] = {}
        self._spare: NDArray[np.uint8] | None = None
        # How many files in a row the same dataset has filled since the last commit.
        self._run = 0
        self._may_grow = may_grow
        # Every file that is not known to be stored, oldest first. One that `is_full` is queued. It
        # never moves between lists, where an interrupt could drop it.
        self._unstored: list[_BufferedFile] = []
        # Files that are stored, and that no committed version refers to yet.
        self.uncommitted: set[str] = set()

    def read_into(self, file: str, ranges: Ranges) -> None:
        """Fills each buffer from its offset in a data file, which may still be in memory."""
        for buffered in self._unstored:
            if file == buffered.name:
                for offset, buffer in ranges:
                    buffer[:] = buffered.buffer.data[offset : offset + len(buffer)]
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
        """Reserves space in a file. The caller must fill it before its next call of this object."""
        tiny = size < _TINY_BYTES
        owner = None if tiny else (dataset, size >= _LARGE_BYTES)
        buffered = self._filling.get(tiny)
        if buffered and buffered.is_full:
            buffered = None
        if buffered and (buffered.owner != owner or buffered.size + size > len(buffered.buffer)):
            self._store_queued(leave=_MAX_UPLOADS - 1)
            buffered.is_full = True
            if self._may_grow and not tiny:
                self._run = self._run + 1 if buffered.owner == owner else 0
            if buffered.size >= _MIN_BACKGROUND_BYTES:
                buffered.upload = Task(functools.partial(self._put, buffered))
                buffered.upload.start()
            buffered = None
        if buffered is None:
            buffer, self._spare = self._spare, None
            is_long_run = not tiny and self._run >= _FILES_BEFORE_GROWING
            capacity = max(size, _LARGEST_FILE_BYTES if is_long_run else _FILE_BYTES)
            if buffer is None or len(buffer) != capacity:
                buffer = np.empty(capacity, np.uint8)
            self.count += 1
            buffered = _BufferedFile(f"{self._session}-{self.count - 1}", buffer, owner)
            self._unstored.append(buffered)
            self._filling[tiny] = buffered
        start, buffered.size = buffered.size, buffered.size + size
        return DataExtent(buffered.name, start, size), buffered.buffer[start : buffered.size]

    def add(self, data: Bytes, dataset: bytes = b"") -> DataExtent:
        extent, room = self.reserve(len(data), dataset)
        room.data[:] = data
        return extent

    def upload(self, last: str = "") -> None:
        """Stores every file that is still in memory. If that fails, it can be called again.

        The file named `last` is stored after the others. It is for the file that holds a batch of
        operations: no fragment refers to that one, so `make_room` would remove it.
        """
        self._store_queued()
        self._filling.clear()
        for buffered in sorted(self._unstored, key=lambda buffered: buffered.name == last):
            buffered.is_full = True
            self._store_queued()

    def remove_uncommitted(self, keep: Collection[str] = ()) -> None:
        unwanted = self.uncommitted.difference(keep)
        self.uncommitted -= unwanted
        self._directory.remove(DATA, unwanted)

    def drop_unstored(self, keep: Collection[str]) -> None:
        """Forgets the other files in memory, so that a commit needs no room for them."""
        unwanted = [buffered for buffered in self._unstored if buffered.name not in keep]
        self._wait_for(unwanted)
        for buffered in unwanted:
            if buffered.is_full:
                self.uncommitted.add(buffered.name)  # Its upload may have stored it.
            buffered.is_full = True  # No fragment may join it any more.
            self._unstored.remove(buffered)

    def mark_committed(self) -> None:
        """Leaves the stored files to the version that was just committed, and drops the others.

        From now on the collector may remove any unused file that this session has numbered so far.
        So a file that an abandoned transaction left in memory must not get new fragments.
        """
        self.uncommitted.clear()
        self.discard()

    def discard(self) -> None:
        """Drops what is in memory, and removes what was stored since the last commit."""
        queued = self._queued
        self._wait_for(queued)
        # Even an upload that failed may have stored its file.
        self.uncommitted.update(buffered.name for buffered in queued)
        self._filling.clear()
        self._unstored.clear()
        if self._run >= _FILES_BEFORE_GROWING:
            self._spare = None
        self._run = 0
        self.remove_uncommitted()

    @property
    def _queued(self) -> list[_BufferedFile]:
        return [buffered for buffered in self._unstored if buffered.is_full]

    def _store_queued(self, leave: int = 0) -> None:
        """Returns once no more than `leave` files are queued."""
        while len(queued := self._queued) > leave:
            buffered = queued[0]
            try:
                self._store(buffered)
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                self._make_room()
                self._put(buffered)
            self.uncommitted.add(buffered.name)
            self._unstored.remove(buffered)
            self._spare = buffered.buffer if len(buffered.buffer) <= _LARGEST_FILE_BYTES else None

    def _store(self, buffered: _BufferedFile) -> None:
        self._wait_for([buffered])
        upload, buffered.upload = buffered.upload, None
        if upload:
            try:
                upload.finish()
            except OSError as error:
                if error.errno == errno.ENOSPC:
                    raise
                log.warning("sending a data file again, after: %s", describe(error))
            else:
                return
        self._put(buffered)

    def _wait_for(self, files: Collection[_BufferedFile]) -> None:
        # A forked child has none of the threads, and its files' names would be its parent's.
        if self._pid != os.getpid():
            raise opened_before_fork(self._directory.path)
        for buffered in files:
            if buffered.upload:
                buffered.upload.wait()

    def _put(self, buffered: _BufferedFile) -> int:
        path = self._directory.file(DATA, buffered.name)
        return self._directory.client.put(path, buffered.buffer.data[: buffered.size])


def opened_before_fork(path: str) -> OSError:
    return io.UnsupportedOperation(f"{path} was opened before a fork; open it again")

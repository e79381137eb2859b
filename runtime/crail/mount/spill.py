"""A temporary file for the small values of open files, when they are too many to keep in memory.

The NameNode sends a small value whole and holds no version of it, so it cannot be asked for again.
"""

import contextlib
import itertools
import logging
import os
import tempfile

from crail.wire.errors import describe
from crail.wire.limits import SMALL_VALUE

log = logging.getLogger(__name__)


class SpillFile:
    """Safe across threads. It is made before mounting, since TMPDIR may lie in the mount."""

    def __init__(self, descriptor: int | None = None) -> None:
        """Without the `descriptor` of an empty file, it makes one in TMPDIR."""
        self._descriptor = descriptor
        if descriptor is None:
            with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
                self._descriptor = os.dup(file.fileno())
        self._unused = itertools.count(0, SMALL_VALUE)
        self._freed: list[int] = []
        self._has_warned = False

    def put(self, value: bytes) -> "bytes | Spilled":
        """Returns what to keep in its place, which is the value itself if there is no room."""
        if self._descriptor is None or len(value) > SMALL_VALUE:
            return value
        try:
            start = self._freed.pop()
        except IndexError:
            start = next(self._unused)
        spilled = Spilled(self._descriptor, start, len(value), self._freed)
        try:
            return spilled if os.pwrite(self._descriptor, value, start) == len(value) else value
        except OSError as error:
            if not self._has_warned:
                log.warning("small values cannot be moved out of memory: %s", describe(error))
            self._has_warned = True
            return value


class Spilled:
    """It has a length and slices, as its bytes do. Its place is freed with it."""

    __slots__ = ("_descriptor", "_freed", "_size", "_start")

    def __init__(self, descriptor: int, start: int, size: int, freed: list[int]) -> None:
        self._descriptor, self._start, self._size, self._freed = descriptor, start, size, freed

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, wanted: slice) -> bytes:
        span = range(self._size)[wanted]
        return os.pread(self._descriptor, len(span), self._start + span.start) if span else b""

    def __del__(self) -> None:
        self._freed.append(self._start)

"""A file being written. Nothing of it is visible until `close`."""

import io
import operator
import os
import sys
import threading
import warnings

from crail.client.blocking.closing import PublishedOnClose
from crail.client.blocking.session import ClientSession
from crail.client.core.arguments import OpenMode, seek_target
from crail.client.core.buffers import Buffer, readable_bytes, writable_bytes
from crail.client.core.cursor import SMALLEST_FILL
from crail.client.core.writable import WritableFile
from crail.endpoints.blocking import run
from crail.net.interrupts import reentered


class Writer(PublishedOnClose):
    """Leaving `with` by an exception, or dropping it unclosed, discards what was written."""

    # This is what `__del__` finds if `__init__` is interrupted.
    _has_ended = True

    def __init__(self, session: ClientSession, file: WritableFile, mode: OpenMode) -> None:
        super().__init__()
        self.name = file.path
        self.mode = mode.binary
        self._is_readable = mode.updating
        self._session = session
        self._pid = session.pid
        self._lock = threading.RLock()
        # Whether this thread has the lock. `threading.Condition` relies on the same method.
        self._is_reentered = self._lock._is_owned  # type: ignore[attr-defined]
        self._file = file
        self._has_ended = False

    def readable(self) -> bool:
        return self._is_readable

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        with self._own_lock():
            file = self._open_file()
            file.seek(seek_target(self.name, offset, whence, file.position, file.size))
            return file.position

    def write(self, data: Buffer, /) -> int:
        view = readable_bytes(data)
        # The checks are inlined, since programs write a few bytes at a time.
        is_usual = self._pid == self._session.pid and not self._is_reentered()
        with self._lock if is_usual else self._own_lock():
            file = self._open_file() if self._has_ended else self._file
            if not file.buffer(view):
                run(file.write(view))
        return len(view)

    def truncate(self, size: int | None = None, /) -> int:
        with self._own_lock():
            file = self._open_file()
            run(file.truncate(file.position if size is None else operator.index(size)))
            return file.size

    def read(self, size: int | None = -1, /) -> bytes:
        with self._own_lock():
            return run(self._readable_file().read(size))

    def read1(self, size: int | None = -1, /) -> bytes:
        return self.read(SMALLEST_FILL if size is None or size < 0 else size)

    def readinto(self, buffer: Buffer, /) -> int:
        into = writable_bytes(buffer)
        with self._own_lock():
            file = self._readable_file()
            size = file.clamp(len(into))
            run(file.read_into(into[:size]))
            return size

    def peek(self, size: int = 0, /) -> bytes:
        with self._own_lock():
            return run(self._readable_file().peek(max(size, SMALLEST_FILL)))

    def __del__(self) -> None:
        if not self._has_ended and self._pid == self._session.pid:
            message = f"{self.name} was never closed, so it was not published"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _end(self, publish: bool) -> None:
        if self._pid != self._session.pid:
            super()._end(publish)
            return
        if self._is_reentered() and (self.closed or not publish):
            # The call that was interrupted still uses the blocks. They go when the file is dropped.
            self._has_ended |= not publish
            super()._end(publish)
            return
        with self._own_lock():
            super()._end(publish)
            if not self._has_ended:
                self._has_ended = True
                run(self._file.publish() if publish else self._file.discard(sys.exception()))

    def _own_lock(self) -> threading.RLock:
        """A forked child must not wait for it, since one of the parent's threads may hold it."""
        if self._pid != self._session.pid:
            raise ValueError(f"{self.name} was opened before a fork, and is the parent's to write")
        if self._is_reentered():
            raise reentered(self.name)
        return self._lock

    def _open_file(self) -> WritableFile:
        if self._has_ended:
            raise ValueError(f"{self.name} is closed")
        return self._file

    def _readable_file(self) -> WritableFile:
        if not self._is_readable:
            raise io.UnsupportedOperation(
                f"{self.name} is not open for reading; use 'w+b' or 'r+b'"
            )
        return self._open_file()

"""A file being written. Nothing of it is visible until `close`."""

import errno
import io
import sys
import threading
import warnings
from types import TracebackType

from crail.client.blocking.session import ClientSession
from crail.client.blocking.unwinding import is_unwinding
from crail.client.blocking.upload import Upload
from crail.client.core.buffers import Buffer, readable_bytes
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.errors import describe, path_error
from crail.wire.records import Condition, Policy


def store(
    link: ClientSession,
    path: str,
    data: memoryview,
    policy: Policy | None,
    condition: Condition | None,
) -> int:
    """Writes a whole file, in the NameNode if that will have it, and returns its id."""
    if len(data) <= limits.SMALL_VALUE:
        id = link.ask(path, calls.put, path, data.tobytes(), policy, condition)
        if id:
            return id
    return finish(Upload(link, path, policy, condition), data)


def finish(upload: Upload, data: memoryview) -> int:
    try:
        return upload.publish(data)
    except BaseException as error:
        upload.abandon(error)
        raise


class Writer(io.BufferedIOBase):
    """Leaving `with` by an exception, or dropping it unclosed, discards what was written."""

    def __init__(
        self,
        link: ClientSession,
        path: str,
        mode: str,
        policy: Policy | None,
        condition: Condition | None,
    ) -> None:
        self.name = path
        self.mode = mode
        self._link = link
        self._pid = link.pid
        self._policy = policy
        self._condition = condition
        self._lock = threading.Lock()
        self._upload: Upload | None = None
        self._pending = bytearray()
        self._size = 0
        self._failure: str | None = None
        self._ended = False
        self._earlier_error = sys.exception()
        self._wrapper_dropped = False

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        """How many bytes have been written."""
        return self._size

    def write(self, data: Buffer, /) -> int:
        view = readable_bytes(data)
        if self._is_inherited:
            raise ValueError(f"{self.name} was opened before a fork, and is the parent's to write")
        with self._lock:
            self._check_usable()
            try:
                self._write(view, immutable=type(view.obj) is bytes)
            except BaseException as error:
                self._failure = describe(error)
                self._drop(error)
                raise
            self._size += len(view)
        return len(view)

    def close(self) -> None:
        if self._wrapper_dropped:
            self._wrapper_dropped = False
        else:
            self._end(publish=not is_unwinding(self._earlier_error))

    def discard(self) -> None:
        """Closes the file without publishing it."""
        self._end(publish=False)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._end(publish=kind is None)

    def __del__(self) -> None:
        if not self._ended and not self._is_inherited:
            message = f"{self.name} was never closed, so it was not published"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _dealloc_warn(self, _wrapper: object) -> None:
        """One of io's wrappers, dropped unclosed, calls this and then a `close` nobody meant."""
        self._wrapper_dropped = True

    def _end(self, publish: bool) -> None:
        super().close()
        if self._is_inherited:
            return
        with self._lock:
            if self._ended:
                return
            self._ended = True
            if not publish:
                self._drop(None)
                return
            self._check_unbroken()
            upload, self._upload = self._upload, None
            rest, self._pending = memoryview(self._pending), bytearray()
            if upload is None:
                store(self._link, self.name, rest, self._policy, self._condition)
            else:
                finish(upload, rest)

    def _write(self, data: memoryview, immutable: bool) -> None:
        if len(self._pending) + len(data) < limits.MIN_BLOCK_SIZE:
            self._pending += data
            return
        if self._upload is None:
            self._upload = Upload(self._link, self.name, self._policy, self._condition)
        upload, block_size = self._upload, self._upload.block_size
        if self._pending:
            room = block_size - len(self._pending)
            self._pending += data[:room]
            data = data[room:]
            if len(self._pending) == block_size:
                full, self._pending = self._pending, bytearray()
                upload.add(memoryview(full))
        if whole := len(data) // block_size * block_size:
            upload.add(data[:whole])
            # Until a block is confirmed it may have to be sent again, from the caller's buffer.
            if not immutable:
                upload.settle()
        self._pending += data[whole:]

    def _drop(self, cause: BaseException | None) -> None:
        upload, self._upload, self._pending = self._upload, None, bytearray()
        if upload is not None:
            upload.abandon(cause)

    @property
    def _is_inherited(self) -> bool:
        return self._pid != self._link.pid

    def _check_usable(self) -> None:
        if self.closed:
            raise ValueError(f"{self.name} is closed")
        self._check_unbroken()

    def _check_unbroken(self) -> None:
        if self._failure is not None:
            cause = f"nothing was published, because an earlier write failed ({self._failure})"
            raise path_error(errno.EIO, self.name, cause)

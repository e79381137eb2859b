"""Decides whether the end of a written file publishes it or discards it.

A wrapper from `io` that is dropped unclosed calls `_dealloc_warn` on its file, and then `close`.
That is a detail of CPython, and tests/unit/store/test_closing.py fails if it changes.
"""

import errno
import io
from types import TracebackType

from crail.client.blocking.tally import tally_writes
from crail.client.core.unwinding import FailureWatch
from crail.wire.errors import path_error


class PublishedOnClose(io.BufferedIOBase):
    """A file that only a `close()` that the program meant publishes. Subclasses supply `_end`."""

    name: str

    def __init__(self) -> None:
        self._lacks_a_write = tally_writes(self)
        self._watch = FailureWatch()
        self._wrapper_was_dropped = False

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        if self._wrapper_was_dropped:
            self._wrapper_was_dropped = False  # The file stays open, for its owner to close.
        else:
            self._end_if_whole(publish=self.closed or not self._watch.has_failed(self.name))

    def discard(self) -> None:
        """Closes the file without publishing it."""
        self._end(publish=False)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._end_if_whole(publish=kind is None)

    def __del__(self) -> None:
        """Does nothing, where the inherited finalizer would close the file and so publish it."""

    def _dealloc_warn(self, _wrapper: object) -> None:
        self._wrapper_was_dropped = True

    def _end_if_whole(self, publish: bool) -> None:
        if publish and not self.closed and self._lacks_a_write():
            self._end(publish=False)
            cause = "nothing was published, because an interrupt or signal handler cut into a write"
            raise path_error(errno.EIO, self.name, cause)
        self._end(publish)

    def _end(self, publish: bool) -> None:
        """Marks the file closed. An override also does the work, and may be called repeatedly."""
        super().close()

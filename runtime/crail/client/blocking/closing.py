"""Decides whether the end of a written file publishes it or discards it.

A file must not appear half written. That is easy when the program holds our file itself, because
`__exit__` is told of the exception. But TextIOWrapper, gzip, `fsspec.open` and pandas wrap the
file, and call a plain `close()` on it whether they end by success, by an exception or by being
dropped. Python has no public way to tell those apart, so this module, and no other, relies on two
details of CPython:

- While an exception ends a `with` block, that block's frame is at the opcode WITH_EXCEPT_START.
- A wrapper from `io` that is dropped unclosed calls `_dealloc_warn` on its file, and then `close`.

tests/unit/store/test_closing.py fails if either changes.
"""

import io
import opcode
import sys
from types import FrameType, TracebackType

_EXCEPTION_LEAVES_WITH = opcode.opmap["WITH_EXCEPT_START"]


class PublishedOnClose(io.BufferedIOBase):
    """A file that only a `close()` that the program meant publishes. Subclasses supply `_end`."""

    def __init__(self) -> None:
        # A file that is opened while an exception is being handled has nothing to do with that one.
        self._error_at_open = sys.exception()
        self._wrapper_was_dropped = False

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        if self._wrapper_was_dropped:
            self._wrapper_was_dropped = False  # The file stays open, for its owner to close.
        else:
            self._end(publish=not _is_unwinding(self._error_at_open))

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
        """Does nothing, where the inherited finalizer would close the file and so publish it."""

    def _dealloc_warn(self, _wrapper: object) -> None:
        self._wrapper_was_dropped = True

    def _end(self, publish: bool) -> None:
        """Marks the file closed. An override also does the work, and may be called repeatedly."""
        super().close()


def _is_unwinding(ignored: BaseException | None) -> bool:
    """Whether an exception other than `ignored` is ending a `with` block that led to this call.

    A `close()` in an `except` or `finally` clause does not count: the program wrote it there.
    """
    frame: FrameType | None = None if sys.exception() is ignored else sys._getframe()
    while frame is not None:
        if frame.f_code.co_code[frame.f_lasti] == _EXCEPTION_LEAVES_WITH:
            return True
        frame = frame.f_back
    return False

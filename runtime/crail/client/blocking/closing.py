"""Decides whether the end of a written file publishes it or discards it.

A file must not appear half written. That is easy when the program holds our file itself, because
`__exit__` is told of the exception. But TextIOWrapper, gzip, `fsspec.open` and pandas wrap the
file, and call a plain `close()` on it whether they end by success, by an exception or by being
dropped. Python has no public way to tell those apart, so this module, and no other, relies on three
details of CPython:

- While an exception ends a `with` block, that block's frame is at the opcode WITH_EXCEPT_START. For
  `async with`, it is at the `await` that follows.
- An exit stack keeps its current callback, and the fate of the exception, in local variables.
- A wrapper from `io` that is dropped unclosed calls `_dealloc_warn` on its file, and then `close`.

tests/unit/store/test_closing.py fails if any of them changes.
"""

import contextlib
import errno
import inspect
import io
import opcode
import sys
from types import FrameType, TracebackType

from crail.client.blocking.tally import tally_writes
from crail.wire.errors import path_error

_EXCEPTION_LEAVES_WITH = opcode.opmap["WITH_EXCEPT_START"]
_AWAIT_NAMES = "GET_AWAITABLE PUSH_NULL LOAD_CONST EXTENDED_ARG SEND CACHE YIELD_VALUE RESUME"
_AWAIT = {opcode.opmap[name] for name in _AWAIT_NAMES.split()}
_EXIT_STACK = contextlib.ExitStack.__exit__.__code__
_ASYNC_EXIT_STACK = contextlib.AsyncExitStack.__aexit__.__code__
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_SUSPENDABLE = _GENERATOR | inspect.CO_COROUTINE


class PublishedOnClose(io.BufferedIOBase):
    """A file that only a `close()` that the program meant publishes. Subclasses supply `_end`."""

    name: str

    def __init__(self) -> None:
        self._lacks_a_write = tally_writes(self)
        # A file that an `__exit__` opens has nothing to do with the exception that led there.
        self._unwinding_at_open = _unwinding()
        self._wrapper_was_dropped = False

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        if self._wrapper_was_dropped:
            self._wrapper_was_dropped = False  # The file stays open, for its owner to close.
        else:
            self._end_if_whole(publish=_unwinding() in (None, self._unwinding_at_open))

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


def _unwinding() -> tuple[int, BaseException | None] | None:
    """Identifies the `with` block whose end by an exception has led to this call, if any has.

    It goes outwards through the callers, and the first that shows a reason for the call decides.
    Plain functions show none, since they may be a wrapper's `__exit__` and `close`.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code is _EXIT_STACK or code is _ASYNC_EXIT_STACK:
            if (failed := _exit_stack_has_failed(frame)) is not None:
                return (id(frame), sys.exception()) if failed else None
        elif code.co_code[frame.f_lasti] == _EXCEPTION_LEAVES_WITH:
            return id(frame), sys.exception()
        elif code.co_flags & _SUSPENDABLE:
            if _awaits_failed_exit(frame):
                return id(frame), sys.exception()
            if _runs_its_own_cleanup(frame):
                return None
        frame = frame.f_back
    return None


def _exit_stack_has_failed(frame: FrameType) -> bool | None:
    """Whether it is handing an exception to a context manager. None if it has met no exception."""
    variables = frame.f_locals
    owner = getattr(variables.get("cb"), "__self__", None)
    if not hasattr(owner, "__exit__") and not hasattr(owner, "__aexit__"):
        return False  # The program registered this callback, to be run whatever happens.
    if variables.get("pending_raise"):
        return True
    if variables.get("suppressed_exc"):
        return False
    return True if variables.get("received_exc") else None


def _awaits_failed_exit(frame: FrameType) -> bool:
    instructions, at = frame.f_code.co_code, frame.f_lasti
    while at > 0 and instructions[at] in _AWAIT:
        at -= 2
    return instructions[at] == _EXCEPTION_LEAVES_WITH


def _runs_its_own_cleanup(frame: FrameType) -> bool:
    """Whether it is a generator or a task, whose `except` and `finally` clauses the program wrote.

    What resumed it, such as a context manager or an event loop that shuts down, does not count.
    """
    if frame.f_code.co_flags & _GENERATOR:
        return frame.f_code.co_name != "<genexpr>"
    return frame.f_back is None or not frame.f_back.f_code.co_flags & _SUSPENDABLE

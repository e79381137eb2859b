"""Tells a `close()` that ends a file's writing from one that only cleans up after an exception.

A file must not appear half written. That is easy when the program has our file in a `with` block,
because `__exit__` is told of the exception. But wrappers such as TextIOWrapper and gzip, and the
`finally` clauses of libraries such as pandas, call a plain `close()` whether or not they have
failed. Python has no public way to tell, so this module relies on three details of CPython:

- While an exception ends a `with` block, that block's frame is at the opcode WITH_EXCEPT_START. For
  `async with`, it is at the `await` that follows.
- An `except` or `finally` clause that puts an end to its exception does so by POP_EXCEPT.
- An exit stack keeps the fate of the exception in local variables.

tests/unit/store/test_closing.py fails if any of them changes.
"""

import bisect
import contextlib
import dis
import inspect
import sys
import warnings
from types import FrameType

_EXCEPTION_LEAVES_WITH = dis.opmap["WITH_EXCEPT_START"]
_AWAIT_NAMES = "GET_AWAITABLE PUSH_NULL LOAD_CONST EXTENDED_ARG SEND CACHE YIELD_VALUE RESUME"
_AWAIT = {dis.opmap[name] for name in _AWAIT_NAMES.split()}
_RAISES = {"RERAISE", "RAISE_VARARGS"}
_ALWAYS_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_EXIT_STACK = contextlib.ExitStack.__exit__.__code__
_ASYNC_EXIT_STACK = contextlib.AsyncExitStack.__aexit__.__code__
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_SUSPENDABLE = _GENERATOR | inspect.CO_COROUTINE


class FailureWatch:
    """Made when a file is opened, since an exception that came earlier is no failure to write."""

    def __init__(self) -> None:
        self._block_at_open = _failing_block()
        self._error_at_open = sys.exception()

    def has_failed(self, name: str) -> bool:
        """Whether the caller is cleaning up after an exception that will go on."""
        if _failing_block() not in (None, self._block_at_open):
            return True
        error = sys.exception()
        if error is None or error is self._error_at_open or not _leaves_its_clause(error):
            return False
        # A built-in file would have kept its bytes here, so the program may not expect this.
        cause = f"it was closed on the way out of {type(error).__name__}"
        warnings.warn(f"{name} was not published, because {cause}", RuntimeWarning, stacklevel=3)
        return True


def _leaves_its_clause(error: BaseException) -> bool:
    """Whether it is a failure, and every way through the clause that is handling it raises."""
    is_clean_exit = isinstance(error, SystemExit) and not error.code
    if is_clean_exit or isinstance(error, GeneratorExit) or error.__traceback__ is None:
        return False
    frame = error.__traceback__.tb_frame
    if _is_in_failed_exit(frame):
        return False  # `_failing_block` has judged that.
    instructions = list(dis.get_instructions(frame.f_code))
    offsets = [each.offset for each in instructions]
    ahead, seen = [frame.f_lasti], set[int]()
    while ahead:
        at = bisect.bisect_right(offsets, ahead.pop()) - 1
        instruction = instructions[at]
        if instruction.opname.startswith(("POP_EXCEPT", "RETURN_")):
            return False
        if at not in seen and instruction.opname not in _RAISES:
            seen.add(at)
            if instruction.opcode in dis.hasjrel:
                ahead.append(instruction.argval)
            if instruction.opname not in _ALWAYS_JUMPS:
                ahead += offsets[at + 1 : at + 2]
    return True


def _failing_block() -> tuple[int, BaseException | None] | None:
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
            if _is_in_failed_exit(frame):
                return id(frame), sys.exception()
            if _runs_its_own_cleanup(frame):
                return None
        frame = frame.f_back
    return None


def _exit_stack_has_failed(frame: FrameType) -> bool | None:
    """Whether an exception is passing through it. None if it has met no exception."""
    variables = frame.f_locals
    if variables.get("pending_raise"):
        return True
    if variables.get("suppressed_exc"):
        return False
    return True if variables.get("received_exc") else None


def _is_in_failed_exit(frame: FrameType) -> bool:
    instructions, at = frame.f_code.co_code, frame.f_lasti
    while at > 0 and instructions[at] in _AWAIT:
        at -= 2
    return instructions[at] == _EXCEPTION_LEAVES_WITH


def _runs_its_own_cleanup(frame: FrameType) -> bool:
    """Whether it is a generator or a task, whose own `except` and `finally` clauses decide.

    What resumed it, such as a context manager or an event loop that shuts down, does not count.
    """
    if frame.f_code.co_flags & _GENERATOR:
        return frame.f_code.co_name != "<genexpr>"
    return frame.f_back is None or not frame.f_back.f_code.co_flags & _SUSPENDABLE

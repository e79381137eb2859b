"""Tells a `close()` that is meant from one that an exception set off."""

import opcode
import sys
from types import FrameType

_LEAVING_WITH = opcode.opmap["WITH_EXCEPT_START"]


def is_unwinding(earlier: BaseException | None) -> bool:
    """Whether an exception other than `earlier` is ending a `with` block that led to this call.

    TextIOWrapper, fsspec.open and pandas wrap a file, and answer an exception with a plain
    `close()`, so only the stack tells. A `close()` in an `except` clause is meant.
    """
    frame: FrameType | None = None if sys.exception() is earlier else sys._getframe()
    while frame is not None:
        if frame.f_code.co_code[frame.f_lasti] == _LEAVING_WITH:
            return True
        frame = frame.f_back
    return False

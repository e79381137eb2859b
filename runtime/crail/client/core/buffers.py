"""Callers' buffers, as plain bytes."""

import re
from typing import Any

# Anything with the buffer protocol, which has no type before Python 3.12.
Buffer = Any

_FIELD_NAME = re.compile(":[^:]*:")
_ZEROS = memoryview(bytes(64 << 10))


def readable_bytes(data: Buffer) -> memoryview:
    try:
        view = memoryview(data)
    except TypeError:
        raise TypeError(f"a bytes-like object is required, not {type(data).__name__}") from None
    # In a format, "O" is an object, unless it is part of the name of a record's field.
    if view.format != "B" and "O" in _FIELD_NAME.sub("", view.format):
        raise TypeError("an array of Python objects holds their addresses, not their bytes")
    if not view.c_contiguous or not view.nbytes:
        return memoryview(view.tobytes())
    return view.cast("B")


def writable_bytes(buffer: Buffer) -> memoryview:
    view = memoryview(buffer)
    if view.readonly or not view.c_contiguous:
        raise TypeError("the buffer must be writable and contiguous")
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def zero(buffer: memoryview) -> None:
    """A failed read may have brought another file's bytes, which the caller must not find."""
    for start in range(0, len(buffer), len(_ZEROS)):
        part = buffer[start : start + len(_ZEROS)]
        part[:] = _ZEROS[: len(part)]

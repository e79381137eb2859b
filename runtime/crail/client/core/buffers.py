"""Callers' buffers, as plain bytes."""

import re
from typing import Any

from crail.client.core.tensors import is_tensor, tensor_memory

# A tensor, or anything with the buffer protocol, which has no type before Python 3.12.
Buffer = Any

_FIELD_NAME = re.compile(":[^:]*:")
_ZEROS = bytes(64 << 10)


def readable_bytes(data: Buffer) -> memoryview:
    view = _view_of(data, writable=False)
    if not view.c_contiguous or not view.nbytes:
        return memoryview(view.tobytes())
    return view.cast("B")


def writable_bytes(buffer: Buffer) -> memoryview:
    view = _view_of(buffer, writable=True)
    if view.readonly or not view.c_contiguous:
        raise TypeError("the buffer must be writable and contiguous")
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def room_for(path: str, size: int, buffer: memoryview) -> memoryview:
    """The start of a caller's buffer, where a whole file is to go."""
    if size > len(buffer):
        raise ValueError(f"{path} has {size} bytes, but its buffer holds only {len(buffer)}")
    return buffer[:size]


def filled_size(path: str, value: bytes | memoryview, buffer: memoryview) -> int:
    """Puts a small value into its buffer. A view is what has been read into it already."""
    if type(value) is bytes:
        room_for(path, len(value), buffer)[:] = value
    return len(value)


def zero(buffer: memoryview) -> None:
    """A failed read may have brought another file's bytes, which the caller must not find."""
    for start in range(0, len(buffer), len(_ZEROS)):
        part = buffer[start : start + len(_ZEROS)]
        # Pages that were never written take no memory, and many cancelled reads may have them.
        if not _ZEROS.startswith(part):
            part[:] = _ZEROS[: len(part)]


def _view_of(data: Buffer, writable: bool) -> memoryview:
    try:
        view = memoryview(data)
    except TypeError:
        if not is_tensor(data):
            raise TypeError(f"a bytes-like object is required, not {type(data).__name__}") from None
    else:
        # In a format, "O" is an object, unless it is part of the name of a record's field.
        if view.format != "B" and "O" in _FIELD_NAME.sub("", view.format):
            raise TypeError("an array of Python objects holds their addresses, not their bytes")
        return view
    return tensor_memory(data, writable)

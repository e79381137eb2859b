"""Converts between cells and elements as they lie in libhdf5's memory, with pointers and addresses.

Import and export use the file's own type as the memory type. libhdf5 then converts nothing, so
values stay exact even for types that numpy cannot express.
"""

import ctypes
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crail.hdf5.api.values import cells
from crail.hdf5.api.values.cells import Cells
from crail.hdf5.iod import types
from crail.wire.framing import decode, encode

Translate = Callable[[bytes], bytes]

_POINTER = struct.Struct("P")
_SEQUENCE = struct.Struct("NP")


def empty_elements(kind: types.Type, shape: tuple[int, ...]) -> NDArray[Any]:
    return np.zeros(shape, f"V{types.size_of(kind)}")


def address_of(array: NDArray[Any]) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


def to_cells(kind: types.Type, elements: NDArray[Any], reference: Translate) -> Cells:
    """Copies elements into cells. `reference` turns a reference's bytes in the file into a cell."""
    if not types.is_variable(kind):
        return elements
    read = _reader(kind, reference)
    return cells.objects([read(raw) for raw in elements.ravel().tolist()]).reshape(elements.shape)


def from_cells(
    kind: types.Type, stored: Cells, reference: Translate, pointed_to: list[Any]
) -> NDArray[Any]:
    """The result points into buffers that are added to `pointed_to`. Keep that list meanwhile."""
    if not types.is_variable(kind):
        return np.ascontiguousarray(stored)
    write = _writer(kind, reference, pointed_to)
    return np.frombuffer(b"".join(map(write, stored.flat)), f"V{types.size_of(kind)}")


def _reader(kind: types.Type, reference: Translate) -> Translate:
    if not types.is_variable(kind):
        return bytes
    match kind:
        case types.String():
            return lambda raw: ctypes.c_char_p(*_POINTER.unpack(raw)).value or b""
        case types.Compound(_, members):
            parts = [(at, at + types.size_of(t), _reader(t, reference)) for _, at, t in members]
            return lambda raw: encode([read(raw[start:stop]) for start, stop, read in parts])
        case types.Array(base) | types.Sequence(base):
            size, read = types.size_of(base), _reader(base, reference)

            def read_all(raw: bytes) -> bytes:
                if isinstance(kind, types.Sequence):
                    count, pointer = _SEQUENCE.unpack(raw)
                    raw = ctypes.string_at(pointer, count * size) if count and pointer else b""
                if read is bytes or not raw:
                    return raw
                return encode([read(raw[at : at + size]) for at in range(0, len(raw), size)])

            return read_all
    return lambda raw: reference(raw) if any(raw) else b""


def _writer(kind: types.Type, reference: Translate, pointed_to: list[Any]) -> Translate:
    size = types.size_of(kind)

    def keep(data: bytes) -> int:
        pointed_to.append(ctypes.create_string_buffer(data))
        return ctypes.addressof(pointed_to[-1])

    if not types.is_variable(kind):
        return lambda cell: _exactly(cell, size)
    match kind:
        case types.String():
            return lambda cell: _POINTER.pack(keep(cell))
        case types.Compound(_, members):
            parts = [(at, _writer(t, reference, pointed_to)) for _, at, t in members]

            def write_record(cell: bytes) -> bytes:
                raw = bytearray(size)
                for (at, write), part in zip(parts, cells.parts(cell, len(parts)), strict=True):
                    member = write(part)
                    raw[at : at + len(member)] = member
                return bytes(raw)

            return write_record
        case types.Array(base, shape):
            write, count = _writer(base, reference, pointed_to), math.prod(shape)
            return lambda cell: _exactly(b"".join(map(write, cells.parts(cell, count))), size)
        case types.Sequence(base):
            write, each = _writer(base, reference, pointed_to), types.size_of(base)
            nested = types.is_variable(base)

            def write_sequence(cell: bytes) -> bytes:
                raw = b"".join(map(write, decode(cell))) if nested and cell else cell
                return _SEQUENCE.pack(len(raw) // each, keep(raw) if raw else 0)

            return write_sequence
    return lambda cell: _exactly(cell and reference(cell), size)


def _exactly(raw: bytes, size: int) -> bytes:
    """Checks an element's size, because libhdf5 would read past the end of a short one."""
    if len(raw) not in (0, size):
        raise ValueError(f"a stored element has {len(raw)} bytes, and its type {size}")
    return raw or bytes(size)

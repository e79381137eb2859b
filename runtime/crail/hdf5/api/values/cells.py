"""Cells are elements in their stored form. The array code handles them without knowing their type.

A cell of a fixed-size type is a numpy void that holds the element's bytes in the type's own layout.
A cell of any other type is a `bytes` object: a string's text, a reference's target, a sequence's
packed cells, or the msgpack list of a compound's or an array's parts. An empty `bytes` stands for
the type's default value.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crail.hdf5.iod import types
from crail.hdf5.iod.types import Type
from crail.wire.framing import Bytes, decode, encode

Cells = NDArray[Any]


def dtype_of(kind: Type) -> np.dtype[Any]:
    return np.dtype(object if types.is_variable(kind) else f"V{types.size_of(kind)}")


def pack(cells: Cells) -> bytes:
    if not cells.dtype.hasobject:
        return cells.tobytes()
    return encode(cells.ravel().tolist()) if cells.size else b""


def unpack(data: Bytes, dtype: np.dtype[Any]) -> Cells:
    """Returns packed cells as a flat array, which may be read-only."""
    if not dtype.hasobject:
        return np.frombuffer(data, dtype)
    return from_list(decode(data) if len(data) else (), dtype)


def size_in_bytes(cells: Cells) -> int:
    return cells.nbytes + (sum(map(len, cells.flat)) if cells.dtype.hasobject else 0)


def from_list(cells: Sequence[bytes], dtype: np.dtype[Any]) -> Cells:
    if dtype.hasobject:
        return objects(cells)
    return np.frombuffer(b"".join([cell or bytes(dtype.itemsize) for cell in cells]), dtype)


def objects(items: Sequence[Any]) -> NDArray[Any]:
    """Returns a flat array of objects. `np.array` would turn nested sequences into more axes."""
    return np.fromiter(items, object, len(items))


def parts(cell: bytes, count: int) -> Sequence[bytes]:
    """Splits the cell of a variable-size compound or array into its members' cells."""
    found: Sequence[bytes] = decode(cell) if cell else (b"",) * count
    return found


def has_references(kind: Type) -> bool:
    match kind:
        case types.Array(base) | types.Sequence(base):
            return has_references(base)
        case types.Compound(_, members):
            return any(has_references(member) for _, _, member in members)
    return isinstance(kind, types.Reference)


def map_references(kind: Type, cell: bytes, change: Callable[[bytes], bytes]) -> bytes:
    if not cell or not has_references(kind):
        return cell
    match kind:
        case types.Array(base) | types.Sequence(base):
            return encode([map_references(base, part, change) for part in decode(cell)])
        case types.Compound(_, members):
            pairs = zip(members, decode(cell), strict=True)
            return encode([map_references(member[2], part, change) for member, part in pairs])
    return change(cell)


def count_of(shape: tuple[int, ...] | None) -> int:
    return 0 if shape is None else math.prod(shape)

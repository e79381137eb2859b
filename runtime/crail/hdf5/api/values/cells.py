"""Elements as they are stored, which is all that the array code knows of types.

A cell of a fixed-size type is its bytes in the type's own layout, in a numpy void. Any other is a
`bytes` object, of which the empty one is the default: a string's text, a reference's target, a
sequence's packed cells, or the msgpack list of a compound's or an array's parts.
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
    """The cells that were packed, in a row. The array may be read-only."""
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
    """An array of the items themselves, which numpy does not look into."""
    return np.fromiter(items, object, len(items))


def parts(cell: bytes, count: int) -> Sequence[bytes]:
    """The members of a compound, or the elements of an array, whose cells are objects."""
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

"""Converts between cells and the numpy arrays that h5py's API takes and returns."""

import functools
import math
import pickle
from typing import Any

import numpy as np
from h5py import h5t
from numpy.typing import NDArray

from crail.hdf5.api.values import cells, references, typeids
from crail.hdf5.api.values.cells import Cells
from crail.hdf5.api.values.conversion import as_array, convert, convert_bytes
from crail.hdf5.container.cache import BoundedCache
from crail.hdf5.iod import types
from crail.wire.caching import cached_attribute
from crail.wire.framing import encode

Values = NDArray[Any]

_by_dtype: "BoundedCache[str | bytes, Codec]" = BoundedCache(1024)


class Codec:
    """Converts values of a fixed-size type. Its subclasses handle the other types.

    For an array type, the type's own shape makes up the last axes of the values.
    """

    def __init__(self, kind: types.Type) -> None:
        self.kind = kind
        self.description = types.pack(kind)
        self.cell = cells.dtype_of(kind)

    @cached_attribute
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = typeids.build(self.kind).dtype
        return dtype

    def encode(self, values: Values) -> Cells:
        """Converts as libhdf5 would. The result may share the values' memory."""
        inner = self.dtype.shape
        outer = values.shape[: values.ndim - len(inner)]
        if values.shape[len(outer) :] != inner:
            raise TypeError(f"the last axes of {values.shape} must be the datatype's, {inner}")
        return self._encode(convert(values, self.dtype.base), outer)

    def decode(self, stored: Cells) -> Values:
        """The result may share the cells' memory."""
        if not self.is_native:
            tids = typeids.build(self.kind), h5t.py_create(self.dtype)
            stored = convert_bytes(stored, *tids)
        if not self.dtype.shape:
            return stored.view(self.dtype)
        flat = np.ascontiguousarray(stored).reshape(-1).view(np.uint8).view(self.dtype.base)
        return flat.reshape(stored.shape + self.dtype.shape)

    def _encode(self, values: Values, shape: tuple[int, ...]) -> Cells:
        raw = np.dtype((np.void, self.dtype.itemsize))
        if self.dtype.shape:
            values = (
                np.ascontiguousarray(values).reshape(-1).view(np.uint8).view(raw).reshape(shape)
            )
        stored = values.view(raw)
        if not self.is_native:
            stored = convert_bytes(stored, h5t.py_create(self.dtype), typeids.build(self.kind))
        if self._is_padded and stored.size:
            # Padding holds whatever was in memory, which would make equal values of peers differ.
            stored = stored.copy()
            _clear_padding(self.kind, stored.reshape(-1, 1).view(np.uint8))
        return stored

    @cached_attribute
    def _is_padded(self) -> bool:
        return _value_bytes(self.kind) < types.size_of(self.kind)

    @cached_attribute
    def is_native(self) -> bool:
        """Whether numpy's layout of an element is the stored one."""
        if self.cell.hasobject:
            return False
        if isinstance(self.kind, types.Opaque | types.Bitfield | types.Enum | types.Complex):
            return types.size_of(self.kind) == self.dtype.itemsize
        return typeids.describe(h5t.py_create(self.dtype, logical=True)) == self.kind


class _ObjectCodec(Codec):
    """A type whose values are Python objects."""

    def decode(self, stored: Cells) -> Values:
        loaded = cells.objects([self._load(cell) for cell in stored.flat])
        return loaded.view(self.dtype).reshape(stored.shape)

    def _encode(self, values: Values, shape: tuple[int, ...]) -> Cells:
        return cells.objects([self._dump(value) for value in values.flat]).reshape(shape)

    def _load(self, cell: bytes) -> Any:
        match self.kind:
            case types.Reference(region):
                return references.from_cell(cell, region)
            case types.Sequence():
                return self._base.decode(cells.unpack(cell, self._base.cell).copy())
        return cell

    def _dump(self, value: Any) -> bytes:
        match self.kind:
            case types.Reference(region):
                return references.to_cell(value, region)
            case types.String(_, utf8):
                return _text(value, utf8)
        if value is None:
            return b""
        base = self._base
        items = as_array(value, base.dtype)
        if items.ndim > 1 + len(base.dtype.shape):
            raise TypeError("a variable-length element must have one dimension")
        return cells.pack(base.encode(items))

    @cached_attribute
    def _base(self) -> Codec:
        return _codec(self.kind[0])


class _CompoundCodec(Codec):
    """A compound with a member whose values are objects."""

    kind: types.Compound

    def decode(self, stored: Cells) -> Values:
        rows = [cells.parts(cell, len(self.kind.members)) for cell in stored.flat]
        values = np.zeros(len(rows), self.dtype)
        for at, (name, codec) in enumerate(self._members):
            values[name] = codec.decode(cells.from_list([row[at] for row in rows], codec.cell))
        return values.reshape(stored.shape)

    def _encode(self, values: Values, shape: tuple[int, ...]) -> Cells:
        columns = [codec.encode(values[name]).ravel().tolist() for name, codec in self._members]
        return cells.objects([encode(row) for row in zip(*columns, strict=True)]).reshape(shape)

    @cached_attribute
    def _members(self) -> list[tuple[str, Codec]]:
        codecs = (_codec(member) for _, _, member in self.kind.members)
        return list(zip(self.dtype.names or (), codecs, strict=True))


class _ArrayCodec(Codec):
    """An array type whose elements are objects."""

    kind: types.Array

    def decode(self, stored: Cells) -> Values:
        count = math.prod(self.kind.shape)
        flat = cells.objects([part for cell in stored.flat for part in cells.parts(cell, count)])
        return _codec(self.kind.base).decode(flat.reshape(stored.shape + self.kind.shape))

    def _encode(self, values: Values, shape: tuple[int, ...]) -> Cells:
        rows = _codec(self.kind.base).encode(values).reshape(-1, math.prod(self.kind.shape))
        return cells.objects([encode(row) for row in rows.tolist()]).reshape(shape)


@functools.lru_cache(maxsize=1024)
def for_description(description: bytes) -> Codec:
    kind = types.unpack(description)
    if not types.is_variable(kind):
        return Codec(kind)
    if isinstance(kind, types.Compound):
        return _CompoundCodec(kind)
    return _ArrayCodec(kind) if isinstance(kind, types.Array) else _ObjectCodec(kind)


def for_dtype(dtype: np.dtype[Any]) -> Codec:
    # A dtype cannot be the key, because two that differ only in their metadata compare equal.
    plain = dtype.kind in "biufcS" and dtype.metadata is None
    try:
        key = dtype.str if plain else pickle.dumps(dtype)
    except RecursionError:
        raise types.nesting_error() from None
    return _by_dtype.get(key) or _by_dtype.add(key, for_tid(h5t.py_create(dtype, logical=True)))


def for_tid(tid: Any) -> Codec:
    return for_description(typeids.description_of(tid))


def _value_bytes(kind: types.Type) -> int:
    """Counts the bytes of an element that are not padding."""
    match kind:
        case types.Float(order=h5t.ORDER_LE, precision=precision, offset=0, pad=(0, 0)):
            return -(-precision // 8)
        case types.Array(base, shape):
            return _value_bytes(base) * math.prod(shape)
        case types.Compound(_, members):
            return sum(_value_bytes(member) for _, _, member in members)
    return types.size_of(kind)


def _clear_padding(kind: types.Type, elements: NDArray[np.uint8]) -> None:
    """Sets padding to zero in place. The last axis of `elements` holds one element's bytes."""
    match kind:
        case types.Array(base):
            size = types.size_of(base)
            _clear_padding(base, elements.reshape(*elements.shape[:-1], -1, size))
        case types.Compound(_, members):
            end = 0
            for _, start, member in sorted(members, key=lambda member: member[1]):
                elements[..., end:start] = 0
                end = start + types.size_of(member)
                _clear_padding(member, elements[..., start:end])
            elements[..., end:] = 0
        case _:
            elements[..., _value_bytes(kind) :] = 0


def _codec(kind: Any) -> Codec:
    return for_description(types.pack(kind))


def _text(value: object, utf8: bool) -> bytes:
    if isinstance(value, str):
        value = value.encode("utf-8" if utf8 else "ascii")
    if not isinstance(value, bytes):
        raise TypeError(f"cannot convert {type(value).__name__} to a string")
    if b"\0" in value:
        raise ValueError("a variable-length string cannot hold a NUL")
    return bytes(value)

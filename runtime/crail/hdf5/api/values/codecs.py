"""Converts between cells and the numpy arrays that h5py's API takes and returns."""

import functools
import math
import pickle
from typing import Any

import numpy as np
from h5py import h5t
from numpy.typing import NDArray

from crail.hdf5.api.values import cells, references, typeids
from crail.hdf5.api.values.arguments import as_array
from crail.hdf5.api.values.cells import Cells
from crail.hdf5.api.values.conversion import (
    Values,
    convert,
    convert_bytes,
    element_of,
    shared_fields,
    with_element,
)
from crail.hdf5.container.cache import BoundedCache
from crail.hdf5.iod import types
from crail.wire.framing import encode
from crail.wire.lazy import cached_attribute

_by_dtype: "BoundedCache[str | bytes, Codec]" = BoundedCache(1024)


class Codec:
    """Converts values of a fixed-size type. Its subclasses handle the other types.

    For an array type, the type's own shape makes up the last axes of the values. `onto` holds what
    is being replaced, in the result's form and shape: it supplies the fields that the source lacks.
    """

    def __init__(self, kind: types.Type) -> None:
        self.kind = kind
        self.description = types.pack(kind)
        self.cell = cells.dtype_of(kind)

    @cached_attribute
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self._tid.dtype
        return dtype

    def shape_of(self, values: Values) -> tuple[int, ...]:
        """Returns the shape of the cells that the values make."""
        inner = self._inner
        outer = values.shape[: values.ndim - len(inner)]
        if values.shape[len(outer) :] != inner:
            raise TypeError(f"the last axes of {values.shape} must be the datatype's, {inner}")
        return outer

    def encode(self, values: Values, onto: Cells | None = None) -> Cells:
        """Converts as libhdf5 would. The result may share the values' memory."""
        given, own = values.dtype.names, self.dtype.names
        if given and own and set(given).isdisjoint(own):
            raise ValueError(f"{values.dtype} and {self.dtype} have no field in common")
        return self._encode(values, self.shape_of(values), onto)

    def decode(
        self, stored: Cells, dtype: np.dtype[Any] | None = None, onto: Values | None = None
    ) -> Values:
        """Converts to `dtype`, by default its own. The result may share the cells' memory."""
        if dtype is None:
            return self._decode(stored)
        element, inner = element_of(dtype)
        if inner and inner != self._inner:
            raise TypeError(f"cannot convert {self.dtype} to {dtype}")
        if not stored.size:
            return np.zeros(stored.shape + self._inner, element)
        if element == self._element or not (memory := self._memory_type(element, writing=False)):
            return convert(self._decode(stored), element, onto)
        before = None if onto is None else self._joined(onto, stored.shape)
        return self._split(convert_bytes(stored, self._tid, memory, before), element)

    def _decode(self, stored: Cells) -> Values:
        if not self.is_native:
            stored = convert_bytes(stored, self._tid, h5t.py_create(self.dtype))
        return self._split(stored, self._element)

    def _encode(self, values: Values, shape: tuple[int, ...], onto: Cells | None) -> Cells:
        memory = None
        if values.dtype != self._element and not (memory := self._memory_type(values.dtype)):
            values = convert(values, shared_fields(values.dtype, self._element))
            if not values.itemsize:
                return np.zeros(shape, self.cell) if onto is None else onto
        stored = self._joined(values, shape)
        if values.dtype != self._element or not self.is_native:
            element = self._element if values.dtype == self._element else values.dtype
            memory = memory or h5t.py_create(with_element(self.dtype, element))
            stored = convert_bytes(stored, memory, self._tid, onto)
        if self._is_padded and stored.size:
            # Padding holds whatever was in memory, which would make equal values of peers differ.
            stored = stored.copy()
            _clear_padding(self.kind, stored.reshape(-1, 1).view(np.uint8))
        return stored

    def _memory_type(self, element: np.dtype[Any], writing: bool = True) -> Any:
        """Returns libhdf5's type for such values, or None if it cannot convert them in one step."""
        if element.hasobject or self.cell.hasobject:
            return None
        memory = h5t.py_create(with_element(self.dtype, element))
        pair = (memory, self._tid) if writing else (self._tid, memory)
        return None if h5t.find(*pair) is None else memory

    def _joined(self, values: Values, shape: tuple[int, ...]) -> Values:
        """Returns one void for each element of the type."""
        raw = np.dtype((np.void, values.itemsize * math.prod(self._inner)))
        if not self._inner:
            return values.view(raw)
        return np.ascontiguousarray(values).reshape(-1).view(np.uint8).view(raw).reshape(shape)

    def _split(self, raw: Values, element: np.dtype[Any]) -> Values:
        if not self._inner:
            return raw.view(element)
        flat = np.ascontiguousarray(raw).reshape(-1).view(np.uint8).view(element)
        return flat.reshape(raw.shape + self._inner)

    @cached_attribute
    def _tid(self) -> Any:
        return typeids.build(self.kind)

    @cached_attribute
    def _element(self) -> np.dtype[Any]:
        return element_of(self.dtype)[0]

    @cached_attribute
    def _inner(self) -> tuple[int, ...]:
        return element_of(self.dtype)[1]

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

    def _decode(self, stored: Cells) -> Values:
        loaded = cells.objects([self._load(cell) for cell in stored.flat])
        return loaded.view(self.dtype).reshape(stored.shape)

    def _encode(self, values: Values, shape: tuple[int, ...], onto: Cells | None) -> Cells:
        dumped = [self._dump(value) for value in convert(values, self.dtype).flat]
        return cells.objects(dumped).reshape(shape)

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

    def _decode(self, stored: Cells) -> Values:
        values = np.zeros(stored.size, self.dtype)
        for (name, codec), column in zip(self._members, self._columns(stored), strict=True):
            values[name] = codec.decode(column)
        return values.reshape(stored.shape)

    def _encode(self, values: Values, shape: tuple[int, ...], onto: Cells | None) -> Cells:
        if not values.dtype.names:
            raise TypeError(f"cannot convert {values.dtype} to {self.dtype}")
        before = self._columns(np.full(shape, b"", object) if onto is None else onto)
        columns = []
        for (name, codec), column in zip(self._members, before, strict=True):
            if name in values.dtype.names:
                if codec.shape_of(values[name]) != shape:
                    raise TypeError(f"cannot convert field {name!r} from {values.dtype[name]}")
                columns.append(codec._encode(values[name], shape, column.reshape(shape)))
            else:
                columns.append(column)
        rows = zip(*(column.ravel().tolist() for column in columns), strict=True)
        return cells.objects([encode(row) for row in rows]).reshape(shape)

    def _columns(self, stored: Cells) -> list[Cells]:
        """Returns each member's cells, as a flat array."""
        rows = [cells.parts(cell, len(self._members)) for cell in stored.flat]
        return [
            cells.from_list([row[at] for row in rows], codec.cell)
            for at, (_, codec) in enumerate(self._members)
        ]

    @cached_attribute
    def _members(self) -> list[tuple[str, Codec]]:
        codecs = (_codec(member) for _, _, member in self.kind.members)
        return list(zip(self.dtype.names or (), codecs, strict=True))


class _ArrayCodec(Codec):
    """An array type whose elements are objects."""

    kind: types.Array

    def _decode(self, stored: Cells) -> Values:
        return _codec(self.kind.base).decode(self._items(stored))

    def _encode(self, values: Values, shape: tuple[int, ...], onto: Cells | None) -> Cells:
        before = None if onto is None else self._items(onto)
        items = _codec(self.kind.base)._encode(values, shape + self.kind.shape, before)
        rows = items.reshape(-1, math.prod(self.kind.shape)).tolist()
        return cells.objects([encode(row) for row in rows]).reshape(shape)

    def _items(self, stored: Cells) -> Cells:
        count = math.prod(self.kind.shape)
        flat = cells.objects([part for cell in stored.flat for part in cells.parts(cell, count)])
        return flat.reshape(stored.shape + self.kind.shape)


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

"""An object's attributes, with the API of h5py.AttributeManager."""

import math
from collections.abc import Iterator, MutableMapping
from typing import Any, Protocol

import h5py
import numpy as np

from crail.hdf5.api.handles import ObjectID, type_for
from crail.hdf5.api.lowlevel import AttributeID
from crail.hdf5.api.names import to_bytes, to_text
from crail.hdf5.api.values import cells, codecs
from crail.hdf5.api.values.arguments import as_array, for_new_object
from crail.hdf5.iod import operations as ops
from crail.hdf5.iod import types
from crail.hdf5.iod.records import ATTRIBUTES, Attribute
from crail.hdf5.iod.view import quoted


class AttributeOwner(Protocol):
    """A group, dataset or committed datatype."""

    id: ObjectID

    @property
    def name(self) -> Any: ...


class AttributeManager(MutableMapping[Any, Any]):
    def __init__(self, parent: AttributeOwner) -> None:
        self._parent = parent
        self._session = parent.id.session
        self._oid = parent.id.oid

    def __getitem__(self, name: str | bytes) -> Any:
        attribute = self._existing(name)
        codec = codecs.for_description(attribute.type)
        if attribute.shape is None:
            return h5py.Empty(codec.dtype)
        stored = cells.unpack(attribute.data, codec.cell).reshape(attribute.shape)
        values = codec.decode(stored.copy())
        inner = codec.kind.base if isinstance(codec.kind, types.Array) else codec.kind
        if isinstance(inner, types.String) and inner.length is None:
            values.flat[:] = [text.decode("utf-8", "surrogateescape") for text in values.flat]
        return values if values.ndim else values[()]

    def __setitem__(self, name: str | bytes, value: Any) -> None:
        self.create(name, value)

    def __delitem__(self, name: str | bytes) -> None:
        self._session.apply(ops.RemoveAttribute(self._oid, to_bytes(name)))

    def __contains__(self, name: object) -> bool:
        return self._find(name) is not None

    def __len__(self) -> int:
        with self._session.lock:
            return self._session.workspace.pending.header(self._oid).attributes

    def __iter__(self) -> Iterator[Any]:
        with self._session.lock:
            view = self._session.workspace.pending
            tracked = view.header(self._oid).properties.attribute_order
            return map(to_text, view.names(ATTRIBUTES, self._oid, tracked))

    def __repr__(self) -> str:
        if not self._parent:
            return "<Attributes of closed HDF5 object>"
        return f"<Attributes of HDF5 object {self._parent.name!r}>"

    def create(self, name: str | bytes, data: Any, shape: Any = None, dtype: Any = None) -> None:
        """Makes or replaces an attribute. `shape` and `dtype` override those of the data."""
        self._session.apply(setting(self._parent.id, name, data, shape, dtype))

    def modify(self, name: str | bytes, value: Any) -> None:
        """Changes an attribute's value, but not its type or shape. One that is absent is made."""
        with self._session.lock:
            old = self._find(name)
            if old is None:
                self.create(name, value)
                return
            if old.shape is None:
                raise OSError(f"attribute {quoted(to_bytes(name))} is empty, so it holds no value")
            codec = codecs.for_description(old.type)
            values = as_array(value, codec.dtype)
            shape = codec.shape_of(values)
            if shape != old.shape and not math.prod(shape) == math.prod(old.shape) == 1:
                raise TypeError(f"data of shape {shape} does not suit shape {old.shape}")
            stored = codec.encode(values, cells.unpack(old.data, codec.cell).reshape(shape))
            new = old._replace(data=cells.pack(stored))
            self._session.apply(ops.SetAttribute(self._oid, to_bytes(name), new, in_place=True))

    def get_id(self, name: str | bytes) -> AttributeID:
        return AttributeID(to_bytes(name), self._existing(name))

    def _existing(self, name: str | bytes) -> Attribute:
        if (attribute := self._find(name)) is None:
            raise KeyError(f"no attribute named {quoted(to_bytes(name))}")
        return attribute

    def _find(self, name: object) -> Attribute | None:
        with self._session.lock:
            entry = self._session.workspace.pending.get(ATTRIBUTES, self._oid, to_bytes(name))
        return None if entry is None else entry.value


def setting(
    owner: ObjectID, name: str | bytes, data: Any, shape: Any = None, dtype: Any = None
) -> ops.SetAttribute:
    """Returns the operation that makes or replaces an attribute."""
    codec, committed = (None, None) if dtype is None else type_for(dtype, owner.session)
    if isinstance(data, h5py.Empty):
        codec = codec or codecs.for_dtype(data.dtype)
        attribute = Attribute(codec.description, committed, None, b"")
    else:
        values = for_new_object(data, codec.dtype if codec else None)
        codec = codec or codecs.for_dtype(values.dtype)
        if shape is not None:
            shape = (shape,) if isinstance(shape, int) else tuple(shape)
            if math.prod(shape) != values.size:
                raise ValueError(f"shape {shape} does not suit data of shape {values.shape}")
            values = values.reshape(shape)
        inner = codec.dtype.shape
        if inner and values.shape[-len(inner) :] != inner:
            raise ValueError(f"an array type of {inner} does not suit data of {values.shape}")
        if values.dtype != codec.dtype.base:
            values = np.asarray(values, codec.dtype.base)
        stored = codec.encode(values)
        attribute = Attribute(codec.description, committed, stored.shape, cells.pack(stored))
    return ops.SetAttribute(owner.oid, to_bytes(name), attribute)

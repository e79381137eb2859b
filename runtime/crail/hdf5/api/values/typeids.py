"""Converts between datatype descriptions and h5py's low-level type objects."""

import ctypes
import functools
from typing import Any

from h5py import h5t

from crail.hdf5.api.values import libhdf5
from crail.hdf5.container.cache import BoundedCache
from crail.hdf5.iod import types
from crail.hdf5.iod.types import Type

_CLASS_NAMES = {h5t.TIME: "time", h5t.REFERENCE: "HDF5 1.12 reference"}
_descriptions = BoundedCache[bytes, bytes](1024)


def describe(tid: Any, depth: int = 1) -> Type:
    if depth > types.NESTING:
        raise types.nesting_error()
    size, inner = tid.get_size(), functools.partial(describe, depth=depth + 1)
    match tid.get_class():
        case h5t.INTEGER:
            return types.Integer(*_number(tid), tid.get_sign() == h5t.SGN_2)
        case h5t.FLOAT:
            details = tid.get_fields(), tid.get_ebias(), tid.get_norm(), tid.get_inpad()
            return types.Float(*_number(tid), *details)
        case h5t.BITFIELD:
            bits = libhdf5.call("H5Tget_precision", tid), libhdf5.call("H5Tget_offset", tid)
            return types.Bitfield(size, _order(tid), *bits)
        case h5t.STRING:
            length = None if tid.is_variable_str() else size
            return types.String(length, tid.get_cset() == h5t.CSET_UTF8, tid.get_strpad())
        case h5t.OPAQUE:
            return types.Opaque(size, tid.get_tag())
        case h5t.REFERENCE if tid in (h5t.STD_REF_OBJ, h5t.STD_REF_DSETREG):
            return types.Reference(region=tid == h5t.STD_REF_DSETREG)
        case h5t.ENUM:
            values = tuple(_enum_member(tid, i) for i in range(tid.get_nmembers()))
            return types.Enum(inner(tid.get_super()), values)
        case h5t.ARRAY:
            return types.Array(inner(tid.get_super()), tid.get_array_dims())
        case h5t.VLEN:
            return types.Sequence(inner(tid.get_super()))
        case h5t.COMPOUND:
            members = tuple(
                (tid.get_member_name(i), tid.get_member_offset(i), inner(tid.get_member_type(i)))
                for i in range(tid.get_nmembers())
            )
            return types.Compound(size, members)
    for kind in (types.Complex(n, order) for n in (4, 8, 16) for order in (0, 1)):
        if tid == getattr(h5t, _complex_name(kind), None):
            return kind
    name = _CLASS_NAMES.get(tid.get_class(), f"class {tid.get_class()}")
    raise NotImplementedError(f"{name} datatypes are not supported")


def build(kind: Type) -> Any:
    """Returns a new h5py type object for a description."""
    match kind:
        case types.Integer():
            tid = (h5t.STD_I8LE if kind.signed else h5t.STD_U8LE).copy()
            _shape_number(tid, kind)
        case types.Float():
            tid = h5t.IEEE_F64LE.copy()
            # libhdf5 checks the type after each step, so widen it first and narrow it last.
            tid.set_precision(8 * max(kind.size, 8))
            tid.set_fields(*kind.fields)
            tid.set_ebias(kind.bias)
            tid.set_norm(kind.norm)
            tid.set_inpad(kind.inner_pad)
            _shape_number(tid, kind)
        case types.Bitfield():
            tid = h5t.STD_B8LE.copy()
            _shape_number(tid, kind)
        case types.Complex():
            if not hasattr(h5t, _complex_name(kind)):
                raise NotImplementedError("HDF5's own complex numbers need an h5py with HDF5 2.0")
            tid = getattr(h5t, _complex_name(kind)).copy()
        case types.String(length, utf8, pad):
            tid = h5t.C_S1.copy()
            tid.set_size(length or h5t.VARIABLE)
            tid.set_cset(h5t.CSET_UTF8 if utf8 else h5t.CSET_ASCII)
            tid.set_strpad(pad)
        case types.Opaque(size, tag):
            tid = h5t.create(h5t.OPAQUE, size)
            if tag:
                tid.set_tag(tag)
        case types.Reference(region):
            tid = (h5t.STD_REF_DSETREG if region else h5t.STD_REF_OBJ).copy()
        case types.Enum(base, values):
            tid = h5t.enum_create(build(base))
            for name, value in values:
                libhdf5.call("H5Tenum_insert", tid, name, value)
        case types.Array(base, shape):
            tid = h5t.array_create(build(base), shape)
        case types.Sequence(base):
            tid = h5t.vlen_create(build(base))
        case types.Compound(size, members):
            tid = h5t.create(h5t.COMPOUND, size)
            for name, offset, member in members:
                tid.insert(name, offset, build(member))
    return tid


def description_of(tid: Any) -> bytes:
    """Returns a type's packed description, after checking that it rebuilds the same type."""
    encoding = tid.encode()
    if known := _descriptions.get(encoding):
        return known
    description = types.pack(describe(tid))
    if types.pack(describe(build(types.unpack(description)))) != description:
        raise NotImplementedError("this datatype cannot be rebuilt exactly, so it is not supported")
    return _descriptions.add(encoding, description)


def _order(tid: Any) -> Any:
    if (order := tid.get_order()) not in (h5t.ORDER_LE, h5t.ORDER_BE):
        raise NotImplementedError("numbers in VAX byte order are not supported")
    return order


def _number(tid: Any) -> tuple[int, Any, int, int, Any]:
    return tid.get_size(), _order(tid), tid.get_precision(), tid.get_offset(), tid.get_pad()


def _shape_number(tid: Any, kind: types.Integer | types.Float | types.Bitfield) -> None:
    tid.set_size(max(kind.size, tid.get_size()))
    libhdf5.call("H5Tset_offset", tid, ctypes.c_size_t(kind.offset))
    libhdf5.call("H5Tset_precision", tid, ctypes.c_size_t(kind.precision))
    libhdf5.call("H5Tset_order", tid, kind.order)
    tid.set_size(kind.size)
    if not isinstance(kind, types.Bitfield):
        tid.set_pad(*kind.pad)


def _enum_member(tid: Any, index: int) -> tuple[bytes, bytes]:
    # h5py's own accessor converts to a signed 64-bit integer, which not every value fits.
    value = ctypes.create_string_buffer(tid.get_size())
    libhdf5.call("H5Tget_member_value", tid, index, value)
    return tid.get_member_name(index), value.raw


def _complex_name(kind: types.Complex) -> str:
    return f"COMPLEX_IEEE_F{4 * kind.size}{'BE' if kind.order else 'LE'}"

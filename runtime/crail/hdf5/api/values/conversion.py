"""Converts between dtypes as libhdf5 does: numbers saturate, and fields match by name.

Where a function takes `onto`, that holds the values that are being replaced. The fields that the
source lacks are taken from it, and without it they are zero.
"""

from typing import Any

import numpy as np
from h5py import h5t
from numpy.typing import NDArray

from crail.hdf5.api.values import cells

Values = NDArray[Any]


def convert(values: Values, dtype: np.dtype[Any], onto: Values | None = None) -> Values:
    source = values.dtype
    if source == dtype:
        return values
    if source.names and dtype.names:
        converted = np.zeros(values.shape, dtype) if onto is None else onto.copy()
        for name in dtype.names:
            if name in source.names:
                element, shape = element_of(dtype[name])
                if element_of(source[name])[1] != shape:
                    raise TypeError(f"cannot convert field {name!r} from {source[name]}")
                converted[name][...] = convert(values[name], element, converted[name])
        return converted
    if source.kind == "T":
        return convert(_map_objects(values, str.encode), dtype)
    if dtype.kind == "T":
        return _map_objects(values, bytes.decode).astype(dtype)
    if {source.kind, dtype.kind} == {"O", "S"} or source.kind == dtype.kind == "S":
        return values.astype(dtype)
    if source.hasobject or dtype.hasobject:
        raise TypeError(f"cannot convert {source} to {dtype}")
    return convert_bytes(values, h5t.py_create(source), h5t.py_create(dtype), onto).view(dtype)


def convert_bytes(values: Values, source: Any, target: Any, onto: Values | None = None) -> Values:
    """Has libhdf5 convert between two fixed-size types. The result is an array of voids."""
    if h5t.find(source, target) is None:
        raise TypeError(f"cannot convert {source.dtype} to {target.dtype}")
    size = values.size * target.get_size()
    buffer = np.empty(max(size, values.nbytes), np.uint8)
    buffer[: values.nbytes].view(values.dtype).reshape(values.shape)[...] = values
    background = np.zeros(len(buffer), np.uint8)
    if onto is not None:
        background[:size].view(onto.dtype).reshape(values.shape)[...] = onto
    if values.size:
        h5t.convert(source, target, values.size, buffer, background)
    return buffer[:size].view((np.void, target.get_size())).reshape(values.shape)


def element_of(dtype: np.dtype[Any]) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """Returns the dtype and the last axes of an array of `dtype`, whose subarrays may be nested."""
    shape: tuple[int, ...] = ()
    while dtype.shape:
        dtype, shape = dtype.base, shape + dtype.shape
    return dtype, shape


def with_element(dtype: np.dtype[Any], element: np.dtype[Any]) -> np.dtype[Any]:
    """Returns a dtype that has the subarrays of `dtype`, around another element."""
    return np.dtype((with_element(dtype.base, element), dtype.shape)) if dtype.shape else element


def lacks_fields(given: np.dtype[Any], dtype: np.dtype[Any]) -> bool:
    """Whether converting from `given` may leave a field of `dtype` unset, at any depth."""
    given, dtype = element_of(given)[0], element_of(dtype)[0]
    if not (given.names and dtype.names):
        # To libhdf5 a complex number is a record too.
        return bool(given.names or dtype.names)
    return given != dtype and any(
        name not in given.names or lacks_fields(given[name], dtype[name]) for name in dtype.names
    )


def shared_fields(given: np.dtype[Any], dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Returns `dtype` without the fields that `given` lacks, at any depth."""
    theirs, own = element_of(given)[0], element_of(dtype)[0]
    if not (theirs.names and own.names):
        return dtype
    fields = [(n, shared_fields(theirs[n], own[n])) for n in own.names if n in theirs.names]
    return with_element(dtype, np.dtype([field for field in fields if field[1].itemsize]))


def _map_objects(values: Values, change: Any) -> Values:
    return cells.objects([change(value) for value in values.flat]).reshape(values.shape)

"""Turns what users pass into arrays, and converts between dtypes, with h5py's results."""

from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5t
from numpy.typing import NDArray

from crail.hdf5.api.values import cells

Values = NDArray[Any]

_REFERENCE_DTYPES = (
    (h5py.RegionReference, h5py.regionref_dtype),
    (h5py.Reference, h5py.ref_dtype),
)


def for_new_object(data: Any, dtype: np.dtype[Any] | None) -> Values:
    """Returns the first values of a dataset or attribute. With no dtype, one is inferred."""
    if isinstance(data, np.ndarray):
        # As in h5py, numpy converts to half precision, since libhdf5 rounds differently.
        if dtype is not None and dtype.str[1:] == "f2":
            return data.astype(dtype)
        if data.dtype.kind != "O" or data.dtype.metadata or dtype is not None:
            return np.asarray(data)
    elif dtype is not None:
        return as_array(data, dtype)
    guess = _infer_dtype(data)
    return np.asarray(data) if guess is None else np.asarray(data, guess).view(guess)


def as_array(value: Any, dtype: np.dtype[Any]) -> Values:
    """Prepares a value to be written as `dtype`. An array keeps its own dtype where it can."""
    dtype = dtype.base
    if dtype.kind == "O":
        element = h5py.check_vlen_dtype(dtype)
        if element is None or element is str or element is bytes:
            return np.asarray(value, object)
        return _ragged(value, np.dtype(element))
    if dtype.kind == "S" and h5py.check_string_dtype(dtype).encoding == "utf-8":
        if not isinstance(value, np.ndarray) or value.dtype.kind == "O":
            texts = np.asarray(value, object)
            encoded = [text.encode() if isinstance(text, str) else text for text in texts.flat]
            return np.array(encoded, dtype).reshape(texts.shape)
    elif isinstance(value, np.void) and value.dtype.names:
        return np.asarray(value)
    if isinstance(value, np.ndarray) and (dtype.kind != "V" or value.dtype.kind == "V"):
        return np.asarray(value)
    return np.asarray(value, dtype)


def convert(values: Values, dtype: np.dtype[Any]) -> Values:
    """Converts as libhdf5 does: numbers saturate, and the fields of records match by name."""
    source = values.dtype
    if source == dtype:
        return values
    if source.names and dtype.names:
        converted = np.zeros(values.shape, dtype)
        shared = [name for name in dtype.names if name in source.names]
        if not shared:
            raise ValueError(f"{source} and {dtype} have no field in common")
        for name in shared:
            if source[name].shape != dtype[name].shape:
                raise TypeError(f"cannot convert field {name!r} from {source[name]}")
            converted[name] = convert(values[name], dtype[name].base)
        return converted
    if source.kind == "T":
        return convert(_map_objects(values, str.encode), dtype)
    if dtype.kind == "T":
        return _map_objects(values, bytes.decode).astype(dtype)
    if {source.kind, dtype.kind} == {"O", "S"}:
        return values.astype(dtype)
    if source.hasobject or dtype.hasobject:
        raise TypeError(f"cannot convert {source} to {dtype}")
    if source.kind == dtype.kind == "S":
        return values.astype(dtype)
    return convert_bytes(values, h5t.py_create(source), h5t.py_create(dtype)).view(dtype)


def convert_bytes(values: Values, source: Any, target: Any) -> Values:
    """Has libhdf5 convert between two fixed-size types. The result is an array of voids."""
    if h5t.find(source, target) is None:
        raise TypeError(f"cannot convert {source.dtype} to {target.dtype}")
    size = values.size * target.get_size()
    buffer = np.empty(max(size, values.nbytes), np.uint8)
    buffer[: values.nbytes].view(values.dtype).reshape(values.shape)[...] = values
    if values.size:
        h5t.convert(source, target, values.size, buffer, np.zeros(len(buffer), np.uint8))
    return buffer[:size].view((np.void, target.get_size())).reshape(values.shape)


def _map_objects(values: Values, change: Any) -> Values:
    return cells.objects([change(value) for value in values.flat]).reshape(values.shape)


def _infer_dtype(data: Any) -> np.dtype[Any] | None:
    kinds = set(_item_types(data))
    guess: np.dtype[Any] | None = None
    if len(kinds) == 1:
        (kind,) = kinds
        if kind in (str, bytes):
            guess = h5py.string_dtype("utf-8" if kind is str else "ascii")
        else:
            guess = next(
                (dtype for base, dtype in _REFERENCE_DTYPES if issubclass(kind, base)), None
            )
    return guess


def _item_types(data: Any) -> Iterator[type]:
    if isinstance(data, np.ndarray) and data.dtype.kind == "O":
        yield from map(type, data.flat)
    elif isinstance(data, list | tuple):
        for item in data:
            yield from _item_types(item)
    else:
        yield type(data)


def _ragged(value: Any, element: np.dtype[Any]) -> Values:
    """Returns an array of sequences. In a rectangular value, the last axis forms the sequences."""
    holds_objects = isinstance(value, np.ndarray) and value.dtype.kind == "O"
    if holds_objects and all(isinstance(item, np.ndarray | list | tuple) for item in value.flat):
        return np.asarray(value)
    try:
        regular = np.atleast_1d(np.asarray(value, element))
    except (TypeError, ValueError):
        return cells.objects([np.asarray(item, element) for item in value])
    outer = regular.shape[:-1]
    return cells.objects([regular[at] for at in np.ndindex(outer)]).reshape(outer)

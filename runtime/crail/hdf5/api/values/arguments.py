"""Turns what users pass into arrays, by h5py's rules.

The rules decide who converts. What numpy converts here wraps around or raises. An array that keeps
its own dtype is converted later by libhdf5, which saturates.
"""

from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from crail.hdf5.api.values import cells
from crail.hdf5.api.values.conversion import Values, element_of

_REFERENCE_DTYPES = (
    (h5py.RegionReference, h5py.regionref_dtype),
    (h5py.Reference, h5py.ref_dtype),
)


def for_new_object(data: Any, dtype: np.dtype[Any] | None) -> Values:
    """Returns the first values of a dataset or attribute. With no dtype, one is inferred."""
    if isinstance(data, np.ndarray):
        # As in h5py, numpy converts to half precision, since libhdf5 rounds differently.
        if dtype is not None and dtype.str[1:] == "f2":
            return np.asarray(data, dtype)
        if data.dtype.kind != "O" or data.dtype.metadata or dtype is not None:
            return np.asarray(data)
    elif dtype is not None:
        return as_array(data, dtype)
    guess = _infer_dtype(data)
    return np.asarray(data) if guess is None else np.asarray(data, guess).view(guess)


def for_assignment(value: Any, dtype: np.dtype[Any], names: tuple[str, ...]) -> Values:
    """Returns the values of `dataset[names] = value`. Records keep only the fields to write."""
    if names:
        return _named_fields(value, dtype, names)
    if dtype.kind == "O":
        element = _sequence_element(dtype)
        return np.asarray(value, object) if element is None else _cast_ragged(value, element)
    if dtype.kind == "V" and not dtype.shape and not _is_void_array(value):
        return np.asarray(value, dtype)
    return as_array(value, dtype)


def for_fill(value: Any, dtype: np.dtype[Any]) -> Values:
    """Even a Python number is left for libhdf5 to convert, so that it saturates."""
    given = np.asarray(value) if not (dtype.names and isinstance(value, tuple)) else None
    if given is not None and dtype.names and not given.dtype.names:
        raise ValueError(f"{value!r} cannot be the fill value of a compound")
    if given is not None and given.dtype.kind in "biufcV" and not dtype.hasobject:
        types = (h5py.h5t.py_create(each) for each in (given.dtype, element_of(dtype)[0]))
        # numpy takes over where libhdf5 has no conversion, as from 0 to a complex number.
        if given.dtype.names or h5py.h5t.find(*types) is not None:
            return given
    return as_array(value, dtype)


def as_array(value: Any, dtype: np.dtype[Any]) -> Values:
    """Prepares a value to be written as `dtype`. An array keeps its own dtype."""
    dtype = element_of(dtype)[0]
    if dtype.kind == "O":
        element = _sequence_element(dtype)
        return np.asarray(value, object) if element is None else _ragged(value, element)
    is_array = isinstance(value, np.ndarray)
    is_utf8 = dtype.kind == "S" and h5py.check_string_dtype(dtype).encoding == "utf-8"
    if is_utf8 and (not is_array or value.dtype.kind == "O"):
        texts = np.asarray(value, object)
        encoded = [text.encode() if isinstance(text, str) else text for text in texts.flat]
        return np.array(encoded, dtype).reshape(texts.shape)
    return np.asarray(value, None if is_array else dtype)


def _named_fields(value: Any, dtype: np.dtype[Any], names: tuple[str, ...]) -> Values:
    if not dtype.names:
        raise TypeError("only a compound dataset can be indexed by field")
    if missing := [name for name in names if name not in dtype.names]:
        raise ValueError(f"{dtype} has no field {missing[0]!r}")
    if len(names) > 1 and not _is_void_array(value):
        value = np.asarray(value, dtype)
    given = (value.dtype.names or ()) if _is_void_array(value) else ()
    if shared := [name for name in given if name in names]:
        return np.asarray(value)[shared]
    if len(names) > 1:
        raise ValueError(f"{value.dtype} has none of the fields {names}")
    element, inner = element_of(dtype[names[0]])
    column = np.asarray(value, None if _is_void_array(value) else element)
    outer = column.shape[: column.ndim - len(inner)]
    if column.shape[len(outer) :] != inner:
        raise ValueError(f"the last axes of {column.shape} must be the field's, {inner}")
    records = np.empty(outer, [(names[0], column.dtype, inner)])
    records[names[0]][...] = column
    return records


def _is_void_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "V"


def _sequence_element(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    element = h5py.check_vlen_dtype(dtype)
    return None if element is None or element is str or element is bytes else np.dtype(element)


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
        # The axes along which the value is still rectangular are those of the result.
        rows = np.asarray(value, object)
        return cells.objects([np.asarray(item, element) for item in rows.flat]).reshape(rows.shape)
    outer = regular.shape[:-1]
    return cells.objects([regular[at] for at in np.ndindex(outer)]).reshape(outer)


def _cast_ragged(value: Any, element: np.dtype[Any]) -> Values:
    sequences = _ragged(value, element)
    # h5py has numpy convert the sequences of a flat array, and libhdf5 those of any other.
    if sequences.ndim != 1:
        return sequences
    return cells.objects([np.asarray(item, element.base) for item in sequences])

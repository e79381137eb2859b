"""Views that read a dataset as another type, as text or by field."""

from collections.abc import Callable
from typing import Any, Protocol

import h5py
import numpy as np
from numpy.typing import NDArray

from crail.hdf5.api.values import cells
from crail.hdf5.api.values.conversion import convert

Values = NDArray[Any]


class Readable(Protocol):
    """The part of a dataset that a view of it uses."""

    @property
    def shape(self) -> Any: ...

    @property
    def ndim(self) -> int: ...

    @property
    def size(self) -> Any: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any) -> Any: ...


class ConvertedView:
    """Reads from a dataset, and passes the values through a function."""

    def __init__(
        self, dataset: Readable, dtype: np.dtype[Any], convert_values: Callable[[Values], Values]
    ) -> None:
        self.dtype = dtype
        self._dataset = dataset
        self._convert_values = convert_values

    @property
    def shape(self) -> Any:
        return self._dataset.shape

    @property
    def ndim(self) -> int:
        return self._dataset.ndim

    @property
    def size(self) -> Any:
        return self._dataset.size

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        names, index = split_index(index)
        read = self._dataset[index]
        if isinstance(read, h5py.Empty):
            return h5py.Empty(self.dtype)
        # A single element is wrapped in an array for the conversion, and unwrapped again after it.
        is_array = isinstance(read, np.ndarray) and read.dtype == self._dataset.dtype.base
        if not is_array:
            one = np.empty((), self._dataset.dtype)
            one[()] = read
            read = one
        values = self._convert_values(read)
        if names:
            values = values[names[0] if len(names) == 1 else list(names)]
        return values if is_array else values[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Values:
        refuse_no_copy(copy)
        return np.asarray(self[...], dtype)


def as_type(dataset: Readable, dtype: np.dtype[Any]) -> ConvertedView:
    if dtype.kind == "T":
        _string_type(dataset)
    return ConvertedView(dataset, dtype, lambda values: convert(values, dtype.base))


def as_text(dataset: Readable, encoding: str | None, errors: str) -> ConvertedView:
    own = _string_type(dataset).encoding

    def decode(values: Values) -> Values:
        texts = [value.decode(encoding or own, errors) for value in values.flat]
        return cells.objects(texts).reshape(values.shape)

    return ConvertedView(dataset, np.dtype(object), decode)


def of_fields(dataset: Readable, names: Any) -> ConvertedView:
    dtype = dataset.dtype
    if dtype.names is None:
        raise ValueError("only a compound dataset has fields")
    for name in [names] if isinstance(names, str) else names:
        if name not in dtype.names:
            raise ValueError(f"{dtype} has no field {name!r}")
    if isinstance(names, str):
        return ConvertedView(dataset, dtype[names], lambda values: values[names].copy())
    packed = np.dtype([(name, dtype[name]) for name in names])
    return ConvertedView(dataset, packed, lambda values: convert(values, packed))


def split_index(index: Any) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """Separates the field names in an index from its other items."""
    items = index if isinstance(index, tuple) else (index,)
    names = tuple([item for item in items if isinstance(item, str)])
    return names, tuple(item for item in items if not isinstance(item, str)) if names else items


def refuse_no_copy(copy: bool | None) -> None:
    if copy is False:
        raise ValueError("copy=False was asked for, but memory allocation cannot be avoided")


def _string_type(dataset: Readable) -> Any:
    if (found := h5py.check_string_dtype(dataset.dtype)) is None:
        raise TypeError(f"only strings can be read as text, and this is {dataset.dtype}")
    return found

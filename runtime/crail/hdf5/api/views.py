"""Views that read a dataset as another type, as text or by field."""

from typing import Any, Protocol

import h5py
import numpy as np

from crail.hdf5.api.values import cells
from crail.hdf5.api.values.conversion import Values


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

    def __getitem__(self, index: Any, new_dtype: np.dtype[Any] | None = None) -> Any: ...

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Values: ...

    def __dask_tokenize__(self) -> object: ...


class View:
    def __init__(self, dataset: Readable, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self._dataset = dataset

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
        return self._dataset.__getitem__(index, self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Values:
        refuse_no_copy(copy)
        return np.asarray(self[...], dtype)

    def __dask_tokenize__(self) -> object:
        settings = {name: repr(value) for name, value in vars(self).items() if name != "_dataset"}
        return self._dataset.__dask_tokenize__(), settings


class TypeView(View):
    def __init__(self, dataset: Readable, dtype: np.dtype[Any]) -> None:
        if dtype.kind == "T":
            _string_type(dataset)
        super().__init__(dataset, dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Values:
        return self._dataset.__array__(self.dtype if dtype is None else dtype, copy)


class TextView(View):
    def __init__(self, dataset: Readable, encoding: str | None, errors: str) -> None:
        own = _string_type(dataset).encoding
        super().__init__(dataset, np.dtype(object))
        self.encoding = encoding or own
        self.errors = errors

    def __getitem__(self, index: Any) -> Any:
        read = self._dataset[index]
        if isinstance(read, h5py.Empty):
            return h5py.Empty(self.dtype)
        if isinstance(read, bytes):
            return read.decode(self.encoding, self.errors)
        texts = [value.decode(self.encoding, self.errors) for value in read.flat]
        return cells.objects(texts).reshape(read.shape)


class FieldsView(View):
    """Reads some fields of records of type `dtype`. A single name gives that field's own values."""

    def __init__(self, dataset: Readable, dtype: np.dtype[Any], names: Any) -> None:
        if dtype.names is None:
            raise ValueError("only a compound dataset has fields")
        self._only = names if isinstance(names, str) else None
        names = [names] if isinstance(names, str) else list(names)
        if missing := [name for name in names if name not in dtype.names]:
            raise ValueError(f"{dtype} has no field {missing[0]!r}")
        self._record = np.dtype([(name, dtype[name]) for name in names])
        super().__init__(dataset, self._record if self._only is None else dtype[self._only])

    def __getitem__(self, index: Any) -> Any:
        read = self._dataset.__getitem__(index, self._record)
        if isinstance(read, h5py.Empty):
            return h5py.Empty(self.dtype)
        return read if self._only is None else read[self._only]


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

"""Reads a container by netCDF-4's conventions, with the names and values that h5netcdf gives."""

import contextlib
import posixpath
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from crail.h5 import (
    Dataset,
    Datatype,
    Empty,
    Group,
    check_enum_dtype,
    check_string_dtype,
    check_vlen_dtype,
)

_INTERNAL_ATTRIBUTES = {
    "CLASS",
    "DIMENSION_LIST",
    "NAME",
    "REFERENCE_LIST",
    "_NCProperties",
    "_Netcdf4Coordinates",
    "_Netcdf4Dimid",
    "_nc3_strict",
}
_ONLY_A_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_NOT_A_COORDINATE = "_nc4_non_coord_"
_COMPRESSORS = {"szip": 4, "bzip2": 307, "blosc": 32001, "zstd": 32015}


class Dimension(NamedTuple):
    """`number` is netCDF's id for it. A phony dimension, made up for a bare axis, has none."""

    name: str
    size: int
    is_unlimited: bool = False
    number: int | None = None


class NetcdfVariable(NamedTuple):
    name: str
    path: str
    dataset: Dataset
    axes: list[Dimension]
    dtype: np.dtype[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = zip(self.dataset.shape, self.axes, strict=True)
        return tuple(max(size, axis.size) if axis.is_unlimited else size for size, axis in sizes)


@dataclass
class _Numbering:
    """Counts a file's dimensions as its groups are read, so that no two phony ones share a name."""

    is_sorted: bool
    real: int = 0
    phony: int = 0

    def next_phony(self) -> str:
        self.phony += 1
        return f"phony_dim_{self.phony - 1 + (self.real if self.is_sorted else 0)}"


class NetcdfGroup:
    """A group's dimensions, types and variables. It also sees those of the groups above it."""

    def __init__(
        self, group: Group, path: str, parent: "NetcdfGroup | None", numbering: _Numbering
    ) -> None:
        self.group = group
        # Behind an external link, an object's own name is its path in the other container.
        self._path = path
        self._lineage: list[NetcdfGroup] = [*(parent._lineage if parent else ()), self]
        self._numbering = numbering
        self._children: dict[str, NetcdfGroup] = {}
        self._members = dict(group.items())
        self._datasets = {
            name: item for name, item in self._of_kind(Dataset) if item.shape is not None
        }
        self._types = dict(self._of_kind(Datatype))
        self.dimensions: list[Dimension] = []
        unnamed = Counter[int]()
        for name, dataset in self._datasets.items():
            if dataset.is_scale and dataset.ndim:
                number = np.ravel(dataset.attrs.get("_Netcdf4Dimid", numbering.real))[0]
                self.dimensions.append(_dimension(name, dataset)._replace(number=int(number)))
                numbering.real += 1
            elif not any(map(len, dataset.dims)):
                unnamed |= Counter(dataset.shape)
        named = Counter(each.size for each in self.dimensions if not each.is_unlimited)
        for size in (unnamed - named).elements():
            self.dimensions.append(Dimension(numbering.next_phony(), size))

    @classmethod
    def root(cls, file: Group, phony_dims: str) -> "NetcdfGroup":
        """Mode "access" numbers phony dimensions as their groups are opened, and "sort" all now."""
        if phony_dims not in ("access", "sort"):
            raise ValueError(f"phony_dims is 'access' or 'sort', not {phony_dims!r}")
        root = cls(file, "", None, _Numbering(phony_dims == "sort"))
        if phony_dims == "sort":
            list(root.walk())
        return root

    def child(self, name: str) -> "NetcdfGroup | None":
        if name not in self._children and isinstance(group := self._members.get(name), Group):
            self._children[name] = NetcdfGroup(group, f"{self._path}/{name}", self, self._numbering)
        return self._children.get(name)

    def walk(self, path: str = "") -> Iterator[tuple[str, "NetcdfGroup"]]:
        """Yields this group and those beneath it, but follows no link that leads back up."""
        yield path, self
        for name, group in self._of_kind(Group):
            if all(group != each.group for each in self._lineage) and (child := self.child(name)):
                yield from child.walk(posixpath.join(path, name))

    def variables(self) -> Iterator[NetcdfVariable]:
        for name, dataset in self._datasets.items():
            if not (dataset.is_scale and _ONLY_A_DIMENSION in str(dataset.attrs.get("NAME"))):
                path, axes = f"{self._path}/{name}", self._axes(name, dataset)
                yield NetcdfVariable(
                    name.removeprefix(_NOT_A_COORDINATE), path, dataset, axes, self._dtype(dataset)
                )

    def _dtype(self, dataset: Dataset) -> np.dtype[Any]:
        """In a record of a named type, an array of characters is netCDF's way to hold a string."""
        dtype = dataset.dtype
        if not dtype.names or dtype.hasobject or not self._type_name(dataset):
            return dtype
        fields = [dtype[name] for name in dtype.names]
        formats = [f"S{f.itemsize}" if f.base == "S1" and f.ndim == 1 else f for f in fields]
        offsets = [field[1] for field in dict(dtype.fields or ()).values()]
        layout: Any = {"names": dtype.names, "formats": formats, "offsets": offsets}
        joined: np.dtype[Any] = np.dtype(layout | {"itemsize": dtype.itemsize})
        return joined

    def encoding(self, dataset: Dataset) -> dict[str, Any]:
        """Returns what xarray needs to write a variable again as it is stored."""
        dtype: Any = str if check_vlen_dtype(dataset.dtype) is str else dataset.dtype
        if (labels := check_enum_dtype(dataset.dtype)) and (name := self._type_name(dataset)):
            dtype = np.dtype(dtype.str, metadata={"enum": labels, "enum_name": name})
        encoding = {
            "dtype": dtype,
            "contiguous": dataset.chunks is None,
            "chunksizes": dataset.chunks,
            "zlib": dataset.compression == "gzip",
            "shuffle": dataset.shuffle,
            "fletcher32": dataset.fletcher32,
            **{name: code in dataset.filter_ids for name, code in _COMPRESSORS.items()},
        }
        if dataset.compression == "gzip":
            encoding["complevel"] = dataset.compression_opts
        elif dataset.compression:
            encoding["compression"] = dataset.compression
            encoding["compression_opts"] = dataset.compression_opts
        return encoding

    def _of_kind(self, kind: type) -> Iterator[tuple[str, Any]]:
        return ((name, item) for name, item in self._members.items() if isinstance(item, kind))

    def _type_name(self, dataset: Dataset) -> str | None:
        """netCDF copies a named type into its variables, so the name is found by comparing."""
        visible = {name: each for above in self._lineage for name, each in above._types.items()}
        own = dataset.id.get_type()
        return next((name for name, each in visible.items() if each.id.get_type() == own), None)

    def _axes(self, name: str, dataset: Dataset) -> list[Dimension]:
        visible = [each for above in self._lineage for each in above.dimensions]
        by_name = {each.name: each for each in visible}
        found: list[Dimension | None] = [None] * dataset.ndim
        if dataset.is_scale and dataset.ndim > 1 and "_Netcdf4Coordinates" in dataset.attrs:
            # A scale cannot have scales, so netCDF lists a coordinate's dimensions by their ids.
            by_number = {each.number: each for each in visible}
            found = [by_number.get(int(n)) for n in dataset.attrs["_Netcdf4Coordinates"]]
        elif dataset.is_scale and dataset.ndim:
            found[0] = by_name[name]
        elif "DIMENSION_LIST" in dataset.attrs:
            found = [_attached(axis, by_name) for axis in dataset.dims]
        elif name in by_name and dataset.shape == (by_name[name].size,):
            found = [by_name[name]]
        for axis, size in enumerate(dataset.shape):
            found[axis] = found[axis] or self._spare(size, found)
        return [each for each in found if each]

    def _spare(self, size: int, taken: list[Dimension | None]) -> Dimension:
        """Returns the group's first dimension of this size that a variable does not have yet."""
        for each in self.dimensions:
            if each.size == size and each not in taken:
                return each
        self.dimensions.append(Dimension(self._numbering.next_phony(), size))
        return self.dimensions[-1]


def is_text(dataset: Dataset) -> bool:
    return dataset.dtype.kind == "O" and check_string_dtype(dataset.dtype) is not None


def attributes(item: Group | Dataset) -> dict[str, Any]:
    return {
        name: _attribute(name, item.attrs[name], item.attrs.get_id(name).dtype)
        for name in item.attrs
        if name not in _INTERNAL_ATTRIBUTES
    }


def _attribute(name: str, value: Any, dtype: np.dtype[Any]) -> Any:
    """Converts a value as netCDF's libraries do: text becomes str, and a list of one its item."""
    text = check_string_dtype(dtype.base)
    if isinstance(value, Empty):
        value = b"" if text and text.length == 1 else np.array([], dtype)
    elif text and (text.length or 0) > 1:
        value = [each.decode(errors="surrogateescape") for each in np.ravel(value)]
    elif text and isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, np.ndarray | list) and len(value) == 1:
        value = value[0]
    if isinstance(value, bytes) and name not in ("_FillValue", "missing_value"):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
    return value


def _attached(axis: Any, by_name: dict[str, Dimension]) -> Dimension | None:
    if not len(axis):
        return None
    scale = axis[-1]
    name = posixpath.basename(scale.name)
    return by_name.get(name) or _dimension(name, scale)


def _dimension(name: str, scale: Dataset) -> Dimension:
    """An unlimited dimension is as long as the longest variable that has it."""
    is_unlimited = (scale.maxshape or ())[:1] == (None,)
    lengths = [len(scale)]
    for reference, axis in scale.attrs.get("REFERENCE_LIST", ()) if is_unlimited else ():
        with contextlib.suppress(KeyError):
            lengths.append(scale.file[reference].shape[axis])
    return Dimension(name, max(lengths), is_unlimited)

"""The xarray engine `crail`, which opens containers that follow netCDF-4's conventions."""

import contextlib
import errno
import os
import posixpath
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray
from xarray.backends import AbstractDataStore, BackendArray, BackendEntrypoint
from xarray.backends.store import StoreBackendEntrypoint
from xarray.core import indexing

import crail
from crail.integrations.urls import is_url, require_cluster, split_url
from crail.wire.addresses import SCHEME
from crail.wire.errors import path_error

# xarray loads every engine when it starts, so what needs h5py is imported only on use.
if TYPE_CHECKING:
    from crail.client.blocking.client import Client
    from crail.h5 import Dataset, File, Group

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
_ONLY_A_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_NOT_A_COORDINATE = "_nc4_non_coord_"


class CrailBackend(BackendEntrypoint):
    """`xarray.open_dataset(path, engine="crail")` also takes `group`, `version` and `client`."""

    description = "Open netCDF-4 containers in a Crail store"
    supports_groups = True

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        if not isinstance(filename_or_obj, str) or not is_url(filename_or_obj):
            return False
        # xarray asks zarr's engine after this one, so leave it the URLs that are its own.
        return not filename_or_obj.rstrip("/").endswith(".zarr")

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        mask_and_scale: Any = True,
        decode_times: Any = True,
        concat_characters: Any = True,
        decode_coords: Any = True,
        use_cftime: Any = None,
        decode_timedelta: Any = None,
        group: str | None = None,
        version: int | str | None = None,
        client: "Client | None" = None,
    ) -> xarray.Dataset:
        return _open_group(
            _ReopeningFile(filename_or_obj, version, client),
            group or "/",
            drop_variables=drop_variables,
            mask_and_scale=mask_and_scale,
            decode_times=decode_times,
            concat_characters=concat_characters,
            decode_coords=decode_coords,
            use_cftime=use_cftime,
            decode_timedelta=decode_timedelta,
        )

    def open_groups_as_dict(
        self,
        filename_or_obj: Any,
        *,
        group: str | None = None,
        version: int | str | None = None,
        client: "Client | None" = None,
        **decoding: Any,
    ) -> dict[str, xarray.Dataset]:
        from crail.h5 import Group

        source = _ReopeningFile(filename_or_obj, version, client)
        top = source.group(group or "/")
        paths = [""]
        top.visititems(lambda path, item: paths.append(path) if isinstance(item, Group) else None)
        return {
            f"/{p}": _open_group(source, posixpath.join(top.name, p), **decoding) for p in paths
        }

    def open_datatree(self, filename_or_obj: Any, **options: Any) -> xarray.DataTree:
        groups = self.open_groups_as_dict(filename_or_obj, **options)
        tree = xarray.DataTree.from_dict(groups)
        tree.set_close(groups["/"].close)
        return tree


class _ReopeningFile:
    """One version of a container. If it is read after a close or a pickle, it opens again."""

    def __init__(self, path: Any, version: int | str | None, client: "Client | None") -> None:
        from crail.h5 import File
        from crail.hdf5.api.pinning import PinnedVersion

        url, name = split_url(os.fspath(path))
        if url and client is None:
            client = crail.connect(url)
        elif client is not None:
            require_cluster(os.fspath(path), client.url)
        self._opened: File | None = File(name, client=client, version=version)
        self._pinned = PinnedVersion.of(self._opened.id.session)
        self._reopened: File | None = None

    @property
    def file(self) -> "File":
        from crail.hdf5.api.file import file_of

        if self._opened:
            return self._opened
        self._reopened = self._reopened or file_of(self._pinned.shared_session())
        return self._reopened

    def group(self, path: str) -> "Group":
        from crail.h5 import Group

        if not isinstance(found := self.file.get(path), Group):
            name = self.file.filename
            self.close()
            raise path_error(errno.ENOENT, name, f"it has no group {path!r}")
        return found

    def close(self) -> None:
        self._reopened = None
        if self._opened:
            self._opened.close()

    def __getstate__(self) -> dict[str, Any]:
        return {"_pinned": self._pinned, "_opened": None, "_reopened": None}


class _LazyArray(BackendArray):
    """A variable's values, read on demand.

    Along an unlimited dimension a dataset may be shorter than others that share the dimension. As
    in netCDF, the rest reads as the fill value.
    """

    def __init__(self, source: _ReopeningFile, dataset: "Dataset", shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.dtype = dataset.dtype
        self._source = source
        self._path = dataset.name

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        support = indexing.IndexingSupport.OUTER_1VECTOR
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, index: tuple[Any, ...]) -> Any:
        dataset = self._source.file[self._path]
        reader = dataset.asstr("utf-8") if _is_text(dataset) else dataset
        if dataset.shape == self.shape:
            return np.asarray(reader[index or ...], self.dtype)
        wanted = [np.arange(size)[item] for item, size in zip(index, self.shape, strict=True)]
        fill = dataset.fillvalue.decode() if _is_text(dataset) else dataset.fillvalue
        values = np.full([len(axis) for axis in wanted if axis.ndim], fill, self.dtype)
        sizes = list(zip(wanted, dataset.shape, strict=True))
        if all(axis < size for axis, size in sizes if not axis.ndim):
            held = (
                item if np.ndim(item) == 0 else item[item < size]
                for item, size in zip(index, dataset.shape, strict=True)
            )
            found = reader[tuple(held)]
            values[tuple(map(slice, np.shape(found)))] = found
        return values


class _GroupStore(AbstractDataStore):
    def __init__(self, source: _ReopeningFile, path: str) -> None:
        self._source = source
        self._group = source.group(path)
        self._lengths: dict[Any, int] = {}
        self._phony: dict[tuple[int, int], str] = {}

    def get_variables(self) -> dict[str, xarray.Variable]:
        return {
            name.removeprefix(_NOT_A_COORDINATE): self._variable(dataset)
            for name, dataset in _datasets(self._group)
            if not (dataset.is_scale and _ONLY_A_DIMENSION in dataset.attrs.get("NAME", b""))
        }

    def get_attrs(self) -> dict[str, Any]:
        return _attributes(self._group)

    def get_encoding(self) -> dict[str, Any]:
        scales = _datasets(self._group)
        return {"unlimited_dims": {n for n, s in scales if s.is_scale and _is_unlimited(s)}}

    def close(self) -> None:
        self._source.close()

    def _variable(self, dataset: "Dataset") -> xarray.Variable:
        names, shape, repeats = [], [], Counter[int]()
        for scale, size in zip(self._scales(dataset), dataset.shape, strict=True):
            if scale is None:
                repeats[size] += 1
                fresh = f"phony_dim_{len(self._phony)}"
                names.append(self._phony.setdefault((size, repeats[size]), fresh))
                shape.append(size)
            else:
                names.append(posixpath.basename(scale.name))
                shape.append(max(size, self._length(scale)))
        data = indexing.LazilyIndexedArray(_LazyArray(self._source, dataset, tuple(shape)))
        return xarray.Variable(names, data, _attributes(dataset), _encoding(dataset, names))

    def _scales(self, dataset: "Dataset") -> list["Dataset | None"]:
        if not dataset.is_scale:
            return [dimension[-1] if len(dimension) else None for dimension in dataset.dims]
        if dataset.ndim < 2 or "_Netcdf4Coordinates" not in dataset.attrs:
            return [dataset, *[None] * dataset.ndim][: dataset.ndim]
        # A scale cannot have scales, so netCDF lists a coordinate's dimensions by their ids. Those
        # are defined in this group or in one above it.
        numbered: dict[int, Dataset] = {}
        path = self._group.name
        for _ in range(path.count("/") + 1):
            for _, scale in _datasets(self._source.file[path]):
                if scale.is_scale and "_Netcdf4Dimid" in scale.attrs:
                    numbered.setdefault(scale.attrs["_Netcdf4Dimid"].item(), scale)
            path = posixpath.dirname(path)
        return [numbered.get(int(number)) for number in dataset.attrs["_Netcdf4Coordinates"]]

    def _length(self, scale: "Dataset") -> int:
        """An unlimited dimension is as long as the longest variable that has it."""
        if not _is_unlimited(scale):
            return 0
        if scale not in self._lengths:
            lengths = [len(scale)]
            for reference, axis in scale.attrs.get("REFERENCE_LIST", ()):
                with contextlib.suppress(KeyError):
                    lengths.append(self._group[reference].shape[axis])
            self._lengths[scale] = max(lengths)
        return self._lengths[scale]


def _open_group(source: _ReopeningFile, group: str, **decoding: Any) -> xarray.Dataset:
    try:
        return StoreBackendEntrypoint().open_dataset(_GroupStore(source, group), **decoding)
    except BaseException:
        source.close()
        raise


def _datasets(group: "Group") -> list[tuple[str, Any]]:
    return [
        (name, item) for name, item in group.items() if getattr(item, "shape", None) is not None
    ]


def _is_text(dataset: "Dataset") -> bool:
    from crail.h5 import check_string_dtype

    return dataset.dtype.kind == "O" and check_string_dtype(dataset.dtype) is not None


def _is_unlimited(scale: "Dataset") -> bool:
    return (scale.maxshape or ())[:1] == (None,)


def _attributes(item: "Group | Dataset") -> dict[str, Any]:
    return {
        name: _attribute(name, item.attrs[name])
        for name in item.attrs
        if name not in _INTERNAL_ATTRIBUTES
    }


def _attribute(name: str, value: Any) -> Any:
    """Converts a value as netCDF's libraries do: text becomes str, and a list of one its item."""
    if getattr(value, "shape", ()) is None:
        return "" if value.dtype.kind == "S" else np.array([], value.dtype)
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "SO":
            value = [_attribute(name, item) for item in value.flat]
        return value[0] if len(value) == 1 else value
    if isinstance(value, bytes) and name not in ("_FillValue", "missing_value"):
        return value.decode(errors="surrogateescape")
    return value


def _encoding(dataset: "Dataset", dimensions: list[str]) -> dict[str, Any]:
    encoding = {
        "dtype": str if _is_text(dataset) else dataset.dtype,
        "contiguous": dataset.chunks is None,
        "chunksizes": dataset.chunks,
        "zlib": dataset.compression == "gzip",
        "complevel": dataset.compression_opts if dataset.compression == "gzip" else 0,
        "shuffle": dataset.shuffle,
        "fletcher32": dataset.fletcher32,
        "original_shape": dataset.shape,
        "source": f"{SCHEME}{dataset.file.filename}",
    }
    if dataset.chunks:
        encoding["preferred_chunks"] = dict(zip(dimensions, dataset.chunks, strict=True))
    return encoding

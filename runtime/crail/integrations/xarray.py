"""The xarray engine `crail`, which opens containers that follow netCDF-4's conventions."""

import errno
import functools
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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
    from crail.h5 import Dataset, File
    from crail.integrations.netcdf import NetcdfGroup, NetcdfVariable


class CrailBackend(BackendEntrypoint):
    """`xarray.open_dataset(path, engine="crail")` opens a container lazily, at one version."""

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
        phony_dims: str | None = None,
    ) -> xarray.Dataset:
        source = _ReopeningFile(filename_or_obj, version, client)
        with source.opening(group, phony_dims) as top:
            return StoreBackendEntrypoint().open_dataset(
                _GroupStore(source, top),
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
        phony_dims: str | None = None,
        **decoding: Any,
    ) -> dict[str, xarray.Dataset]:
        source = _ReopeningFile(filename_or_obj, version, client)
        decode = StoreBackendEntrypoint().open_dataset
        with source.opening(group, phony_dims) as top:
            return {
                (path or ".") if group else f"/{path}": decode(
                    _GroupStore(source, each), **decoding
                )
                for path, each in top.walk()
            }

    def open_datatree(self, filename_or_obj: Any, **options: Any) -> xarray.DataTree:
        groups = self.open_groups_as_dict(filename_or_obj, **options)
        close = next(iter(groups.values())).close
        try:
            tree = xarray.DataTree.from_dict(groups)
        except BaseException:
            close()
            raise
        tree.set_close(close)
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
        pinned = PinnedVersion.of(self._opened.id.session)
        # Unless a variable leads out of the container, all who open this version share a session.
        self._pinned = pinned._replace(sharing=f"{pinned.path} {pinned.container} {pinned.version}")
        self._reopened: File | None = None

    @property
    def file(self) -> "File":
        from crail.hdf5.api.file import file_of

        if self._opened:
            return self._opened
        self._reopened = self._reopened or file_of(self._pinned.shared_session())
        return self._reopened

    @contextmanager
    def opening(self, path: str | None, phony_dims: str | None) -> Iterator["NetcdfGroup"]:
        """Yields the group at `path`, and closes the file if anything goes wrong."""
        from crail.integrations.netcdf import NetcdfGroup

        try:
            _name_tasks_by_version()
            group = NetcdfGroup.root(self.file, phony_dims or "access")
            for name in (path or "").split("/"):
                if (child := group if name in ("", ".") else group.child(name)) is None:
                    raise path_error(errno.ENOENT, self.file.filename, f"it has no group {path!r}")
                group = child
            yield group
        except BaseException:
            self.close()
            raise

    def token(self, dataset: "Dataset") -> object:
        """Returns something that is equal for two variables only if their values are."""
        session = dataset.id.session
        # The version of this container does not fix what lies in others.
        if dataset.is_virtual or session is not self.file.id.session:
            self._pinned = self._pinned._replace(sharing=secrets.token_hex(16))
            return self._pinned.sharing
        return session.container, tuple(session.version), dataset.id.oid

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

    def __init__(self, source: _ReopeningFile, variable: "NetcdfVariable") -> None:
        from crail.integrations.netcdf import is_text

        self.shape = variable.shape
        self.dtype = variable.dtype
        self.token = source.token(variable.dataset)
        self._source = source
        self._path = variable.path
        self._is_text = is_text(variable.dataset)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        support = indexing.IndexingSupport.OUTER_1VECTOR
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, index: tuple[Any, ...]) -> Any:
        values = self._read_stored(index)
        return (
            values.view(self.dtype) if self.dtype.names and values.dtype != self.dtype else values
        )

    def _read_stored(self, index: tuple[Any, ...]) -> Any:
        dataset = self._source.file[self._path]
        reader = dataset.asstr("utf-8") if self._is_text else dataset
        if dataset.shape == self.shape:
            found = reader[index or ...]
            is_one = index and all(isinstance(item, int | np.integer) for item in index)
            return _one_element(found, dataset.dtype) if is_one else found
        # A virtual dataset, or one in another container, may also have grown since it was opened.
        index = tuple(
            slice(*item.indices(size)) if isinstance(item, slice) else item
            for item, size in zip(index, self.shape, strict=True)
        )
        wanted = [np.arange(size)[item] for item, size in zip(index, self.shape, strict=True)]
        fill = dataset.fillvalue.decode() if self._is_text else dataset.fillvalue
        values = np.empty([len(axis) for axis in wanted if axis.ndim], dataset.dtype)
        values[...] = _one_element(fill, dataset.dtype)
        sizes = list(zip(wanted, dataset.shape, strict=True))
        if all(axis < size for axis, size in sizes if not axis.ndim):
            held = (
                item if np.ndim(item) == 0 else item[item < size]
                for item, size in zip(index, dataset.shape, strict=True)
            )
            found = reader[tuple(held)]
            values[tuple(map(slice, np.shape(found)[: values.ndim]))] = found
        return values


class _GroupStore(AbstractDataStore):
    def __init__(self, source: _ReopeningFile, group: "NetcdfGroup") -> None:
        self._source = source
        self._group = group

    def get_variables(self) -> dict[str, xarray.Variable]:
        from crail.integrations.netcdf import attributes

        variables, source = {}, f"{SCHEME}{self._source.file.filename}"
        for each in self._group.variables():
            dataset, names = each.dataset, [axis.name for axis in each.axes]
            encoding = self._group.encoding(dataset)
            encoding |= {"original_shape": each.shape, "source": source}
            if dataset.chunks:
                encoding["preferred_chunks"] = dict(zip(names, dataset.chunks, strict=True))
            data = indexing.LazilyIndexedArray(_LazyArray(self._source, each))
            variables[each.name] = xarray.Variable(names, data, attributes(dataset), encoding)
        return variables

    def get_attrs(self) -> dict[str, Any]:
        from crail.integrations.netcdf import attributes

        return attributes(self._group.group)

    def get_encoding(self) -> dict[str, Any]:
        return {"unlimited_dims": {d.name for d in self._group.dimensions if d.is_unlimited}}

    def close(self) -> None:
        self._source.close()


def _one_element(value: Any, dtype: np.dtype[Any]) -> Any:
    """`np.asarray` would give an element that is itself a sequence an axis of its own."""
    one = np.empty((), dtype)
    one[()] = value
    return one


@functools.cache
def _name_tasks_by_version() -> None:
    """Adds the version to the names that xarray gives to the Dask tasks of our variables.

    xarray makes those names from the arguments of `open_dataset` and a local file's time, and gives
    an engine no say. Two versions would get the same names, and Dask would take one for the other.
    So we wrap the function that names them. A subclass of `Variable` could do it too, but it would
    reach the user, and Python turns a comparison with a subclass around, and with it the axes.
    """
    api: Any = xarray.backends.api
    if (original := getattr(api, "_chunk_ds", None)) is None:
        cause = f"with xarray {xarray.__version__}, Dask would mix up a container's versions"
        raise NotImplementedError(f"{cause}; install an earlier xarray, or a later crail-operator")

    @functools.wraps(original)
    def chunk_by_version(backend_ds: xarray.Dataset, *arguments: Any, **tokens: Any) -> Any:
        if ours := list(filter(None, map(_token_of, backend_ds.variables.values()))):
            tokens["crail_versions"] = ours
        return original(backend_ds, *arguments, **tokens)

    api._chunk_ds = chunk_by_version


def _token_of(variable: xarray.Variable) -> object:
    array: Any = variable._data
    # xarray wraps a lazy array once for each step of decoding.
    while isinstance(array, indexing.ExplicitlyIndexed) and hasattr(array, "array"):
        array = array.array
    return array.token if isinstance(array, _LazyArray) else None

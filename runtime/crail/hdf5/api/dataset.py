"""Datasets, with the API of h5py.Dataset."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5z
from numpy.typing import NDArray

from crail.hdf5.api import dimensions, views
from crail.hdf5.api.arrays.spec import ArraySpec
from crail.hdf5.api.handles import ObjectID
from crail.hdf5.api.lowlevel import DatasetID
from crail.hdf5.api.objects import Object, short_name
from crail.hdf5.api.values import layouts, references
from crail.hdf5.api.values.arguments import for_assignment
from crail.hdf5.api.values.cells import Cells
from crail.hdf5.api.values.codecs import Codec
from crail.hdf5.api.values.conversion import convert, lacks_fields
from crail.hdf5.api.virtual_layouts import VDSmap, sources_of
from crail.hdf5.iod import operations as ops
from crail.hdf5.iod.regions import Shape
from crail.hdf5.iod.selections import Hyperslab, Selection, broadcast, select

_COMPRESSORS = {h5z.FILTER_DEFLATE: "gzip", h5z.FILTER_LZF: "lzf", h5z.FILTER_SZIP: "szip"}
_OTHER_FILTERS = {h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32, h5z.FILTER_SCALEOFFSET}


class Dataset(Object):
    _kind = "dataset"
    _id_class = DatasetID
    external = None

    def __init__(self, bind: ObjectID, _path: bytes | None = None) -> None:
        super().__init__(bind, _path)
        self._array = ArraySpec(bind.oid, bind.properties)
        self._layout = self._array.layout
        self._codec = self._array.codec
        self._virtual = self.id.virtual
        self._settings = {filter.code: filter.settings for filter in self._layout.filters}

    @property
    def shape(self) -> Any:
        return self.id.shape

    @shape.setter
    def shape(self, shape: Shape) -> None:
        self.resize(shape)

    @property
    def ndim(self) -> int:
        return len(self._layout.tile)

    @property
    def size(self) -> Any:
        return None if self.shape is None else math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return int(self.size or 0) * self.dtype.itemsize

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._codec.dtype

    @property
    def maxshape(self) -> tuple[int | None, ...] | None:
        return self._layout.maxshape

    @property
    def chunks(self) -> Shape | None:
        return self._layout.chunks

    @property
    def is_virtual(self) -> bool:
        return self._virtual is not None

    @property
    def fillvalue(self) -> Any:
        return self._codec.decode(self._array.fill(unwritten=False).reshape(1).copy())[0]

    @property
    def compression(self) -> str | None:
        named = (name for code, name in _COMPRESSORS.items() if code in self._settings)
        return next(named, "unknown" if self._settings.keys() - _OTHER_FILTERS else None)

    @property
    def compression_opts(self) -> Any:
        if self.compression == "gzip":
            return self._settings[h5z.FILTER_DEFLATE][0]
        if self.compression == "szip":
            mask, pixels, *_ = self._settings[h5z.FILTER_SZIP]
            return "ec" if mask & h5z.SZIP_EC_OPTION_MASK else "nn", pixels
        return None

    @property
    def shuffle(self) -> bool:
        return h5z.FILTER_SHUFFLE in self._settings

    @property
    def fletcher32(self) -> bool:
        return h5z.FILTER_FLETCHER32 in self._settings

    @property
    def scaleoffset(self) -> int | None:
        return self._settings.get(h5z.FILTER_SCALEOFFSET, (None, None))[1]

    @property
    def filter_ids(self) -> tuple[int, ...]:
        return tuple(filter.code for filter in self._layout.filters)

    @property
    def filter_names(self) -> tuple[str, ...]:
        return tuple(f.name.decode(errors="surrogateescape") for f in self._layout.filters)

    @property
    def _filters(self) -> Any:
        """Private in h5py too, but the usual way to see a plugin's settings."""
        return h5py.filters.get_filters(layouts.to_plist(self.id.properties))

    @property
    def dims(self) -> dimensions.Dimensions:
        return dimensions.Dimensions(self, self.ndim)

    @property
    def is_scale(self) -> bool:
        return dimensions.is_scale(self)

    def make_scale(self, name: str | bytes = "") -> None:
        self._session.apply_all(dimensions.making_scale(self, name))

    @property
    def regionref(self) -> "RegionProxy":
        return RegionProxy(self)

    def astype(self, dtype: Any) -> Any:
        return self if np.dtype(dtype) == self.dtype else views.TypeView(self, np.dtype(dtype))

    def asstr(self, encoding: str | None = None, errors: str = "strict") -> views.View:
        return views.TextView(self, encoding, errors)

    def fields(self, names: Any) -> views.View:
        return views.FieldsView(self, self.dtype, names)

    def resize(self, size: Any, axis: int | None = None) -> None:
        with self._session.lock:
            if self.chunks is None:
                raise TypeError("only chunked datasets can be resized")
            if axis is not None:
                if not 0 <= axis < self.ndim:
                    raise ValueError(f"there is no axis {axis} in {self.ndim} dimensions")
                size = (*self.shape[:axis], size, *self.shape[axis + 1 :])
            shape = tuple(map(operator.index, size))
            if shape != self._session.writable_workspace().pending.shape(self._oid):
                self._session.apply(ops.Resize(self._oid, shape))

    def __getitem__(self, index: Any, new_dtype: np.dtype[Any] | None = None) -> Any:
        names, index = views.split_index(index)
        if names:
            dtype = self.dtype if new_dtype is None else new_dtype
            return views.FieldsView(self, dtype, names[0] if len(names) == 1 else names)[index]
        with self._session.lock:
            virtual = self._virtual
            shape = virtual.shape() if virtual else self._session.workspace.pending.shape(self._oid)
            if not shape and any(item is not ... for item in index) and not _is_region(index):
                raise ValueError("a scalar or empty dataset takes only () or ... as its index")
            if shape is None:
                return h5py.Empty(self.dtype)
            selection = self._select(index, shape)
            codec = virtual.codec_for(new_dtype) if virtual else self._codec
            stored = self._read_cells(selection, codec=codec)
        values = codec.decode(stored.reshape(selection.shape), new_dtype)
        return values if values.ndim or (index and not shape) else values[()]

    def __setitem__(self, index: Any, value: Any) -> None:
        names, index = views.split_index(index)
        self._write(index, for_assignment(value, self.dtype, names))

    def read_direct(self, dest: NDArray[Any], source_sel: Any = None, dest_sel: Any = None) -> None:
        _check_direct(self, dest)
        index = ... if source_sel is None else source_sel
        dest_selection = select(
            dest.shape, () if dest_sel is None else views.split_index(dest_sel)[1]
        )
        at = dest_selection.relative_to((0,) * dest.ndim)
        names, items = views.split_index(index)
        if names or self.dtype.shape:
            values = np.asarray(self[index] if names else self.__getitem__(index, dest.dtype))
            dest[at] = broadcast(convert(values, dest.dtype), dest_selection)
        elif not self._read_in_place(items, dest, dest_selection):
            codec = self._virtual.codec_for(dest.dtype) if self._virtual else self._codec
            with self._session.lock:
                selection = self._select(items)
                stored = self._read_cells(selection, codec=codec).reshape(selection.shape)
            onto = dest[at] if lacks_fields(self.dtype, dest.dtype) else None
            dest[at] = codec.decode(broadcast(stored, dest_selection), dest.dtype, onto)

    def write_direct(
        self, source: NDArray[Any], source_sel: Any = None, dest_sel: Any = None
    ) -> None:
        _check_direct(self, source)
        selection = select(
            source.shape, () if source_sel is None else views.split_index(source_sel)[1]
        )
        values = source[selection.relative_to((0,) * source.ndim)].reshape(selection.shape)
        names, index = views.split_index(... if dest_sel is None else dest_sel)
        self._write(index, for_assignment(values, self.dtype, names) if names else values)

    def iter_chunks(self, sel: Any = None) -> Iterator[tuple[slice, ...]]:
        if self.chunks is None:
            raise TypeError("the dataset has no chunks")
        index = views.split_index(() if sel is None else sel)[1]
        if sel is not None and len(index) != self.ndim:
            raise ValueError(f"the selection must have {self.ndim} dimensions")
        selection = select(self.shape, index)
        if 0 in selection.counts:
            raise ValueError("the selection is empty")
        boxes = (part.bounds() for _, part in Hyperslab.of(selection.bounds()).by_tile(self.chunks))
        return (tuple(map(slice, box.start, box.stop, (1,) * self.ndim)) for box in boxes)

    def len(self) -> int:
        if not (shape := self.shape):
            raise TypeError("a scalar or empty dataset has no length")
        return int(shape[0])

    __len__ = len

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(self.len()))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        views.refuse_no_copy(copy)
        if self.shape is None:
            raise TypeError("an empty dataset holds no array")
        return np.asarray(self.__getitem__(..., None if dtype is None else np.dtype(dtype)))

    def refresh(self) -> None:
        self._session.refresh()

    def flush(self) -> None:
        self._session.flush()

    def virtual_sources(self) -> list[VDSmap]:
        return sources_of(self._layout.virtual)

    def __repr__(self) -> str:
        if not self:
            return "<Closed HDF5 dataset>"
        return f'<HDF5 dataset {short_name(self)}: shape {self.shape}, type "{self.dtype.str}">'

    def _select(self, index: tuple[Any, ...], shape: Shape | None = None) -> Selection:
        shape = self.shape if shape is None else shape
        if shape is None:
            raise TypeError("an empty dataset has no elements")
        if not _is_region(index):
            return select(shape, index)
        oid, area = references.target_of(index[0])
        if oid != self._oid or area is None:
            raise ValueError("the region reference is to another dataset")
        return area.selection(shape)

    def _read_in_place(
        self, index: tuple[Any, ...], dest: NDArray[Any], dest_selection: Selection
    ) -> bool:
        """Reads straight into `dest`, unless the values need converting or broadcasting."""
        sliced = isinstance(dest_selection, Hyperslab) and all(
            isinstance(axis, range) for axis in dest_selection.axes
        )
        if not sliced or dest.dtype != self.dtype or not self._codec.is_native:
            return False
        with self._session.lock:
            selection = self._select(index)
            if selection.shape != dest_selection.shape:
                return False
            # This only adds or removes axes of length 1, so it gives a view and not a copy.
            target = dest[dest_selection.relative_to((0,) * dest.ndim)].reshape(selection.counts)
            self._read_cells(selection, target.view(self._codec.cell))
        return True

    def _read_cells(
        self, selection: Selection, into: Cells | None = None, codec: Codec | None = None
    ) -> Cells:
        """Only a virtual dataset takes another `codec` than its own."""
        if self._virtual:
            return self._virtual.read(selection, codec or self._codec, into)
        return self._session.workspace.read(self._array, selection, into)

    def _write(self, index: tuple[Any, ...], values: NDArray[Any]) -> None:
        codec = self._virtual.codec_for_writing(values.dtype) if self._virtual else self._codec
        with self._session.lock:
            selection = self._select(index)
            if lacks_fields(values.dtype, codec.dtype):
                # Each record keeps its own other fields, so broadcast before converting.
                shape = codec.shape_of(values)
                rows = values.reshape(math.prod(shape), *values.shape[len(shape) :])
                picks = broadcast(np.arange(len(rows)).reshape(shape), selection)
                stored = codec.encode(rows[picks, ...], self._read_cells(selection, codec=codec))
            else:
                stored = broadcast(codec.encode(values), selection)
            if self._virtual:
                self._virtual.write(selection, codec, stored)
            else:
                session = self._session
                session.change(lambda: session.workspace.write(self._array, selection, stored))


class RegionProxy:
    """`dataset.regionref[index]` is a reference to those elements."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> references.Reference:
        selection = self._dataset._select(index if isinstance(index, tuple) else (index,))
        cell = references.make_cell(self._dataset._oid, references.StoredSelection.of(selection))
        return references.from_cell(cell, region=True)

    def shape(self, reference: references.Reference) -> Any:
        """The shape of the dataset that the reference is to."""
        return self._dataset.file[reference].shape

    def selection(self, reference: references.Reference) -> Shape:
        """The shape of what the reference selects."""
        target: Dataset = self._dataset.file[reference]
        return target._select((reference,)).shape


def _is_region(index: tuple[Any, ...]) -> bool:
    return len(index) == 1 and isinstance(index[0], h5py.RegionReference)


def _check_direct(dataset: Dataset, array: NDArray[Any]) -> None:
    if dataset.shape is None:
        raise TypeError("an empty dataset has no elements")
    if not array.flags.c_contiguous:
        raise TypeError("the array must be C-contiguous")

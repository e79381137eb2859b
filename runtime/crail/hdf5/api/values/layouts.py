"""Converts creation properties between their stored form and libhdf5's property lists."""

import ctypes
import math
import secrets
from typing import Any

import h5py
from h5py import h5d, h5p, h5s

from crail.hdf5.api.values import libhdf5, mappings
from crail.hdf5.iod import types
from crail.hdf5.iod.records import Filter, Layout, MaxShape, Properties
from crail.hdf5.iod.regions import Shape, choose_tile

# When tiles are sized, an element of variable length is assumed to have this many bytes.
_VARIABLE_BYTES = 256


def plain(shape: Shape | None, kind: types.Type) -> Layout:
    return Layout(shape, _tile(shape, shape, None, kind))


def from_options(
    shape: Shape | None, kind: types.Type, tid: Any, options: dict[str, Any]
) -> Layout:
    """Has h5py create an empty dataset in memory, so that its defaults and errors apply here."""
    with h5py.File(secrets.token_hex(8), "w", driver="core", backing_store=False) as scratch:
        made = scratch.create_dataset(None, shape, tid, **options).id
        return from_plist(made.get_create_plist(), made.get_space(), kind)


def from_plist(plist: Any, space: Any, kind: types.Type) -> Layout:
    """Returns a dataset's layout, without its fill value."""
    if plist.get_external_count():
        raise NotImplementedError("datasets whose values lie in external files are not supported")
    chunks = plist.get_chunk() if plist.get_layout() == h5d.CHUNKED else None
    maxshape = maxshape_of(space)
    return Layout(
        maxshape,
        _tile(space.shape, maxshape, chunks, kind),
        chunks,
        tuple(Filter(*plist.get_filter(i)) for i in range(plist.get_nfilters())),
        fill_undefined=plist.fill_value_defined() == h5d.FILL_VALUE_UNDEFINED,
        fill_time=plist.get_fill_time(),
        alloc_time=plist.get_alloc_time(),
        compact=plist.get_layout() == h5d.COMPACT,
        virtual=mappings.from_plist(plist) if plist.get_layout() == h5d.VIRTUAL else b"",
    )


def to_plist(properties: Properties) -> Any:
    """Returns an object's creation property list, without a dataset's fill value."""
    if properties.kind == "group":
        plist = h5p.create(h5p.GROUP_CREATE)
        plist.set_link_creation_order(properties.link_order)
    elif (layout := properties.layout) is None:
        plist = h5py.h5t.STD_I8LE.copy().get_create_plist()
    else:
        plist = h5p.create(h5p.DATASET_CREATE)
        if layout.chunks:
            plist.set_chunk(layout.chunks)
        elif layout.compact:
            plist.set_layout(h5d.COMPACT)
        elif layout.virtual:
            mappings.add_to_plist(plist, layout.virtual)
        for code, flags, settings, _ in layout.filters:
            plist.set_filter(code, flags, settings)
        plist.set_fill_time(layout.fill_time)
        plist.set_alloc_time(layout.alloc_time)
    libhdf5.call("H5Pset_attr_creation_order", plist, properties.attribute_order)
    libhdf5.call("H5Pset_obj_track_times", plist, ctypes.c_bool(properties.track_times))
    return plist


def common_properties(plist: Any) -> dict[str, Any]:
    """Reads the properties that every kind of object has, keyed by the fields of `Properties`."""
    order, times = ctypes.c_uint(), ctypes.c_bool()
    libhdf5.call("H5Pget_attr_creation_order", plist, ctypes.byref(order))
    libhdf5.call("H5Pget_obj_track_times", plist, ctypes.byref(times))
    return {"attribute_order": order.value, "track_times": times.value}


def maxshape_of(space: Any) -> MaxShape | None:
    sizes = space.get_simple_extent_dims(True)
    return None if sizes is None else tuple(None if n == h5s.UNLIMITED else n for n in sizes)


def to_space(shape: Shape | None, maxshape: MaxShape | None) -> Any:
    if shape is None:
        return h5s.create(h5s.NULL)
    limits = (h5s.UNLIMITED if size is None else size for size in maxshape or shape)
    return h5s.create_simple(shape, tuple(limits))


def block_of(layout: Layout) -> Shape:
    """Returns the larger of tile and chunk. Copying by this unit handles each of them once."""
    return max(layout.tile, layout.chunks or layout.tile, key=math.prod)


def _tile(
    shape: Shape | None, maxshape: MaxShape | None, chunks: Shape | None, kind: types.Type
) -> Shape:
    size = max(types.size_of(kind), _VARIABLE_BYTES if types.is_variable(kind) else 1)
    return choose_tile(shape or (), maxshape or (), chunks, size)

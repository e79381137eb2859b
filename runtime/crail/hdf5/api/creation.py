"""Turns the arguments of `create_dataset` into a dataset's properties and first values."""

import math
import operator
import warnings
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d
from h5py.h5py_warnings import H5pyDeprecationWarning

from crail.hdf5.api.handles import type_for
from crail.hdf5.api.session import ContainerSession
from crail.hdf5.api.values import cells, layouts, typeids
from crail.hdf5.api.values.arguments import for_fill, for_new_object
from crail.hdf5.api.values.cells import Cells
from crail.hdf5.api.values.codecs import Codec
from crail.hdf5.api.values.conversion import Values, lacks_fields
from crail.hdf5.iod.records import Layout, Properties, Tracking
from crail.hdf5.iod.regions import Shape
from crail.hdf5.iod.types import RANK

_IGNORED_OPTIONS = (
    "dapl",
    "efile_prefix",
    "virtual_prefix",
    "rdcc_nbytes",
    "rdcc_nslots",
    "rdcc_w0",
)
_INHERITED = (
    "shape",
    "dtype",
    "chunks",
    "compression",
    "compression_opts",
    "scaleoffset",
    "shuffle",
    "fletcher32",
    "fillvalue",
)


class DatasetPlan(NamedTuple):
    properties: Properties
    shape: Shape | None
    values: Cells | None


def plan(
    session: ContainerSession, shape: Any, dtype: Any, data: Any, options: dict[str, Any]
) -> DatasetPlan:
    """Checks all the arguments before anything is created, so a bad one leaves nothing behind."""
    options = {k: v for k, v in options.items() if v is not None and k not in _IGNORED_OPTIONS}
    shape = as_shape(shape)
    if isinstance(data, h5py.Empty):
        shape, dtype, data = None, data.dtype if dtype is None else dtype, None
    if dtype is None and data is None:
        if shape is None:
            raise TypeError("a dataset needs its data, shape or dtype")
        warnings.warn("pass a dtype; until then it is 'f4'", H5pyDeprecationWarning, stacklevel=3)
        dtype = "f4"
    if dtype is None:
        data = for_new_object(data, None)
    codec, committed = type_for(data.dtype if dtype is None else dtype, session)
    if data is not None:
        data = for_new_object(data, codec.dtype)
        given = codec.shape_of(data)
        shape = given if shape is None else shape
        if math.prod(shape) != math.prod(given):
            raise ValueError(f"shape {shape} does not suit data of shape {given}")

    order = tracking(_flag(options, "track_order"))
    times = bool(_flag(options, "track_times"))
    fill = _fill_cell(codec, options.pop("fillvalue")) if "fillvalue" in options else None
    if fill and "scaleoffset" in options and not codec.cell.hasobject:
        # This filter keeps the fill value among its settings.
        options["fillvalue"] = codec.decode(cells.from_list([fill], codec.cell))[0]
    if options:
        layout = layouts.from_options(shape, codec.kind, typeids.build(codec.kind), options)
    else:
        layout = layouts.plain(shape, codec.kind)
    if fill is not None:
        layout = layout._replace(fill=fill)
    values = None if data is None else _first_cells(codec, layout, data).reshape(shape)
    properties = Properties("dataset", 0, order, times, codec.description, committed, layout)
    return DatasetPlan(properties, shape, values)


def options_of(other: Any) -> dict[str, Any]:
    """Returns the arguments that create a dataset like `other`, which may be one of h5py's."""
    options = {name: getattr(other, name) for name in _INHERITED}
    if other.maxshape != other.shape:
        options["maxshape"] = other.maxshape
    common = layouts.common_properties(other.id.get_create_plist())
    options["track_times"] = common["track_times"]
    options["track_order"] = bool(common["attribute_order"])
    return options


def as_shape(shape: Any) -> Shape | None:
    if shape is None:
        return None
    sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    if len(sizes) > RANK or not all(0 <= size < 1 << 63 for size in sizes):
        raise ValueError(f"{sizes} is no shape: one has up to {RANK} sizes, none negative")
    return sizes


def tracking(track_order: bool | None) -> Tracking:
    return 3 if (h5py.get_config().track_order if track_order is None else track_order) else 0


def _flag(options: dict[str, Any], name: str) -> bool | None:
    value: bool | None = options.pop(name, None)
    if value not in (None, True, False):
        raise TypeError(f"{name} is True or False, not {value!r}")
    return value


def _first_cells(codec: Codec, layout: Layout, data: Values) -> Cells:
    """As in libhdf5, fields that the data lacks get the fill value in chunks, and else zero."""
    is_filled = layout.chunks and layout.fill_time != h5d.FILL_TIME_NEVER
    if not (is_filled and lacks_fields(data.dtype, codec.dtype)):
        return codec.encode(data)
    fill = cells.from_list([layout.fill or b""], codec.cell).reshape(())
    return codec.encode(data, np.broadcast_to(fill, codec.shape_of(data)))


def _fill_cell(codec: Codec, fill: Any) -> bytes:
    stored = codec.encode(for_fill(fill, codec.dtype))
    if stored.size != 1:
        raise ValueError(f"a fill value is one element, not {stored.size}")
    cell: bytes = stored.item()
    return cell

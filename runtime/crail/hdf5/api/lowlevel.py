"""The `id` of a dataset, a group or an attribute: what scripts use of h5py's low-level API."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from h5py import h5a, h5d, h5l, h5p, h5t

from crail.hdf5.api.arrays import chunks
from crail.hdf5.api.arrays.spec import ArraySpec
from crail.hdf5.api.handles import ObjectID, Unsupported, open_object, type_object
from crail.hdf5.api.traversal import ObjectLocation, find_link
from crail.hdf5.api.values import cells, codecs, layouts, libhdf5
from crail.hdf5.iod.records import Attribute, LinkRecord
from crail.hdf5.iod.regions import Shape
from crail.hdf5.iod.view import quoted

# A chunk has no address in a file. None would say that it does not exist, and a seek to this fails.
_NO_ADDRESS = -1
_LINK_TYPES = {"hard": h5l.TYPE_HARD, "soft": h5l.TYPE_SOFT, "external": h5l.TYPE_EXTERNAL}


class DatasetID(ObjectID):
    """Sizes and chunks are those that the dataset would have in an HDF5 file."""

    __slots__ = ()

    @property
    def rank(self) -> int:
        return len(self._array.layout.tile)

    def get_create_plist(self) -> Any:
        plist, array = super().get_create_plist(), self._array
        if array.layout.fill is not None and not array.codec.cell.hasobject:
            libhdf5.call("H5Pset_fill_value", plist, self.get_type(), array.layout.fill)
        return plist

    def get_access_plist(self) -> Any:
        plist = h5p.create(h5p.DATASET_ACCESS)
        if self.virtual_prefix:
            plist.set_virtual_prefix(self.virtual_prefix)
        return plist

    def get_offset(self) -> None:
        """None, as in h5py for any dataset whose values do not lie in one piece in a file."""

    def get_storage_size(self) -> int:
        with self.session.lock:
            return chunks.storage_size(self.session.workspace, self._array)

    def get_space_status(self) -> Any:
        with self.session.lock:
            if self._array.layout.chunks:
                count, capacity = self.get_num_chunks(), self._grid.capacity
            else:
                count, capacity = min(self.get_storage_size(), 1), 1
        if not count:
            return h5d.SPACE_STATUS_NOT_ALLOCATED
        return h5d.SPACE_STATUS_PART_ALLOCATED if count < capacity else h5d.SPACE_STATUS_ALLOCATED

    def get_num_chunks(self, space: Any = None) -> int:
        """As in libhdf5, `space` has no effect."""
        with self.session.lock:
            return len(self._grid.written())

    def get_chunk_info(self, index: int, space: Any = None) -> Any:
        with self.session.lock:
            offsets = self._grid.written()
            if not 0 <= operator.index(index) < len(offsets):
                raise ValueError(f"there is no chunk {index} among {len(offsets)}")
            return self._info(offsets[index])

    def get_chunk_info_by_coord(self, chunk_offset: Sequence[int]) -> Any:
        with self.session.lock:
            grid = self._grid
            point = grid.offset_of(chunk_offset)
            if not grid.exists(offset := grid.containing(point)):
                return h5d.StoreInfo(None, 0, None, 0)
            return self._info(offset)._replace(chunk_offset=point)

    def chunk_iter(self, func: Callable[[Any], Any], dxpl: Any = None) -> Any:
        with self.session.lock:
            offsets = self._grid.written()
        for offset in offsets:
            with self.session.lock:
                info = self._info(offset)
            if (result := func(info)) is not None:
                return result
        return None

    def read_direct_chunk(
        self, offsets: Sequence[int], dxpl: Any = None, out: Any = None
    ) -> tuple[int, bytes | memoryview]:
        with self.session.lock:
            grid = self._grid
            mask, data = grid.read(grid.offset_of(offsets))
        if out is None:
            return mask, data
        room = memoryview(out)
        if room.readonly:
            raise BufferError("`out` is read-only")
        if (room.ndim, room.itemsize, room.contiguous) != (1, 1, True) or len(room) < len(data):
            raise ValueError(f"`out` must be one contiguous row of at least {len(data)} bytes")
        filled = room.cast("B")[: len(data)]
        filled[:] = data
        return mask, filled

    def write_direct_chunk(
        self, offsets: Sequence[int], data: Any, filter_mask: int = 0, dxpl: Any = None
    ) -> None:
        given = data if isinstance(data, bytes) else memoryview(data).tobytes("A")

        def write() -> None:
            grid = self._grid
            grid.write(grid.offset_of(offsets), given, operator.index(filter_mask))

        self.session.change(write)

    def set_extent(self, shape: Shape) -> None:
        open_object(self.session, self.oid).resize(shape)

    @property
    def _array(self) -> ArraySpec:
        return ArraySpec(self.oid, self.properties)

    @property
    def _grid(self) -> chunks.ChunkGrid:
        return chunks.ChunkGrid(self.session.workspace, self._array)

    def _info(self, offset: Shape) -> Any:
        mask, size = self._grid.measure(offset)
        return h5d.StoreInfo(offset, mask, _NO_ADDRESS, size)


class GroupID(ObjectID):
    __slots__ = ()

    @property
    def links(self) -> "LinkProxy":
        return LinkProxy(ObjectLocation(self.session, self.oid, None))

    def get_num_objs(self) -> int:
        with self.session.lock:
            return self.session.workspace.pending.header(self.oid).members


class LinkInfo(NamedTuple):
    type: int
    cset: int


class LinkProxy:
    """Describes a group's links without following them."""

    def __init__(self, group: ObjectLocation) -> None:
        self._group = group

    def exists(self, name: bytes) -> bool:
        try:
            return bool(self._find(name))
        except KeyError:
            return False

    def get_info(self, name: bytes) -> LinkInfo:
        link = self._find(name)
        return LinkInfo(_LINK_TYPES[link.kind], h5t.CSET_UTF8 if link.utf8 else h5t.CSET_ASCII)

    def get_val(self, name: bytes) -> bytes | tuple[bytes, bytes]:
        link = self._find(name)
        if link.kind == "hard":
            raise TypeError(f"{quoted(name)} is a hard link, which has no value")
        return link.target if link.kind == "soft" else (link.file, link.target)

    def _find(self, name: bytes) -> LinkRecord:
        return find_link(self._group, name)[2]


class AttributeID(h5a.AttrID):  # type: ignore[misc]
    """Describes an attribute as it was at `attrs.get_id`, without reading its value."""

    def __new__(cls, *_: object) -> "AttributeID":
        made: AttributeID = super().__new__(cls, 0)
        return made

    def __init__(self, name: bytes, attribute: Attribute) -> None:
        self._name = name
        self._attribute = attribute
        self._codec = codecs.for_description(attribute.type)

    @property
    def name(self) -> bytes:
        return self._name

    @property
    def shape(self) -> Shape | None:
        return self._attribute.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._codec.dtype

    def get_name(self) -> bytes:
        return self._name

    def get_type(self) -> Any:
        return type_object(self._attribute.type, self._attribute.committed is not None)

    def get_space(self) -> Any:
        return layouts.to_space(self._attribute.shape, self._attribute.maxshape)

    def get_storage_size(self) -> int:
        return cells.count_of(self.shape) * chunks.size_in_file(self._codec.kind)

    def read(self, *_: object, **__: object) -> None:
        raise Unsupported("an attribute's id only describes it; use attrs[name] or attrs.modify")

    write = read

    def __bool__(self) -> bool:
        return True

    __eq__, __hash__ = object.__eq__, object.__hash__

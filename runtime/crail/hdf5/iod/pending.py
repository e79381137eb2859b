"""A version in the making: the IOD handlers, which apply operations on top of a stored one.

A client applies each operation at once, so that errors come when h5py's would. The ObjectServer
applies the same operations again, to the newest version. One that raises changes nothing.
"""

import heapq
import math
from collections.abc import Container, Iterator
from typing import Any, TypeVar

from crail.hdf5.iod import operations as ops
from crail.hdf5.iod import types
from crail.hdf5.iod.records import (
    ATTRIBUTE_BYTES,
    ATTRIBUTES,
    CONTENTS,
    ID_BYTES,
    LINKS,
    NAME_BYTES,
    PADS,
    ROOT,
    SPACES,
    TILES,
    USER_BLOCKS,
    Dataspace,
    Entry,
    Extent,
    Layout,
    Pad,
    Piece,
    Properties,
    Table,
    Tile,
)
from crail.hdf5.iod.regions import LARGEST_TILE, Region, Shape, tile_at, tile_key
from crail.hdf5.iod.view import OrderedMap, View, shown
from crail.wire.framing import encode

T = TypeVar("T")


class _OverMaxshape(ValueError, RuntimeError):
    """h5py raises one on creation, and the other on resizing."""


class Draft(View):
    def __init__(self, source: OrderedMap, stamp: int) -> None:
        super().__init__(source)
        self.stamp = stamp
        # By id and tag, then by name. None stands for a removed record.
        self._changed: dict[bytes, dict[bytes, Any]] = {}
        self._unlinked: set[bytes] = set()

    def get(self, table: Table[T], id: bytes, name: bytes = b"") -> T | None:
        changed: dict[bytes, T | None] | None = self._changed.get(id + table.tag)
        if changed and name in changed:
            return changed[name]
        return super().get(table, id, name)

    def scan(self, table: Table[T], id: bytes) -> Iterator[tuple[bytes, T]]:
        changed = dict(self._changed.get(id + table.tag, ()))
        stored = (row for row in super().scan(table, id) if row[0] not in changed)
        own = sorted(row for row in changed.items() if row[1] is not None)
        return heapq.merge(stored, own)

    def put(self, table: Table[T], id: bytes, name: bytes, record: T | None) -> None:
        self._changed.setdefault(id + table.tag, {})[name] = record

    def changes(self) -> list[tuple[bytes, bytes | None]]:
        """What differs from the source, by key."""
        return [
            (prefix + name, None if record is None else encode(record))
            for prefix, records in sorted(self._changed.items())
            for name, record in sorted(records.items())
        ]

    def changed(self, table: Table[T]) -> list[tuple[bytes, bytes, T]]:
        """The id, name and record of each that was put in a table."""
        return [
            (prefix[:ID_BYTES], name, record)
            for prefix, records in self._changed.items()
            if prefix[ID_BYTES:] == table.tag
            for name, record in records.items()
            if record is not None
        ]

    def is_taken(self, id: bytes) -> bool:
        return id + PADS.tag in self._changed or self.find(id) is not None

    def apply(self, operation: ops.Operation) -> None:
        match operation:
            case ops.Write():
                self._write(operation.id, operation.piece)
            case ops.Create():
                self._create(operation.id, operation.properties, operation.shape)
            case ops.AddLink():
                self._add_link(operation)
            case ops.RemoveLink():
                self._remove_link(*operation)
            case ops.SetAttribute():
                self._set_attribute(operation)
            case ops.RemoveAttribute():
                self._remove_attribute(*operation)
            case ops.Resize():
                self._resize(*operation)
            case ops.Compact():
                self._compact(*operation)
            case ops.SetUpRoot():
                self._set_up_root(operation)

    def drop_unlinked(self, keep: Container[bytes] = ()) -> None:
        """Removes the objects that nothing links to, and then those that only they linked to."""
        kept = set()
        while self._unlinked:
            id = self._unlinked.pop()
            if id in keep:
                kept.add(id)
                continue
            for _, (link, _, _) in self.scan(LINKS, id):
                self._count(link.target if link.kind == "hard" else None, -1)
            for _, (attribute, _, _) in self.scan(ATTRIBUTES, id):
                self._count(attribute.committed, -1)
            self._count(self.pad(id).properties.committed, -1)
            self.put(PADS, id, b"", None)
            for table in CONTENTS:
                for name, _ in self.scan(table, id):
                    self.put(table, id, name, None)
        self._unlinked = kept

    def _create(self, id: bytes, properties: Properties, shape: Shape | None) -> None:
        if self.find(id):
            raise ValueError("an object with this id exists")
        if (properties.kind == "dataset") != (properties.layout is not None):
            raise ValueError("a dataset has a layout, and no other object does")
        if properties.kind != "group" or properties.committed:
            self._check_type(properties.type, properties.committed)
        if properties.layout:
            _check_layout(properties.layout, shape, types.unpack(properties.type))
            self.put(SPACES, id, b"", Dataspace(shape, self.stamp))
        self._count(properties.committed, +1)
        self.put(PADS, id, b"", Pad(properties, self.stamp))
        self._unlinked.add(id)

    def _add_link(self, operation: ops.AddLink) -> None:
        id, name, link = operation
        self.check_free(id, name)
        if not link.target or max(len(link.target), len(link.file)) > NAME_BYTES:
            raise ValueError(f"the target of link {shown(name)} is empty or too long")
        self._count(link.target if link.kind == "hard" else None, +1)
        properties, born, links, members, attributes, order = self.pad(id)
        self.put(LINKS, id, name, Entry(link, order, self.stamp))
        self.put(PADS, id, b"", Pad(properties, born, links, members + 1, attributes, order + 1))

    def check_free(self, id: bytes, name: bytes) -> None:
        """Raises ValueError unless a link of this name can be added to this object."""
        _check_name(name)
        if b"/" in name or name == b".":
            raise ValueError(f"{shown(name)} cannot name a link")
        if (kind := self.pad(id).properties.kind) != "group":
            raise ValueError(f"cannot create {shown(name)}: its parent is a {kind}, not a group")
        if self.get(LINKS, id, name):
            raise ValueError(f"cannot create {shown(name)}: the name already exists")

    def _remove_link(self, id: bytes, name: bytes) -> None:
        link = self.link(id, name)
        if link is None:
            raise KeyError(f"cannot delete {shown(name)}: it does not exist")
        self._count(link.target if link.kind == "hard" else None, -1)
        pad = self.pad(id)
        self.put(LINKS, id, name, None)
        self.put(PADS, id, b"", pad._replace(members=pad.members - 1))

    def _set_attribute(self, operation: ops.SetAttribute) -> None:
        id, name, attribute, in_place = operation
        _check_name(name)
        kind = self._check_type(attribute.type, attribute.committed)
        if len(attribute.data) > ATTRIBUTE_BYTES:
            raise ValueError(f"attribute {shown(name)} is over {ATTRIBUTE_BYTES} bytes")
        count = 0 if attribute.shape is None else math.prod(attribute.shape)
        if not types.is_variable(kind) and len(attribute.data) != count * types.size_of(kind):
            raise ValueError(f"the bytes of attribute {shown(name)} do not fit its shape")
        self.pad(id)
        old = self.get(ATTRIBUTES, id, name)
        self._count(attribute.committed, +1)
        self._count(old.value.committed if old else None, -1)
        properties, born, links, members, attributes, order = self.pad(id)
        entry = Entry(attribute, old.order if old and in_place else order, self.stamp)
        self.put(ATTRIBUTES, id, name, entry)
        attributes += old is None
        self.put(PADS, id, b"", Pad(properties, born, links, members, attributes, order + 1))

    def _remove_attribute(self, id: bytes, name: bytes) -> None:
        old = self.get(ATTRIBUTES, id, name)
        if old is None:
            raise KeyError(f"cannot delete attribute {shown(name)}: it does not exist")
        self._count(old.value.committed, -1)
        pad = self.pad(id)
        self.put(ATTRIBUTES, id, name, None)
        self.put(PADS, id, b"", pad._replace(attributes=pad.attributes - 1))

    def _resize(self, id: bytes, shape: Shape) -> None:
        layout = self.layout(id)
        space = self.get(SPACES, id)
        if layout.chunks is None or space is None or space.shape is None:
            raise TypeError("only chunked datasets can be resized")
        _check_shape(shape, layout)
        cuts = space.cuts
        if any(new < old for new, old in zip(shape, space.shape, strict=True)):
            cuts += ((self.stamp, shape),)
            for key, tile in self.scan(TILES, id):
                whole = tile_at(key, layout.tile)
                outside = whole.beyond(shape)
                for box in outside:
                    tile = _overlay(tile, Piece(box, None, stamp=self.stamp))
                if outside:
                    self.put(TILES, id, key, None if whole in outside else tile)
        self.put(SPACES, id, b"", Dataspace(shape, self.stamp, cuts))

    def _write(self, id: bytes, piece: Piece) -> None:
        key = self._key_for(id, piece)
        shape = self.shape(id)
        if shape is None or piece.region.beyond(shape):
            raise ValueError(f"cannot write outside the dataset's shape, {shape}")
        tile = self.get(TILES, id, key) or Tile()
        self.put(TILES, id, key, _overlay(tile, piece._replace(stamp=self.stamp)))

    def _compact(self, id: bytes, piece: Piece, through: int) -> None:
        key = self._key_for(id, piece)
        tile = self.get(TILES, id, key) or Tile()
        later = tuple(other for other in tile.pieces if other.stamp > through)
        # If nothing is left to replace, another writer has covered or compacted those pieces.
        if len(later) < len(tile.pieces):
            self.put(TILES, id, key, tile._replace(pieces=(piece._replace(stamp=through), *later)))

    def _set_up_root(self, operation: ops.SetUpRoot) -> None:
        properties = Properties("group", operation.link_order, operation.attribute_order)
        self.put(PADS, ROOT, b"", self.pad(ROOT)._replace(properties=properties))
        self.put(USER_BLOCKS, ROOT, b"", operation.user_block or None)

    def layout(self, id: bytes) -> Layout:
        properties = self.pad(id).properties
        if properties.layout is None:
            raise TypeError(f"the object is a {properties.kind}, not a dataset")
        return properties.layout

    def _key_for(self, id: bytes, piece: Piece) -> bytes:
        tile, region = self.layout(id).tile, piece.region
        if not len(region.start) == len(region.shape) == len(tile) or not all(
            0 < size <= side - start % side
            for start, size, side in zip(region.start, region.shape, tile, strict=True)
        ):
            raise ValueError("a piece must lie within one tile")
        count = int(region.bits().sum()) if region.mask else math.prod(region.shape)
        kind = types.unpack(self.pad(id).properties.type)
        if piece.data is not None and piece.codec == "raw" and not types.is_variable(kind):
            size = piece.data.size if isinstance(piece.data, Extent) else len(piece.data)
            if size != count * types.size_of(kind):
                raise ValueError("a piece's bytes do not fit its region")
        return tile_key(region.start, tile)

    def _check_type(self, description: bytes, committed: bytes | None) -> types.Type:
        if committed is not None:
            shared = self.pad(committed).properties
            if shared.kind != "datatype":
                raise TypeError(f"a {shared.kind} cannot be used as a datatype")
            if shared.type != description:
                raise TypeError("the committed datatype is not the one described")
        return types.unpack(description)

    def _count(self, id: bytes | None, change: int) -> None:
        if id is not None:
            properties, born, links, *rest = self.pad(id)
            self.put(PADS, id, b"", Pad(properties, born, links + change, *rest))
            if links + change == 0:
                self._unlinked.add(id)
            else:
                self._unlinked.discard(id)


def _overlay(tile: Tile, piece: Piece) -> Tile:
    region: Region = piece.region
    showing = (other for other in tile.pieces if not region.covers(other.region))
    return Tile((*showing, piece), tile.touches)


def _check_name(name: bytes) -> None:
    if not 0 < len(name) <= NAME_BYTES or b"\0" in name:
        raise ValueError(f"{shown(name)} is no name: one has 1 to {NAME_BYTES} bytes, and no NUL")


def _check_layout(layout: Layout, shape: Shape | None, kind: types.Type) -> None:
    if (shape is None) != (layout.maxshape is None):
        raise ValueError("a dataset has a shape and a maxshape, or neither")
    _check_shape(shape or (), layout)
    for grid in layout.tile, layout.chunks or layout.tile:
        if len(grid) != len(shape or ()) or 0 in grid:
            raise ValueError(f"tiles or chunks of {grid} do not suit a shape of {shape}")
    size = types.size_of(kind)
    if math.prod(layout.tile) * size > max(LARGEST_TILE, size):
        raise ValueError(f"a tile may have {LARGEST_TILE} bytes")
    if layout.fill is not None and not types.is_variable(kind) and len(layout.fill) != size:
        raise ValueError("the fill value is not one element")


def _check_shape(shape: Shape, layout: Layout) -> None:
    maxshape = layout.maxshape or ()
    if len(shape) != len(maxshape):
        raise TypeError(f"shape {shape} does not have the dataset's rank, {len(maxshape)}")
    for size, most in zip(shape, maxshape, strict=True):
        if not 0 <= size <= ((1 << 63) - 1 if most is None else most):
            raise _OverMaxshape(f"shape {shape} does not fit maxshape {maxshape}")

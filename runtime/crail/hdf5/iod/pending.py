"""A version that is being built: a stored version with operations applied on top of it.

Both sides use this class. A client applies each operation at once, so that errors are raised when
h5py would raise them. At the commit the ObjectServer applies the same operations to the newest
version, which also validates them. An operation that raises changes nothing.
"""

import heapq
import math
from collections.abc import Container, Iterable, Iterator
from typing import Any, TypeVar

from crail.hdf5.iod import operations as ops
from crail.hdf5.iod import types
from crail.hdf5.iod.records import (
    ATTRIBUTE_BYTES,
    ATTRIBUTES,
    CONTENTS,
    HEADERS,
    ID_BYTES,
    LINKS,
    NAME_BYTES,
    ROOT,
    SPACES,
    TILES,
    USER_BLOCKS,
    DataExtent,
    Dataspace,
    Fragment,
    Layout,
    ObjectHeader,
    OrderedEntry,
    Properties,
    Table,
    Tile,
)
from crail.hdf5.iod.regions import LARGEST_TILE, Region, Shape, tile_at, tile_key
from crail.hdf5.iod.view import OrderedMap, VersionView, quoted
from crail.wire.framing import encode

T = TypeVar("T")


class _MaxshapeExceeded(ValueError, RuntimeError):
    """h5py raises ValueError for this when it creates, and RuntimeError when it resizes."""


class PendingVersion(VersionView):
    """`version` is the number that it will have once it is committed."""

    def __init__(self, source: OrderedMap, version: int) -> None:
        super().__init__(source)
        self.version = version
        # The changed records, by id and tag and then by name. None marks a removed record.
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
        """Returns the encoded changes, sorted by key, as the tree's `update` takes them."""
        return [
            (prefix + name, None if record is None else encode(record))
            for prefix, records in sorted(self._changed.items())
            for name, record in sorted(records.items())
        ]

    def changed(self, table: Table[T]) -> list[tuple[bytes, bytes, T]]:
        """Returns the id, name and record of each row that was added to a table or replaced."""
        return [
            (prefix[:ID_BYTES], name, record)
            for prefix, records in self._changed.items()
            if prefix[ID_BYTES:] == table.tag
            for name, record in records.items()
            if record is not None
        ]

    def with_history(self, table: Table[T]) -> Iterable[tuple[bytes, bytes, T]]:
        """Those of the `changed` rows that list recent writes or shrinks."""
        return [row for row in self.changed(table) if has_history(row[2])]

    def is_taken(self, id: bytes) -> bool:
        """Whether an object has this id, or had it earlier in this transaction."""
        return id + HEADERS.tag in self._changed or self.find(id) is not None

    def apply(self, operation: ops.Operation) -> None:
        match operation:
            case ops.Write():
                self._write(operation.id, operation.fragment)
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
        """Removes the objects that have no link, and in turn those that only they linked to."""
        kept = set()
        while self._unlinked:
            id = self._unlinked.pop()
            if id in keep:
                kept.add(id)
                continue
            for _, (link, _, _) in self.scan(LINKS, id):
                self._adjust_link_count(link.target if link.kind == "hard" else None, -1)
            for _, (attribute, _, _) in self.scan(ATTRIBUTES, id):
                self._adjust_link_count(attribute.committed, -1)
            self._adjust_link_count(self.header(id).properties.committed, -1)
            self.put(HEADERS, id, b"", None)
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
            self.put(SPACES, id, b"", Dataspace(shape, self.version))
        self._adjust_link_count(properties.committed, +1)
        self.put(HEADERS, id, b"", ObjectHeader(properties, self.version))
        self._unlinked.add(id)

    def _add_link(self, operation: ops.AddLink) -> None:
        id, name, link = operation
        self.check_free(id, name)
        if not link.target or max(len(link.target), len(link.file)) > NAME_BYTES:
            raise ValueError(f"the target of link {quoted(name)} is empty or too long")
        self._adjust_link_count(link.target if link.kind == "hard" else None, +1)
        properties, created, links, members, attributes, order = self.header(id)
        self.put(LINKS, id, name, OrderedEntry(link, order, self.version))
        self.put(
            HEADERS,
            id,
            b"",
            ObjectHeader(properties, created, links, members + 1, attributes, order + 1),
        )

    def check_free(self, id: bytes, name: bytes) -> None:
        """Raises ValueError unless a link of this name can be added to this object."""
        _check_name(name)
        if b"/" in name or name == b".":
            raise ValueError(f"{quoted(name)} cannot name a link")
        if (kind := self.header(id).properties.kind) != "group":
            raise ValueError(f"cannot create {quoted(name)}: its parent is a {kind}, not a group")
        if self.get(LINKS, id, name):
            raise ValueError(f"cannot create {quoted(name)}: the name already exists")

    def _remove_link(self, id: bytes, name: bytes) -> None:
        link = self.link(id, name)
        if link is None:
            raise KeyError(f"cannot delete {quoted(name)}: it does not exist")
        self._adjust_link_count(link.target if link.kind == "hard" else None, -1)
        header = self.header(id)
        self.put(LINKS, id, name, None)
        self.put(HEADERS, id, b"", header._replace(members=header.members - 1))

    def _set_attribute(self, operation: ops.SetAttribute) -> None:
        id, name, attribute, in_place = operation
        _check_name(name)
        kind = self._check_type(attribute.type, attribute.committed)
        if len(attribute.data) > ATTRIBUTE_BYTES:
            raise ValueError(f"attribute {quoted(name)} is over {ATTRIBUTE_BYTES} bytes")
        count = 0 if attribute.shape is None else math.prod(attribute.shape)
        if not types.is_variable(kind) and len(attribute.data) != count * types.size_of(kind):
            raise ValueError(f"the bytes of attribute {quoted(name)} do not fit its shape")
        self.header(id)  # Raises if the object is gone, before anything has changed.
        old = self.get(ATTRIBUTES, id, name)
        self._adjust_link_count(attribute.committed, +1)
        self._adjust_link_count(old.value.committed if old else None, -1)
        properties, created, links, members, attributes, order = self.header(id)
        entry = OrderedEntry(attribute, old.order if old and in_place else order, self.version)
        self.put(ATTRIBUTES, id, name, entry)
        attributes += old is None
        self.put(
            HEADERS,
            id,
            b"",
            ObjectHeader(properties, created, links, members, attributes, order + 1),
        )

    def _remove_attribute(self, id: bytes, name: bytes) -> None:
        old = self.get(ATTRIBUTES, id, name)
        if old is None:
            raise KeyError(f"cannot delete attribute {quoted(name)}: it does not exist")
        self._adjust_link_count(old.value.committed, -1)
        header = self.header(id)
        self.put(ATTRIBUTES, id, name, None)
        self.put(HEADERS, id, b"", header._replace(attributes=header.attributes - 1))

    def _resize(self, id: bytes, shape: Shape) -> None:
        layout = self.layout(id)
        space = self.get(SPACES, id)
        if layout.chunks is None or space is None or space.shape is None:
            raise TypeError("only chunked datasets can be resized")
        _check_shape(shape, layout)
        shrinks = space.shrinks
        if any(new < old for new, old in zip(shape, space.shape, strict=True)):
            shrinks += ((self.version, shape),)
            for key, tile in self.scan(TILES, id):
                whole = tile_at(key, layout.tile)
                # Values that are cut off must read as the fill value if the dataset grows again.
                outside = whole.beyond(shape)
                for box in outside:
                    tile = _overlay(tile, Fragment(box, None, version=self.version))
                if outside:
                    self.put(TILES, id, key, None if whole in outside else tile)
        self.put(SPACES, id, b"", Dataspace(shape, self.version, shrinks))

    def _write(self, id: bytes, fragment: Fragment) -> None:
        key = self._key_for(id, fragment)
        shape = self.shape(id)
        if shape is None or fragment.region.beyond(shape):
            raise ValueError(f"cannot write outside the dataset's shape, {shape}")
        tile = self.get(TILES, id, key) or Tile()
        self.put(TILES, id, key, _overlay(tile, fragment._replace(version=self.version)))

    def _compact(self, id: bytes, fragment: Fragment, through: int) -> None:
        key = self._key_for(id, fragment)
        tile = self.get(TILES, id, key) or Tile()
        later = tuple(other for other in tile.fragments if other.version > through)
        # If nothing is left to replace, another writer has covered or compacted those fragments.
        if len(later) < len(tile.fragments):
            self.put(
                TILES,
                id,
                key,
                tile._replace(fragments=(fragment._replace(version=through), *later)),
            )

    def _set_up_root(self, operation: ops.SetUpRoot) -> None:
        properties = Properties("group", operation.link_order, operation.attribute_order)
        self.put(HEADERS, ROOT, b"", self.header(ROOT)._replace(properties=properties))
        self.put(USER_BLOCKS, ROOT, b"", operation.user_block or None)

    def layout(self, id: bytes) -> Layout:
        properties = self.header(id).properties
        if properties.layout is None:
            raise TypeError(f"the object is a {properties.kind}, not a dataset")
        return properties.layout

    def _key_for(self, id: bytes, fragment: Fragment) -> bytes:
        """Checks that a fragment is well formed, and returns the key of its tile."""
        tile, region = self.layout(id).tile, fragment.region
        if not len(region.start) == len(region.shape) == len(tile) or not all(
            0 < size <= side - start % side
            for start, size, side in zip(region.start, region.shape, tile, strict=True)
        ):
            raise ValueError("a fragment must lie within one tile")
        count = int(region.bits().sum()) if region.mask else math.prod(region.shape)
        kind = types.unpack(self.header(id).properties.type)
        if fragment.data is not None and fragment.codec == "raw" and not types.is_variable(kind):
            size = (
                fragment.data.size if isinstance(fragment.data, DataExtent) else len(fragment.data)
            )
            if size != count * types.size_of(kind):
                raise ValueError("a fragment's bytes do not fit its region")
        return tile_key(region.start, tile)

    def _check_type(self, description: bytes, committed: bytes | None) -> types.Type:
        if committed is not None:
            shared = self.header(committed).properties
            if shared.kind != "datatype":
                raise TypeError(f"a {shared.kind} cannot be used as a datatype")
            if shared.type != description:
                raise TypeError("the committed datatype is not the one described")
        return types.unpack(description)

    def _adjust_link_count(self, id: bytes | None, change: int) -> None:
        if id is not None:
            properties, created, links, *rest = self.header(id)
            self.put(HEADERS, id, b"", ObjectHeader(properties, created, links + change, *rest))
            if links + change == 0:
                self._unlinked.add(id)
            else:
                self._unlinked.discard(id)


def has_history(record: object) -> bool:
    if type(record) is Tile:
        return bool(record.recent_writes)
    return type(record) is Dataspace and bool(record.shrinks)


def _overlay(tile: Tile, fragment: Fragment) -> Tile:
    """Lays a fragment over a tile, and drops the fragments that it hides completely."""
    region: Region = fragment.region
    visible = (other for other in tile.fragments if not region.covers(other.region))
    return Tile((*visible, fragment), tile.recent_writes)


def _check_name(name: bytes) -> None:
    if not 0 < len(name) <= NAME_BYTES or b"\0" in name:
        raise ValueError(f"{quoted(name)} is no name: one has 1 to {NAME_BYTES} bytes, and no NUL")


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
            raise _MaxshapeExceeded(f"shape {shape} does not fit maxshape {maxshape}")

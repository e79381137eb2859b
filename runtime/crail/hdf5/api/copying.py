"""Copies objects, within a container or between two."""

import contextlib
import functools
from collections import deque
from typing import NamedTuple

from crail.hdf5.api import linking
from crail.hdf5.api.arrays.spec import ArraySpec
from crail.hdf5.api.handles import ObjectID
from crail.hdf5.api.names import is_utf8
from crail.hdf5.api.traversal import ObjectLocation, locate
from crail.hdf5.api.values import cells, codecs, references
from crail.hdf5.iod import operations as ops
from crail.hdf5.iod.records import ATTRIBUTES, LINKS, ROOT, LinkRecord
from crail.hdf5.iod.selections import Hyperslab


class CopyOptions(NamedTuple):
    shallow: bool
    expand_soft: bool
    expand_external: bool
    expand_refs: bool
    without_attrs: bool


class Copier:
    """Copies an object and all that lies beneath it.

    The copy is linked into its parent last, so that a group can be copied into itself without the
    walk finding the copy.
    """

    def __init__(self, parent: ObjectLocation, name: bytes, options: CopyOptions) -> None:
        self._target = parent.session
        self._parent = parent
        self._name = name
        self._options = options
        self._copies: dict[tuple[object, bytes], ObjectID] = {}
        self._unfilled: deque[tuple[ObjectLocation, bytes]] = deque()

    def copy(self, source: ObjectLocation) -> None:
        parent, name = self._parent.oid, self._name
        workspace = self._target.workspace
        workspace.pending.check_free(parent, name)
        top = self._copy_of(source)
        while self._unfilled:
            location, oid = self._unfilled.popleft()
            with location.session.lock:
                self._fill(location, oid, with_members=oid == top or not self._options.shallow)
        workspace.apply(ops.AddLink(parent, name, LinkRecord("hard", top, b"", is_utf8(name))))
        # As libhdf5 does, an object that only a reference leads to gets a name in the root.
        for oid in (copy.oid for copy in self._copies.values()):
            if not workspace.pending.header(oid).links:
                name = b"~obj_pointed_by_" + oid.hex().encode()
                workspace.apply(ops.AddLink(ROOT, name, LinkRecord("hard", oid)))

    def _copy_of(self, source: ObjectLocation) -> bytes:
        """Returns the id of an object's copy. A new copy is empty until `_fill` reaches it."""
        if copy := self._copies.get((source.session.identity, source.oid)):
            return copy.oid
        view = source.session.workspace.pending
        properties = view.header(source.oid).properties
        properties = properties._replace(committed=self._type_of(source, properties.committed))
        shape = None
        if layout := properties.layout:
            shape = view.shape(source.oid)
            if layout.fill:
                fill = self._with_references(source, properties.type, [layout.fill])[0]
                properties = properties._replace(layout=layout._replace(fill=fill))
        # Peers that copy one object to one name must arrive at the same id.
        known_as = b"/".join([self._name, *map(str.encode, source.session.identity), source.oid])
        oid = linking.create(self._parent, None, properties, shape, known_as=known_as).oid
        self._copies[source.session.identity, source.oid] = ObjectID.open(self._target, oid)
        self._unfilled.append((source, oid))
        return oid

    def _fill(self, source: ObjectLocation, oid: bytes, with_members: bool) -> None:
        view, apply = source.session.workspace.pending, self._target.workspace.apply
        attributes = (
            () if self._options.without_attrs else view.in_creation_order(ATTRIBUTES, source.oid)
        )
        for name, attribute in attributes:
            codec = codecs.for_description(attribute.type)
            if cells.has_references(codec.kind):
                stored = cells.unpack(attribute.data, codec.cell).tolist()
                mapped = self._with_references(source, attribute.type, stored)
                attribute = attribute._replace(data=cells.pack(cells.objects(mapped)))
            committed = self._type_of(source, attribute.committed)
            apply(ops.SetAttribute(oid, name, attribute._replace(committed=committed)))
        for name, link in view.in_creation_order(LINKS, source.oid) if with_members else ():
            apply(ops.AddLink(oid, name, self._link_for(source, name, link)))
        if view.header(source.oid).properties.layout:
            self._copy_values(source, oid)

    def _link_for(self, source: ObjectLocation, name: bytes, link: LinkRecord) -> LinkRecord:
        options = self._options
        if {"soft": options.expand_soft, "external": options.expand_external}.get(link.kind, True):
            with contextlib.suppress(KeyError):
                return LinkRecord("hard", self._copy_of(locate(source, name)), b"", link.utf8)
        return link

    def _copy_values(self, source: ObjectLocation, oid: bytes) -> None:
        reading, writing = source.session.workspace, self._target.workspace
        old = ArraySpec(source.oid, reading.pending.header(source.oid).properties)
        new = ArraySpec(oid, writing.pending.header(oid).properties)
        shape = reading.pending.shape(source.oid) or ()
        mapped = cells.has_references(old.codec.kind)
        for box, tile in reading.tiles(old):
            # Within one session the copy can share the stored fragments, unless they hold
            # references or reach beyond the dataset's shape.
            if reading is writing and not (mapped or any(p.region.beyond(shape) for p in tile[0])):
                for fragment in tile.fragments:
                    writing.apply(ops.Write(oid, fragment))
                continue
            values = reading.read(old, Hyperslab.of(box))
            if mapped:
                flat = self._with_references(source, old.codec.description, values.ravel().tolist())
                values = cells.objects(flat).reshape(values.shape)
            writing.write(new, Hyperslab.of(box), values)

    def _type_of(self, source: ObjectLocation, committed: bytes | None) -> bytes | None:
        return committed and self._copy_of(source._replace(oid=committed))

    def _with_references(
        self, source: ObjectLocation, type: bytes, stored: list[bytes]
    ) -> list[bytes]:
        kind, change = codecs.for_description(type).kind, functools.partial(self._reference, source)
        return [cells.map_references(kind, cell, change) for cell in stored]

    def _reference(self, source: ObjectLocation, cell: bytes) -> bytes:
        """Returns a reference for the copy. One that would lead into another container is null."""
        oid, area = references.split_cell(cell)
        if self._options.expand_refs and source.session.workspace.pending.find(oid):
            return references.make_cell(self._copy_of(source._replace(oid=oid)), area)
        return cell if source.session.identity == self._target.identity else b""

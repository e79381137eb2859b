"""Notes what a transaction reads, so that its commit can be refused if any of it has changed."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from crail.hdf5.iod import operations as ops
from crail.hdf5.iod.pending import PendingVersion
from crail.hdf5.iod.records import ATTRIBUTES, LINKS, NAME_BYTES, Table
from crail.hdf5.iod.regions import Region, Shape, tile_key, union
from crail.hdf5.iod.selections import Hyperslab, Selection
from crail.hdf5.iod.view import OrderedMap

T = TypeVar("T")

_SUBJECTS: dict[Table[Any], ops.Subject] = {LINKS: "member", ATTRIBUTES: "attribute"}
# Beyond this many, the regions that were read in a tile are merged.
_MAX_REGIONS = 256


class ReadSet:
    def __init__(self) -> None:
        self._records: set[ops.Read] = set()
        self._regions: dict[tuple[bytes, bytes], set[Region]] = {}

    def note(self, id: bytes, subject: ops.Subject, name: bytes | None = None) -> None:
        self._records.add(ops.Read(id, subject, name))

    def note_values(self, id: bytes, tile: Shape, selection: Selection) -> None:
        self.note(id, "shape")
        for _, part in selection.by_tile(tile) if 0 not in selection.counts else ():
            region = part.bounds()
            if not (isinstance(part, Hyperslab) and part.counts == region.shape):
                mask = np.zeros(region.shape, bool)
                mask[part.relative_to(region.start)] = True
                region = Region.masked(region.start, mask)
            slot = id, tile_key(region.start, tile)
            regions = self._regions.setdefault(slot, set())
            regions.add(region)
            if len(regions) > _MAX_REGIONS:
                self._regions[slot] = {union(list(regions))}

    def operations(self, changes: list[ops.Operation]) -> list[ops.Operation]:
        """Leaves out the names that `changes` write, which are checked as writes.

        That also lets two writers find a group absent, and both create it on the way to a name.
        """
        written = set()
        for change in changes:
            if isinstance(change, ops.AddLink | ops.RemoveLink):
                written.add(ops.Read(change.id, "member", change.name))
            elif isinstance(change, ops.SetAttribute | ops.RemoveAttribute):
                written.add(ops.Read(change.id, "attribute", change.name))
        values = (
            ops.Read(id, "values", None, region)
            for (id, _), regions in self._regions.items()
            for region in regions
        )
        return [*(self._records - written), *values]


class TrackedVersion(PendingVersion):
    """Notes each link and attribute that is looked for, and each listing of them."""

    def __init__(self, source: OrderedMap, version: int, reads: ReadSet) -> None:
        super().__init__(source, version)
        self._reads = reads

    def get(self, table: Table[T], id: bytes, name: bytes = b"") -> T | None:
        # No record can have a name that is too long to be sent.
        if (subject := _SUBJECTS.get(table)) and 0 < len(name) <= NAME_BYTES:
            self._reads.note(id, subject, name)
        return super().get(table, id, name)

    def scan(self, table: Table[T], id: bytes) -> Iterator[tuple[bytes, T]]:
        if subject := _SUBJECTS.get(table):
            self._reads.note(id, subject)
        return super().scan(table, id)

"""One writer's view of a container: a version, its own changes, and the values of its datasets.

A write never reads the stored tile. A large write becomes a fragment at once, and small ones are
gathered in a buffer for each tile that becomes one masked fragment later. A read lays a tile's
fragments over each other, oldest first, and the buffer on top. To keep that cheap, a writer that
finds many fragments in a tile compacts them.

The list of operations is the truth, and grows in single steps. If an interrupt lands while one is
applied to the pending version, that version is made anew from the list. A call that fails half-way
is undone in the same way, once the list has been cut back to the call's savepoint.
"""

import functools
import os
from collections.abc import Callable, Container, Iterator, Sequence
from threading import get_ident
from typing import Any, TypeVar

import numpy as np
import xxhash

from crail.hdf5.api.arrays.buffers import Slot, TileBuffer, TileBuffers
from crail.hdf5.api.arrays.fragments import FragmentStore
from crail.hdf5.api.arrays.guard import ChangeGuard
from crail.hdf5.api.arrays.spec import ArraySpec
from crail.hdf5.api.values import cells
from crail.hdf5.api.values.cells import Cells
from crail.hdf5.container.data import DataFiles
from crail.hdf5.container.threads import Task
from crail.hdf5.iod import operations as ops
from crail.hdf5.iod.pending import PendingVersion
from crail.hdf5.iod.records import TILES, DataExtent, Fragment, Tile
from crail.hdf5.iod.regions import Mask, Region, bounds, tile_at, tile_key, union, whole_cells
from crail.hdf5.iod.selections import Hyperslab, Selection
from crail.net.interrupts import came_from_signal

T = TypeVar("T")

_BUFFERED_BYTES = 64 << 20
_MIN_FRAGMENT_BYTES = 64 << 10
_MAX_FRAGMENTS = 8
# With cells of variable length, a tile can grow too large to be worth compacting.
_MAX_COMPACTED_BYTES = 16 << 20
_BYTES_PER_THREAD = 4 << 20
_MOST_THREADS = 4


class Change:
    """One call of the user's, which may reach several containers. If it fails, all undo it."""

    has_failed = False


class Workspace:
    def __init__(
        self, pending: PendingVersion, files: DataFiles, guard: ChangeGuard | None = None
    ) -> None:
        self.pending = pending
        # Set once a commit or a roll-back has put another workspace in its place.
        self.is_replaced = False
        self._is_torn = False
        self._guard = guard or ChangeGuard()
        self.operations: list[ops.Operation] = []
        # Set in a shared transaction, where digests show which writes of two peers are identical.
        self.digests = False
        self._fragments = FragmentStore(files)
        self._buffers = TileBuffers()
        # The latest change, and how many operations came before it.
        self._savepoint: tuple[Change, int] | None = None

    @property
    def has_changes(self) -> bool:
        return bool(self.operations or self._buffers.by_slot)

    def atomically(self, make: Callable[[], T], part_of: Change | None = None) -> T:
        """Calls `make`, and undoes what it did here if it raises or if `part_of` fails later."""
        change, guard = part_of or Change(), self._guard
        try:
            guard.calling_thread = get_ident()
            self._savepoint = None
            self._buffers.set_savepoint()
            self._savepoint = change, len(self.operations)
            result = make()
            if part_of is None:
                self._release_savepoint()
            guard.calling_thread = 0
            return result
        except BaseException:
            change.has_failed, guard.calling_thread = True, 0
            raise

    def apply(self, operation: ops.Operation) -> None:
        self._change(self._apply, operation)

    def mend(self) -> None:
        """Call it before any use that may follow an interrupt or a failed change."""
        self._guard.check()
        if self._guard.thread:
            return
        if self._savepoint and self._savepoint[0].has_failed:
            self._guard.run(self._undo, self._savepoint[1])
        if self._is_torn:
            self.pending, self._is_torn = self._replayed(self.operations), False

    def files_in_use(self, open_objects: Container[bytes]) -> set[str]:
        """Returns the data files that the changes refer to, or would again after an undo."""
        versions = [self.pending]
        if self._savepoint:
            versions.append(self._replayed(self.operations[: self._savepoint[1]]))
        self._is_torn = True
        for version in versions:
            version.drop_unlinked(open_objects)
        self._is_torn = False
        return {
            fragment.data.file
            for version in versions
            for _, _, tile in version.changed(TILES)
            for fragment in tile.fragments
            if isinstance(fragment.data, DataExtent)
        }

    def read(self, array: ArraySpec, selection: Selection, into: Cells | None = None) -> Cells:
        """Returns the selected cells, shaped as the selection's `counts`, in `into` if given."""
        result = np.empty(selection.counts, array.codec.cell) if into is None else into
        # Much of a large read's time goes to page faults in the new array. Threads share that cost.
        threads = 0 if result.dtype.hasobject else result.nbytes // _BYTES_PER_THREAD
        if threads < 2 or not isinstance(selection, Hyperslab):
            self._read(array, selection, result)
            return result
        threads = min(threads, _MOST_THREADS, len(os.sched_getaffinity(0)))
        first, *others = (
            functools.partial(self._read, array, part, result[(*at, ...)])
            for at, part in selection.partition(array.layout.tile, threads)
        )
        tasks = [Task(read_part) for read_part in others]
        try:
            for task in tasks:
                task.start()
            first()
            for task in tasks:
                task.finish()
        except BaseException:
            # Even after an error, no thread may write to the caller's array once this returns.
            for task in tasks if into is not None else ():
                task.cancel()
            raise
        return result

    def write(self, array: ArraySpec, selection: Selection, values: Cells) -> None:
        """Writes cells, which have the shape of the selection's `counts`."""
        self._change(self._write, array, selection, values)

    def flush_buffers(self, id: bytes | None = None) -> None:
        """Turns the buffered writes to one dataset, or to all of them, into operations."""
        if self._buffers.by_slot:
            self._change(self._flush_buffers, id)

    def finish(self, commit: Callable[[], None]) -> None:
        """Flushes the buffers and calls `commit`, with no change in between."""

        def both() -> None:
            self._flush_buffers(None)
            commit()

        self._change(both)

    def tiles(self, array: ArraySpec) -> Iterator[tuple[Region, Tile]]:
        """Yields each tile that holds values, with the box in which those lie."""
        self.flush_buffers(array.id)
        whole = self._whole(array)
        for _, tile in self.pending.scan(TILES, array.id):
            if regions := _written(tile.fragments):
                box = bounds(regions).common_box(whole)
                if 0 not in box.shape:
                    yield box, tile

    def _change(self, change: Callable[..., None], *arguments: object) -> None:
        if self.is_replaced:
            cause = "was flushed, rolled back or closed in the middle of this call"
            raise RuntimeError(f"{self._guard.path} {cause}, which has changed nothing")
        self.mend()
        if self._savepoint and not self._guard.calling_thread:
            # This step is no part of that change, and must not be undone with it.
            self._release_savepoint()
        self._guard.run(change, *arguments)

    def _release_savepoint(self) -> None:
        self._savepoint = None
        self._buffers.release_savepoint()

    def _undo(self, kept: int) -> None:
        self._buffers.undo()
        if len(self.operations) > kept:
            self._is_torn = True
            del self.operations[kept:]
        self._release_savepoint()

    def _replayed(self, operations: Sequence[ops.Operation]) -> PendingVersion:
        pending = PendingVersion(self.pending.source, self.pending.version)
        for operation in operations:
            pending.apply(operation)
        return pending

    def _apply(self, operation: ops.Operation) -> None:
        if type(operation) is ops.Resize:
            self._flush_before_shrink(operation)
        self._is_torn = True
        try:
            self.pending.apply(operation)
        except Exception as error:
            # An operation that is refused has changed nothing.
            self._is_torn = came_from_signal(error)
            raise
        self.operations.append(operation)
        self._is_torn = False

    def _write(self, array: ArraySpec, selection: Selection, values: Cells) -> None:
        whole = self._whole(array)
        for at, part in selection.by_tile(array.layout.tile) if values.size else ():
            box = part.bounds()
            key = tile_key(box.start, array.layout.tile)
            own = values[(*at, ...)]
            nbytes = cells.size_in_bytes(own)
            buffer = self._buffers.by_slot.get((array.id, key))
            tile = buffer.tile if buffer else tile_at(key, array.layout.tile)
            if (isinstance(part, Hyperslab) and part.counts == box.shape) and (
                box == tile.common_box(whole) or (not buffer and nbytes >= _MIN_FRAGMENT_BYTES)
            ):
                self._put(array, box, own)
                self._buffers.drop((array.id, key))
                self._compact_if_fragmented(array, key)
                continue
            buffer = buffer or TileBuffer(array, tile, box)
            self._buffers.write((array.id, key), buffer, part, box, own, nbytes)
            while self._buffers.nbytes > _BUFFERED_BYTES and self._buffers.by_slot:
                self._flush_buffer(next(iter(self._buffers.by_slot)))

    def _flush_buffers(self, id: bytes | None) -> None:
        for slot in [slot for slot in self._buffers.by_slot if id in (None, slot[0])]:
            self._flush_buffer(slot)

    def _read(self, array: ArraySpec, selection: Selection, result: Cells) -> None:
        fill = array.fill()
        in_place = isinstance(selection, Hyperslab)
        for at, part in selection.by_tile(array.layout.tile) if result.size else ():
            box = part.bounds()
            key = tile_key(box.start, array.layout.tile)
            target = result[(*at, ...)] if in_place else np.empty(part.counts, result.dtype)
            self._assemble(self._fragments_of(array, key), part, box, target, fill)
            if buffer := self._buffers.by_slot.get((array.id, key)):
                buffer.read(part, target)
            if not in_place:
                result[at] = target

    def _assemble(
        self,
        fragments: Sequence[Fragment],
        selection: Selection,
        box: Region,
        target: Cells,
        fill: Cells,
    ) -> None:
        """Fills `target` from fragments, beginning with the newest that covers the whole box."""
        bottom = len(fragments) - 1
        while bottom >= 0 and (
            fragments[bottom].region.mask or not fragments[bottom].region.covers(box)
        ):
            bottom -= 1
        if bottom < 0:
            target[...] = fill
        else:
            self._fragments.read(fragments[bottom], selection, target, fill)
        for fragment in fragments[bottom + 1 :]:
            if part := selection.clip(fragment.region):
                own = target[(*part.at, ...)]
                self._fragments.read(fragment, part.selection, own, fill)
                if not isinstance(selection, Hyperslab):
                    target[part.at] = own

    def _put(self, array: ArraySpec, region: Region, values: Cells) -> None:
        digest = xxhash.xxh3_128_digest(cells.pack(values)) if self.digests else b""
        self._apply(
            ops.Write(
                array.id, self._fragments.store(array.id, array.layout, region, values), digest
            )
        )

    def _flush_buffer(self, slot: Slot) -> None:
        buffer = self._buffers.by_slot[slot]
        if self.pending.find(buffer.array.id):
            box = Region.between(buffer.start, buffer.stop)
            index: tuple[Any, ...] = (*box.within(buffer.tile), ...)
            region = Region.masked(box.start, buffer.written[index])
            values = buffer.values[index]
            self._put(
                buffer.array, region, values[buffer.written[index]] if region.mask else values
            )
        self._buffers.drop(slot)
        self._compact_if_fragmented(buffer.array, slot[1])

    def _flush_before_shrink(self, resize: ops.Resize) -> None:
        old = self.pending.shape(resize.id) or ()
        if any(new < size for new, size in zip(resize.shape, old, strict=False)):
            self._flush_buffers(resize.id)

    def _compact_if_fragmented(self, array: ArraySpec, key: bytes) -> None:
        """Merges a tile's fragments when there are many, so that reading it stays cheap."""
        fragments = self._fragments_of(array, key)
        if len(fragments) <= _MAX_FRAGMENTS:
            return
        if array.codec.cell.hasobject and stored_bytes(fragments) > _MAX_COMPACTED_BYTES:
            return
        old = [fragment for fragment in fragments if fragment.version < self.pending.version]
        if len(old) >= _MAX_FRAGMENTS and (regions := _written(old)):
            box = bounds(regions)
            region, values = box, self._values(array, old, box)
            # A chunk that was never written must not become one that `id` lists.
            if (chunks := array.layout.chunks) and chunks != array.layout.tile:
                kept = whole_cells(box, written_bits(old, box), chunks)
                if kept.any() and not kept.all():
                    region, values = Region.masked(box.start, kept), values[kept]
            fragment = self._fragments.store(array.id, array.layout, region, values)
            self._apply(ops.Compact(array.id, fragment, self.pending.version - 1))
        # This writer's own fragments are merged under a mask. Filling the gaps between them would
        # conflict with other writers who write there.
        if len(regions := _written(fragments[len(old) :])) > _MAX_FRAGMENTS:
            joined = union(regions)
            box = joined.common_box(self._whole(array))
            written = joined.bits()[box.within(joined)]
            values = self._values(array, fragments, box)[written]
            self._put(array, Region.masked(box.start, written), values)

    def _values(self, array: ArraySpec, fragments: Sequence[Fragment], box: Region) -> Cells:
        values = np.empty(box.shape, array.codec.cell)
        self._assemble(fragments, Hyperslab.of(box), box, values, array.fill())
        return values

    def _fragments_of(self, array: ArraySpec, key: bytes) -> tuple[Fragment, ...]:
        tile = self.pending.get(TILES, array.id, key)
        return () if tile is None else tile.fragments

    def _whole(self, array: ArraySpec) -> Region:
        shape = self.pending.shape(array.id) or ()
        return Region((0,) * len(shape), shape)


def stored_bytes(fragments: Sequence[Fragment]) -> int:
    return sum(
        fragment.data.size for fragment in fragments if isinstance(fragment.data, DataExtent)
    )


def written_bits(fragments: Sequence[Fragment], box: Region) -> Mask:
    """Returns which elements of a box have been written, and not been cut off by a shrink since."""
    bits = np.zeros(box.shape, bool)
    for fragment in fragments:
        region = fragment.region
        if 0 not in (common := region.common_box(box)).shape:
            where = region.bits()[common.within(region)] if region.mask else True
            np.copyto(bits[common.within(box)], fragment.data is not None, where=where)
    return bits


def _written(fragments: Sequence[Fragment]) -> list[Region]:
    return [fragment.region for fragment in fragments if fragment.data is not None]

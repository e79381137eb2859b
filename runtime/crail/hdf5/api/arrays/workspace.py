"""A version plus one writer's changes, with the values of its datasets."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash
from h5py import h5d

from crail.hdf5.api.arrays.fragments import Pieces
from crail.hdf5.api.values import cells, codecs
from crail.hdf5.api.values.cells import Cells
from crail.hdf5.container.data import DataFiles
from crail.hdf5.container.errand import Errand
from crail.hdf5.iod import operations as ops
from crail.hdf5.iod.pending import Draft
from crail.hdf5.iod.records import TILES, Extent, Piece, Properties, Tile
from crail.hdf5.iod.regions import Region, bounds, tile_at, tile_key, union
from crail.hdf5.iod.selections import Selection, Slab

_DIRTY_BYTES = 64 << 20
_WORTH_A_PIECE = 64 << 10
_LOOSE_PIECES = 8
# Cells of any length can make a tile too large to rewrite.
_WORTH_JOINING = 16 << 20
_BYTES_PER_THREAD = 4 << 20
_MOST_THREADS = 4


class ArraySpec:
    """What never changes about a dataset."""

    def __init__(self, id: bytes, properties: Properties) -> None:
        if properties.layout is None:
            raise TypeError(f"the object is a {properties.kind}, not a dataset")
        self.id = id
        self.layout = properties.layout
        self.codec = codecs.described(properties.type)

    def fill(self, unwritten: bool = True) -> Cells:
        """The fill value, or what elements read as before they are written."""
        ignored = unwritten and self.layout.fill_time == h5d.FILL_TIME_NEVER
        cell = b"" if ignored else self.layout.fill or b""
        return cells.from_list([cell], self.codec.cell).reshape(())


class _Dirty:
    """Gathers small writes to a tile. Memory that is never written is never touched."""

    def __init__(self, array: ArraySpec, tile: Region, first: Region) -> None:
        self.array = array
        self.tile = tile
        self.values = np.empty(tile.shape, array.codec.cell)
        self.written = np.zeros(tile.shape, bool)
        self.box = first
        self.weight = self.values.nbytes

    def write(self, selection: Selection, box: Region, values: Cells) -> None:
        index = selection.relative_to(self.tile.start)
        self.values[index] = values
        self.written[index] = True
        self.box = bounds([self.box, box])

    def read(self, selection: Selection, target: Cells) -> None:
        index = selection.relative_to(self.tile.start)
        np.copyto(target, self.values[index], where=self.written[index])


class Workspace:
    def __init__(self, draft: Draft, files: DataFiles) -> None:
        self.draft = draft
        self.operations: list[ops.Operation] = []
        # Peers can tell that they wrote the same values only by their digests.
        self.digests = False
        self._pieces = Pieces(files)
        self._dirty: dict[tuple[bytes, bytes], _Dirty] = {}
        self._dirty_bytes = 0

    def apply(self, operation: ops.Operation) -> None:
        if type(operation) is ops.Resize:
            self._spill_before_cut(operation)
        self.draft.apply(operation)
        self.operations.append(operation)

    def read(self, array: ArraySpec, selection: Selection, into: Cells | None = None) -> Cells:
        """The result, or `into`, has the shape of the selection's counts."""
        result = np.empty(selection.counts, array.codec.cell) if into is None else into
        # Much of a large read goes to the first touch of the result's pages, which threads share.
        threads = 0 if result.dtype.hasobject else result.nbytes // _BYTES_PER_THREAD
        if threads < 2 or not isinstance(selection, Slab):
            self._read(array, selection, result)
            return result
        threads = min(threads, _MOST_THREADS, len(os.sched_getaffinity(0)))
        errands = [
            Errand(functools.partial(self._read, array, part, result[(*at, ...)]))
            for at, part in selection.shares(array.layout.tile, threads)
        ]
        with contextlib.ExitStack() as running:
            for errand in errands[1:]:
                running.callback(errand.wait)
                errand.start()
            for errand in errands:
                errand.finish()
        return result

    def write(self, array: ArraySpec, selection: Selection, values: Cells) -> None:
        """`values` has the shape of the selection's counts."""
        whole = self._whole(array)
        for at, part in selection.by_tile(array.layout.tile) if values.size else ():
            box = part.bounds()
            key = tile_key(box.start, array.layout.tile)
            tile = tile_at(key, array.layout.tile)
            own = values[(*at, ...)]
            weight = cells.weight(own)
            dirty = self._dirty.get((array.id, key))
            if (isinstance(part, Slab) and part.counts == box.shape) and (
                box == tile.common_box(whole) or (not dirty and weight >= _WORTH_A_PIECE)
            ):
                self._put(array, box, own)
                self._forget((array.id, key))
                self._tidy(array, key)
                continue
            if dirty is None:
                dirty = self._dirty[array.id, key] = _Dirty(array, tile, box)
                self._dirty_bytes += dirty.values.nbytes
            dirty.write(part, box, own)
            dirty.weight += weight - own.nbytes
            self._dirty_bytes += weight - own.nbytes
            while self._dirty_bytes > _DIRTY_BYTES:
                self._spill(next(iter(self._dirty)))

    def spill(self, id: bytes | None = None) -> None:
        """Turns the gathered writes to one dataset, or to all, into operations."""
        for slot in [slot for slot in self._dirty if id in (None, slot[0])]:
            self._spill(slot)

    def tiles(self, array: ArraySpec) -> Iterator[tuple[Region, Tile]]:
        """Each tile that holds values, with the box in which they lie."""
        self.spill(array.id)
        whole = self._whole(array)
        for _, tile in self.draft.scan(TILES, array.id):
            if regions := _written(tile.pieces):
                box = bounds(regions).common_box(whole)
                if 0 not in box.shape:
                    yield box, tile

    def _read(self, array: ArraySpec, selection: Selection, result: Cells) -> None:
        fill = array.fill()
        in_place = isinstance(selection, Slab)
        for at, part in selection.by_tile(array.layout.tile) if result.size else ():
            box = part.bounds()
            key = tile_key(box.start, array.layout.tile)
            target = result[(*at, ...)] if in_place else np.empty(part.counts, result.dtype)
            self._assemble(self._pieces_of(array, key), part, box, target, fill)
            if dirty := self._dirty.get((array.id, key)):
                dirty.read(part, target)
            if not in_place:
                result[at] = target

    def _assemble(
        self, pieces: Sequence[Piece], selection: Selection, box: Region, target: Cells, fill: Cells
    ) -> None:
        bottom = len(pieces) - 1
        while bottom >= 0 and (pieces[bottom].region.mask or not pieces[bottom].region.covers(box)):
            bottom -= 1
        if bottom < 0:
            target[...] = fill
        else:
            self._pieces.read(pieces[bottom], selection, target, fill)
        for piece in pieces[bottom + 1 :]:
            if part := selection.clip(piece.region):
                own = target[(*part.at, ...)]
                self._pieces.read(piece, part.selection, own, fill)
                if not isinstance(selection, Slab):
                    target[part.at] = own

    def _put(self, array: ArraySpec, region: Region, values: Cells) -> None:
        digest = xxhash.xxh3_128_digest(cells.pack(values)) if self.digests else b""
        self.apply(
            ops.Write(array.id, self._pieces.store(array.id, array.layout, region, values), digest)
        )

    def _spill(self, slot: tuple[bytes, bytes]) -> None:
        dirty = self._dirty[slot]
        if self.draft.find(dirty.array.id):
            index: tuple[Any, ...] = (*dirty.box.within(dirty.tile), ...)
            region = Region.masked(dirty.box.start, dirty.written[index])
            values = dirty.values[index]
            self._put(dirty.array, region, values[dirty.written[index]] if region.mask else values)
        self._forget(slot)
        self._tidy(dirty.array, slot[1])

    def _spill_before_cut(self, resize: ops.Resize) -> None:
        old = self.draft.shape(resize.id) or ()
        if any(new < size for new, size in zip(resize.shape, old, strict=False)):
            self.spill(resize.id)

    def _forget(self, slot: tuple[bytes, bytes]) -> None:
        if dirty := self._dirty.pop(slot, None):
            self._dirty_bytes -= dirty.weight

    def _tidy(self, array: ArraySpec, key: bytes) -> None:
        """Joins a tile's pieces when they are many, so that reading it stays cheap."""
        pieces = self._pieces_of(array, key)
        if len(pieces) <= _LOOSE_PIECES:
            return
        if array.codec.cell.hasobject and stored_bytes(pieces) > _WORTH_JOINING:
            return
        old = [piece for piece in pieces if piece.stamp < self.draft.stamp]
        if len(old) >= _LOOSE_PIECES and (regions := _written(old)):
            box = bounds(regions)
            piece = self._pieces.store(array.id, array.layout, box, self._values(array, old, box))
            self.apply(ops.Compact(array.id, piece, self.draft.stamp - 1))
        # This writer's own are joined without the gaps, which other writers may be filling.
        if len(regions := _written(pieces[len(old) :])) > _LOOSE_PIECES:
            joined = union(regions)
            box = joined.common_box(self._whole(array))
            written = joined.bits()[box.within(joined)]
            values = self._values(array, pieces, box)[written]
            self._put(array, Region.masked(box.start, written), values)

    def _values(self, array: ArraySpec, pieces: Sequence[Piece], box: Region) -> Cells:
        values = np.empty(box.shape, array.codec.cell)
        self._assemble(pieces, Slab.of(box), box, values, array.fill())
        return values

    def _pieces_of(self, array: ArraySpec, key: bytes) -> tuple[Piece, ...]:
        tile = self.draft.get(TILES, array.id, key)
        return () if tile is None else tile.pieces

    def _whole(self, array: ArraySpec) -> Region:
        shape = self.draft.shape(array.id) or ()
        return Region((0,) * len(shape), shape)


def stored_bytes(pieces: Sequence[Piece]) -> int:
    return sum(piece.data.size for piece in pieces if isinstance(piece.data, Extent))


def _written(pieces: Sequence[Piece]) -> list[Region]:
    return [piece.region for piece in pieces if piece.data is not None]

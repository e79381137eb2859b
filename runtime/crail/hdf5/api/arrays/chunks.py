"""Shows a dataset's tiles as the chunks that an HDF5 file would have.

The store keeps tiles, in an encoding of its own. So a chunk's bytes are made when they are asked
for, and bytes that are given are decoded at once.
"""

import itertools
import math
import operator
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from h5py import h5d

from crail.hdf5.api.arrays.spec import ArraySpec
from crail.hdf5.api.arrays.workspace import Workspace, written_bits
from crail.hdf5.api.values.pipeline import FilterPipeline
from crail.hdf5.iod import types
from crail.hdf5.iod.records import TILES, Tile
from crail.hdf5.iod.regions import Mask, Region, Shape, tile_at, tile_key, touched_cells
from crail.hdf5.iod.selections import Hyperslab

# The latest listing, with the dataset and the count of operations for which it holds. Without it, a
# loop over `get_chunk_info` would list all chunks in every round.
_listings = weakref.WeakKeyDictionary[Workspace, tuple[bytes, int, list[Shape]]]()


class ChunkGrid:
    """A chunk is known by its offset, which is the position of its first element."""

    def __init__(self, workspace: Workspace, array: ArraySpec) -> None:
        if array.layout.chunks is None:
            raise RuntimeError("the dataset has no chunks")
        self._workspace = workspace
        self._array = array
        self._chunk = array.layout.chunks
        self._shape = workspace.pending.shape(array.id) or ()
        self._whole = Region((0,) * len(self._shape), self._shape)
        self._bytes = math.prod(self._chunk) * size_in_file(array.codec.kind)
        self._pipeline = FilterPipeline(array.layout.filters, self._bytes)
        self._is_early = array.layout.alloc_time == h5d.ALLOC_TIME_EARLY

    @property
    def capacity(self) -> int:
        return math.prod(-(-n // side) for n, side in zip(self._shape, self._chunk, strict=True))

    def written(self) -> list[Shape]:
        """Returns the offsets of the chunks that exist, in row-major order."""
        workspace, id = self._workspace, self._array.id
        workspace.flush_buffers(id)
        known = _listings.get(workspace)
        if known is None or known[:2] != (id, len(workspace.operations)):
            if self._is_early:
                offsets = list(_starts(self._whole, self._chunk))
            else:
                offsets = sorted(self._written_in(workspace.pending.scan(TILES, id), self._whole))
            known = _listings[workspace] = id, len(workspace.operations), offsets
        return known[2]

    def exists(self, offset: Shape) -> bool:
        box = self._box(offset)
        if 0 in box.shape or self._is_early:
            return 0 not in box.shape
        workspace, id, side = self._workspace, self._array.id, self._array.layout.tile
        workspace.flush_buffers(id)
        keys = (tile_key(start, side) for start in _starts(box, side))
        tiles = ((key, workspace.pending.get(TILES, id, key) or Tile()) for key in keys)
        return bool(self._written_in(tiles, box))

    def measure(self, offset: Shape) -> tuple[int, int]:
        """Returns a chunk's filter mask and size. With filters, that takes encoding it."""
        if not self._array.layout.filters or self._array.codec.cell.hasobject:
            return 0, self._bytes
        mask, data = self._encoded(offset)
        return mask, len(data)

    def read(self, offset: Shape) -> tuple[int, bytes]:
        self._check_direct(offset)
        if not self.exists(offset):
            raise RuntimeError(f"the chunk at {offset} has not been written")
        return self._encoded(offset)

    def write(self, offset: Shape, data: bytes, mask: int) -> None:
        self._check_direct(offset)
        box = self._box(offset)
        if 0 in box.shape:
            raise OSError(f"the chunk at {offset} lies outside {self._shape}; resize first")
        plain = np.frombuffer(self._pipeline.decode(mask, data), self._array.codec.cell)
        values = plain.reshape(self._chunk)[tuple(map(slice, box.shape))]
        self._workspace.write(self._array, Hyperslab.of(box), values)

    def offset_of(self, given: Sequence[Any]) -> Shape:
        offset = tuple(map(operator.index, given))
        if len(offset) != len(self._chunk):
            raise TypeError(f"the offset {offset} must have {len(self._chunk)} dimensions")
        if min(offset) < 0:
            raise ValueError(f"the offset {offset} is negative")
        return offset

    def containing(self, point: Shape) -> Shape:
        return tuple(at - at % side for at, side in zip(point, self._chunk, strict=True))

    def _box(self, offset: Shape) -> Region:
        return Region(offset, self._chunk).common_box(self._whole)

    def _encoded(self, offset: Shape) -> tuple[int, bytes]:
        box, values = self._box(offset), np.empty(self._chunk, self._array.codec.cell)
        if box.shape != self._chunk:
            values[...] = self._array.fill()
        self._workspace.read(self._array, Hyperslab.of(box), values[tuple(map(slice, box.shape))])
        return self._pipeline.encode(values.tobytes())

    def _check_direct(self, offset: Shape) -> None:
        if self._array.codec.cell.hasobject:
            cause = "chunks of references or variable-length values hold addresses in a file"
            raise TypeError(f"{cause}; read and write this dataset by indexing")
        if offset != self.containing(offset):
            raise OSError(f"{offset} is not the start of a chunk of {self._chunk}")

    def _written_in(self, tiles: Iterable[tuple[bytes, Tile]], within: Region) -> set[Shape]:
        found: set[Shape] = set()
        for key, tile in tiles:
            box = tile_at(key, self._array.layout.tile).common_box(within)
            if 0 in box.shape or not tile.fragments:
                continue
            last = tile.fragments[-1]
            if last.data is not None and not last.region.mask and last.region.covers(box):
                found.update(_starts(box, self._chunk))
                continue
            places = np.argwhere(touched_cells(box, written_bits(tile.fragments, box), self._chunk))
            found.update(map(tuple, (places * self._chunk + self.containing(box.start)).tolist()))
        return found


def storage_size(workspace: Workspace, array: ArraySpec) -> int:
    """Returns the bytes that the values would take in an HDF5 file."""
    layout = array.layout
    if layout.chunks:
        grid = ChunkGrid(workspace, array)
        return sum(grid.measure(offset)[1] for offset in grid.written())
    shape = workspace.pending.shape(array.id)
    is_early = layout.compact or layout.alloc_time == h5d.ALLOC_TIME_EARLY
    if shape is None or not (is_early or next(workspace.tiles(array), None)):
        return 0
    return math.prod(shape) * size_in_file(array.codec.kind)


def boxes_of(present: Mask, box: Region, chunk: Shape) -> Iterator[Region]:
    """Yields the parts of a box that lie in the `present` chunks, as one if all are."""
    if present.all():
        yield box
        return
    for place in np.argwhere(present).tolist():
        axes = zip(box.start, place, chunk, strict=True)
        yield Region(tuple((start // n + at) * n for start, at, n in axes), chunk).common_box(box)


def _starts(box: Region, side: Shape) -> Iterator[Shape]:
    """Yields the first element of each cell of a grid that the box reaches into."""
    axes = zip(box.start, box.stop, side, strict=True)
    return itertools.product(*(range(start - start % n, stop, n) for start, stop, n in axes))


def size_in_file(kind: types.Type) -> int:
    """In a file, a string of variable length takes 16 bytes in the place of its pointer."""
    match kind:
        case types.String(None):
            return 16
        case types.Array(base, shape):
            return size_in_file(base) * math.prod(shape)
        case types.Compound(size, members):
            return size + sum(size_in_file(each) - types.size_of(each) for _, _, each in members)
    return types.size_of(kind)

"""Regions of a dataset, and the grid of tiles in which its values are stored.

A tile is the store's own unit. It is made from the user's chunks by joining small ones and
splitting huge ones, so that a poor choice of chunks does not make the store slow.
"""

import math
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from crail.hdf5.iod.types import RANK
from crail.wire.fields import Count, Many

Shape = Annotated[Many[Count], Field(max_length=RANK)]
Mask = NDArray[np.bool_]

_SMALLEST_TILE = 64 << 10
# The size to aim for when a dataset has no chunks.
_PLAIN_TILE = 1 << 20
LARGEST_TILE = 4 << 20


class Region(NamedTuple):
    """A box of elements, or part of a box if it has a `mask`: one bit for each, deflated."""

    start: Shape
    shape: Shape
    mask: bytes = b""

    @classmethod
    def masked(cls, start: Shape, mask: Mask) -> "Region":
        packed = b"" if mask.all() else zlib.compress(np.packbits(mask).tobytes(), 1)
        return cls(start, mask.shape, packed)

    @classmethod
    def between(cls, start: Iterable[int], stop: Iterable[int]) -> "Region":
        first = tuple(start)
        return cls(first, tuple(max(b - a, 0) for a, b in zip(first, stop, strict=True)))

    @property
    def stop(self) -> Shape:
        return tuple(a + n for a, n in zip(self.start, self.shape, strict=True))

    def bits(self) -> Mask:
        """Returns an array of the box's shape that is True for the elements in the region."""
        if not self.mask:
            return np.ones(self.shape, bool)
        count = math.prod(self.shape)
        try:
            packed = zlib.decompressobj().decompress(self.mask, count // 8 + 2)
        except zlib.error:
            packed = b""
        if len(packed) != -(-count // 8):
            raise ValueError("a region's mask does not fit its shape")
        bits = np.unpackbits(np.frombuffer(packed, np.uint8), count=count)
        return bits.view(bool).reshape(self.shape)

    def within(self, outer: "Region") -> tuple[slice, ...]:
        """Returns the index that selects this box from an array which holds `outer`."""
        places = zip(self.start, self.shape, outer.start, strict=True)
        return tuple(slice(a - origin, a - origin + n) for a, n, origin in places)

    def common_box(self, other: "Region") -> "Region":
        return Region.between(map(max, self.start, other.start), map(min, self.stop, other.stop))

    def overlaps(self, other: "Region") -> bool:
        box = self.common_box(other)
        if 0 in box.shape:
            return False
        if not (self.mask or other.mask):
            return True
        return bool((self.bits()[box.within(self)] & other.bits()[box.within(other)]).any())

    def covers(self, other: "Region") -> bool:
        if self.common_box(other).shape != other.shape:
            return False
        return not self.mask or not (other.bits() & ~self.bits()[other.within(self)]).any()

    def beyond(self, shape: Shape) -> list["Region"]:
        """Returns boxes that together cover the part of this box that lies outside `shape`."""
        start, stop = self.start, self.stop
        return [
            Region.between((*start[:axis], max(start[axis], limit), *start[axis + 1 :]), stop)
            for axis, limit in enumerate(shape)
            if stop[axis] > limit
        ]

    def fits(self, shape: Shape) -> bool:
        return not any(self.overlaps(box) for box in self.beyond(shape))


def bounds(regions: Sequence[Region]) -> Region:
    """Returns the smallest box that contains all the regions."""
    starts = zip(*(region.start for region in regions), strict=True)
    stops = zip(*(region.stop for region in regions), strict=True)
    return Region.between(map(min, starts), map(max, stops))


def union(regions: Sequence[Region]) -> Region:
    box = bounds(regions)
    mask = np.zeros(box.shape, bool)
    for region in regions:
        mask[region.within(box)] |= region.bits()
    return Region.masked(box.start, mask)


def touched_cells(box: Region, bits: Mask, side: Shape) -> Mask:
    """Returns, for each cell of a grid that the box reaches into, whether a bit in it is set."""
    for axis, (start, size, n) in enumerate(zip(box.start, box.shape, side, strict=True)):
        edges = np.arange(-(start % n), size, n).clip(0)
        bits = np.logical_or.reduceat(bits, edges, axis)
    return bits


def whole_cells(box: Region, bits: Mask, side: Shape) -> Mask:
    """Sets all of the box's bits in each cell of a grid that has one set."""
    touched = touched_cells(box, bits, side)
    axes = zip(box.start, box.shape, side, strict=True)
    return touched[np.ix_(*((np.arange(size) + start % n) // n for start, size, n in axes))]


def tile_key(point: Shape, tile: Shape) -> bytes:
    """Returns the key of the tile that holds a point. Keys sort in row-major order."""
    return struct.pack(f">{len(tile)}Q", *[at // n for at, n in zip(point, tile, strict=True)])


def tile_at(key: bytes, tile: Shape) -> Region:
    index = struct.unpack(f">{len(tile)}Q", key)
    return Region(tuple(i * n for i, n in zip(index, tile, strict=True)), tile)


def choose_tile(
    shape: Shape, maxshape: tuple[int | None, ...], chunks: Shape | None, itemsize: int
) -> Shape:
    """Chooses a tile of whole chunks, or of whole rows without chunks, if their size allows."""
    tile = list(chunks or [1] * len(shape))
    for axis in range(len(tile)):
        row = math.prod(tile[axis + 1 :]) * itemsize
        tile[axis] = min(tile[axis], max(LARGEST_TILE // row, 1))
    wanted = _SMALLEST_TILE if chunks else _PLAIN_TILE
    # Grow the tile within the current shape first, since that predicts the dataset's use better
    # than its maximum shape does.
    for limits, axes in (shape, reversed(range(len(tile)))), (maxshape, range(len(tile))):
        for axis in axes:
            factor = wanted // (math.prod(tile) * itemsize)
            if (limit := limits[axis]) is not None:
                factor = min(factor, -(-limit // tile[axis]))
            tile[axis] *= max(factor, 1)
    return tuple(tile)

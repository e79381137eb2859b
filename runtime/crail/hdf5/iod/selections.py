"""Indexing, by h5py's rules: which elements an index picks, and how they fall into tiles."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from crail.hdf5.iod.regions import Region, Shape

Indices = NDArray[np.int64]
# The positions picked along one axis, ascending.
Axis: TypeAlias = range | Indices


class Hyperslab(NamedTuple):
    """Selects every combination of the positions in `axes`.

    `shape` is the shape of the result as the user sees it, without the axes that were indexed by an
    integer. `counts` has the number of positions on every axis.
    """

    axes: tuple[Axis, ...]
    shape: Shape

    @classmethod
    def of(cls, box: Region) -> "Hyperslab":
        return cls(tuple(map(range, box.start, box.stop)), box.shape)

    @property
    def counts(self) -> Shape:
        return tuple(map(len, self.axes))

    def clip(self, box: Region) -> "SelectionPart | None":
        """Returns the part that lies in a box, or None if there is none."""
        clipped = [
            _clip(axis, start, start + size)
            for axis, start, size in zip(self.axes, box.start, box.shape, strict=True)
        ]
        if not all(len(axis) for _, axis in clipped):
            return None
        return SelectionPart(
            tuple(at for at, _ in clipped), Hyperslab(tuple(axis for _, axis in clipped), ())
        )

    def by_tile(self, tile: Shape) -> Iterator["SelectionPart"]:
        return (SelectionPart(at, Hyperslab(axes, ())) for at, axes in _grid(self.axes, tile))

    def partition(self, tile: Shape, count: int) -> list["SelectionPart"]:
        """Splits it into about `count` parts, across the first axis that spans several tiles."""
        box = self.bounds()
        sides = list(box.stop)
        for axis, side in enumerate(tile):
            if box.start[axis] // side < (box.stop[axis] - 1) // side:
                sides[axis] = -(-box.shape[axis] // (count * side)) * side
                break
        return list(self.by_tile(tuple(sides)))

    def bounds(self) -> Region:
        start = tuple([int(axis[0]) for axis in self.axes])
        return Region(start, tuple([int(axis[-1] - axis[0]) + 1 for axis in self.axes]))

    def relative_to(self, origin: Shape) -> tuple[Any, ...]:
        """Returns a numpy index into an array whose first element is the one at `origin`."""
        pairs = list(zip(self.axes, origin, strict=True))
        if sum(not isinstance(axis, range) for axis in self.axes) > 1:
            return np.ix_(*(positions(axis) - start for axis, start in pairs))
        return (*(_shifted(axis, start) for axis, start in pairs), ...)

    def offsets(self, box: Region) -> Indices:
        """Returns each element's position in the box, counted in row-major order."""
        offsets = np.zeros((), np.int64)
        for axis, start, size in zip(self.axes, box.start, box.shape, strict=False):
            offsets = np.add.outer(offsets * size, positions(axis) - start)
        return offsets


class PointSelection(NamedTuple):
    """Selects single elements in any order. Each has a row of `coordinates`."""

    coordinates: Indices

    @property
    def shape(self) -> Shape:
        return (len(self.coordinates),)

    @property
    def counts(self) -> Shape:
        return self.shape

    def clip(self, box: Region) -> "SelectionPart | None":
        inside = (self.coordinates >= box.start) & (self.coordinates < box.stop)
        at = np.flatnonzero(inside.all(axis=1))
        return SelectionPart((at,), PointSelection(self.coordinates[at])) if len(at) else None

    def by_tile(self, tile: Shape) -> Iterator["SelectionPart"]:
        tiles = self.coordinates // tile
        order = np.lexsort(tiles.T[::-1])
        edges = np.flatnonzero(np.diff(tiles[order], axis=0).any(axis=1))
        for at in np.split(order, edges + 1) if len(order) else ():
            yield SelectionPart((at,), PointSelection(self.coordinates[at]))

    def bounds(self) -> Region:
        first, last = self.coordinates.min(axis=0), self.coordinates.max(axis=0)
        return Region.between(first.tolist(), (last + 1).tolist())

    def relative_to(self, origin: Shape) -> tuple[Any, ...]:
        return tuple((self.coordinates - origin).T)

    def offsets(self, box: Region) -> Indices:
        return np.asarray(np.ravel_multi_index(self.relative_to(box.start), box.shape), np.int64)


Selection: TypeAlias = Hyperslab | PointSelection


class SelectionPart(NamedTuple):
    """Part of a selection. `at` indexes it in an array shaped as the whole selection's `counts`."""

    at: tuple[Any, ...]
    selection: Selection


def select(shape: Shape, index: Sequence[Any]) -> Selection:
    """Turns a user's index into a selection, and raises what h5py would for a bad one."""
    if len(index) == 1 and isinstance(mask := index[0], np.ndarray) and mask.dtype.kind == "b":
        if mask.shape == shape and len(shape) > 1:
            return PointSelection(np.argwhere(mask))
        if mask.shape != shape[:1]:
            raise TypeError(f"a mask of shape {mask.shape} does not suit shape {shape}")
    axes: list[Axis] = []
    result = []
    lists = 0
    for item, size in zip(_expanded(index, len(shape)), shape, strict=True):
        if isinstance(item, slice):
            axis: Axis = range(*item.indices(size))
            if item.step is not None and item.step < 1:
                raise ValueError(f"a slice's step must be at least 1, not {item.step}")
        elif isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0:
            axis = _listed(item, size)
            lists += 1
        elif hasattr(item, "indices"):
            start, stride, count, block = item.indices(size)  # h5py.MultiBlockSlice
            axis = np.add.outer(start + stride * np.arange(count), np.arange(block)).ravel()
        else:
            position = _position(item, size)
            axes.append(range(position, position + 1))
            continue
        axes.append(axis)
        result.append(len(axis))
    if lists > 1:
        raise TypeError("only one index may be a list or an array")
    return Hyperslab(tuple(axes), tuple(result))


def broadcast(values: NDArray[Any], selection: Selection) -> NDArray[Any]:
    """Returns one value for each selected element, in the shape of the selection's `counts`."""
    shape = selection.shape
    if values.shape != shape:
        if isinstance(selection, PointSelection) and values.size == math.prod(shape):
            return values.reshape(shape)
        given = values.shape
        while values.ndim > len(shape) and values.shape[0] == 1:
            values = values.reshape(values.shape[1:])
        try:
            values = np.broadcast_to(values, shape)
        except ValueError:
            raise TypeError(f"cannot broadcast {given} to {shape}") from None
    return values.reshape(selection.counts)


def positions(axis: Axis) -> Indices:
    return np.arange(axis.start, axis.stop, axis.step) if isinstance(axis, range) else axis


def _expanded(index: Sequence[Any], rank: int) -> list[Any]:
    """Returns one item for each axis, with whole slices for an ellipsis or for missing axes."""
    items = [item for item in index if item is not Ellipsis]
    if any(item is None for item in items):
        raise TypeError("a dataset cannot be indexed with None or numpy.newaxis")
    if len(index) > len(items) + 1:
        raise ValueError("an index may have only one ellipsis")
    if len(items) > rank:
        raise ValueError(f"{len(items)} indices for {rank} dimensions")
    if len(items) < rank:
        gap = next((i for i, item in enumerate(index) if item is Ellipsis), len(items))
        items[gap:gap] = [slice(None)] * (rank - len(items))
    return items


def _position(item: Any, size: int) -> int:
    try:
        position = operator.index(item)
    except TypeError:
        raise TypeError(f"cannot index a dataset with {item!r}") from None
    if not -size <= position < size:
        raise IndexError(f"index {position} is out of range for an axis of {size}")
    return position % size


def _listed(item: Any, size: int) -> Indices:
    if isinstance(item, range) and item and not all(-size <= item[at] < size for at in (0, -1)):
        raise IndexError(f"{item} is out of range for an axis of {size}")
    array = np.asarray(item)
    if array.ndim != 1:
        raise TypeError("an index array must have one dimension")
    if array.dtype.kind == "b":
        if len(array) != size:
            raise TypeError(f"a mask of {len(array)} does not suit an axis of {size}")
        return array.nonzero()[0]
    if array.size and array.dtype.kind not in "iu":
        raise TypeError("an index array must hold integers or booleans")
    if array.size and not -size <= int(array.min()) <= int(array.max()) < size:
        raise IndexError(f"an index is out of range for an axis of {size}")
    array = array.astype(np.int64)
    array[array < 0] += size
    if (np.diff(array) <= 0).any():
        raise TypeError("the indices in a list must be in increasing order")
    return array


def _before(axis: Axis, position: int) -> int:
    """Counts the positions of the axis that are less than this one."""
    if isinstance(axis, range):
        return min(max(-((axis.start - position) // axis.step), 0), len(axis))
    return int(np.searchsorted(axis, position))


def _clip(axis: Axis, start: int, stop: int) -> tuple[slice, Axis]:
    at = slice(_before(axis, start), _before(axis, stop))
    return at, axis[at]


def _cut(axis: Axis, side: int) -> Iterator[tuple[slice, Axis]]:
    """Splits an axis's positions at the multiples of `side`."""
    done = 0
    while done < len(axis):
        end = _before(axis, (int(axis[done]) // side + 1) * side)
        yield slice(done, end), axis[done:end]
        done = end


def _grid(
    axes: tuple[Axis, ...], tile: Shape
) -> Iterator[tuple[tuple[slice, ...], tuple[Axis, ...]]]:
    """Yields the part of the axes that lies in each tile.

    itertools.product would list every axis's parts first, and a huge dataset has too many.
    """
    if not axes:
        yield (), ()
        return
    for at, axis in _cut(axes[0], tile[0]):
        for inner_at, inner in _grid(axes[1:], tile[1:]):
            yield (at, *inner_at), (axis, *inner)


def _shifted(axis: Axis, origin: int) -> slice | Indices:
    if isinstance(axis, range):
        return slice(axis.start - origin, axis.stop - origin, axis.step)
    return axis - origin

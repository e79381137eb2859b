"""Works out which elements of a source a selection in a virtual dataset stands for.

A mapping pairs its two sides' elements in row-major order. Mostly both have the same shape, apart
from axes of length 1, and then each axis is mapped alone and a slice stays a slice. Leading axes
that are reshaped are mapped together. Only masks and irregular mappings go element by element.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from crail.hdf5.api.values.mappings import MappedSelection, Slab
from crail.hdf5.api.values.references import StoredSelection
from crail.hdf5.iod.regions import Shape
from crail.hdf5.iod.selections import (
    Axis,
    Hyperslab,
    Indices,
    PointSelection,
    Selection,
    positions,
)

ENDLESS = (1 << 63) - 1


class Overlap(NamedTuple):
    """The elements of a request that one mapping provides.

    `at` indexes them in an array that is shaped as the request's `counts`, and gives an array of
    `shape`. In row-major order, they are the elements of all the `sources`, one after another.
    """

    at: tuple[Any, ...]
    shape: Shape
    sources: Sequence[Selection]


def count_below(slab: Slab, limit: int) -> int:
    """Counts the positions of an unlimited slab that are less than `limit`."""
    span = max(limit - slab.start, 0)
    if slab.block is None:
        return span
    return span // slab.stride * slab.block + min(span % slab.stride, slab.block)


def end_of(slab: Slab, count: int) -> int:
    """Returns the size of the shortest axis that holds a slab's first `count` positions."""
    if count == 0:
        return 0
    blocks, rest = divmod(count - 1, slab.block or count)
    return slab.start + blocks * slab.stride + rest + 1


def bounds_of(selection: MappedSelection, shape: Shape) -> tuple[Shape, Shape]:
    """Returns where a selection in a dataset of this shape starts and stops on each axis."""
    if selection.form == "all":
        return (0,) * len(shape), shape
    if selection.form == "blocks":
        rows = StoredSelection("blocks", selection.corners).rows(len(shape))
        return tuple(rows[:, 0].min(axis=0).tolist()), tuple((rows[:, 1].max(axis=0) + 1).tolist())
    stops = (
        end_of(slab, slab.blocks * slab.block) if slab.blocks and slab.block else ENDLESS
        for slab in selection.slabs
    )
    return tuple(slab.start for slab in selection.slabs), tuple(stops)


def numbered_block(selection: MappedSelection, number: int) -> MappedSelection:
    """Returns one of the blocks on a selection's unlimited axis."""
    slabs = (
        slab._replace(start=slab.start + number * slab.stride, blocks=1)
        if slab.is_unlimited
        else slab
        for slab in selection.slabs
    )
    return selection._replace(slabs=tuple(slabs))


def elements_of(selection: MappedSelection, shape: Shape, unlimited: int = 0) -> Selection:
    """Of an unlimited axis, it takes the first `unlimited` positions."""
    if selection.form == "all":
        return Hyperslab(tuple(map(range, shape)), ())
    if selection.form == "blocks":
        stored = StoredSelection("blocks", selection.corners)
        return stored.selection((ENDLESS,) * len(shape))
    return Hyperslab(tuple(_axis(slab, unlimited) for slab in selection.slabs), ())


def overlap(request: Selection, virtual: Selection, source: Selection) -> Overlap | None:
    """The two sides of the mapping must have the same number of elements."""
    if 0 in virtual.counts:
        return None
    if not (
        isinstance(request, Hyperslab)
        and isinstance(virtual, Hyperslab)
        and isinstance(source, Hyperslab)
    ):
        return _overlap_of_points(request, virtual, source)
    shared = list(map(_intersect, request.axes, virtual.axes))
    places = Hyperslab(tuple(at for at, _ in shared), ())
    if 0 in places.counts:
        return None
    at = places.relative_to((0,) * len(shared))
    sources = _project([ordinals for _, ordinals in shared], virtual.counts, source)
    return Overlap(at, places.counts, list(sources))


def _axis(slab: Slab, unlimited: int) -> Axis:
    start, stride, blocks, block = slab
    count = unlimited if blocks is None or block is None else blocks * block
    if block is None or block == stride or count <= block:
        return range(start, start + count)
    if block == 1:
        return range(start, start + count * stride, stride)
    numbers, rests = np.divmod(np.arange(count), block)
    return np.asarray(start + numbers * stride + rests)


def _intersect(one: Axis, other: Axis) -> tuple[Axis, Axis]:
    """Returns where the positions that two axes share lie in each of them."""
    if isinstance(one, range) and isinstance(other, range):
        step = math.lcm(one.step, other.step)
        sparse, dense = (one, other) if one.step >= other.step else (other, one)
        if step == sparse.step:
            skipped = max(-((sparse.start - dense.start) // step), 0)
            shared = range(sparse.start + skipped * step, min(sparse.stop, dense.stop), step)
            if not shared or shared.start not in dense:
                return range(0), range(0)
            return _within(one, shared), _within(other, shared)
    if len(one) > len(other):
        return _intersect(other, one)[::-1]
    places = _places(other, positions(one))
    (found,) = (places >= 0).nonzero()
    return found, places[found]


def _within(axis: range, part: range) -> range:
    first, step = axis.index(part.start), part.step // axis.step
    return range(first, first + len(part) * step, step)


def _places(axis: Axis, wanted: Indices) -> Indices:
    """Returns where each position lies in an axis, or -1 if it does not."""
    if isinstance(axis, range):
        places, rests = np.divmod(wanted - axis.start, axis.step)
        return np.where((rests == 0) & (places >= 0) & (places < len(axis)), places, -1)
    places = np.searchsorted(axis, wanted).clip(max=len(axis) - 1)
    return np.where(axis[places] == wanted, places, -1)


def _pick(axis: Axis, places: Axis) -> Axis:
    if isinstance(places, range):
        return axis[places.start : places.stop : places.step]
    if places[-1] - places[0] + 1 == len(places):
        return axis[int(places[0]) : int(places[-1]) + 1]
    return _take(axis, places)


def _take(axis: Axis, places: Indices) -> Indices:
    return axis.start + places * axis.step if isinstance(axis, range) else axis[places]


def _project(ordinals: Sequence[Axis], counts: Shape, source: Hyperslab) -> Iterator[Hyperslab]:
    """Yields the source's elements for those at `ordinals` in a virtual side of `counts`."""
    axes = list(source.axes)
    ours = [axis for axis, count in enumerate(counts) if count > 1]
    theirs = [axis for axis, count in enumerate(source.counts) if count > 1]
    while ours and counts[ours[-1]] == len(axes[theirs[-1]]):
        axis = theirs.pop()
        axes[axis] = _pick(axes[axis], ordinals[ours.pop()])
    if not ours:
        yield Hyperslab(tuple(axes), ())
        return
    # The axes that are left differ in shape. Each row of the source's gives one hyperslab.
    flat = np.zeros(1, np.int64)
    for axis in ours:
        flat = np.add.outer(flat * counts[axis], positions(ordinals[axis])).ravel()
    sizes = [source.counts[axis] for axis in theirs]
    for row in np.split(flat, np.flatnonzero(np.diff(flat // sizes[-1])) + 1):
        *outer, _ = map(int, np.unravel_index(row[0], sizes))
        places: list[Axis] = [*(range(at, at + 1) for at in outer), row % sizes[-1]]
        for axis, picked in zip(theirs, places, strict=True):
            axes[axis] = _pick(source.axes[axis], picked)
        yield Hyperslab(tuple(axes), ())


def _overlap_of_points(request: Selection, virtual: Selection, source: Selection) -> Overlap | None:
    if isinstance(virtual, PointSelection) and isinstance(request, Hyperslab):
        ordinals, at = _find(virtual.coordinates, request)
    elif isinstance(virtual, PointSelection) and isinstance(request, PointSelection):
        box = virtual.bounds()
        if (part := request.clip(box)) is None:
            return None
        places = _places(virtual.offsets(box), part.selection.offsets(box))
        ordinals, at = places[places >= 0], (part.at[0][places >= 0],)
    elif isinstance(request, PointSelection) and isinstance(virtual, Hyperslab):
        found, inside = _find(request.coordinates, virtual)
        ordinals, at = np.ravel_multi_index(inside, virtual.counts), (found,)
    else:
        # Only the source is irregular, so take its points as one axis.
        line = Hyperslab((range(source.counts[0]),), ())
        if (shared := overlap(request, virtual, line)) is None:
            return None
        parts = [part.offsets(line.bounds()) for part in shared.sources]
        return shared._replace(sources=[_elements_at(source, part) for part in parts])
    return Overlap(at, ordinals.shape, [_elements_at(source, ordinals)]) if len(ordinals) else None


def _find(points: Indices, slab: Hyperslab) -> tuple[Indices, tuple[Indices, ...]]:
    """Returns the numbers of the points that lie in a hyperslab, and their places on its axes."""
    places = np.stack(list(map(_places, slab.axes, points.T)))
    found = np.flatnonzero((places >= 0).all(axis=0))
    return found, tuple(places[:, found])


def _elements_at(source: Selection, ordinals: Indices) -> Selection:
    if isinstance(source, PointSelection):
        return PointSelection(source.coordinates[ordinals])
    if not source.axes:
        return source
    places = np.unravel_index(ordinals, source.counts)
    return PointSelection(np.stack(list(map(_take, source.axes, places)), axis=1))

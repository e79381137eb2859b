"""References to objects and to regions of datasets. They are instances of h5py's own classes."""

import math
from typing import Any, Literal, NamedTuple

import h5py
import numpy as np
from h5py import h5s

from crail.hdf5.iod.records import ID_BYTES
from crail.hdf5.iod.regions import Region, Shape
from crail.hdf5.iod.selections import Axis, Hyperslab, Indices, PointSelection, Selection, positions
from crail.wire.framing import decode, encode

BLOCKS = 1 << 20


class Reference(h5py.Reference):  # type: ignore[misc]
    """A reference to an object. `group[reference]` opens it, from any group of its container."""

    _cell = b""

    def __bool__(self) -> bool:
        return bool(self._cell)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reference) and self._cell == other._cell

    def __hash__(self) -> int:
        return hash(self._cell)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_cell, (self._cell, isinstance(self, RegionReference))

    def __repr__(self) -> str:
        what = "region" if isinstance(self, RegionReference) else "object"
        return f"<HDF5 {what} reference{'' if self else ' (null)'}>"


class RegionReference(Reference, h5py.RegionReference):  # type: ignore[misc]
    """A reference to some elements of a dataset. `dataset[reference]` reads them."""


class StoredSelection(NamedTuple):
    """The selection of a region reference, in the form that HDF5 gives it.

    Each row of `numbers` is a point, or the first and the last element of a block.
    """

    form: Literal["all", "none", "points", "blocks"]
    numbers: bytes = b""

    @classmethod
    def listing(cls, form: Literal["points", "blocks"], rows: Any) -> "StoredSelection":
        return cls(form, np.asarray(rows, "<i8").tobytes())

    @classmethod
    def of(cls, selection: Selection) -> "StoredSelection":
        if 0 in selection.counts:
            return cls("none")
        if isinstance(selection, PointSelection):
            return cls.listing("points", selection.coordinates)
        if not selection.axes:
            return cls("all")
        check_blocks(math.prod(map(_count_runs, selection.axes)))
        runs = list(map(_runs, selection.axes))
        picks = np.unravel_index(np.arange(math.prod(map(len, runs))), list(map(len, runs)))
        corners = [own[pick] for own, pick in zip(runs, picks, strict=True)]
        return cls.listing("blocks", np.stack(corners, axis=-1))

    def rows(self, rank: int) -> Indices:
        rows = np.frombuffer(self.numbers, "<i8")
        return rows.reshape(-1, 2, rank) if self.form == "blocks" else rows.reshape(-1, rank)

    def select_in(self, space: Any) -> Any:
        """Makes this the selection of one of h5py's dataspaces, and returns that."""
        if self.form != "all":
            space.select_none()
        if self.form == "points":
            space.select_elements(self.rows(len(space.shape)).astype("u8"))
        elif self.form == "blocks":
            for first, last in self.rows(len(space.shape)):
                start, block = tuple(first.tolist()), tuple((last - first + 1).tolist())
                space.select_hyperslab(start, (1,) * len(start), block=block, op=h5s.SELECT_OR)
        return space

    def selection(self, shape: Shape) -> Selection:
        rank = len(shape)
        if self.form in ("all", "none"):
            return Hyperslab.of(Region((0,) * rank, shape if self.form == "all" else (0,) * rank))
        rows = self.rows(rank)
        if (rows >= shape).any():
            raise ValueError(f"the region lies outside the dataset's shape, {shape}")
        if self.form == "points":
            return PointSelection(rows)
        axes = tuple(_covered(rows[:, 0, axis], rows[:, 1, axis]) for axis in range(rank))
        counts = tuple(map(len, axes))
        # If the blocks fill the whole grid of those positions, they form a hyperslab.
        if math.prod(counts) == (rows[:, 1] - rows[:, 0] + 1).prod(axis=1).sum():
            return Hyperslab(axes, counts)
        points = [np.argwhere(np.ones(last - first + 1, bool)) + first for first, last in rows]
        return PointSelection(np.unique(np.concatenate(points), axis=0))


def check_blocks(count: int) -> None:
    """Bounds a region's blocks. Each step of a stride is one, so a short index can mean many."""
    if count > BLOCKS:
        raise ValueError(f"a region reference may have {BLOCKS} blocks, and this has {count}")


def from_cell(cell: bytes, region: bool) -> Reference:
    reference = RegionReference() if region else Reference()
    reference._cell = cell
    return reference


def to_cell(reference: object, region: bool) -> bytes:
    if reference is None:
        return b""
    wanted = "a region" if region else "an object"
    if not isinstance(reference, h5py.Reference) or (
        isinstance(reference, h5py.RegionReference) != region
    ):
        raise TypeError(f"cannot convert {reference!r} to {wanted} reference")
    if isinstance(reference, Reference):
        return reference._cell
    if reference:
        raise ValueError("this reference points into an HDF5 file, not into a container")
    return b""


def make_cell(id: bytes, area: StoredSelection | None = None) -> bytes:
    return id if area is None else id + encode(area)


def split_cell(cell: bytes) -> tuple[bytes, StoredSelection | None]:
    return cell[:ID_BYTES], StoredSelection(*decode(cell[ID_BYTES:])) if cell[ID_BYTES:] else None


def target_of(reference: object) -> tuple[bytes, StoredSelection | None]:
    cell = to_cell(reference, isinstance(reference, h5py.RegionReference))
    if not cell:
        raise ValueError("the reference is null")
    return split_cell(cell)


def _count_runs(axis: Axis) -> int:
    return len(axis) if isinstance(axis, range) and axis.step > 1 else len(_runs(axis))


def _runs(axis: Axis) -> Indices:
    """Returns a row for each unbroken run of positions, with its first and its last."""
    if isinstance(axis, range) and axis.step == 1:
        return np.array([(axis[0], axis[-1])])
    picked = positions(axis)
    (gaps,) = (np.diff(picked) > 1).nonzero()
    return np.stack([picked[np.r_[0, gaps + 1]], picked[np.r_[gaps, -1]]], axis=1)


def _covered(firsts: Indices, lasts: Indices) -> Axis:
    """Returns the positions of one axis that lie in any of the blocks."""
    spans = set(zip(firsts.tolist(), (lasts + 1).tolist(), strict=True))
    if len(spans) == 1:
        return range(*spans.pop())
    return np.unique(np.concatenate([np.arange(*span) for span in spans]))

"""Stores a fragment's values, and reads back as few of its bytes as a selection needs.

A fragment that is not compressed is read by byte ranges, so a small selection from a large tile
moves little data. A compressed one has to be read whole, and is cached once it is decoded.
"""

import functools
import math
import zlib
from typing import Any

import numpy as np
from h5py.h5z import FILTER_DEFLATE, FILTER_FLETCHER32, FILTER_SHUFFLE

from crail.hdf5.api.values import cells
from crail.hdf5.api.values.cells import Cells
from crail.hdf5.container.cache import BoundedCache
from crail.hdf5.container.data import DataFiles
from crail.hdf5.iod.records import DataExtent, Fragment, Layout
from crail.hdf5.iod.regions import Region
from crail.hdf5.iod.selections import Hyperslab, Indices, Selection
from crail.wire.arena import PAGE

# Up to this size, values are kept in the tile's record and not in a data file.
_INLINE_BYTES = 512
# A read moves whole pages, to check them. So one across a gap of this size moves no more than two.
_GAP_BYTES = PAGE
_MIN_INDEXED_BYTES = 128 << 10
_OFFSET = np.dtype("<i8")
_DECODED_BYTES = 32 << 20


class FragmentStore:
    def __init__(self, files: DataFiles) -> None:
        self._files = files
        self._decoded = BoundedCache[DataExtent, Cells](_DECODED_BYTES)

    def store(self, dataset: bytes, layout: Layout, region: Region, values: Cells) -> Fragment:
        """Stores values as a fragment. Any compression filter of the dataset means deflate here."""
        if values.dtype.hasobject and cells.size_in_bytes(values) >= _MIN_INDEXED_BYTES:
            return Fragment(
                region, self._store_indexed(dataset, values.ravel().tolist()), "indexed"
            )
        codes = {filter.code: filter.settings for filter in layout.filters}
        compressed = bool(codes.keys() - {FILTER_SHUFFLE, FILTER_FLETCHER32})
        if not (compressed or values.dtype.hasobject or values.nbytes <= _INLINE_BYTES):
            extent, room = self._files.reserve(values.nbytes, dataset)
            room.view(values.dtype).reshape(values.shape)[...] = values
            return Fragment(region, extent)
        fragment = Fragment(region, data := cells.pack(values))
        if compressed:
            shuffled = FILTER_SHUFFLE in codes and not values.dtype.hasobject
            plain = _transposed(data, values.itemsize) if shuffled else data
            smaller = zlib.compress(plain, min((*codes.get(FILTER_DEFLATE, ()), 1)[0], 9))
            if len(smaller) < len(data):
                fragment = Fragment(region, data := smaller, "shuffle" if shuffled else "deflate")
        return (
            fragment
            if len(data) <= _INLINE_BYTES
            else fragment._replace(data=self._files.add(data, dataset))
        )

    def read(self, fragment: Fragment, selection: Selection, target: Cells, fill: Cells) -> None:
        """Copies the selected elements, which lie in the fragment's box, to `target`."""
        region, data = fragment.region, fragment.data
        dtype = target.dtype
        plain = data if type(data) is DataExtent and fragment.codec == "raw" else None
        if dtype.hasobject:
            plain = data if type(data) is DataExtent and fragment.codec == "indexed" else None
        fetch = self._read_indexed if dtype.hasobject else self._read_elements
        if data is None:
            target[...] = fill
        elif region.mask:
            held = _masked_offsets(region)
            wanted = selection.offsets(region)
            # Only the elements under the mask are stored, so find each wanted one's rank there.
            ranks = np.minimum(np.searchsorted(held, wanted), len(held) - 1)
            present = held[ranks] == wanted
            if plain is None:
                target[present] = self._read_whole(fragment, dtype)[ranks[present]]
            elif present.any():
                target[present] = fetch(plain, ranks[present], dtype)
        elif plain is None:
            whole = self._read_whole(fragment, dtype).reshape(region.shape)
            target[...] = whole[selection.relative_to(region.start)]
        elif dtype.hasobject or not (
            isinstance(selection, Hyperslab) and self._read_runs(plain, region, selection, target)
        ):
            target[...] = fetch(plain, selection.offsets(region), dtype)

    def _store_indexed(self, dataset: bytes, parts: list[bytes]) -> DataExtent:
        offsets = np.cumsum([(len(parts) + 1) * _OFFSET.itemsize, *map(len, parts)]).astype(_OFFSET)
        return self._files.add(b"".join([offsets.tobytes(), *parts]), dataset)

    def _read_indexed(self, extent: DataExtent, places: Indices, dtype: np.dtype[Any]) -> Cells:
        """Reads cells of variable length: first their offsets, then adjacent cells in one range."""
        flat = np.ravel(places)
        spans = self._read_elements(extent, np.stack([flat, flat + 1], axis=1), _OFFSET)
        ends = np.cumsum(spans[:, 1] - spans[:, 0])
        starts = np.r_[0, ends[:-1]]
        memory = np.empty(int(ends[-1]), np.uint8).data
        firsts = np.flatnonzero(np.r_[True, spans[1:, 0] != spans[:-1, 1]])
        lasts = np.r_[firsts[1:] - 1, -1]
        runs = zip(spans[firsts, 0].tolist(), starts[firsts], ends[lasts], strict=True)
        self._files.read_into(extent.file, [(extent.offset + at, memory[a:b]) for at, a, b in runs])
        found = [bytes(memory[a:b]) for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]
        return cells.from_list(found, dtype).reshape(np.shape(places))

    def _read_whole(self, fragment: Fragment, dtype: np.dtype[Any]) -> Cells:
        extent = fragment.data
        if not isinstance(extent, DataExtent):
            return _decode(extent or b"", fragment.codec, dtype)
        if (known := self._decoded.get(extent)) is not None:
            return known
        decoded = _decode(self._files.read(extent), fragment.codec, dtype)
        return self._decoded.add(extent, decoded, extent.size + decoded.nbytes)

    def _read_runs(
        self, extent: DataExtent, region: Region, slab: Hyperslab, target: Cells
    ) -> bool:
        """Reads a hyperslab as runs of bytes, or returns False if single elements cost less.

        One axis is chosen as the split. For each combination of positions on the axes before it,
        one run covers the selection's span on that axis and all of the later axes.
        """
        # Choose the split that moves the fewest bytes, counting each request as a gap's worth.
        stride, count, best = extent.size, 1, (math.inf, 0, 0, 0)
        for at, (axis, size) in enumerate(zip(slab.axes, region.shape, strict=True)):
            stride //= size
            span = int(axis[-1] - axis[0]) + 1
            best = min(best, (count * (span * stride + _GAP_BYTES), at, span, stride))
            count *= len(axis)
        cost, split, span, stride = best
        if cost > count * (target.itemsize + _GAP_BYTES):
            return False
        first = int(slab.axes[split][0])
        starts = [0]
        for axis, origin, size in zip(slab.axes[:split], region.start, region.shape, strict=False):
            starts = [start * size + int(at) - origin for start in starts for at in axis]
        shape = (*target.shape[:split], span, *region.shape[split + 1 :])
        direct = shape == target.shape and target.flags.c_contiguous
        buffer = target if direct else np.empty(shape, target.dtype)
        memory = buffer.reshape(-1).view(np.uint8).data
        run, step = span * stride, region.shape[split] * stride
        base = extent.offset + (first - region.start[split]) * stride
        ranges = [(base + s * step, memory[i * run : (i + 1) * run]) for i, s in enumerate(starts)]
        self._files.read_into(extent.file, ranges)
        if shape != target.shape:
            kept = Hyperslab((*map(range, shape[:split]), *slab.axes[split:]), ())
            target[...] = buffer[
                kept.relative_to((*[0] * split, first, *region.start[split + 1 :]))
            ]
        elif not direct:
            target[...] = buffer
        return True

    def _read_elements(self, extent: DataExtent, offsets: Indices, dtype: np.dtype[Any]) -> Cells:
        """Reads scattered elements. Those that lie close together are read in one range."""
        size = dtype.itemsize
        wanted = np.unique(offsets)
        (gaps,) = (np.diff(wanted) > 1 + _GAP_BYTES // size).nonzero()
        firsts = wanted[np.r_[0, gaps + 1]]
        lengths = wanted[np.r_[gaps, -1]] - firsts + 1
        places = np.cumsum(lengths) - lengths
        buffer = np.empty(int(lengths.sum()), dtype)
        memory = buffer.view(np.uint8).data
        runs = zip(firsts.tolist(), places.tolist(), lengths.tolist(), strict=True)
        self._files.read_into(
            extent.file,
            [(extent.offset + a * size, memory[at * size : (at + n) * size]) for a, at, n in runs],
        )
        run = np.searchsorted(firsts, offsets, side="right") - 1
        found: Cells = buffer[places[run] + offsets - firsts[run]]
        return found


@functools.lru_cache(maxsize=8)
def _masked_offsets(region: Region) -> Indices:
    return np.flatnonzero(region.bits())


def _decode(data: bytes | memoryview, codec: str, dtype: np.dtype[Any]) -> Cells:
    if codec != "raw":
        data = zlib.decompress(data)
    if codec == "shuffle":
        data = _transposed(data, len(data) // dtype.itemsize)
    return cells.unpack(data, dtype)


def _transposed(data: bytes | memoryview, width: int) -> bytes:
    """Transposes bytes as a matrix with rows of `width`. This is HDF5's shuffle filter."""
    return np.frombuffer(data, np.uint8).reshape(-1, width).T.tobytes()

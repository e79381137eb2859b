"""Reads and writes a virtual dataset through its sources, and works out its shape from them.

As in libhdf5, a source is looked for when it is first needed, and again for as long as it is
absent. Its elements then read as the fill value. Where mappings overlap, the later one shows.
"""

import errno
import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from crail.hdf5.api.arrays.spec import ArraySpec
from crail.hdf5.api.arrays.workspace import Change
from crail.hdf5.api.session import ContainerSession
from crail.hdf5.api.traversal import VIRTUAL_PREFIX, ObjectLocation, find_source, follow
from crail.hdf5.api.values import codecs, mappings
from crail.hdf5.api.values.cells import Cells
from crail.hdf5.api.values.codecs import Codec
from crail.hdf5.api.values.conversion import lacks_fields, shared_fields
from crail.hdf5.api.values.mappings import Mapping
from crail.hdf5.api.virtual import geometry
from crail.hdf5.api.virtual.geometry import Overlap
from crail.hdf5.iod.records import ROOT
from crail.hdf5.iod.regions import Shape
from crail.hdf5.iod.selections import Indices, Selection
from crail.hdf5.iod.view import LINK_HOPS, quoted
from crail.wire.errors import path_error

_NUMBERED_SOURCES = 1 << 20
_PLACEHOLDER = re.compile(rb"%([b%])")


class _StoredArray(NamedTuple):
    """A source that is an ordinary dataset."""

    session: ContainerSession
    array: ArraySpec

    def shape(self) -> Shape | None:
        with self.session.lock:
            return self.session.workspace.pending.shape(self.array.id)

    def read(self, selection: Selection, codec: Codec, into: Cells | None = None) -> Cells:
        is_same = codec.description == self.array.codec.description
        with self.session.lock:
            stored = self.session.workspace.read(self.array, selection, into if is_same else None)
        if is_same or into is None:
            return _converted(stored, self.array.codec, codec)
        into[...] = _converted(stored, self.array.codec, codec)
        return into

    def write(self, selection: Selection, codec: Codec, values: Cells) -> None:
        own = self.array.codec
        if lacks_fields(codec.dtype, own.dtype):
            stored = own.encode(codec.decode(values), self.read(selection, own))
        else:
            stored = _converted(values, codec, own)
        self.session.workspace.write(self.array, selection, stored)


_Write = tuple[_StoredArray, Selection, Cells]


class _Index(NamedTuple):
    """The mappings with their bounds, so that a read need not look at each of thousands."""

    mappings: Sequence[Mapping]
    starts: Indices
    stops: Indices
    unlimited: Sequence[int]


@functools.lru_cache(maxsize=16)
def _index_of(packed: bytes, shape: Shape) -> _Index:
    found = mappings.unpack(packed)
    bounds = np.array([geometry.bounds_of(each.virtual, shape) for each in found], np.int64)
    bounds = bounds.reshape(len(found), 2, len(shape))
    unlimited = [at for at, each in enumerate(found) if each.virtual.unlimited_axis is not None]
    return _Index(found, bounds[:, 0], bounds[:, 1], unlimited)


class VirtualArray:
    """`outer` names the virtual datasets through which this one was reached."""

    def __init__(
        self, session: ContainerSession, array: ArraySpec, outer: tuple[tuple[str, bytes], ...] = ()
    ) -> None:
        self.session = session
        self.array = array
        # A directory that is searched for sources after those in libhdf5's variable.
        self.prefix = ""
        self._chain = (*outer, (session.path, array.id))
        # For each numbered mapping, how many sources had been found at which versions.
        self._numbered: dict[int, tuple[object, int]] = {}

    def shape(self) -> Shape | None:
        """An unlimited axis reaches to the last element that any source has."""
        index, stored = self._index(), self._stored_shape()
        if stored is None or not index.unlimited:
            return stored
        ends: dict[int, int] = {}
        for at in index.unlimited:
            virtual = index.mappings[at].virtual
            axis = virtual.unlimited_axis or 0
            end = geometry.end_of(virtual.slabs[axis], self._length(at, index.mappings[at]))
            ends[axis] = max(ends.get(axis, 0), end)
        least = np.where(index.stops == geometry.ENDLESS, 0, index.stops).max(axis=0).tolist()
        return tuple(
            max(ends[axis], least[axis]) if axis in ends else size
            for axis, size in enumerate(stored)
        )

    def read(self, selection: Selection, codec: Codec, into: Cells | None = None) -> Cells:
        result = np.empty(selection.counts, codec.cell) if into is None else into
        overlaps = list(self._overlaps(selection, writing=False))
        if not _cover(overlaps, selection):
            result[...] = _converted(self.array.fill().reshape(1), self.array.codec, codec)[0]
        for source, overlap in overlaps:
            at, shape, parts = overlap
            if _is_view(overlap):
                source.read(parts[0], codec, result[at].reshape(parts[0].counts))
            else:
                values = np.concatenate([source.read(part, codec).ravel() for part in parts])
                result[at] = values.reshape(shape)
        return result

    def write(self, selection: Selection, codec: Codec, values: Cells) -> None:
        """Writes to all the sources, or to none."""

        def write_all(writes: list[_Write]) -> None:
            for source, part, own in writes:
                source.write(part, codec, own)

        self.session.writable_workspace()
        by_session: dict[ContainerSession, list[_Write]] = {}
        for write in self._writes(selection, values):
            by_session.setdefault(write[0].session, []).append(write)
        change = Change()
        try:
            for session, writes in by_session.items():
                session.change(functools.partial(write_all, writes), part_of=change)
        except BaseException:
            change.has_failed = True
            raise

    def codec_for(self, dtype: np.dtype[Any] | None) -> Codec:
        """Returns the codec in which to read or write, when the user's values have this dtype.

        libhdf5 converts straight between that and each source's type. So a number keeps what the
        virtual dataset's own type could not hold.
        """
        own = self.array.codec
        if dtype is not None and dtype.kind in "iuf" and own.dtype.kind in "iuf":
            return own if dtype.metadata or own.dtype.metadata else codecs.for_dtype(dtype)
        return own

    def codec_for_writing(self, dtype: np.dtype[Any]) -> Codec:
        """Leaves out the fields that are not written, which a round trip might change."""
        own = self.array.codec.dtype
        if lacks_fields(dtype, own) and (written := shared_fields(dtype, own)).names:
            return codecs.for_dtype(written)
        return self.codec_for(dtype)

    def _writes(self, selection: Selection, values: Cells) -> Iterator[_Write]:
        """Splits a write among the ordinary datasets, and raises if an element lies in none."""
        overlaps = list(self._overlaps(selection, writing=True))
        if not _cover(overlaps, selection):
            raise self._error("some of these elements have no source, so nothing was written")
        for source, (at, _, parts) in overlaps:
            shape, flat = source.shape() or (), values[at].ravel()
            for part in parts:
                if part.bounds().beyond(shape):
                    raise self._error(f"some of these elements lie beyond a source of {shape}")
                own, flat = np.split(flat, [math.prod(part.counts)])
                if isinstance(source, VirtualArray):
                    yield from source._writes(part, own.reshape(part.counts))
                else:
                    yield source, part, own.reshape(part.counts)

    def _stored_shape(self) -> Shape | None:
        return _StoredArray(self.session, self.array).shape()

    def _index(self) -> _Index:
        return _index_of(self.array.layout.virtual, self._stored_shape() or ())

    def _length(self, at: int, mapping: Mapping) -> int:
        """Counts the positions on a mapping's unlimited axis for which there is a source."""
        if mapping.is_numbered:
            slab = mapping.virtual.slabs[mapping.virtual.unlimited_axis or 0]
            return self._count(at, mapping) * (slab.block or 1)
        source = self._open(mapping)
        return 0 if source is None else _available(mapping, self._shape_of(source, mapping))

    def _count(self, at: int, mapping: Mapping) -> int:
        """Counts a numbered mapping's sources, up to the first that is absent."""
        seen_at, count = self._numbered.get(at, (None, 0))
        # Within one version that is only read, no source that was found can go.
        if self.session.writable or seen_at != self.session.version:
            count = 0
        while self._open(mapping, count):
            count += 1
            if count > _NUMBERED_SOURCES:
                raise self._error(f"{_label(mapping)} stands for over {_NUMBERED_SOURCES} datasets")
        self._numbered[at] = self.session.version, count
        return count

    def _overlaps(self, request: Selection, writing: bool) -> Iterator[tuple["_Source", Overlap]]:
        if 0 in request.counts:
            return
        index, box, shape = self._index(), request.bounds(), self._stored_shape() or ()
        near = ((index.starts < box.stop) & (index.stops > box.start)).all(axis=1)
        for at in np.flatnonzero(near).tolist():
            mapping = index.mappings[at]
            if not mapping.is_numbered:
                yield from self._overlap(request, mapping, shape, 0, writing)
                continue
            axis = mapping.virtual.unlimited_axis or 0
            start, stride, _, _ = mapping.virtual.slabs[axis]
            first = max(box.start[axis] - start, 0) // stride
            stop = min((box.stop[axis] - 1 - start) // stride + 1, self._count(at, mapping))
            for number in range(first, stop):
                block = mapping._replace(virtual=geometry.numbered_block(mapping.virtual, number))
                yield from self._overlap(request, block, shape, number, writing)

    def _overlap(
        self, request: Selection, mapping: Mapping, shape: Shape, number: int, writing: bool
    ) -> Iterator[tuple["_Source", Overlap]]:
        if (source := self._open(mapping, number, writing)) is None:
            return
        found = self._shape_of(source, mapping)
        length = _available(mapping, found)
        virtual = geometry.elements_of(mapping.virtual, shape, length)
        selected = geometry.elements_of(mapping.source, found, length)
        if (count := math.prod(virtual.counts)) != math.prod(selected.counts):
            raise self._error(f"{_label(mapping)} has shape {found}, for {count} mapped elements")
        if overlap := geometry.overlap(request, virtual, selected):
            yield source, overlap

    def _shape_of(self, source: "_Source", mapping: Mapping) -> Shape:
        shape, declared = source.shape(), mapping.source
        if shape is None or (declared.form != "all" and len(shape) != len(declared.shape)):
            raise self._error(f"{_label(mapping)} has shape {shape}, unlike its mapping")
        return shape

    def _open(self, mapping: Mapping, number: int = 0, writing: bool = False) -> "_Source | None":
        file, path = _expand(mapping.file, number), _expand(mapping.dataset, number)
        own, find = self.session, functools.partial(find_source, writing=writing)
        session = own if file == b"." else find(own, file, VIRTUAL_PREFIX, self.prefix)
        if session is None:
            return None
        try:
            session, oid, _ = follow(ObjectLocation(session, ROOT, b"/"), path, find)
        except KeyError as error:
            if isinstance(error.__cause__, OSError):
                raise error.__cause__ from None
            return None
        with session.lock:
            properties = session.workspace.pending.header(oid).properties
        if properties.layout is None:
            raise self._error(f"{_label(mapping)} is a {properties.kind}")
        array = ArraySpec(oid, properties)
        if not array.layout.virtual:
            return _StoredArray(session, array)
        if (session.path, oid) in self._chain or len(self._chain) > LINK_HOPS:
            raise self._error(f"{_label(mapping)} leads into a loop, or over {LINK_HOPS} deep")
        return VirtualArray(session, array, self._chain)

    def _error(self, cause: str) -> OSError:
        return path_error(errno.EINVAL, self.session.path, f"in a virtual dataset, {cause}")


_Source = _StoredArray | VirtualArray


def _expand(name: bytes, number: int) -> bytes:
    return _PLACEHOLDER.sub(lambda found: b"%d" % number if found[1] == b"b" else b"%", name)


def _label(mapping: Mapping) -> str:
    return f"the source {quoted(mapping.dataset)} of {quoted(mapping.file)}"


def _available(mapping: Mapping, source_shape: Shape) -> int:
    """Counts the positions that a source of this shape has on its mapping's unlimited axis."""
    axis = mapping.source.unlimited_axis
    if axis is None:
        return 0
    return geometry.count_below(mapping.source.slabs[axis], source_shape[axis])


def _cover(overlaps: Sequence[tuple[_Source, Overlap]], request: Selection) -> bool:
    sizes, wanted = [math.prod(each.shape) for _, each in overlaps], math.prod(request.counts)
    if wanted in sizes or sum(sizes) < wanted:
        return wanted in sizes
    covered = np.zeros(request.counts, bool)
    for _, each in overlaps:
        covered[each.at] = True
    return bool(covered.all())


def _is_view(overlap: Overlap) -> bool:
    """Whether its part of the result can be given the source's shape without making a copy."""
    at, shape, (first, *others) = overlap
    if others or any(isinstance(item, np.ndarray) for item in at):
        return False
    return [size for size in shape if size != 1] == [size for size in first.counts if size != 1]


def _converted(stored: Cells, source: Codec, target: Codec) -> Cells:
    if source.description == target.description:
        return stored
    return target.encode(source.decode(stored))

"""Writes one version of a container as an HDF5 file."""

import contextlib
import ctypes
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from h5py import h5a, h5d, h5f, h5fd, h5g, h5i, h5o, h5p, h5r, h5t

from crail.hdf5.api.arrays.chunks import boxes_of
from crail.hdf5.api.arrays.spec import ArraySpec
from crail.hdf5.api.arrays.workspace import stored_bytes, written_bits
from crail.hdf5.api.file import File
from crail.hdf5.api.values import cells, codecs, filters, layouts, libhdf5, typeids
from crail.hdf5.api.values.cells import Cells
from crail.hdf5.api.values.references import split_cell
from crail.hdf5.iod import types
from crail.hdf5.iod.records import ATTRIBUTES, LINKS, ROOT, USER_BLOCKS, LinkRecord, Properties
from crail.hdf5.iod.regions import Region, tile_at, tile_key, touched_cells
from crail.hdf5.iod.selections import Hyperslab
from crail.hdf5.transfer import memory
from crail.hdf5.transfer.isolation import run_isolated
from crail.hdf5.transfer.transfers import STALL_SECONDS, Progress, box_spaces, portions

# No object lies at this address, so a dangling reference still dangles in the file.
_DANGLING = 1


def export_file(
    source: File,
    target: BinaryIO | str | os.PathLike[str],
    progress: Progress,
    stall: float = STALL_SECONDS,
) -> list[str]:
    """Writes a path, or an empty local file that is open. Returns the filters that are missing.

    Chunks are stored without those, as libhdf5 allows for a filter that is optional.
    """
    if isinstance(target, str | os.PathLike):
        with open(target, "w+b") as opened:
            return export_file(source, opened, progress, stall)

    def write(progress: Progress) -> list[str]:
        view, output = source.id.session.workspace.pending, _Output(target, progress)
        user_block = view.get(USER_BLOCKS, ROOT) or b""
        try:
            file = _create(output, view.header(ROOT).properties, len(user_block))
            missing = _Exporter(source, file, progress).run()
            file.close()
            output.seek(0)
            output.write(user_block)
        finally:
            output.check()
        return missing

    return run_isolated(source.filename, write, progress, stall)


class _Output(io.FileIO):
    """The file as h5py's driver uses it.

    It keeps an error from libhdf5, which would lose it on closing an object, or crash. The
    export's next step raises it instead.
    """

    def __init__(self, file: BinaryIO, progress: Progress) -> None:
        super().__init__(file.fileno(), "r+", closefd=False)
        self.name = file.name
        self._failure: OSError | None = None
        report = progress.report

        def check_and_report(progress: Progress) -> None:
            self.check()
            progress.file_bytes = os.fstat(self.fileno()).st_size
            report(progress)

        progress.report = check_and_report

    def check(self) -> None:
        if self._failure:
            raise OSError(self._failure.errno, self._failure.strerror, self.name)

    def readinto(self, buffer: Any, /) -> int:
        """libhdf5 reads space that it has not yet written, and must find zeros there."""
        rest = whole = memoryview(buffer).cast("B")
        try:
            while rest and (count := super().readinto(rest)):
                rest = rest[count:]
        except OSError as error:
            self._failure = error
        rest[:] = bytes(len(rest))
        return len(whole)

    def write(self, data: Any, /) -> int:
        try:
            done = super().write(data)
            while done < len(data):
                done += super().write(memoryview(data)[done:])
        except OSError as error:
            self._failure = error
        return len(data)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self._failure = error
        return size or 0


def _create(output: _Output, root: Properties, user_block_size: int) -> Any:
    creation, access = h5p.create(h5p.FILE_CREATE), h5p.create(h5p.FILE_ACCESS)
    creation.set_userblock(user_block_size)
    creation.set_link_creation_order(root.link_order)
    creation.set_attr_creation_order(root.attribute_order)
    creation.set_obj_track_times(False)
    # The format of HDF5 1.8 is the oldest that holds attributes over 64 KiB.
    access.set_libver_bounds(h5f.LIBVER_V18, h5f.LIBVER_LATEST)
    # Turn the chunk cache off. Each chunk is written once, and `_rewrite_lossy_chunks` must read
    # back what the filters made of it.
    access.set_cache(0, 0, 0, 0)
    access.set_fclose_degree(h5f.CLOSE_STRONG)
    access.set_fileobj_driver(h5fd.fileobj_driver, output)
    return h5f.create(b"export", h5f.ACC_TRUNC, creation, access)


class _Exporter:
    """Writes all links first, and then attributes and values, which may refer to any object.

    An object is created when a link, a reference or a user of its type first needs it.
    """

    def __init__(self, source: File, file: Any, progress: Progress) -> None:
        self._source = source.filename
        self._workspace = source.id.session.workspace
        self._view = self._workspace.pending
        self._root = h5g.open(file, b"/")
        self._progress = progress
        self._addresses = {ROOT: libhdf5.address(self._root)}
        # libhdf5 deletes an object that is closed before anything links to it.
        self._unlinked: dict[bytes, Any] = {}
        self._unfilled_types: list[bytes] = []
        self._placeholders = filters.Placeholders()

    def run(self) -> list[str]:
        for path, oid in self._objects():
            self._write_links(path, oid)
        self._placeholders.remove(self._root)
        for path, oid in self._objects():
            with self._progress.at(self._source, path):
                if self._view.header(oid).properties.kind != "datatype":
                    self._fill(oid)
                while self._unfilled_types:
                    self._fill(self._unfilled_types.pop())
        h5f.flush(self._root)
        return list(map(filters.label, self._placeholders.missing.values()))

    def _objects(self) -> Iterator[tuple[bytes, bytes]]:
        yield b"/", ROOT
        yield from ((b"/" + path, link.target) for path, link, new in self._view.walk(ROOT) if new)

    def _open(self, oid: bytes) -> Any:
        if oid not in self._addresses:
            item = self._unlinked[oid] = self._make(oid)
            self._addresses[oid] = libhdf5.address(item)
            return item
        address = ctypes.byref(ctypes.c_uint64(self._addresses[oid]))
        arguments = self._root, libhdf5.DEFAULT, h5r.OBJECT, address
        return h5i.wrap_identifier(libhdf5.call("H5Rdereference2", *arguments, returns=libhdf5.Id))

    def _make(self, oid: bytes) -> Any:
        properties = self._view.header(oid).properties
        layout = properties.layout
        self._placeholders.add(layout.filters if layout else ())
        plist = layouts.to_plist(properties)
        if properties.kind == "group":
            return h5g.create(self._root, None, gcpl=plist)
        tid = self._type(properties.type, properties.committed)
        if layout is None:
            libhdf5.call("H5Tcommit_anon", self._root, tid, plist, libhdf5.DEFAULT)
            self._unfilled_types.append(oid)
            return tid
        array = ArraySpec(oid, properties)
        if filters.plugins_in(layout.filters):
            # A placeholder could not encode the chunks that an early allocation writes.
            plist.set_alloc_time(h5d.ALLOC_TIME_INCR)
        if layout.fill_undefined:
            libhdf5.call("H5Pset_fill_value", plist, tid, None)
        with self._elements(array.codec.kind, array.fill(unwritten=False)) as fill:
            if layout.fill is not None:
                libhdf5.call("H5Pset_fill_value", plist, tid, fill)
            space = layouts.to_space(self._view.shape(oid), layout.maxshape)
            return h5d.create(self._root, None, tid, space, dcpl=plist)

    def _type(self, description: bytes, committed: bytes | None) -> Any:
        return self._open(committed) if committed else typeids.build(types.unpack(description))

    def _write_links(self, path: bytes, oid: bytes) -> None:
        with self._progress.at(self._source, path):
            links = self._view.in_creation_order(LINKS, oid)
            group = self._open(oid) if links else None
        for name, link in links:
            with self._progress.at(self._source, path.rstrip(b"/") + b"/" + name):
                self._write_link(group, name, link)

    def _write_link(self, group: Any, name: bytes, link: LinkRecord) -> None:
        plist = h5p.create(h5p.LINK_CREATE)
        plist.set_char_encoding(h5t.CSET_UTF8 if link.utf8 else h5t.CSET_ASCII)
        if link.kind == "soft":
            group.links.create_soft(name, link.target, lcpl=plist)
        elif link.kind == "external":
            group.links.create_external(name, link.file, link.target, lcpl=plist)
        else:
            h5o.link(self._open(link.target), group, name, lcpl=plist)
            self._unlinked.pop(link.target, None)

    def _fill(self, oid: bytes) -> None:
        item, properties = self._open(oid), self._view.header(oid).properties
        for name, attribute in self._view.in_creation_order(ATTRIBUTES, oid):
            codec = codecs.for_description(attribute.type)
            tid = self._type(attribute.type, attribute.committed)
            made = h5a.create(
                item, name, tid, layouts.to_space(attribute.shape, attribute.maxshape)
            )
            if count := cells.count_of(attribute.shape):
                stored = cells.unpack(attribute.data, codec.cell).reshape(count)
                with self._elements(codec.kind, stored) as elements:
                    libhdf5.call("H5Awrite", made, tid, elements)
            self._progress.show()
        if properties.layout and not properties.layout.virtual:
            try:
                self._write_values(item, ArraySpec(oid, properties))
            except OSError as error:
                plugins = filters.plugins_in(properties.layout.filters)
                if error.errno or not plugins:
                    raise
                cause = f"{error}, with {filters.label(plugins[0])}; {filters.REMEDY}"
                raise OSError(cause) from None
        self._progress.objects += 1
        self._progress.show()

    def _write_values(self, dataset: Any, array: ArraySpec) -> None:
        tid, block = dataset.get_type(), layouts.block_of(array.layout)
        whole = Region((0,) * len(block), dataset.shape or ())
        done: set[Region] = set()
        for written, tile in self._workspace.tiles(array):
            variable = array.codec.cell.hasobject
            boxes = portions(written, stored_bytes(tile.fragments) if variable else 0)
            if block != array.layout.tile and not variable:
                starts = (part.bounds().start for _, part in Hyperslab.of(written).by_tile(block))
                chunks = {tile_at(tile_key(start, block), block) for start in starts}
                boxes = [chunk.common_box(whole) for chunk in sorted(chunks - done)]
                done |= chunks
            elif (side := array.layout.chunks) and side != block:
                # The tile joins several chunks, and those that were never written must stay so.
                present = touched_cells(written, written_bits(tile.fragments, written), side)
                if not present.all():
                    boxes = list(boxes_of(present, written, side))
            for box in boxes:
                values = self._workspace.read(array, Hyperslab.of(box))
                with self._elements(array.codec.kind, values) as elements:
                    spaces = box_spaces(dataset, box)
                    libhdf5.call("H5Dwrite", dataset, tid, *spaces, libhdf5.DEFAULT, elements)
                if not variable and filters.may_lose(array.layout.filters):
                    self._rewrite_lossy_chunks(dataset, array, box, values)
                self._progress.bytes += cells.size_in_bytes(values)
                self._progress.show()

    def _rewrite_lossy_chunks(
        self, dataset: Any, array: ArraySpec, box: Region, values: Cells
    ) -> None:
        """Writes again, with its filters skipped, each chunk that a lossy filter has changed."""
        found = np.empty_like(values)
        spaces = (*box_spaces(dataset, box), libhdf5.DEFAULT)
        libhdf5.call("H5Dread", dataset, dataset.get_type(), *spaces, memory.address_of(found))
        chunks = array.layout.chunks or ()
        for at, part in Hyperslab.of(box).by_tile(chunks):
            if found[at].tobytes() != values[at].tobytes():
                chunk = tile_at(tile_key(part.bounds().start, chunks), chunks)
                raw = self._workspace.read(array, Hyperslab.of(chunk)).tobytes()
                dataset.write_direct_chunk(chunk.start, raw, (1 << len(array.layout.filters)) - 1)

    @contextlib.contextmanager
    def _elements(self, kind: types.Type, stored: Cells) -> Iterator[ctypes.c_void_p]:
        pointed_to: list[Any] = []
        elements = memory.from_cells(kind, stored, self._reference, pointed_to)
        yield memory.address_of(elements)

    def _reference(self, cell: bytes) -> bytes:
        oid, area = split_cell(cell)
        size = types.size_of(types.Reference(region=area is not None))
        if self._view.find(oid) is None:
            return _DANGLING.to_bytes(8, sys.byteorder).ljust(size, b"\0")
        if area is None:
            if oid not in self._addresses:
                self._open(oid)
            return self._addresses[oid].to_bytes(size, sys.byteorder)
        dataset, raw = self._open(oid), ctypes.create_string_buffer(size)
        space = area.select_in(layouts.to_space(self._view.shape(oid), None))
        libhdf5.call("H5Rcreate", raw, dataset, b".", h5r.DATASET_REGION, space)
        return raw.raw

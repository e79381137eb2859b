"""Writes one version of a container as an HDF5 file."""

import contextlib
import ctypes
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from h5py import h5a, h5d, h5f, h5g, h5i, h5o, h5p, h5r, h5s, h5t

from crail.h5 import cells, codecs, layouts, libhdf5, memory, typeids
from crail.h5.cells import Cells
from crail.h5.file import File
from crail.h5.references import Area, split_cell
from crail.h5.transfers import Progress, blamed_on, box_spaces
from crail.h5.workspace import Array
from crail.iod import types
from crail.iod.records import ATTRIBUTES, LINKS, ROOT, USER_BLOCKS, Link, Properties
from crail.iod.regions import Region
from crail.iod.selections import Slab

# No object lies at this address, so a reference that dangled still does.
_NOWHERE = 1


def export_file(source: File, target: str | os.PathLike[str], progress: Progress) -> None:
    """The file appears whole or not at all."""
    target = Path(target)
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a directory; name the file to write")
    partial = target.with_name(f".crail-{secrets.token_hex(4)}.partial")
    view = source._session.workspace.draft
    user_block = view.get(USER_BLOCKS, ROOT) or b""
    try:
        partial.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None
    try:
        file = _create(partial, view.pad(ROOT).properties, len(user_block))
        try:
            _Exporter(source, file, progress).run()
            h5f.flush(file)
        finally:
            file.close()
        with partial.open("r+b") as written:
            written.write(user_block)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _create(path: Path, root: Properties, user_block_size: int) -> Any:
    creation, access = h5p.create(h5p.FILE_CREATE), h5p.create(h5p.FILE_ACCESS)
    creation.set_userblock(user_block_size)
    creation.set_link_creation_order(root.link_order)
    creation.set_attr_creation_order(root.attribute_order)
    creation.set_obj_track_times(False)
    # The format of HDF5 1.8 is the oldest that holds attributes over 64 KiB.
    access.set_libver_bounds(h5f.LIBVER_V18, h5f.LIBVER_LATEST)
    access.set_fclose_degree(h5f.CLOSE_STRONG)
    return h5f.create(os.fsencode(path), h5f.ACC_TRUNC, creation, access)


class _Exporter:
    """An object is made when a link, a reference or a user of its type first needs it."""

    def __init__(self, source: File, file: Any, progress: Progress) -> None:
        self._source = source.filename
        self._workspace = source._session.workspace
        self._view = self._workspace.draft
        self._root = h5g.open(file, b"/")
        self._progress = progress
        self._addresses = {ROOT: libhdf5.address(self._root)}
        # libhdf5 deletes an object that is closed before anything links to it.
        self._unlinked: dict[bytes, Any] = {}
        self._unfilled_types: list[bytes] = []

    def run(self) -> None:
        for path, key in self._objects():
            with blamed_on(self._source, path):
                self._write_links(key)
        for path, key in self._objects():
            with blamed_on(self._source, path):
                if self._view.pad(key).properties.kind != "datatype":
                    self._fill(key)
                while self._unfilled_types:
                    self._fill(self._unfilled_types.pop())

    def _objects(self) -> Iterator[tuple[bytes, bytes]]:
        yield b"/", ROOT
        yield from ((b"/" + path, link.target) for path, link, new in self._view.walk(ROOT) if new)

    def _open(self, key: bytes) -> Any:
        if key not in self._addresses:
            item = self._unlinked[key] = self._make(key)
            self._addresses[key] = libhdf5.address(item)
            return item
        address = ctypes.byref(ctypes.c_uint64(self._addresses[key]))
        arguments = self._root, libhdf5.DEFAULT, h5r.OBJECT, address
        return h5i.wrap_identifier(libhdf5.call("H5Rdereference2", *arguments, returns=libhdf5.Id))

    def _make(self, key: bytes) -> Any:
        properties = self._view.pad(key).properties
        plist, layout = layouts.to_plist(properties), properties.layout
        if properties.kind == "group":
            return h5g.create(self._root, None, gcpl=plist)
        tid = self._type(properties.type, properties.committed)
        if layout is None:
            libhdf5.call("H5Tcommit_anon", self._root, tid, plist, libhdf5.DEFAULT)
            self._unfilled_types.append(key)
            return tid
        array = Array(key, properties)
        if layout.fill_undefined:
            libhdf5.call("H5Pset_fill_value", plist, tid, None)
        with self._elements(array.codec.kind, array.fill(unwritten=False)) as fill:
            if layout.fill is not None:
                libhdf5.call("H5Pset_fill_value", plist, tid, fill)
            space = layouts.to_space(self._view.shape(key), layout.maxshape)
            return h5d.create(self._root, None, tid, space, dcpl=plist)

    def _type(self, description: bytes, committed: bytes | None) -> Any:
        return self._open(committed) if committed else typeids.build(types.unpack(description))

    def _write_links(self, key: bytes) -> None:
        links = sorted(self._view.scan(LINKS, key), key=lambda row: row[1].order)
        group = self._open(key) if links else None
        for name, (link, _, _) in links:
            self._write_link(group, name, link)

    def _write_link(self, group: Any, name: bytes, link: Link) -> None:
        plist = h5p.create(h5p.LINK_CREATE)
        plist.set_char_encoding(h5t.CSET_UTF8 if link.utf8 else h5t.CSET_ASCII)
        if link.kind == "soft":
            group.links.create_soft(name, link.target, lcpl=plist)
        elif link.kind == "external":
            group.links.create_external(name, link.file, link.target, lcpl=plist)
        else:
            h5o.link(self._open(link.target), group, name, lcpl=plist)
            self._unlinked.pop(link.target, None)

    def _fill(self, key: bytes) -> None:
        item, properties = self._open(key), self._view.pad(key).properties
        attributes = sorted(self._view.scan(ATTRIBUTES, key), key=lambda row: row[1].order)
        for name, (attribute, _, _) in attributes:
            codec = codecs.described(attribute.type)
            tid = self._type(attribute.type, attribute.committed)
            made = h5a.create(
                item, name, tid, layouts.to_space(attribute.shape, attribute.maxshape)
            )
            if count := cells.count_of(attribute.shape):
                stored = cells.unpack(attribute.data, codec.cell).reshape(count)
                with self._elements(codec.kind, stored) as elements:
                    libhdf5.call("H5Awrite", made, tid, elements)
        if properties.layout:
            self._write_values(item, Array(key, properties))
        self._progress.objects += 1
        self._progress.show()

    def _write_values(self, dataset: Any, array: Array) -> None:
        tid, block = dataset.get_type(), layouts.block_of(array.layout)
        whole = Region((0,) * len(block), dataset.shape or ())
        done: set[Region] = set()
        for written, _ in self._workspace.tiles(array):
            boxes = [written]
            if block != array.layout.tile:
                starts = (part.bounds().start for _, part in Slab.of(written).by_tile(block))
                chunks = {
                    Region(tuple(a - a % n for a, n in zip(s, block, strict=True)), block)
                    for s in starts
                }
                boxes = [chunk.common_box(whole) for chunk in sorted(chunks - done)]
                done |= chunks
            for box in boxes:
                values = self._workspace.read(array, Slab.of(box))
                with self._elements(array.codec.kind, values) as elements:
                    spaces = box_spaces(dataset, box)
                    libhdf5.call("H5Dwrite", dataset, tid, *spaces, libhdf5.DEFAULT, elements)
                self._progress.bytes += values.nbytes
                self._progress.show()

    @contextlib.contextmanager
    def _elements(self, kind: types.Type, stored: Cells) -> Iterator[ctypes.c_void_p]:
        pointed_to: list[Any] = []
        elements = memory.from_cells(kind, stored, self._reference, pointed_to)
        yield memory.address_of(elements)

    def _reference(self, cell: bytes) -> bytes:
        key, area = split_cell(cell)
        size = types.size_of(types.Reference(region=area is not None))
        if self._view.find(key) is None:
            return _NOWHERE.to_bytes(8, sys.byteorder).ljust(size, b"\0")
        if area is None:
            if key not in self._addresses:
                self._open(key)
            return self._addresses[key].to_bytes(size, sys.byteorder)
        dataset, raw = self._open(key), ctypes.create_string_buffer(size)
        space = _select(dataset.get_space(), area)
        libhdf5.call("H5Rcreate", raw, dataset, b".", h5r.DATASET_REGION, space)
        return raw.raw


def _select(space: Any, area: Area) -> Any:
    if area.form != "all":
        space.select_none()
    if area.form == "points":
        space.select_elements(area.rows(len(space.shape)).astype("u8"))
    elif area.form == "blocks":
        for first, last in area.rows(len(space.shape)):
            start, block = tuple(first.tolist()), tuple((last - first + 1).tolist())
            space.select_hyperslab(start, (1,) * len(start), block=block, op=h5s.SELECT_OR)
    return space

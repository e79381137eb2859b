"""Makes a container of an HDF5 file, object by object."""

import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5i, h5l, h5o, h5r, h5s, h5t

from crail.client.blocking.client import Client
from crail.hdf5.api.arrays.chunks import boxes_of
from crail.hdf5.api.arrays.spec import ArraySpec
from crail.hdf5.api.arrays.workspace import Workspace
from crail.hdf5.api.values import cells, codecs, filters, layouts, libhdf5
from crail.hdf5.api.values.cells import Cells
from crail.hdf5.api.values.references import StoredSelection, check_blocks, make_cell
from crail.hdf5.container.staging import StagedContainer, StagedVersion
from crail.hdf5.iod import operations as ops
from crail.hdf5.iod import types
from crail.hdf5.iod.pending import PendingVersion
from crail.hdf5.iod.records import ID_BYTES, ROOT, Attribute, Kind, Layout, LinkRecord, Properties
from crail.hdf5.iod.regions import Mask, Region, Shape, tile_at, tile_key
from crail.hdf5.iod.selections import Hyperslab
from crail.hdf5.transfer import memory
from crail.hdf5.transfer.isolation import run_isolated
from crail.hdf5.transfer.transfers import STALL_SECONDS, Progress, box_spaces, portions
from crail.wire.paths import PathLike

_OPERATIONS_IN_MEMORY = 20_000
_ATTRIBUTE_BYTES_IN_MEMORY = 16 << 20
# How many elements of variable length are read to estimate the size of a block.
_SAMPLE = 8
_DANGLING = b"\xff" * ID_BYTES
_KINDS: dict[int, Kind] = {h5i.GROUP: "group", h5i.DATASET: "dataset", h5i.DATATYPE: "datatype"}


def import_file(
    client: Client,
    source: str | os.PathLike[str],
    path: PathLike,
    progress: Progress,
    stall: float = STALL_SECONDS,
    opener: Callable[[], AbstractContextManager[BinaryIO]] | None = None,
) -> None:
    """The container appears whole, as its first version, or not at all.

    With an `opener`, which is called once the path is known to be free, `source` is only a name.
    """
    name = os.fsdecode(source)

    def build(progress: Progress) -> tuple[bytes, int]:
        with progress.at(name, b"/"):
            # By its path, libhdf5 reads a file faster and notices another program that writes it.
            file = _open(plain if opener else name)
            plain.seek(0)
            user_block = plain.read(file.userblock_size)
            version = staging.new_version()
            importer = _Importer(name, file, version, progress)
        importer.run(user_block)
        return version.finish()

    with (
        StagedContainer(client, path) as staging,
        opener() if opener else open(name, "rb") as plain,
    ):
        staging.publish(*run_isolated(name, build, progress, stall))


def _open(source: str | BinaryIO) -> h5py.File:
    try:
        return h5py.File(source, "r", locking="best-effort")
    except OSError as error:
        if "signature not found" in str(error):
            raise ValueError("this is not an HDF5 file") from None
        raise


class _Importer:
    """Uses an object's address in the file as its id, so it needs no table of the objects seen."""

    def __init__(
        self, name: str, file: h5py.File, staging: StagedVersion, progress: Progress
    ) -> None:
        self._name = name
        self._root = h5g.open(file.id, b"/")
        self._root_address = libhdf5.address(self._root)
        self._staging = staging
        self._progress = progress
        self._workspace = Workspace(PendingVersion(staging.tree, 1), staging.files)
        self._attribute_bytes = 0

    def run(self, user_block: bytes) -> None:
        with self._progress.at(self._name, b"/"):
            root = _properties(self._root)
            self._apply(ops.SetUpRoot(ROOT, root.link_order, root.attribute_order, user_block))
            self._copy_attributes(self._root, ROOT)
            groups = [(b"", self._root, ROOT, _link_names(self._root))]
        while groups:
            prefix, group, oid, names = groups[-1]
            if (name := next(names, None)) is None:
                groups.pop()
                continue
            path = prefix + b"/" + name
            with self._progress.at(self._name, path):
                link, opened = self._copy_link(group, name)
                self._apply(ops.AddLink(oid, name, link))
                if isinstance(opened, h5g.GroupID):
                    groups.append((path, opened, link.target, _link_names(opened)))
        self._save()

    def _copy_link(self, group: Any, name: bytes) -> tuple[LinkRecord, Any]:
        """Returns the link's record, and its object if this is the first link to it."""
        info = group.links.get_info(name)
        utf8 = info.cset == h5t.CSET_UTF8
        if info.type == h5l.TYPE_SOFT:
            return LinkRecord("soft", group.links.get_val(name), b"", utf8), None
        if info.type == h5l.TYPE_EXTERNAL:
            file, target = group.links.get_val(name)
            return LinkRecord("external", target, file, utf8), None
        if info.type != h5l.TYPE_HARD:
            raise NotImplementedError("user-defined links are not supported")
        item = h5o.open(group, name)
        oid = self._oid_of(item)
        return LinkRecord("hard", oid, b"", utf8), item if self._copy_object(item, oid) else None

    def _copy_object(self, item: Any, oid: bytes) -> bool:
        if self._workspace.pending.find(oid):
            return False
        properties, shape = _properties(item), None
        if properties.kind == "datatype":
            properties = properties._replace(type=codecs.for_tid(item).description)
        elif properties.kind == "dataset":
            codec, committed = self._type_of(item)
            layout, shape = self._layout_of(item, codec.kind)
            properties = properties._replace(
                type=codec.description, committed=committed, layout=layout
            )
        self._apply(ops.Create(oid, properties, shape))
        self._copy_attributes(item, oid)
        if shape is not None and not layout.virtual:
            self._copy_values(item, ArraySpec(oid, properties))
        self._progress.objects += 1
        self._progress.show()
        return True

    def _type_of(self, item: Any) -> tuple[codecs.Codec, bytes | None]:
        tid, committed = item.get_type(), None
        if tid.committed():
            self._copy_object(tid, committed := self._oid_of(tid))
        return codecs.for_tid(tid), committed

    def _layout_of(self, dataset: Any, kind: types.Type) -> tuple[Layout, Shape | None]:
        plist = dataset.get_create_plist()
        # Asked for its own shape, a virtual dataset would open whatever local files it names.
        is_mapped = plist.get_layout() == h5d.VIRTUAL and plist.get_virtual_count()
        space = plist.get_virtual_vspace(0) if is_mapped else dataset.get_space()
        layout = layouts.from_plist(plist, space, kind)
        if plist.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
            fill = self._read("H5Pget_fill_value", plist, dataset.get_type(), kind, ())
            layout = layout._replace(fill=fill.item())
        return layout, space.shape

    def _copy_attributes(self, item: Any, oid: bytes) -> None:
        names: list[bytes] = []
        h5a.iterate(item, names.append)
        if self._workspace.pending.header(oid).properties.attribute_order:
            names.sort(key=lambda name: h5a.get_info(item, name).corder)
        for name in names:
            source = h5a.open(item, name)
            codec, committed = self._type_of(source)
            shape, data = source.shape, b""
            if cells.count_of(shape):
                data = cells.pack(
                    self._read("H5Aread", source, source.get_type(), codec.kind, shape)
                )
            maxshape = layouts.maxshape_of(source.get_space())
            attribute = Attribute(
                codec.description, committed, shape, data, None if maxshape == shape else maxshape
            )
            self._attribute_bytes += len(data)
            self._progress.show()
            self._apply(ops.SetAttribute(oid, name, attribute))

    def _copy_values(self, dataset: Any, array: ArraySpec) -> None:
        shape, tid, kind = dataset.shape, dataset.get_type(), array.codec.kind
        block = layouts.block_of(array.layout)
        # A filter that is missing does no harm if the file's writer lacked it too, and skipped it.
        missing = [each for each in array.layout.filters if not filters.is_available(each.code)]

        def read(box: Region) -> Cells:
            spaces = (*box_spaces(dataset, box), libhdf5.DEFAULT)
            try:
                return self._read("H5Dread", dataset, tid, kind, box.shape, spaces)
            except OSError:
                if not missing:
                    raise
            cause = f"it needs {filters.label(missing[0])}, which is missing; {filters.REMEDY}"
            raise NotImplementedError(cause)

        stored, before = dataset.get_storage_size(), self._progress.file_bytes
        count, boxes = _stored_boxes(dataset, array.layout, block) if stored else (0, ())
        for done, box in enumerate(boxes, 1):
            self._progress.file_bytes = min(before + stored * done // count, sys.maxsize)
            if 0 in box.shape:
                continue
            weight = 0
            if shape and types.is_variable(kind):
                sample = read(
                    Region(box.start, (*[1] * (len(shape) - 1), min(box.shape[-1], _SAMPLE)))
                )
                weight = cells.size_in_bytes(sample) * math.prod(box.shape) // sample.size
            for portion in portions(box, weight):
                self._workspace.write(array, Hyperslab.of(portion), values := read(portion))
                self._progress.bytes += cells.size_in_bytes(values)
                self._progress.show()
                self._save_if_large()

    def _read(
        self, function: str, item: Any, tid: Any, kind: types.Type, shape: Shape, more: Any = ()
    ) -> Cells:
        elements = memory.empty_elements(kind, shape)
        libhdf5.call(function, item, tid, *more, memory.address_of(elements))
        try:
            return memory.to_cells(kind, elements, self._reference)
        finally:
            if types.is_variable(kind):
                space = h5s.create_simple(shape)
                libhdf5.call("H5Treclaim", tid, space, libhdf5.DEFAULT, memory.address_of(elements))

    def _reference(self, raw: bytes) -> bytes:
        if len(raw) == types.size_of(types.Reference(region=False)):
            return make_cell(self._oid_at(int(np.frombuffer(raw, np.uint64)[0])))
        arguments = h5r.DATASET_REGION, raw
        with contextlib.suppress(OSError):
            found = libhdf5.call(
                "H5Rdereference2", self._root, libhdf5.DEFAULT, *arguments, returns=libhdf5.Id
            )
            oid = self._oid_of(h5i.wrap_identifier(found))
            region = libhdf5.call("H5Rget_region", self._root, *arguments, returns=libhdf5.Id)
            return make_cell(oid, _area(h5s.SpaceID(region)))
        return make_cell(_DANGLING, StoredSelection("none"))

    def _oid_of(self, item: Any) -> bytes:
        return self._oid_at(libhdf5.address(item))

    def _oid_at(self, address: int) -> bytes:
        return ROOT if address == self._root_address else address.to_bytes(ID_BYTES)

    def _apply(self, operation: ops.Operation) -> None:
        self._workspace.apply(operation)
        self._save_if_large()

    def _save_if_large(self) -> None:
        if (
            len(self._workspace.operations) > _OPERATIONS_IN_MEMORY
            or self._attribute_bytes > _ATTRIBUTE_BYTES_IN_MEMORY
        ):
            self._save()

    def _save(self) -> None:
        self._workspace.flush_buffers()
        self._staging.update(self._workspace.pending.changes(), len(self._workspace.operations))
        self._workspace = Workspace(PendingVersion(self._staging.tree, 1), self._staging.files)
        self._attribute_bytes = 0


def _properties(item: Any) -> Properties:
    kind, plist = _KINDS[h5i.get_type(item)], item.get_create_plist()
    link_order = plist.get_link_creation_order() if kind == "group" else 0
    return Properties(kind, link_order, **layouts.common_properties(plist))  # type: ignore[arg-type]


def _link_names(group: Any) -> Iterator[bytes]:
    names: list[bytes] = []
    group.links.iterate(names.append)
    if group.get_create_plist().get_link_creation_order():
        names.sort(key=lambda name: group.links.get_info(name).corder)
    return iter(names)


def _stored_boxes(dataset: Any, layout: Layout, block: Shape) -> tuple[int, Iterable[Region]]:
    """Returns how many boxes hold values, and those. A huge dataset may have only a few.

    A box is a block, or one chunk of a block that lacks some. Those must stay unwritten.
    """
    shape, chunks = dataset.shape, layout.chunks
    whole = Region((0,) * len(shape), shape)
    if not chunks or dataset.get_num_chunks() >= math.prod(_grid(shape, chunks)):
        parts = Hyperslab.of(whole).by_tile(block)
        return math.prod(_grid(shape, block)), (part.bounds() for _, part in parts)
    present: dict[Region, Mask] = {}

    def note(chunk: Any) -> None:
        box = tile_at(tile_key(chunk.chunk_offset, block), block).common_box(whole)
        axes = list(zip(chunk.chunk_offset, box.start, box.shape, chunks, strict=True))
        if all(at - start < size for at, start, size, _ in axes):
            marks = present.setdefault(box, np.zeros(_grid(box.shape, chunks), bool))
            marks[tuple((at - start) // side for at, start, _, side in axes)] = True

    dataset.chunk_iter(note)
    count = sum(1 if marks.all() else int(marks.sum()) for marks in present.values())
    return count, (each for box in sorted(present) for each in boxes_of(present[box], box, chunks))


def _grid(shape: Shape, side: Shape) -> Shape:
    return tuple(-(-size // n) for size, n in zip(shape, side, strict=True))


def _area(space: Any) -> StoredSelection:
    match space.get_select_type():
        case h5s.SEL_POINTS:
            return StoredSelection.listing("points", space.get_select_elem_pointlist())
        case h5s.SEL_HYPERSLABS:
            check_blocks(space.get_select_hyper_nblocks())
            return StoredSelection.listing("blocks", space.get_select_hyper_blocklist())
        case h5s.SEL_ALL:
            return StoredSelection("all")
    return StoredSelection("none")

"""The mappings of a virtual dataset, in their stored form and in libhdf5's property lists.

The order of these records' fields is part of the stored format.
"""

import errno
import functools
import math
import zlib
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from h5py import h5d, h5s
from pydantic import Field

from crail.hdf5.api.values import libhdf5
from crail.hdf5.api.values.references import StoredSelection, check_blocks
from crail.hdf5.iod.records import MAPPING_BYTES, Name
from crail.hdf5.iod.regions import Shape
from crail.wire.calls import validator
from crail.wire.errors import ProtocolError, describe
from crail.wire.fields import Count, Many
from crail.wire.framing import decode, encode

# Not built on `Count`: pydantic 2.9 to 2.11 would take its second `Field` for a default.
_Positive = Annotated[int, Field(gt=0, lt=1 << 63)]


class Slab(NamedTuple):
    """One axis of a regular hyperslab: `blocks` runs of `block` positions. None is unlimited."""

    start: Count
    stride: _Positive
    blocks: _Positive | None
    block: _Positive | None

    @property
    def is_unlimited(self) -> bool:
        return self.blocks is None or self.block is None


class MappedSelection(NamedTuple):
    """One side of a mapping. A source that is selected as "all" has whatever shape it is found in.

    A "regular" selection has `slabs`. Any other hyperslab has `corners`, as a region reference has.
    """

    form: Literal["all", "regular", "blocks"]
    shape: Shape
    slabs: Many[Slab] = ()
    corners: bytes = b""

    @property
    def unlimited_axis(self) -> int | None:
        return next((axis for axis, slab in enumerate(self.slabs) if slab.is_unlimited), None)


class Mapping(NamedTuple):
    """The n-th element of `virtual` is the n-th of `source`, both counted in row-major order.

    The file "." is the virtual dataset's own. In both names, %b stands for the number of a block
    on the unlimited axis, and %% for a percent sign.
    """

    virtual: MappedSelection
    file: Name
    dataset: Name
    source: MappedSelection

    @property
    def is_numbered(self) -> bool:
        """Whether each block has a source of its own. libhdf5 calls this a printf mapping."""
        return self.virtual.unlimited_axis is not None and self.source.unlimited_axis is None


_check = validator(Many[Mapping])


def pack(mappings: Sequence[Mapping]) -> bytes:
    if len(encoded := encode(mappings)) > MAPPING_BYTES:
        raise ValueError(
            f"the mappings of a virtual dataset may have {MAPPING_BYTES} bytes, and these "
            f"{len(mappings)} have {len(encoded)}; split it, or map larger parts"
        )
    return zlib.compress(encoded)


@functools.lru_cache(maxsize=16)
def unpack(packed: bytes) -> Sequence[Mapping]:
    try:
        found: Sequence[Mapping] = _check(
            decode(zlib.decompressobj().decompress(packed, MAPPING_BYTES))
        )
    except (zlib.error, ProtocolError, pydantic.ValidationError) as error:
        cause = f"a virtual dataset's mappings are damaged: {describe(error)}"
        raise OSError(errno.EIO, cause) from None
    return found


def from_plist(plist: Any) -> bytes:
    """Leaves out a mapping that selects nothing, since libhdf5 cannot describe its source."""
    found = []
    for index in range(plist.get_virtual_count()):
        virtual = plist.get_virtual_vspace(index)
        if virtual.get_select_type() != h5s.SEL_NONE:
            file = libhdf5.name("H5Pget_virtual_filename", plist, index)
            dataset = libhdf5.name("H5Pget_virtual_dsetname", plist, index)
            source = _from_space(plist.get_virtual_srcspace(index))
            found.append(Mapping(_from_space(virtual), file, dataset, source))
    return pack(found)


def add_to_plist(plist: Any, packed: bytes) -> None:
    plist.set_layout(h5d.VIRTUAL)
    for virtual, file, dataset, source in unpack(packed):
        # libhdf5 compares the two sides' sizes, and does not store the shape of a whole source.
        if source.form == "all":
            source = source._replace(shape=(_count_in_block(virtual),))
        plist.set_virtual(to_space(virtual), file, dataset, to_space(source))


def to_space(selection: MappedSelection) -> Any:
    space = h5s.create_simple(selection.shape)
    if selection.form == "regular":
        columns = zip(*selection.slabs, strict=True)
        start, stride, count, block = (
            tuple(h5s.UNLIMITED if n is None else n for n in column) for column in columns
        )
        space.select_hyperslab(start, count, stride, block)
    elif selection.form == "blocks":
        StoredSelection("blocks", selection.corners).select_in(space)
    return space


def _from_space(space: Any) -> MappedSelection:
    shape = space.shape or ()
    if space.get_select_type() == h5s.SEL_ALL:
        return MappedSelection("all", shape)
    if space.is_regular_hyperslab():
        slabs = (
            Slab._make(None if n == h5s.UNLIMITED else n for n in axis)
            for axis in zip(*space.get_regular_hyperslab(), strict=True)
        )
        return MappedSelection("regular", shape, tuple(slabs))
    check_blocks(space.get_select_hyper_nblocks())
    corners = StoredSelection.listing("blocks", space.get_select_hyper_blocklist()).numbers
    return MappedSelection("blocks", shape, corners=corners)


def _count_in_block(selection: MappedSelection) -> int:
    """Counts the selected elements. Of an unlimited number of blocks, it takes one."""
    if selection.form != "regular":
        return int(to_space(selection).get_select_npoints())
    return math.prod((slab.blocks or 1) * (slab.block or 1) for slab in selection.slabs)

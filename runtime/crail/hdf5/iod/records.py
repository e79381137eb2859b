"""The records of a container. Each version is one ordered map from keys to these records.

A key is an object's id, a table's one-byte tag, and a name, so an object's records lie together.
Every object has a header and a table of attributes. A group also has links, and a dataset has a
dataspace and tiles. A committed datatype fits in its header. A record's `version` is the number of
the version that wrote it.

Records are stored as msgpack arrays, so the order of their fields is part of the stored format.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

from pydantic import Field

from crail.hdf5.iod.regions import Region, Shape
from crail.hdf5.iod.types import RANK
from crail.wire.fields import Count, Many

ID_BYTES = 16
ROOT = bytes(ID_BYTES)
NAME_BYTES = 65535
ATTRIBUTE_BYTES = MAPPING_BYTES = 64 << 20

Id = Annotated[bytes, Field(min_length=ID_BYTES, max_length=ID_BYTES)]
Name = Annotated[bytes, Field(max_length=NAME_BYTES)]
Kind = Literal["group", "dataset", "datatype"]
# Whether creation order is kept, in libhdf5's flags: 0 is no, 1 is yes, and 3 adds an index.
Tracking = Literal[0, 1, 3]
MaxShape = Annotated[Many[Count | None], Field(max_length=RANK)]
Word = Annotated[int, Field(ge=0, lt=1 << 32)]

T = TypeVar("T")


class Filter(NamedTuple):
    code: Word
    flags: Word
    settings: Many[Word]
    name: bytes


class Layout(NamedTuple):
    """A dataset's creation properties, with libhdf5's constants, and the shape of its tiles.

    `virtual` has the packed mappings of a virtual dataset, which has no tiles. Only clients read
    them. Format 1 lacks this field.
    """

    maxshape: MaxShape | None
    tile: Shape
    chunks: Shape | None = None
    filters: Many[Filter] = ()
    fill: bytes | None = None
    fill_undefined: bool = False
    fill_time: Literal[0, 1, 2] = 2
    alloc_time: Literal[0, 1, 2, 3] = 0
    compact: bool = False
    virtual: Annotated[bytes, Field(max_length=MAPPING_BYTES)] = b""


class Properties(NamedTuple):
    """What is fixed when an object is created.

    `type` is a packed datatype description. `committed` is the id of the committed datatype that a
    dataset shares, if it shares one.
    """

    kind: Kind
    link_order: Tracking = 0
    attribute_order: Tracking = 0
    track_times: bool = False
    type: bytes = b""
    committed: Id | None = None
    layout: Layout | None = None


class ObjectHeader(NamedTuple):
    """An object's properties and counts. IOD calls this its scratch pad.

    `created` is the version that created it. `links` counts the hard links to it and, for a
    datatype, the datasets and attributes that use it. `next_order` is the place in creation order
    that its next link or attribute gets.
    """

    properties: Properties
    created: int
    links: int = 0
    members: int = 0
    attributes: int = 0
    next_order: int = 0


class LinkRecord(NamedTuple):
    """A hard link's `target` is an id. Any other's is a path, which lies in `file` if external."""

    kind: Literal["hard", "soft", "external"]
    target: Name
    file: Name = b""
    utf8: bool = False


class Attribute(NamedTuple):
    """`data` holds the packed cells. A `shape` of None is HDF5's null dataspace."""

    type: bytes
    committed: Id | None
    shape: Shape | None
    data: bytes
    maxshape: MaxShape | None = None


class OrderedEntry(NamedTuple, Generic[T]):
    """A link or attribute, with its place in its owner's creation order."""

    value: T
    order: int
    version: int


class Dataspace(NamedTuple):
    """A dataset's current shape.

    `shrinks` has the version and the new shape of each resize that made the dataset smaller. They
    are kept while an open writer could still conflict with them.
    """

    shape: Shape | None
    version: int
    shrinks: tuple[tuple[int, Shape], ...] = ()


class DataExtent(NamedTuple):
    """Bytes in one of the container's data files."""

    file: Annotated[str, Field(pattern=r"^[0-9a-f]{24}-[0-9]{1,19}$")]
    offset: Count
    size: Count


class Fragment(NamedTuple):
    """The values that one write put into a region of a tile, in row-major order.

    Small values are held in `data` itself, and others in a data file. None stands for the fill
    value. The codec `indexed` is for cells of variable length: a 64-bit offset for each cell and
    one for the end are followed by the cells, so that one cell can be read without the others.
    """

    region: Region
    data: bytes | DataExtent | None
    codec: Literal["raw", "deflate", "shuffle", "indexed"] = "raw"
    version: Count = 0


class Tile(NamedTuple):
    """One box of a dataset's grid.

    Later fragments lie over earlier ones, so a writer never has to read the tile first.
    `recent_writes` has the version and region of each write that an open writer could still
    conflict with.
    """

    fragments: tuple[Fragment, ...] = ()
    recent_writes: tuple[tuple[int, Region], ...] = ()


@dataclass(frozen=True, eq=False)
class Table(Generic[T]):
    """One kind of record: its tag in the keys, and how to build it from decoded msgpack."""

    tag: bytes
    parse: Callable[[Any], T]


def _parse_header(fields: Any) -> ObjectHeader:
    (*properties, layout), *counts = fields
    if layout is not None:
        layout = Layout(*layout)
        layout = layout._replace(filters=tuple(map(Filter._make, layout.filters)))
    return ObjectHeader(Properties._make((*properties, layout)), *counts)


def _parse_tile(fields: Any) -> Tile:
    fragments = tuple(
        Fragment(
            Region(*region), DataExtent(*data) if type(data) is tuple else data, codec, version
        )
        for region, data, codec, version in fields[0]
    )
    return Tile(fragments, tuple((version, Region(*region)) for version, region in fields[1]))


HEADERS = Table(b"0", _parse_header)
SPACES = Table(b"1", Dataspace._make)
ATTRIBUTES = Table(b"a", lambda entry: OrderedEntry(Attribute(*entry[0]), entry[1], entry[2]))
LINKS = Table(b"l", lambda entry: OrderedEntry(LinkRecord(*entry[0]), entry[1], entry[2]))
TILES = Table(b"t", _parse_tile)
USER_BLOCKS = Table(b"u", bytes)
# The tables that hold an object's records, apart from its header.
CONTENTS: tuple[Table[Any], ...] = SPACES, ATTRIBUTES, LINKS, TILES

PLAIN_GROUP = Properties("group")


def derive_id(parent: bytes, name: bytes, salt: bytes) -> bytes:
    """Computes a new object's id from its parent and its name.

    Peers that create the same object thus choose the same id without talking to each other.
    Siblings share their first four bytes, which keeps their records close together in the tree.
    """
    family = hashlib.blake2b(parent, digest_size=4).digest()
    return family + hashlib.blake2b(parent + salt + b"\0" + name, digest_size=12).digest()

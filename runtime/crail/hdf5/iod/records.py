"""What a version of a container holds: one ordered map, from keys to these records.

A key is an object's id, a table's tag, and a name. Every object has a scratch pad and a table of
attributes. A KV object (group) adds links, an ARRAY (dataset) adds a space and tiles, and a BLOB
(committed datatype) fits in its pad. A `stamp` is the version that wrote a record.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

from pydantic import Field

from crail.hdf5.iod.regions import Region, Shape
from crail.hdf5.iod.types import RANK
from crail.wire.records import Count

ID_BYTES = 16
ROOT = bytes(ID_BYTES)
NAME_BYTES = 65535
ATTRIBUTE_BYTES = 64 << 20

Id = Annotated[bytes, Field(min_length=ID_BYTES, max_length=ID_BYTES)]
Name = Annotated[bytes, Field(max_length=NAME_BYTES)]
Kind = Literal["group", "dataset", "datatype"]
# 0: not tracked; 1: tracked; 3: tracked and indexed.
Tracking = Literal[0, 1, 3]
MaxShape = Annotated[tuple[Count | None, ...], Field(max_length=RANK)]
Word = Annotated[int, Field(ge=0, lt=1 << 32)]

T = TypeVar("T")


class Filter(NamedTuple):
    code: Word
    flags: Word
    settings: tuple[Word, ...]
    name: bytes


class Layout(NamedTuple):
    """A dataset's creation properties, as libhdf5 numbers them, and the shape of its tiles."""

    maxshape: MaxShape | None
    tile: Shape
    chunks: Shape | None = None
    filters: tuple[Filter, ...] = ()
    fill: bytes | None = None
    fill_undefined: bool = False
    fill_time: Literal[0, 1, 2] = 2
    alloc_time: Literal[0, 1, 2, 3] = 0
    compact: bool = False


class Properties(NamedTuple):
    """What is fixed when an object is made. `committed` is the datatype that a dataset shares."""

    kind: Kind
    link_order: Tracking = 0
    attribute_order: Tracking = 0
    track_times: bool = False
    type: bytes = b""
    committed: Id | None = None
    layout: Layout | None = None


class Pad(NamedTuple):
    """An object's scratch pad. `links` counts its hard links and, for a datatype, its users."""

    properties: Properties
    born: int
    links: int = 0
    members: int = 0
    attributes: int = 0
    next_order: int = 0


class Link(NamedTuple):
    """A hard link's `target` is an id. The others' is a path, in `file` for an external one."""

    kind: Literal["hard", "soft", "external"]
    target: Name
    file: Name = b""
    utf8: bool = False


class Attribute(NamedTuple):
    type: bytes
    committed: Id | None
    shape: Shape | None
    data: bytes
    maxshape: MaxShape | None = None


class Entry(NamedTuple, Generic[T]):
    value: T
    order: int
    stamp: int


class Dataspace(NamedTuple):
    """A dataset's shape, and the `cuts` that made it smaller, for as long as they may conflict."""

    shape: Shape | None
    stamp: int
    cuts: tuple[tuple[int, Shape], ...] = ()


class Extent(NamedTuple):
    """Bytes in one of the container's data files."""

    file: Annotated[str, Field(pattern=r"^[0-9a-f]{24}-[0-9]{1,19}$")]
    offset: Count
    size: Count


class Piece(NamedTuple):
    """The values of a region, in row-major order. No `data` stands for the fill value.

    An `indexed` piece has cells of any length: 64-bit offsets to each and to the end, then them.
    """

    region: Region
    data: bytes | Extent | None
    codec: Literal["raw", "deflate", "shuffle", "indexed"] = "raw"
    stamp: Count = 0


class Tile(NamedTuple):
    """Later pieces lie over earlier ones, so writers of one tile never have to read it.

    `touches` tell who wrote where, for as long as an open writer could conflict with them.
    """

    pieces: tuple[Piece, ...] = ()
    touches: tuple[tuple[int, Region], ...] = ()


@dataclass(frozen=True, eq=False)
class Table(Generic[T]):
    tag: bytes
    parse: Callable[[Any], T]


def _pad(fields: Any) -> Pad:
    (*properties, layout), *counts = fields
    if layout is not None:
        layout = Layout(*layout)
        layout = layout._replace(filters=tuple(map(Filter._make, layout.filters)))
    return Pad(Properties._make((*properties, layout)), *counts)


def _tile(fields: Any) -> Tile:
    pieces = tuple(
        Piece(Region(*region), Extent(*data) if type(data) is tuple else data, codec, stamp)
        for region, data, codec, stamp in fields[0]
    )
    return Tile(pieces, tuple((stamp, Region(*region)) for stamp, region in fields[1]))


PADS = Table(b"0", _pad)
SPACES = Table(b"1", Dataspace._make)
ATTRIBUTES = Table(b"a", lambda entry: Entry(Attribute(*entry[0]), entry[1], entry[2]))
LINKS = Table(b"l", lambda entry: Entry(Link(*entry[0]), entry[1], entry[2]))
TILES = Table(b"t", _tile)
USER_BLOCKS = Table(b"u", bytes)
# With its pad, these are all of an object.
CONTENTS: tuple[Table[Any], ...] = SPACES, ATTRIBUTES, LINKS, TILES

PLAIN_GROUP = Properties("group")


def derive_id(parent: bytes, name: bytes, salt: bytes) -> bytes:
    """Clients choose ids. Peers that make the same object choose the same one, without talking.

    Siblings share their first bytes, which keeps their records close together.
    """
    family = hashlib.blake2b(parent, digest_size=4).digest()
    return family + hashlib.blake2b(parent + salt + b"\0" + name, digest_size=12).digest()

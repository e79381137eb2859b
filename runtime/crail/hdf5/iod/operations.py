"""The changes that a transaction is made of, and their form on the wire."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import pydantic

from crail.hdf5.iod.records import Attribute, Id, Link, Name, Piece, Properties, Tracking
from crail.hdf5.iod.regions import Shape
from crail.wire.calls import validator
from crail.wire.errors import ProtocolError, describe
from crail.wire.framing import decode_warily, encode
from crail.wire.records import Count


class Create(NamedTuple):
    """Makes an object that has no link yet. An `implicit` group may be another writer's too."""

    id: Id
    properties: Properties
    shape: Shape | None = None
    implicit: bool = False


class AddLink(NamedTuple):
    id: Id
    name: Name
    link: Link


class RemoveLink(NamedTuple):
    id: Id
    name: Name


class SetAttribute(NamedTuple):
    """A replaced attribute becomes the newest, unless it is changed `in_place`."""

    id: Id
    name: Name
    attribute: Attribute
    in_place: bool = False


class RemoveAttribute(NamedTuple):
    id: Id
    name: Name


class Resize(NamedTuple):
    id: Id
    shape: Shape


class Write(NamedTuple):
    """Writes within one tile. Peers' writes are the same if their regions and digests are."""

    id: Id
    piece: Piece
    digest: bytes = b""


class Compact(NamedTuple):
    """Puts one piece in place of a tile's pieces up to version `through`. It changes no value."""

    id: Id
    piece: Piece
    through: Count


class SetUpRoot(NamedTuple):
    """Gives a new container the creation properties of an HDF5 file."""

    id: Id
    link_order: Tracking
    attribute_order: Tracking
    user_block: bytes


Operation: TypeAlias = (
    Create
    | AddLink
    | RemoveLink
    | SetAttribute
    | RemoveAttribute
    | Resize
    | Write
    | Compact
    | SetUpRoot
)

_KINDS: dict[str, type[Operation]] = {kind.__name__: kind for kind in Operation.__args__}
_validator: Callable[[Any], Any] = functools.cache(validator)


def pack(operations: Iterable[Operation]) -> bytes:
    return encode([(type(operation).__name__, operation) for operation in operations])


def unpack(batch: bytes) -> list[Operation]:
    try:
        return [_validator(_KINDS[name])(tuple(fields)) for name, fields in decode_warily(batch)]
    except (ProtocolError, pydantic.ValidationError) as error:
        raise ValueError(f"malformed transaction: {describe(error)}") from None
    except (KeyError, TypeError, ValueError):
        raise ValueError("malformed transaction: not a list of known operations") from None

"""The changes that a transaction is made of, and their packed form.

The batch of an unfinished shared transaction lies in a data file, and names each operation by its
class. So the classes' names and the order of their fields are part of the stored format.
"""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from crail.hdf5.iod.records import Attribute, Fragment, Id, LinkRecord, Name, Properties, Tracking
from crail.hdf5.iod.regions import Shape
from crail.wire.fields import Count
from crail.wire.framing import encode


class Create(NamedTuple):
    """Creates an object that has no link yet.

    An `implicit` group was only needed on the way to another name. If another writer has created
    the same group meanwhile, that is no conflict.
    """

    id: Id
    properties: Properties
    shape: Shape | None = None
    implicit: bool = False


class AddLink(NamedTuple):
    id: Id
    name: Name
    link: LinkRecord


class RemoveLink(NamedTuple):
    id: Id
    name: Name


class SetAttribute(NamedTuple):
    """A replaced attribute moves to the end of the creation order, unless `in_place` is set."""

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
    """Writes within one tile. Two peers' writes are identical if their regions and digests are."""

    id: Id
    fragment: Fragment
    digest: bytes = b""


class Compact(NamedTuple):
    """Replaces a tile's fragments up to version `through` by one that holds the same values."""

    id: Id
    fragment: Fragment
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


def pack(operations: Iterable[Operation]) -> bytes:
    return encode([(type(operation).__name__, operation) for operation in operations])

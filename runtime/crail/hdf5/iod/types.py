"""HDF5 datatypes as plain, validated descriptions.

libhdf5 has an encoding of its own, but that cannot be validated before libhdf5 parses it, so it is
never sent or stored. Sizes and offsets here are those of an element in memory, and enumerated
properties use libhdf5's constants. The classes' names and the order of their fields are part of the
stored format.
"""

import functools
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, get_args

import pydantic
from pydantic import Field

from crail.wire.calls import validator
from crail.wire.errors import ProtocolError, describe
from crail.wire.framing import decode_untrusted, encode
from crail.wire.records import Many

NESTING = 32
RANK = 32
ELEMENT_BYTES = (1 << 31) - 1
# An HDF5 file allows a type 64 KiB, but its encoding is more compact than this one.
DESCRIPTION_BYTES = 1 << 20

Size = Annotated[int, Field(gt=0, le=ELEMENT_BYTES)]
Offset = Annotated[int, Field(ge=0, le=ELEMENT_BYTES)]
Bits = Annotated[int, Field(ge=0, le=1 << 16)]
Order = Literal[0, 1]
Padding = Literal[0, 1, 2]
Name = Annotated[bytes, Field(min_length=1, max_length=1 << 16)]


class Integer(NamedTuple):
    size: Size
    order: Order
    precision: Bits
    offset: Bits
    pad: tuple[Padding, Padding]
    signed: bool


class Float(NamedTuple):
    """`fields` are the sign's position, the exponent's position and size, and the mantissa's."""

    size: Size
    order: Order
    precision: Bits
    offset: Bits
    pad: tuple[Padding, Padding]
    fields: tuple[Bits, Bits, Bits, Bits, Bits]
    bias: Offset
    norm: Literal[0, 1, 2]
    inner_pad: Padding


class Bitfield(NamedTuple):
    size: Size
    order: Order
    precision: Bits
    offset: Bits


class Complex(NamedTuple):
    size: Literal[4, 8, 16]
    order: Order


class String(NamedTuple):
    """A string of `length` bytes or, if that is None, of any length."""

    length: Size | None
    utf8: bool
    pad: Padding


class Opaque(NamedTuple):
    size: Size
    tag: Annotated[bytes, Field(max_length=255)]


class Reference(NamedTuple):
    region: bool


# In the records below, `Any` is a nested description.


class Enum(NamedTuple):
    """Each member is a name, and its value in the base type's own bytes."""

    base: Any
    members: Annotated[Many[tuple[Name, bytes]], Field(min_length=1)]


class Array(NamedTuple):
    base: Any
    shape: Annotated[Many[Size], Field(min_length=1, max_length=RANK)]


class Sequence(NamedTuple):
    base: Any


class Compound(NamedTuple):
    size: Size
    members: Annotated[Many[tuple[Name, Offset, Any]], Field(min_length=1)]


Type: TypeAlias = (
    Integer
    | Float
    | Bitfield
    | Complex
    | String
    | Opaque
    | Reference
    | Enum
    | Array
    | Sequence
    | Compound
)

_CLASSES: dict[str, type[Type]] = {kind.__name__.lower(): kind for kind in get_args(Type)}
_validator: Callable[[Any], Any] = functools.cache(validator)


def size_of(kind: Type) -> int:
    """The bytes that one element takes in libhdf5's memory."""
    match kind:
        case String(length):
            return length or 8
        case Reference(region):
            return 12 if region else 8
        case Sequence():
            return 16
        case Enum(base):
            return size_of(base)
        case Array(base, shape):
            return size_of(base) * math.prod(shape)
    return kind.size


def is_variable(kind: Type) -> bool:
    """Whether an element holds a pointer or an object's address, and not just its value."""
    match kind:
        case String(length):
            return length is None
        case Array(base):
            return is_variable(base)
        case Compound(_, members):
            return any(is_variable(member) for _, _, member in members)
    return isinstance(kind, Reference | Sequence)


def pack(kind: Type) -> bytes:
    return encode(_flatten(kind))


@functools.lru_cache(maxsize=1024)
def unpack(description: bytes) -> Type:
    """Parses a packed description. Raises ValueError for a type that libhdf5 could not hold."""
    if len(description) > DESCRIPTION_BYTES:
        raise ValueError(f"a datatype's description may have {DESCRIPTION_BYTES} bytes")
    try:
        return _parse(decode_untrusted(description), depth=1)
    except (ProtocolError, pydantic.ValidationError) as error:
        raise ValueError(f"malformed datatype: {describe(error)}") from None


def nesting_error() -> ValueError:
    return ValueError(f"a datatype may nest {NESTING} deep")


def _flatten(kind: Type) -> tuple[str, Type]:
    if isinstance(kind, Enum | Array | Sequence):
        kind = kind._replace(base=_flatten(kind.base))
    elif isinstance(kind, Compound):
        kind = kind._replace(members=tuple((n, at, _flatten(t)) for n, at, t in kind.members))
    return type(kind).__name__.lower(), kind


def _parse(flat: object, depth: int) -> Type:
    if depth > NESTING:
        raise nesting_error()
    match flat:
        case (str(name), tuple(fields)) if name in _CLASSES:
            kind: Type = _validator(_CLASSES[name])(fields)
        case _:
            raise ValueError("malformed datatype: unknown class")
    if isinstance(kind, Enum | Array | Sequence):
        kind = kind._replace(base=_parse(kind.base, depth + 1))
    elif isinstance(kind, Compound):
        members = tuple((n, at, _parse(t, depth + 1)) for n, at, t in kind.members)
        kind = kind._replace(members=members)
    if fault := _find_fault(kind):
        raise ValueError(f"malformed {name} datatype: {fault}")
    return kind


def _find_fault(kind: Type) -> str | None:
    """Returns what is wrong with a type, or None if it is valid."""
    if size_of(kind) > ELEMENT_BYTES:
        return f"an element may have {ELEMENT_BYTES} bytes"
    if isinstance(kind, Integer | Float | Bitfield) and not (
        0 < kind.precision <= 8 * kind.size - kind.offset
    ):
        return "its bits do not fit its size"
    if isinstance(kind, Enum | Compound):
        names = {member[0] for member in kind.members}
        if len(names) < len(kind.members) or any(b"\0" in name for name in names):
            return "a member's name is repeated or holds a NUL"
    match kind:
        case Float(fields=(sign, exponent, exponent_size, mantissa, mantissa_size)):
            spans = [(sign, 1), (exponent, exponent_size), (mantissa, mantissa_size)]
            if not _spans_fit(spans, kind.offset + kind.precision):
                return "its fields overlap or lie outside its bits"
        case Enum(base, members):
            values = {value for _, value in members if len(value) == size_of(base)}
            if not isinstance(base, Integer) or len(values) < len(members):
                return "its values must be distinct integers"
        case Compound(size, fields):
            if not _spans_fit([(offset, size_of(member)) for _, offset, member in fields], size):
                return "its members overlap or lie outside it"
    return None


def _spans_fit(spans: list[tuple[int, int]], room: int) -> bool:
    """Whether the spans, each a start and a size, lie within `room` and do not overlap."""
    end = 0
    for start, size in sorted(spans):
        if start < end or size == 0:
            return False
        end = start + size
    return end <= room

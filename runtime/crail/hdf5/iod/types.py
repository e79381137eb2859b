"""HDF5 datatypes as plain, validated descriptions.

libhdf5 has an encoding of its own, but that cannot be validated before libhdf5 parses it, so it is
never sent or stored. Sizes and offsets here are those of an element in memory, and enumerated
properties use libhdf5's constants. The classes' names and the order of their fields are part of the
stored format.
"""

import contextlib
import math
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, get_args

import msgpack
import pydantic
from pydantic import Field

from crail.wire.calls import validator
from crail.wire.errors import ProtocolError, describe
from crail.wire.fields import Many
from crail.wire.framing import decode_untrusted, encode, malformed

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
# They are built and first used at import, because a child that was forked while another thread did
# either would find pydantic's locks held for ever.
_VALIDATORS = {name: validator(kind) for name, kind in _CLASSES.items()}
_check_field = validator(tuple[Name, Offset])
_check_label = validator(tuple[Name, bytes])

# A type that has no other within it packs into less than this.
_SIMPLE_BYTES = 512
# The first bytes of msgpack's maps and arrays.
_CONTAINERS = frozenset((*range(0x80, 0xA0), *range(0xDC, 0xE0)))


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


class _ParsedTypes(dict[bytes, Type]):
    """The types that were parsed lately. It is emptied when their descriptions outgrow it."""

    size = 0

    def __missing__(self, description: bytes) -> Type:
        if len(description) > DESCRIPTION_BYTES:
            raise ValueError(f"a datatype's description may have {DESCRIPTION_BYTES} bytes")
        try:
            kind = _Parser(description).parse()
        except (ProtocolError, pydantic.ValidationError) as error:
            raise ValueError(f"malformed datatype: {describe(error)}") from None
        if self.size > DESCRIPTION_BYTES:
            self.clear()
            self.size = 0
        self[description] = kind
        self.size += len(description)
        return kind


_parsed = _ParsedTypes()


def unpack(description: bytes) -> Type:
    """Parses a packed description. Raises ValueError for a type that libhdf5 could not hold."""
    return _parsed[description]


def nesting_error() -> ValueError:
    return ValueError(f"a datatype may nest {NESTING} deep")


def _flatten(kind: Type) -> tuple[str, Type]:
    if isinstance(kind, Enum | Array | Sequence):
        kind = kind._replace(base=_flatten(kind.base))
    elif isinstance(kind, Compound):
        kind = kind._replace(members=tuple((n, at, _flatten(t)) for n, at, t in kind.members))
    return type(kind).__name__.lower(), kind


class _Parser:
    """Checks each part as it reads it. Decoded all at once, junk would take 80 times its size."""

    def __init__(self, description: bytes) -> None:
        self._data = description
        self._stream = msgpack.Unpacker(max_buffer_size=len(description) + 1)
        self._stream.feed(description)
        # The members of a wide compound have few different types, which they share.
        self._simple: dict[tuple[str, bytes], Type] = {}

    def parse(self) -> Type:
        try:
            kind = self._type(depth=1)
        except (msgpack.UnpackException, IndexError, UnicodeError) as error:
            raise malformed(error) from None
        if self._stream.tell() < len(self._data):
            raise ProtocolError("more follows its end")
        return kind

    def _type(self, depth: int) -> Type:
        if depth > NESTING:
            raise nesting_error()
        self._array(of=2)
        if not isinstance(name := self._scalar(), str) or name not in _CLASSES:
            raise ProtocolError("unknown class")
        if name not in ("enum", "array", "sequence", "compound"):
            key = name, self._short_item()
            if key not in self._simple:
                self._simple[key] = _checked(name, decode_untrusted(key[1]))
            return self._simple[key]
        self._array(of=1 if name == "sequence" else 2)
        fields: tuple[Any, ...] = (self._scalar() if name == "compound" else self._type(depth + 1),)
        if name == "array":
            fields += (decode_untrusted(self._short_item()),)
        elif name == "enum":
            fields += (tuple(self._label() for _ in range(self._array())),)
        elif name == "compound":
            fields += (tuple(self._field(depth + 1) for _ in range(self._array())),)
        return _checked(name, fields)

    def _label(self) -> Any:
        self._array(of=2)
        return _check_label((self._scalar(), self._scalar()))

    def _field(self, depth: int) -> tuple[bytes, int, Type]:
        self._array(of=3)
        name, offset = _check_field((self._scalar(), self._scalar()))
        return name, offset, self._type(depth)

    def _array(self, of: int | None = None) -> int:
        try:
            length: int = self._stream.read_array_header()
        except ValueError:
            raise ProtocolError("a list is missing") from None
        if of not in (None, length):
            raise ProtocolError(f"a list of {length} stands where one of {of} belongs")
        return length

    def _scalar(self) -> object:
        if self._data[self._stream.tell()] in _CONTAINERS:
            raise ProtocolError("a list stands where a value belongs")
        try:
            return self._stream.unpack()
        except ValueError as error:
            raise malformed(error) from None

    def _short_item(self) -> bytes:
        start = self._stream.tell()
        self._stream.skip()
        if self._stream.tell() - start > _SIMPLE_BYTES:
            raise ProtocolError("a part of it is too long")
        return self._data[start : self._stream.tell()]


def _checked(name: str, fields: object) -> Type:
    kind: Type = _VALIDATORS[name](fields)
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


def _use_the_validators() -> None:
    byte = Integer(1, 0, 8, 0, (0, 0), False)
    members = (b"a", 0, Enum(byte, ((b"b", b"c"),))), (b"d", 1, Array(String(None, True, 0), (1,)))
    for kind in Compound(9, members), byte._replace(size=0):
        with contextlib.suppress(ValueError):
            unpack(pack(kind))


_use_the_validators()

"""Where a file's bytes lie. The NameNode keeps, journals and sends blocks in their packed form."""

import functools
import struct
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import xxhash

from crail.wire.arena import PAGE
from crail.wire.framing import Bytes, decode, encode

# Neighbouring pages of an arena: the first, and how many.
Run = tuple[int, int]
# Neighbouring bytes of an arena's data pages: the offset, and how many.
Span = tuple[int, int]
# In place of a checksum. Code that does not know it sees a lost block, and so never reads zeros.
_ABSENT = -1


class Copy(NamedTuple):
    """A block's pages on one member. Their stamps are mixed with its `generation`."""

    member: int
    generation: int
    runs: tuple[Run, ...]

    def spans(self, offset: int, size: int) -> list[Span]:
        """Where the block's bytes from `offset` lie."""
        if len(self.runs) == 1:
            return [(self.runs[0][0] * PAGE + offset, size)]
        spans = []
        for page, pages in self.runs:
            taken = min(size, pages * PAGE - offset)
            if taken > 0:
                spans.append((page * PAGE + offset, taken))
                size -= taken
            offset = max(0, offset - pages * PAGE)
        return spans


class Block(NamedTuple):
    """Part of a file. One that is `inline` has no copies and needs none: the NameNode keeps its
    bytes or, where those are empty, it is a hole and reads as zeros. One that is absent has none
    either: its bytes are in a bucket, from which they are fetched when they are read."""

    start: int
    size: int
    checksum: int
    copies: tuple[Copy, ...]
    inline: bytes | None = None

    @classmethod
    def hole(cls, start: int, size: int) -> "Block":
        return cls(start, size, 0, (), b"")

    @classmethod
    def absent(cls, start: int, size: int) -> "Block":
        return cls(start, size, _ABSENT, ())

    @property
    def is_absent(self) -> bool:
        return self.checksum == _ABSENT

    @property
    def is_stored(self) -> bool:
        """Whether it belongs on DataNodes."""
        return self.inline is None and self.checksum != _ABSENT

    @property
    def is_hole(self) -> bool:
        return self.inline == b""

    @property
    def key(self) -> int:
        """What a writer calls a block that it has been given and has not yet published."""
        return self.copies[0].generation

    def checksum_for(self, size: int) -> int | None:
        """What a read of `size` bytes must match. None for a part, which its stamps check."""
        return self.checksum if size == self.size else None

    def pack(self) -> bytes:
        return encode(self[:4] if self.inline is None else self)


# A block that a writer has sent: its key and its checksum.
WrittenBlock = tuple[int, int]


class PlacedBlock(NamedTuple):
    """A block that a writer has sent, and its place in the file. A `key` of 0 makes a hole."""

    start: int
    size: int
    key: int
    checksum: int


_PLACED = struct.Struct("<4Q")


def pack_placed(blocks: Iterable[PlacedBlock]) -> bytes:
    return b"".join(_PLACED.pack(*block) for block in blocks)


def unpack_placed(packed: bytes) -> list[PlacedBlock]:
    if len(packed) % _PLACED.size:
        raise ValueError("the list of blocks is cut short")
    return list(map(PlacedBlock._make, _PLACED.iter_unpack(packed)))


# Twice as quick as the named tuples' own constructors, which are written in Python.
_as_copy: Callable[[Any], Any] = functools.partial(tuple.__new__, Copy)


def unpack_block(packed: bytes) -> Block:
    if len(fields := decode(packed)) > 4:
        return tuple.__new__(Block, fields)
    start, size, checksum, copies = fields
    return tuple.__new__(Block, (start, size, checksum, tuple(map(_as_copy, copies)), None))


def checksum(data: Bytes) -> int:
    return xxhash.xxh3_64_intdigest(data)


def checksum_of_parts(parts: Iterable[Bytes]) -> int:
    """The same, for bytes in several buffers. Unlike `checksum`, it lets other threads run."""
    state = xxhash.xxh3_64()
    for part in parts:
        state.update(part)
    return state.intdigest()

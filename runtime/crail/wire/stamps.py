"""A page's stamp shows that its bytes are intact, and that they belong to the reader's block.

It is the XXH3 hash of the whole page, mixed with the generation of the copy that the page is part
of. So a page that has rotted, is half written, or has gone to another block fails the same check,
in whichever order its bytes and its stamp were read. The generation is mixed in afterwards, rather
than used as the hash's seed, so that a writer hashes its bytes once for all copies.

A read of a whole block needs no stamps, since the block's checksum says as much and is quicker.
"""

import functools
import operator
import struct
from collections.abc import Callable

from xxhash import xxh3_64_digest, xxh3_64_intdigest

from crail.wire.arena import PAGE, STAMP_BYTES
from crail.wire.framing import Bytes

ZERO_PAGE = memoryview(bytes(PAGE))

# Spreads a generation over all 64 bits, so that no flipped bit turns one into its neighbour.
_SPREAD, _ALL_BITS = 0x9E3779B97F4A7C15, (1 << 64) - 1
_STAMP = struct.Struct(">Q")
_AT_ONCE = 256 * PAGE


class BlockData:
    """A block's bytes on their way to its copies. They must not change until all are confirmed."""

    __slots__ = ("_checksum", "_page_hashes", "needs_sync", "view")

    def __init__(self, view: memoryview, needs_sync: bool = True) -> None:
        self.view = view
        self.needs_sync = needs_sync
        self._checksum: int | None = None
        self._page_hashes = b""

    def checksum(self) -> int:
        if self._checksum is None:
            self._checksum = xxh3_64_intdigest(self.view)
        return self._checksum

    def stamps(self, generation: int) -> bytes:
        """For a writer that reaches pages unseen. Over a socket, the DataNode makes the stamps."""
        self._page_hashes = self._page_hashes or page_hashes(self.view)
        return stamps_of(self._page_hashes, generation)


def page_hashes(pages: memoryview) -> bytes:
    """The hash of each page, joined. A short last page counts as filled up with zeros."""
    size = len(pages)
    if size == PAGE:
        return xxh3_64_digest(pages)
    if short := size % PAGE:
        last = b"".join((pages[-short:], ZERO_PAGE[short:]))
        return page_hashes(pages[:-short]) + xxh3_64_digest(last)
    if size > _AT_ONCE:
        return b"".join([page_hashes(pages[at : at + _AT_ONCE]) for at in range(0, size, _AT_ONCE)])
    return b"".join(map(xxh3_64_digest, _cutter(size)(pages))) if size else b""


def stamps_of(hashes: bytes, generation: int) -> bytes:
    """The stamps that pages with these hashes have in the copy of this generation."""
    size, mask = len(hashes), generation * _SPREAD & _ALL_BITS
    if size > STAMP_BYTES:
        mask *= _one_in_each_stamp(size)
    return (int.from_bytes(hashes) ^ mask).to_bytes(size)


def are_stamped(pages: Bytes, stamps: Bytes, generation: int) -> bool:
    if len(pages) == PAGE:  # The same for one page, in a third of the time.
        stamp: int = _STAMP.unpack(stamps)[0]
        return xxh3_64_intdigest(pages) ^ stamp == generation * _SPREAD & _ALL_BITS
    return stamps_of(page_hashes(memoryview(pages)), generation) == stamps


def pages_around(offset: int, size: int) -> tuple[int, int]:
    """The offset and size of the whole pages that hold a range of a block."""
    skipped = offset % PAGE
    return offset - skipped, (skipped + size + PAGE - 1) // PAGE * PAGE


@functools.cache
def _cutter(size: int) -> Callable[[memoryview], tuple[memoryview, ...]]:
    """Cuts two or more pages apart in one call, which is a quarter quicker than a loop."""
    return operator.itemgetter(*map(_page_slice, range(0, size, PAGE)))


@functools.cache
def _page_slice(offset: int) -> slice:
    return slice(offset, offset + PAGE)


@functools.lru_cache(maxsize=256)
def _one_in_each_stamp(size: int) -> int:
    return int.from_bytes((1).to_bytes(STAMP_BYTES) * (size // STAMP_BYTES))

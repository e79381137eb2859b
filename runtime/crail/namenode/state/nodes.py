"""Files and directories, as the NameNode holds them in memory. `changes` has their stored form.

A node never changes in place: a change puts a new one in its stead. So a snapshot can keep the old
ones, and be written out slowly while the namespace moves on.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, overload

from crail.namenode.state.directory import Entries, Summary
from crail.namenode.state.placement import CopyRule
from crail.wire.blocks import Block, unpack_block
from crail.wire.framing import decode
from crail.wire.records import Policy

_CHUNK = 512
# The most that an inline block holds. Replay cuts appends by it, so it can never change.
INLINE_BLOCK = 16 << 10


class Directory(NamedTuple):
    """Its `policy` has the tier and replication of new children, and the ttl of all its entries.

    That ttl was set at `since`. Every version of a directory has the same `entries` and `summary`.
    """

    inode: int
    parent: int
    name: str
    mtime: float
    policy: Policy
    since: float
    entries: "Entries[Node]"
    summary: Summary


class File(NamedTuple):
    """Its bytes are `head`, which the NameNode keeps, and then those of its packed `blocks`.

    Readers hold on to the `inode`, so bytes that it has had never change: a file can only grow.
    The `id` names one version of its content. A ttl counts from `since`.
    """

    inode: int
    parent: int
    name: str
    mtime: float
    policy: Policy
    id: int
    size: int
    head: bytes
    blocks: Sequence[bytes]
    since: float

    @property
    def copy_rule(self) -> CopyRule:
        return self.policy[:2]

    def block_index(self, offset: int) -> int:
        """Which of its blocks holds `offset`; the first, for an offset in its head."""
        return max(0, self.index_from(offset + 1) - 1)

    def index_from(self, offset: int) -> int:
        """Its first block that starts at `offset` or later."""
        blocks, count = self.blocks, len(self.blocks)
        # Appends ask about the end, and must not get slower as the list grows.
        if count and (last := _start_of(blocks[count - 1])) <= offset:
            return count - (last == offset)
        return bisect.bisect_left(blocks, offset, key=_start_of)

    def has_edge_at(self, offset: int) -> bool:
        """Whether it, or one of its blocks, begins or ends there."""
        if offset in (0, self.size):
            return True
        index = self.index_from(offset)
        return index < len(self.blocks) and _start_of(self.blocks[index]) == offset


Node = File | Directory


class _Chunked(Sequence[bytes]):
    """A long list of blocks, in chunks of which all but the last are full.

    Versions of a file share their chunks, so an append or a repair copies just one. A short list
    is a plain tuple, which takes less memory.
    """

    __slots__ = ("chunks",)

    def __init__(self, chunks: tuple[tuple[bytes, ...], ...]) -> None:
        self.chunks = chunks

    def __len__(self) -> int:
        return (len(self.chunks) - 1) * _CHUNK + len(self.chunks[-1])

    def __iter__(self) -> Iterator[bytes]:
        return itertools.chain.from_iterable(self.chunks)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Chunked) and self.chunks == other.chunks

    @overload
    def __getitem__(self, index: int) -> bytes: ...

    @overload
    def __getitem__(self, index: slice) -> tuple[bytes, ...]: ...

    def __getitem__(self, index: int | slice) -> bytes | tuple[bytes, ...]:
        chunks, wanted = self.chunks, range(len(self))[index]
        if isinstance(wanted, int):
            return chunks[wanted // _CHUNK][wanted % _CHUNK]
        return tuple([chunks[at // _CHUNK][at % _CHUNK] for at in wanted])


def with_appended(blocks: Sequence[bytes], more: tuple[bytes, ...]) -> Sequence[bytes]:
    chunks = blocks.chunks if isinstance(blocks, _Chunked) else (tuple(blocks),)
    tail = chunks[-1] + more
    if len(chunks) == 1 and len(tail) <= _CHUNK:
        return tail
    return _Chunked(
        chunks[:-1] + tuple(tail[at : at + _CHUNK] for at in range(0, len(tail), _CHUNK))
    )


def with_replaced(blocks: Sequence[bytes], index: int, block: bytes) -> Sequence[bytes]:
    if not isinstance(blocks, _Chunked):
        return (*blocks[:index], block, *blocks[index + 1 :])
    chunks, (number, within) = blocks.chunks, divmod(index, _CHUNK)
    changed = tuple(with_replaced(chunks[number], within, block))
    return _Chunked((*chunks[:number], changed, *chunks[number + 1 :]))


class Stretch(NamedTuple):
    """Blocks that follow one another in a file."""

    start: int
    end: int
    blocks: list[bytes]


def stretches(blocks: Sequence[bytes]) -> list[Stretch]:
    """Groups blocks that are in order and do not overlap."""
    found: list[Stretch] = []
    for packed in blocks:
        start, size = decode(packed)[:2]
        before = found.pop() if found and found[-1].end == start else Stretch(start, start, [])
        before.blocks.append(packed)
        found.append(before._replace(end=start + size))
    return found


def with_spliced(
    file: File, blocks: Sequence[bytes], cut_at: int
) -> tuple[Sequence[bytes], list[bytes]]:
    """The file's blocks with new ones in place of those that they overlap, and those that go.

    Blocks from `cut_at` on go too. The chunks before the first change are shared, and no block is
    unpacked but to find the changes.
    """
    edits = [
        (file.index_from(s.start), file.index_from(s.end), s.blocks) for s in stretches(blocks)
    ]
    edits.append((file.index_from(cut_at), len(file.blocks), []))
    chunks = file.blocks.chunks if isinstance(file.blocks, _Chunked) else (tuple(file.blocks),)
    shared = min(edits[0][0] // _CHUNK, len(chunks) - 1)
    old, skipped = list(itertools.chain.from_iterable(chunks[shared:])), shared * _CHUNK
    new, dropped, at = list[bytes](), list[bytes](), 0
    for first, last, added in edits:
        new += old[at : first - skipped] + added
        dropped += old[first - skipped : last - skipped]
        at = last - skipped
    front = _Chunked(chunks[:shared]) if shared else ()
    return with_appended(front, tuple(new)), dropped


def fill_inline(file: File, data: bytes) -> tuple[bytes, tuple[bytes, ...]]:
    """Where appended bytes go: the file's new head, and inline blocks.

    The first of those may be a longer version of its last block. No block is ever cut in two,
    since readers rely on a later block's covering the whole of an earlier one.
    """
    head, start = file.head, file.size
    if not file.blocks:
        room = max(0, INLINE_BLOCK - len(head))
        head, data = head + data[:room], data[room:]
        start = len(head)
    elif data and (last := unpack_block(file.blocks[-1])).inline and last.size < INLINE_BLOCK:
        start, data = last.start, last.inline + data
    parts = ((at, data[at : at + INLINE_BLOCK]) for at in range(0, len(data), INLINE_BLOCK))
    return head, tuple(Block(start + at, len(part), 0, (), part).pack() for at, part in parts)


def inline_size(packed: bytes) -> int:
    """How many of a file's bytes this block has the NameNode keep."""
    return sum(map(len, decode(packed)[4:]))


def _start_of(packed: bytes) -> int:
    start: int = decode(packed)[0]
    return start

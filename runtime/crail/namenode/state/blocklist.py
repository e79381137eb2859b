"""A file's packed blocks, in order. A list never changes, and its versions share what they can.

A short list is a plain tuple, which takes the least memory. A long one is made of chunks, so that
a change costs a few chunks and a pointer for each of the others.
"""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple, overload

from crail.wire.framing import decode, encode

Blocks = Sequence[bytes]

_CHUNK = 512


class _Computed(Sequence[bytes]):
    """A sequence whose class need only give its length and one item."""

    __slots__ = ()

    def _item(self, index: int) -> bytes:
        raise NotImplementedError

    @overload
    def __getitem__(self, index: int) -> bytes: ...

    @overload
    def __getitem__(self, index: slice) -> tuple[bytes, ...]: ...

    def __getitem__(self, index: int | slice) -> bytes | tuple[bytes, ...]:
        if isinstance(index, slice):
            return self._slice(index)
        return self._item(range(len(self))[index])

    def _slice(self, part: slice) -> tuple[bytes, ...]:
        return tuple(map(self._item, range(len(self))[part]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)


class _Chunked(_Computed):
    __slots__ = ("chunks", "firsts")

    def __init__(self, chunks: Sequence[Blocks]) -> None:
        self.chunks = tuple(chunks)
        # The index of each chunk's first block, and then the length.
        self.firsts = tuple(itertools.accumulate(map(len, chunks), initial=0))

    def __len__(self) -> int:
        return self.firsts[-1]

    def __iter__(self) -> Iterator[bytes]:
        return itertools.chain.from_iterable(self.chunks)

    def _item(self, index: int) -> bytes:
        number = bisect_right(self.firsts, index) - 1
        return self.chunks[number][index - self.firsts[number]]


class _Shifted(_Computed):
    """A chunk whose blocks lie further on in the file than they say.

    A single block is moved whenever it is asked for. Going through them moves them all for good.
    """

    __slots__ = ("_blocks", "_shift")

    def __init__(self, blocks: Blocks, shift: int) -> None:
        self._blocks, self._shift = blocks, shift

    def __len__(self) -> int:
        return len(self._blocks)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._slice(slice(None)))

    def _slice(self, part: slice) -> tuple[bytes, ...]:
        if self._shift:
            self._blocks, self._shift = tuple(map(self._item, range(len(self)))), 0
        return tuple(self._blocks[part])

    def _item(self, index: int) -> bytes:
        if not self._shift:
            return self._blocks[index]
        start, *rest = decode(self._blocks[index])
        return encode((start + self._shift, *rest))


class _Builder:
    """Puts a list together from ranges of others. It shares each chunk that it takes whole."""

    def __init__(self, start: Blocks = ()) -> None:
        self._chunks: list[Blocks] = []
        self._loose: list[bytes] = []
        if start:
            # The last chunk may be short, so it is taken apart for what follows to join it.
            *self._chunks, last = _chunks_of(start)
            self._loose += last

    def add(self, blocks: Blocks, first: int, last: int) -> None:
        if first >= last:
            return
        if not isinstance(blocks, _Chunked):
            self._loose += blocks[first:last]
            return
        chunks, firsts = blocks.chunks, blocks.firsts
        begin = bisect_left(firsts, first)
        end = min(bisect_right(firsts, last) - 1, len(chunks) - 1)
        if begin > end:
            self._loose += chunks[end][first - firsts[end] : last - firsts[end]]
            return
        if first < firsts[begin]:
            self._loose += chunks[begin - 1][first - firsts[begin - 1] :]
        if begin < end:
            self._gather()
            self._chunks += chunks[begin:end]
        self._loose += chunks[end][: last - firsts[end]]

    def build(self) -> Blocks:
        if not self._chunks and len(self._loose) <= _CHUNK:
            return tuple(self._loose)
        self._gather()
        return _Chunked(self._chunks)

    def _gather(self) -> None:
        """Cuts evenly, or else each block that was put into a full chunk would make another."""
        if loose := self._loose:
            count = -(-len(loose) // _CHUNK)
            edges = [len(loose) * number // count for number in range(count + 1)]
            self._chunks += (tuple(loose[a:b]) for a, b in itertools.pairwise(edges))
            self._loose = []


def with_appended(blocks: Blocks, more: Blocks) -> Blocks:
    if not blocks and type(more) is tuple and len(more) <= _CHUNK:
        return more
    built = _Builder(blocks)
    built.add(more, 0, len(more))
    return built.build()


def shifted(blocks: Blocks, shift: int) -> Blocks:
    """The same blocks, further on in a file. The work is left until they are first read."""
    return _Chunked([_Shifted(chunk, shift) for chunk in _chunks_of(blocks)]) if shift else blocks


def with_replaced(blocks: Blocks, index: int, block: bytes) -> Blocks:
    built = _Builder()
    built.add(blocks, 0, index)
    built.add((block,), 0, 1)
    built.add(blocks, index + 1, len(blocks))
    return built.build()


def without_last(blocks: Blocks, count: int) -> Blocks:
    built = _Builder()
    built.add(blocks, 0, len(blocks) - count)
    return built.build()


def index_from(blocks: Blocks, offset: int) -> int:
    """The first block that starts at `offset` or later."""
    count = len(blocks)
    # Appends ask about the end, and must not get slower as the list grows.
    if count and (last := start_of(blocks[count - 1])) <= offset:
        return count - (last == offset)
    if not isinstance(blocks, _Chunked):
        return bisect_left(blocks, offset, key=start_of)
    number = bisect_left(blocks.chunks, offset, key=lambda chunk: start_of(chunk[-1]))
    return blocks.firsts[number] + bisect_left(blocks.chunks[number], offset, key=start_of)


def start_of(packed: bytes) -> int:
    start: int = decode(packed)[0]
    return start


def end_of(packed: bytes) -> int:
    end: int = sum(decode(packed)[:2])
    return end


def one_by_one(blocks: Blocks) -> Iterator[bytes]:
    """Lets go of each chunk after its turn. Freeing a million blocks at once would take long."""
    chunks = list(reversed(_chunks_of(blocks)))
    return itertools.chain.from_iterable(chunks.pop() for _ in range(len(chunks)))


def _chunks_of(blocks: Blocks) -> Sequence[Blocks]:
    return blocks.chunks if isinstance(blocks, _Chunked) else (blocks,)


class Stretch(NamedTuple):
    """Blocks that follow one another in a file."""

    start: int
    end: int
    blocks: list[bytes]


def stretches(blocks: Blocks) -> list[Stretch]:
    """Groups blocks that are in order and do not overlap."""
    found: list[Stretch] = []
    for packed in blocks:
        start, size = decode(packed)[:2]
        before = found.pop() if found and found[-1].end == start else Stretch(start, start, [])
        before.blocks.append(packed)
        found.append(Stretch(before.start, start + size, before.blocks))
    return found


class Splice(NamedTuple):
    """Puts new blocks in place of the old ones that they overlap, from front to back."""

    listed: Blocks = ()
    dropped: Blocks = ()
    # How many of the old blocks are in one of those two by now.
    passed: int = 0

    def with_blocks(self, old: Blocks, blocks: Blocks, cut_at: int | None = None) -> "Splice":
        """With `cut_at` these are the last, and the old blocks from there on are dropped."""
        edits = [
            (index_from(old, s.start), index_from(old, s.end), s.blocks) for s in stretches(blocks)
        ]
        if cut_at is not None:
            edits.append((index_from(old, cut_at), len(old), []))
        listed, dropped, passed = _Builder(self.listed), _Builder(self.dropped), self.passed
        for first, last, added in edits:
            listed.add(old, passed, first)
            listed.add(added, 0, len(added))
            dropped.add(old, first, last)
            passed = last
        return Splice(listed.build(), dropped.build(), passed)

    def with_other_copies(self, old: bytes, new: bytes) -> "Splice":
        """Follows a change to one of the old blocks."""

        def following(blocks: Blocks) -> Blocks:
            index = index_from(blocks, start_of(old))
            is_there = index < len(blocks) and blocks[index] == old
            return with_replaced(blocks, index, new) if is_there else blocks

        return Splice(following(self.listed), following(self.dropped), self.passed)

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
from crail.wire.framing import decode
from crail.wire.records import Policy

_CHUNK = 512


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
        after = bisect.bisect_right(self.blocks, offset, key=lambda packed: decode(packed)[0])
        return max(0, after - 1)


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

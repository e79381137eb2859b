"""Files and directories, as the NameNode holds them in memory. `changes` has their stored form.

A node never changes in place: a change puts a new one in its stead. So a snapshot can keep the old
ones, and be written out slowly while the namespace moves on.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from crail.namenode.state.blocklist import Blocks, index_from, start_of
from crail.namenode.state.directory import Entries, Summary
from crail.namenode.state.placement import CopyRule
from crail.wire.blocks import Block, unpack_block
from crail.wire.records import Policy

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
    blocks: Blocks
    since: float

    @property
    def copy_rule(self) -> CopyRule:
        return self.policy[:2]

    def block_index(self, offset: int) -> int:
        """Which of its blocks holds `offset`; the first, for an offset in its head."""
        return max(0, self.index_from(offset + 1) - 1)

    def index_from(self, offset: int) -> int:
        """Its first block that starts at `offset` or later."""
        return index_from(self.blocks, offset)

    def has_edge_at(self, offset: int) -> bool:
        """Whether it, or one of its blocks, begins or ends there."""
        if offset in (0, self.size):
            return True
        index = self.index_from(offset)
        return index < len(self.blocks) and start_of(self.blocks[index]) == offset


Node = File | Directory


def nodes_beneath(tops: Iterable[Node]) -> Iterator[Node]:
    """These nodes and all beneath them, each directory after its entries. The tree may change."""
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(tops))]
    while stack:
        if (node := next(stack[-1][1], None)) is None:
            if (directory := stack.pop()[0]) is not None:
                yield directory
        elif isinstance(node, Directory):
            stack.append((node, node.entries.nodes()))
        else:
            yield node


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

"""The long lists of blocks that writers are about to publish.

A million blocks would stall the NameNode if they came in one call. So a writer stages them in a
draft, a page at a time, and the call that publishes the file only links the finished list. A draft
belongs to its writer's lease, and its id is the key of its first block.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from crail.namenode.state import changes as c
from crail.namenode.state.blocklist import Blocks, Splice, with_appended
from crail.namenode.state.nodes import File
from crail.namenode.state.published import PublishedBlocks
from crail.wire import limits
from crail.wire.blocks import unpack_block


class Draft(NamedTuple):
    id: int
    lease: int
    # The inode and id of the file that it rewrites, or 0, and what that will have become so far.
    base: int
    version: int
    splice: Splice = Splice()
    blocks: Blocks = ()
    # Where the last of those ends, and the numbers of the members that hold their copies.
    end: int = 0
    members: frozenset[int] = frozenset()


class Drafts(dict[int, Draft]):
    """By id. There is one for each large file that is being closed, and so only a few."""

    def __init__(self, published: PublishedBlocks) -> None:
        self._published = published

    def of_lease(self, lease: int) -> list[Draft]:
        return [draft for draft in self.values() if draft.lease == lease]

    def of_file(self, inode: int) -> list[Draft]:
        return [draft for draft in self.values() if draft.base == inode]

    def stage(self, change: c.Staged, base: File | None) -> None:
        old = self.get(change.draft) or Draft(*change[:4])
        is_current = base is not None and base.id == old.version
        blocks = list(map(unpack_block, change.blocks))
        self[old.id] = old._replace(
            splice=old.splice.with_blocks(base.blocks, change.blocks)
            if base and is_current
            else old.splice,
            blocks=with_appended(old.blocks, change.blocks),
            end=blocks[-1].start + blocks[-1].size,
            members=old.members | {copy.member for block in blocks for copy in block.copies},
        )
        self._published.adopt(change.blocks, None, change.lease)

    def drop(self, id: int) -> None:
        self._published.release(self.pop(id).blocks, None)

    def follow_copies(self, inode: int, old: bytes, new: bytes) -> None:
        for draft in self.of_file(inode):
            self[draft.id] = draft._replace(splice=draft.splice.with_other_copies(old, new))

    def snapshot(self) -> Iterator[c.Staged]:
        """These must follow the files that they rewrite."""
        return itertools.chain.from_iterable(map(_as_changes, list(self.values())))


def _as_changes(draft: Draft) -> Iterator[c.Staged]:
    rest = iter(draft.blocks)
    while page := tuple(itertools.islice(rest, limits.PAGE_OF_BLOCKS)):
        yield c.Staged(*draft[:4], page, 0)

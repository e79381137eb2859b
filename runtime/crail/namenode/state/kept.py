"""Versions of files that have lost their name, but that a client may still have open.

Which files are open is not journalled, since that would cost every `open` a sync. The journal only
lists the *holders*: the clients that hold any. While there is one, whatever is replaced or removed
is *kept*, on standbys and in replay too, until the leader records that nobody holds it. Usually it
does so in the same entry. `holds` has the leader's side.

A version that was rewritten has only the blocks that the rewrite dropped. It shares the others with
its *successor*, so each block has one owner, and repair need not know about sharing.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from crail.namenode.state import changes as c
from crail.namenode.state import sizes
from crail.namenode.state.blocklist import (
    Blocks,
    Splice,
    end_of,
    start_of,
    with_appended,
    with_replaced,
    without_last,
)
from crail.namenode.state.clock import Footprint
from crail.namenode.state.nodes import File
from crail.namenode.state.published import PublishedBlocks
from crail.namenode.state.table import ShardedTable
from crail.wire import limits
from crail.wire.records import Policy


class KeptVersion(NamedTuple):
    file: File
    # The inode that has the rest of its blocks, or 0.
    successor: int
    # False once its release has begun. From then on it only leads to its successor.
    is_whole: bool


class KeptVersions:
    def __init__(self, published: PublishedBlocks, footprint: Footprint) -> None:
        self.versions = ShardedTable[KeptVersion]()
        # For each successor, kept or not: the version that shares its blocks.
        self.predecessors: dict[int, int] = {}
        # The kept versions that may be held by nobody. A dict has `popitem`.
        self.unchecked: dict[int, None] = {}
        self._published = published
        self._footprint = footprint
        self.appliers: dict[type, Callable[..., None]] = {
            c.VersionKept: self._version_kept,
            c.VersionReleased: self._version_released,
        }

    def add(self, file: File, successor: int = 0) -> None:
        """Takes over the file's blocks."""
        self._version_kept(
            file.inode, file.policy, file.size, file.head, successor, is_whole=True, blocks=()
        )
        version = self.versions[file.inode]
        self._set(version, version.file._replace(blocks=file.blocks))

    def file(self, inode: int) -> File | None:
        return version.file if (version := self.versions.get(inode)) else None

    def change_copies(self, inode: int, packed: bytes) -> None:
        if version := self.versions.get(inode):
            file = version.file
            index = file.block_index(start_of(packed))
            self._published.change_copies(file.blocks[index], packed, file.copy_rule)
            self._set(version, file._replace(blocks=with_replaced(file.blocks, index, packed)))

    def snapshot(self) -> Iterator[c.VersionKept]:
        versions = self.versions.snapshot()
        return itertools.chain.from_iterable(_as_changes(version) for _, version in versions)

    def _version_kept(
        self,
        inode: int,
        policy: Policy,
        size: int,
        head: bytes,
        successor: int,
        is_whole: bool,
        blocks: tuple[bytes, ...],
    ) -> None:
        if (version := self.versions.get(inode)) is None:
            file = File(inode, 0, "", 0.0, c.shared_policy(policy), inode, size, head, (), 0.0)
            version = self.versions[inode] = KeptVersion(file, successor, is_whole)
            self.unchecked[inode] = None
            if successor:
                self.predecessors[successor] = inode
            self._count(file, 1)
        if blocks:
            file = version.file
            self._set(version, file._replace(blocks=with_appended(file.blocks, blocks)))
            self._published.adopt(blocks, file.copy_rule, 0)

    def _version_released(self, inode: int) -> None:
        # A file can expire while it lies in the trash, and a standby may have swept it by then.
        if (version := self.versions.get(inode)) is None:
            return
        file, successor, _ = version
        if (earlier := self.predecessors.get(inode)) is None:
            self._published.release(file.blocks, file.copy_rule)
            self.predecessors.pop(successor, None)
        else:
            self._hand_back(file, file.blocks[-limits.PAGE_OF_BLOCKS :], self.versions[earlier])
            if len(file.blocks) > limits.PAGE_OF_BLOCKS:
                rest = without_last(file.blocks, limits.PAGE_OF_BLOCKS)
                self.versions[inode] = KeptVersion(file._replace(blocks=rest), successor, False)
                self.unchecked[inode] = None
                return
            self.versions[earlier] = self.versions[earlier]._replace(successor=successor)
            del self.predecessors[inode]
            if successor:
                self.predecessors[successor] = earlier
        del self.versions[inode]
        self.unchecked.pop(inode, None)
        if self.versions.get(successor):
            self.unchecked[successor] = None
        self._count(file, -1)

    def _hand_back(self, file: File, blocks: Blocks, earlier: KeptVersion) -> None:
        """Gives a predecessor those of the blocks that it shares, and releases the others."""
        heir, shared, unshared = earlier.file, list[bytes](), list[bytes]()
        for packed in blocks:
            start = start_of(packed)
            is_shared = len(heir.head) <= start < heir.size and own_index(heir, start) is None
            (shared if is_shared else unshared).append(packed)
        listed = Splice().with_blocks(heir.blocks, shared, heir.size).listed
        self._set(earlier, heir._replace(blocks=listed))
        self._published.change_rule(shared, file.copy_rule, heir.copy_rule)
        self._published.release(unshared, file.copy_rule)

    def _set(self, version: KeptVersion, file: File) -> None:
        self.versions[file.inode] = version._replace(file=file)

    def _count(self, file: File, sign: int) -> None:
        self._footprint.memory += sign * (sizes.KEPT_VERSION + len(file.head))
        self._footprint.snapshot += sign * (sizes.NODE_SNAPSHOT + len(file.head))


def own_index(file: File, offset: int) -> int | None:
    """Which of the blocks in a file's own list holds `offset`."""
    index = file.index_from(offset + 1) - 1
    return index if index >= 0 and offset < end_of(file.blocks[index]) else None


def _as_changes(version: KeptVersion) -> Iterator[c.VersionKept]:
    file, successor, is_whole = version
    head, rest = file.head, iter(file.blocks)
    for _ in range(max(1, -(-len(file.blocks) // limits.PAGE_OF_BLOCKS))):
        page = tuple(itertools.islice(rest, limits.PAGE_OF_BLOCKS))
        yield c.VersionKept(file.inode, file.policy, file.size, head, successor, is_whole, page)
        head = b""

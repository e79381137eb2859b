"""The tree of names, as the journal's changes build it.

Removing a directory only moves it to the trash, which is swept a little at a time, so that a tree
of a million files goes at once and stalls nobody.
"""

import itertools
from collections.abc import Callable, Iterator

from sortedcontainers import SortedList

from crail.namenode.state import changes as c
from crail.namenode.state.blockpool import BlockPool
from crail.namenode.state.changes import Change
from crail.namenode.state.clock import Footprint
from crail.namenode.state.nodes import Directory, File, Node, with_appended, with_replaced
from crail.wire import limits
from crail.wire.blocks import Block, unpack_block
from crail.wire.records import Policy

ROOT = 1
# The parent of a removed directory, until everything in it has been swept away.
TRASH = 0

# What a node and a block cost in memory and in a snapshot, beside their own bytes.
_NODE_MEMORY, _DIRECTORY_MEMORY, _BLOCK_MEMORY = 450, 300, 50
_NODE_SNAPSHOT = 80


class Entries(dict[str, int]):
    """A directory's inodes by name. A large one keeps its names sorted, so no listing has to."""

    __slots__ = ("order",)

    def __init__(self) -> None:
        self.order: SortedList[str] | None = None

    def add(self, name: str, inode: int) -> None:
        if self.order is not None:
            if name not in self:
                self.order.add(name)
        elif len(self) >= limits.BATCH:
            self.order = SortedList({*self, name})
        self[name] = inode

    def discard(self, name: str) -> None:
        del self[name]
        if self.order is not None:
            self.order.remove(name)

    def page(self, after: str) -> list[str]:
        if self.order is None:
            return sorted(name for name in self if name > after)
        later = self.order.irange(after, inclusive=(False, True))
        return list(itertools.islice(later, limits.BATCH))


class Namespace:
    def __init__(self, pool: BlockPool, footprint: Footprint) -> None:
        self.nodes: dict[int, Node] = {ROOT: Directory(ROOT, ROOT, "", 0.0, Policy())}
        self.entries = {ROOT: Entries()}
        self.trash: list[int] = []
        # When each file with a ttl is due to be removed, and its inode.
        self.expiries: SortedList[tuple[float, int]] = SortedList()
        self._pool = pool
        self._footprint = footprint
        self.appliers: dict[type, Callable[..., None]] = {
            c.FileCreated: self._file_created,
            c.DirectoryCreated: self._directory_created,
            c.Appended: self._appended,
            c.Rewritten: self._rewritten,
            c.Moved: self._moved,
            c.Removed: self._removed,
            c.PolicySet: self._policy_set,
            c.CopiesChanged: self._copies_changed,
        }

    def find(self, path: str) -> Node | None:
        inode, entries = ROOT, self.entries
        try:
            for name in path[1:].split("/"):
                inode = entries[inode][name]
        except KeyError:
            return self.nodes[ROOT] if path == "/" else None
        return self.nodes[inode]

    def descend(self, names: list[str]) -> tuple[Node, int]:
        """The deepest node on the way down `names`, and how many names led to it."""
        inode, depth = ROOT, 0
        try:
            for name in names:
                inode = self.entries[inode][name]
                depth += 1
        except KeyError:
            pass
        return self.nodes[inode], depth

    def file(self, inode: int) -> File | None:
        node = self.nodes.get(inode)
        return node if isinstance(node, File) else None

    def blocks(self) -> Iterator[Block]:
        for node in self.nodes.values():
            if isinstance(node, File):
                yield from map(unpack_block, node.blocks)

    def sweep(self, most: int | None = None) -> None:
        """Frees up to `most` nodes from the trash. Only their removal is journalled, not this."""
        for node in itertools.islice(self._take_from_trash(), most):
            self._release(node)

    def snapshot(self) -> Iterator[Change]:
        """Changes that rebuild the tree as it is now, whatever happens while they are read."""
        return _as_changes(list(self.nodes.values()))

    def _file_created(
        self,
        inode: int,
        parent: int,
        name: str,
        mtime: float,
        policy: Policy,
        id: int,
        size: int,
        head: bytes,
        blocks: tuple[bytes, ...],
        lease: int,
    ) -> None:
        self._vacate(parent, name)
        listed = with_appended((), blocks) if blocks else ()
        self._add(file := File(inode, parent, name, mtime, policy, id, size, head, listed))
        self._count(file, 1)
        self._adopt(file, blocks, lease)

    def _directory_created(
        self, inode: int, parent: int, name: str, mtime: float, policy: Policy
    ) -> None:
        self._add(directory := Directory(inode, parent, name, mtime, policy))
        self._count(directory, 1)

    def _appended(
        self,
        inode: int,
        id: int,
        mtime: float,
        policy: Policy,
        size: int,
        head: bytes,
        blocks: tuple[bytes, ...],
        lease: int,
    ) -> None:
        old = self.nodes[inode]
        assert isinstance(old, File)
        head, listed = old.head + head, with_appended(old.blocks, blocks)
        new = File(inode, old.parent, old.name, mtime, policy, id, size, head, listed)
        if new.copy_rule != old.copy_rule:
            for block in map(unpack_block, old.blocks):
                self._pool.replace(block, old.copy_rule, block, new.copy_rule)
        self._swap(old, new)
        self._adopt(new, blocks, lease)

    def _rewritten(
        self, inode: int, id: int, mtime: float, size: int, blocks: tuple[bytes, ...], lease: int
    ) -> None:
        old = self.nodes[inode]
        assert isinstance(old, File)
        by_start = {unpack_block(packed).start: packed for packed in blocks}
        for packed in old.blocks:
            start = unpack_block(packed).start
            if start >= size or by_start.setdefault(start, packed) is not packed:
                self._release_block(old, packed)
        listed = with_appended((), tuple(by_start[start] for start in sorted(by_start)))
        new = old._replace(inode=id, id=id, mtime=mtime, size=size, blocks=listed)
        self._swap(old, new)
        self._adopt(new, blocks, lease)

    def _moved(self, inode: int, parent: int, name: str) -> None:
        old = self.nodes[inode]
        self._vacate(parent, name)
        self.entries[old.parent].discard(old.name)
        self._swap(old, old._replace(parent=parent, name=name))

    def _removed(self, inode: int) -> None:
        # A file can expire while it lies in the trash, and replay may have swept it by then.
        if node := self.nodes.get(inode):
            self.entries[node.parent].discard(node.name)
            self._drop(node)

    def _policy_set(self, inode: int, policy: Policy) -> None:
        self.nodes[inode] = self.nodes[inode]._replace(policy=policy)

    def _copies_changed(self, inode: int, packed: bytes) -> None:
        file = self.file(inode)
        if file is None or not file.blocks:
            return
        new = unpack_block(packed)
        index = file.block_index(new.start)
        old = file.blocks[index]
        self._pool.replace(unpack_block(old), file.copy_rule, new, file.copy_rule)
        self._count_block(old, -1)
        self._count_block(packed, 1)
        self.nodes[inode] = file._replace(blocks=with_replaced(file.blocks, index, packed))

    def _add(self, node: Node) -> None:
        """Enters a node under its name. A snapshot may list it before its parent."""
        self.nodes[node.inode] = node
        if isinstance(node, Directory):
            self._entries_of(node.inode)
        elif node.policy.ttl:
            self.expiries.add((node.mtime + node.policy.ttl, node.inode))
        if node.parent == TRASH:
            self.trash.append(node.inode)
        else:
            self._entries_of(node.parent).add(node.name, node.inode)

    def _forget(self, node: Node) -> None:
        """Takes a node out. Its name stays in its parent, and a directory keeps its entries."""
        del self.nodes[node.inode]
        if node.policy.ttl and isinstance(node, File):
            self.expiries.remove((node.mtime + node.policy.ttl, node.inode))

    def _swap(self, old: Node, new: Node) -> None:
        self._forget(old)
        self._add(new)
        self._count(old, -1)
        self._count(new, 1)

    def _vacate(self, parent: int, name: str) -> None:
        """Drops whatever has this name. The caller gives the name to another node."""
        entries = self.entries.get(parent)
        if entries is not None and name in entries:
            self._drop(self.nodes[entries[name]])

    def _drop(self, node: Node) -> None:
        self._forget(node)
        if isinstance(node, Directory):
            self._add(node._replace(parent=TRASH))
        else:
            self._release(node)

    def _take_from_trash(self) -> Iterator[Node]:
        """Takes out node after node, each directory after its entries."""
        while self.trash:
            entries = self.entries[self.trash[-1]]
            entries.order = None
            if not entries:
                node = self.nodes[self.trash.pop()]
                del self.entries[node.inode]
            elif isinstance(node := self.nodes[entries.popitem()[1]], Directory):
                self.trash.append(node.inode)
                continue
            self._forget(node)
            yield node

    def _adopt(self, file: File, blocks: tuple[bytes, ...], lease: int) -> None:
        for packed in blocks:
            self._pool.adopt(unpack_block(packed), file.copy_rule, lease)
            self._count_block(packed, 1)

    def _release(self, node: Node) -> None:
        self._count(node, -1)
        if isinstance(node, File):
            for packed in node.blocks:
                self._release_block(node, packed)

    def _release_block(self, file: File, packed: bytes) -> None:
        self._pool.release(unpack_block(packed), file.copy_rule)
        self._count_block(packed, -1)

    def _count(self, node: Node, sign: int) -> None:
        footprint, size = self._footprint, len(node.name)
        if isinstance(node, File):
            size += len(node.head)
            footprint.small_values += sign * len(node.head)
        else:
            footprint.memory += sign * _DIRECTORY_MEMORY
        footprint.memory += sign * (size + _NODE_MEMORY)
        footprint.snapshot += sign * (size + _NODE_SNAPSHOT)

    def _count_block(self, packed: bytes, sign: int) -> None:
        self._footprint.memory += sign * (len(packed) + _BLOCK_MEMORY)
        self._footprint.snapshot += sign * len(packed)

    def _entries_of(self, inode: int) -> Entries:
        entries = self.entries.get(inode)
        if entries is None:
            entries = self.entries[inode] = Entries()
        return entries


def _as_changes(nodes: list[Node]) -> Iterator[Change]:
    # Pop the nodes one by one. This list may be the last to refer to many of them, and freeing all
    # of those at the end would stall the server.
    nodes.reverse()
    while nodes:
        match nodes.pop():
            case File(inode, parent, name, mtime, policy, id, size, head, blocks):
                yield c.FileCreated(
                    inode, parent, name, mtime, policy, id, size, head, tuple(blocks), 0
                )
            case Directory(inode, parent, name, mtime, policy) if inode != ROOT:
                yield c.DirectoryCreated(inode, parent, name, mtime, policy)
            case root:
                yield c.PolicySet(ROOT, root.policy)

"""The tree of names."""

import itertools
from collections.abc import Iterator

from sortedcontainers import SortedList

from crail.namenode.state.changes import Node
from crail.wire import limits
from crail.wire.records import Policy

ROOT = 1
# The parent of a removed directory, until everything in it has been swept away.
TRASH = 0


class Directory(dict[str, int]):
    """Inodes by name. A large one also keeps its names in order, so no listing has to sort it."""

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
    def __init__(self) -> None:
        self.nodes = {ROOT: Node(ROOT, ROOT, ROOT, "", 0.0, Policy())}
        self.directories = {ROOT: Directory()}
        self.trash: list[int] = []
        self.expiries: SortedList[tuple[float, int]] = SortedList()

    def find(self, path: str) -> Node | None:
        inode, directories = ROOT, self.directories
        try:
            for name in path[1:].split("/"):
                inode = directories[inode][name]
        except KeyError:
            return self.nodes[ROOT] if path == "/" else None
        return self.nodes[inode]

    def descend(self, names: list[str]) -> tuple[Node, int]:
        """The deepest node on the way down `names`, and how many names led to it."""
        inode, depth = ROOT, 0
        try:
            for name in names:
                inode = self.directories[inode][name]
                depth += 1
        except KeyError:
            pass
        return self.nodes[inode], depth

    def child(self, parent: int, name: str) -> Node | None:
        directory = self.directories.get(parent)
        inode = None if directory is None else directory.get(name)
        return None if inode is None else self.nodes[inode]

    def add(self, node: Node) -> None:
        """Enters a node under its name. A snapshot may list it before its parent."""
        self.nodes[node.inode] = node
        if node.blocks is None:
            self._directory(node.inode)
        elif node.policy.ttl:
            self.expiries.add((node.mtime + node.policy.ttl, node.inode))
        if node.parent == TRASH:
            self.trash.append(node.inode)
        elif node.inode != ROOT:
            self._directory(node.parent).add(node.name, node.inode)

    def unlink(self, node: Node, keep_name: bool = False) -> None:
        """Takes a node out. A directory's entries stay, for `add` or `sweep`."""
        del self.nodes[node.inode]
        if node.blocks is not None and node.policy.ttl:
            self.expiries.remove((node.mtime + node.policy.ttl, node.inode))
        if not keep_name:
            self.directories[node.parent].discard(node.name)

    def sweep(self) -> Iterator[Node]:
        """Takes out what is in the trash, node by node, each directory after its entries."""
        while self.trash:
            directory = self.directories[self.trash[-1]]
            directory.order = None
            if not directory:
                node = self.nodes[self.trash.pop()]
                del self.directories[node.inode]
            elif (node := self.nodes[directory.popitem()[1]]).is_dir:
                self.trash.append(node.inode)
                continue
            self.unlink(node, keep_name=True)
            yield node

    def _directory(self, inode: int) -> Directory:
        directory = self.directories.get(inode)
        if directory is None:
            directory = self.directories[inode] = Directory()
        return directory

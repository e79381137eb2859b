"""Finds the nodes and data files that some versions need."""

from collections.abc import Callable, Iterable

from crail.hdf5.container.directory import ContainerDirectory
from crail.hdf5.container.head import Version
from crail.hdf5.container.tree import TreeNode
from crail.hdf5.iod.view import files_in

# A node's children, and the data files that its records refer to.
References = tuple[tuple[bytes, ...], tuple[str, ...]]


def references_of(node: TreeNode, holds_objects: bool) -> References:
    if node.level:
        return node.values, ()
    rows = zip(node.keys, node.values, strict=True) if holds_objects else ()
    return (), tuple({file for row in rows for file in files_in(*row)})


class Marks:
    """`references` is given a node's name, and whether its tree holds objects or snapshots."""

    def __init__(
        self, directory: ContainerDirectory, references: Callable[[bytes, bool], References]
    ) -> None:
        self._directory = directory
        self._references = references
        self.nodes: set[bytes] = set()
        self.files: set[str] = set()

    def add(self, versions: Iterable[Version], snapshots: bytes) -> None:
        """Marks these versions, a tree of snapshots, and the versions that it names."""
        named = (version for _, version in self._directory.snapshots_in(snapshots))
        roots = [version.root for version in (*versions, *named)]
        for waiting, holds_objects in (roots, True), ([snapshots], False):
            while waiting:
                if (name := waiting.pop()) and name not in self.nodes:
                    children, files = self._references(name, holds_objects)
                    self.nodes.add(name)
                    self.files.update(files)
                    waiting += children

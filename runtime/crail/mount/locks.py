"""Keeps a path from changing while a call to the NameNode uses it.

Calls name files by path. If a directory were renamed while a file in it was being published, the
file would make the old directory again. One lock for the whole mount would prevent that, but then
a rename would wait for every slow call, and all else for the rename. So only calls whose paths lie
at or beneath those of a rename or removal wait for it, and it for them.
"""

import contextlib
import errno
import threading
from collections.abc import Iterator

from crail.mount.nodes import Node, NodeTable
from crail.wire.errors import path_error


class PathLocks:
    """A thread has one of these locks at most, and takes it before any open file's."""

    def __init__(self, nodes: NodeTable) -> None:
        self._nodes = nodes
        self._released = threading.Condition(nodes.lock)
        self._used: list[str] = []
        self._changing: list[str] = []

    @contextlib.contextmanager
    def use(self, node: Node, name: str | None = None) -> Iterator[str | None]:
        """Gives the path, or None for a node that has been removed."""
        with self._nodes.lock:
            path = self._nodes.path(node, name)
            while path and self._changing and _any_within([path], self._changing):
                self._released.wait()
                path = self._nodes.path(node, name)
            self._used.append(path or "")
        try:
            yield path
        finally:
            with self._nodes.lock:
                self._used.remove(path or "")
                if self._changing:
                    self._released.notify_all()

    @contextlib.contextmanager
    def change(self, *places: tuple[Node, str]) -> Iterator[list[str]]:
        """Gives the paths of these entries, which nothing else uses meanwhile."""
        with self._nodes.lock:
            while True:
                paths = [existing(self._nodes.path(*place)) for place in places]
                if not (_any_within(paths, self._changing) or _any_within(self._changing, paths)):
                    break
                self._released.wait()
            self._changing += paths
            self._released.wait_for(lambda: not _any_within(self._used, paths))
        try:
            yield paths
        finally:
            with self._nodes.lock:
                for path in paths:
                    self._changing.remove(path)
                self._released.notify_all()


def existing(path: str | None) -> str:
    if path is None:
        raise path_error(errno.ENOENT, "", "it has been removed")
    return path


def _any_within(paths: list[str], tops: list[str]) -> bool:
    return any(path == top or path.startswith(top + "/") for path in paths for top in tops)

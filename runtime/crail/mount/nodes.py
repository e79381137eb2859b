"""The files and directories that the kernel knows, each by a number of the mount's own.

A directory's node stands for a path. A file's node stands for what its readers see: when another
client replaces the file, the name gets a new node, and so the kernel gives it a new inode with a
page cache of its own. The old node is stale, and keeps its version if it is open. An append changes
no byte that was there, so an open file takes it in, as `tail -f` expects.
"""

import errno
import itertools
import math
import stat
import threading
import time
from collections import OrderedDict
from typing import Protocol

from crail.mount.metadata import Metadata
from crail.wire.errors import path_error
from crail.wire.records import Entry

_ROOT = 1
# For this long a name or a `stat` may be answered without asking the NameNode. `open` always asks.
FRESH_SECONDS = 1.0
# The kernel forgets a file only when its memory is short. Beyond this many, the mount forgets the
# oldest by itself. A request for one of those gets ESTALE, on which the kernel looks it up again.
MOST_FILES = 40_000
_MOST_CONTENDED = 1024
# Inode numbers of the store lie far below this.
_UNSTORED_INODES = 1 << 62


class OpenState(Protocol):
    @property
    def is_ahead(self) -> bool:
        """Whether the file has changes that the store lacks, and that may still reach it."""

    @property
    def has_failed(self) -> bool: ...

    def is_start_of(self, inode: int) -> bool:
        """Whether its version has this inode of the store, whose file only ever grows."""


class Node:
    __slots__ = (
        "changed_at",
        "checked_at",
        "children",
        "has_wrong_pages",
        "id",
        "inode",
        "is_contended",
        "lookups",
        "metadata",
        "name",
        "number",
        "opened",
        "parent",
        "remembered_until",
        "size",
        "unstored",
    )

    def __init__(self, number: int, parent: "Node | None", name: str, metadata: Metadata) -> None:
        self.number = number
        # None once this mount has removed it.
        self.parent = parent
        self.name = name
        self.metadata = metadata
        self.inode = _UNSTORED_INODES + number
        # The id of its version in the store, or 0 for a file that has yet to be published.
        self.id = self.size = 0
        # Whether the kernel may have pages that are not its version's. Each `open` then drops them.
        self.has_wrong_pages = False
        # The kernel may not remember a name whose file other clients replace. So each `open` of it
        # follows a lookup, and need never be refused as out of date, however often it changes.
        self.is_contended = False
        self.remembered_until = -math.inf
        # How often the kernel has been told of it, less how often it has forgotten it.
        self.lookups = 0
        # When the store last confirmed it, and when this mount last changed it there.
        self.checked_at = self.changed_at = 0.0
        self.opened: OpenState | None = None
        is_dir = stat.S_ISDIR(metadata.mode)
        # A directory's known entries, and those of them that have yet to be published.
        self.children: dict[str, Node] | None = {} if is_dir else None
        self.unstored: set[Node] | None = None

    @property
    def is_dir(self) -> bool:
        return self.children is not None

    @property
    def is_removed(self) -> bool:
        return self.parent is None and self.number != _ROOT

    @property
    def is_linked(self) -> bool:
        """False if it is removed or stale."""
        return self.parent.child(self.name) is self if self.parent else self.number == _ROOT

    @property
    def is_unstored(self) -> bool:
        return bool(self.parent and self.parent.unstored and self in self.parent.unstored)

    @property
    def fresh_for(self) -> float:
        return max(0.0, self.checked_at + FRESH_SECONDS - time.monotonic())

    @property
    def may_be_remembered(self) -> bool:
        """Whether a call may have reached it by a name that the kernel did not look up."""
        return time.monotonic() < self.remembered_until + FRESH_SECONDS

    def let_kernel_remember(self) -> float:
        """For how many seconds the kernel may use its name without asking."""
        if self.is_contended:
            return 0.0
        seconds = FRESH_SECONDS if self.opened and self.opened.is_ahead else self.fresh_for
        self.remembered_until = time.monotonic() + seconds
        return seconds

    def child(self, name: str) -> "Node | None":
        return self.children.get(name) if self.children else None

    def note_change(self) -> None:
        """An answer that the NameNode gave before now is out of date."""
        self.changed_at = time.monotonic()
        if self.is_dir:
            self.checked_at = 0.0


class NodeTable:
    """Its methods take `lock` themselves. Nothing waits for the store while it is held."""

    def __init__(self, top: str, entry: Entry) -> None:
        self.lock = threading.RLock()
        self.top = top
        self._numbers = itertools.count(_ROOT + 1)
        self.root = Node(_ROOT, None, "", Metadata.of(entry))
        self.root.inode = self.root.id = entry.inode
        self._nodes = {_ROOT: self.root}
        # Those that may be forgotten early, with the one that was looked up last at the end.
        self._files: OrderedDict[int, Node] = OrderedDict()
        # The names whose files were last found replaced, by their directory's number.
        self._contended: OrderedDict[tuple[int, str], None] = OrderedDict()

    def __getitem__(self, number: int) -> Node:
        try:
            return self._nodes[number]
        except KeyError:
            raise OSError(errno.ESTALE, "the file must be looked up again") from None

    def get(self, number: int) -> Node | None:
        return self._nodes.get(number)

    def path(self, node: Node, name: str | None = None) -> str | None:
        """Where a node is in the store, or its entry `name`. None if it has been removed."""
        path = "" if name is None else f"/{name}"
        with self.lock:
            while node.parent is not None:
                path, node = f"/{node.name}{path}", node.parent
        return (self.top.rstrip("/") + path or "/") if node is self.root else None

    def add(self, parent: Node, name: str, metadata: Metadata) -> Node:
        """A new node, of which the kernel is about to be told. It has no version yet."""
        with self.lock:
            node = Node(next(self._numbers), parent, name, metadata)
            node.lookups, node.checked_at = 1, time.monotonic()
            self._nodes[node.number] = node
            self._link(node, parent, name)
            if stat.S_ISREG(metadata.mode) or stat.S_ISLNK(metadata.mode):
                self._remember(node)
        return node

    def found(self, parent: Node, name: str, entry: Entry | None, asked_at: float) -> Node:
        """The node for a name of which the NameNode has said this. The kernel is told of it."""
        with self.lock:
            node = parent.child(name)
            if node is not None and self.update(node, entry, asked_at):
                return self.tell(node)
            if entry is None:
                raise path_error(errno.ENOENT, name)
            node = self.add(parent, name, Metadata.of(entry))
            node.inode, node.id, node.size = entry.inode, entry.id, entry.size
            node.checked_at = asked_at
            node.is_contended = not entry.is_dir and (parent.number, name) in self._contended
            return node

    def tell(self, node: Node) -> Node:
        with self.lock:
            node.lookups += 1
            if node.number in self._files:
                self._files.move_to_end(node.number)
        return node

    def update(self, node: Node, entry: Entry | None, asked_at: float) -> bool:
        """Takes in what the NameNode has said of a node's path. False if that makes it stale."""
        with self.lock:
            opened = node.opened
            if node.changed_at >= asked_at or (opened and opened.is_ahead):
                return True
            if entry is not None and opened and opened.is_start_of(entry.inode):
                node.metadata, node.checked_at = Metadata.of(entry), asked_at
                return True
            is_same = entry is not None and (node.is_dir or entry.id == node.id)
            if entry is not None and is_same and not (opened and opened.has_failed):
                metadata = Metadata.of(entry)
                if stat.S_IFMT(metadata.mode) == stat.S_IFMT(node.metadata.mode):
                    if node.is_dir:
                        node.inode = node.id = entry.inode
                    node.size, node.metadata, node.checked_at = entry.size, metadata, asked_at
                    return True
            self.note_contended(node)
            return False

    def note_contended(self, node: Node) -> None:
        """Another client has replaced or removed it."""
        with self.lock:
            self.make_stale(node)
            node.checked_at = 0.0
            if node.parent is not None:
                self._contended[key := (node.parent.number, node.name)] = None
                self._contended.move_to_end(key)
                if len(self._contended) > _MOST_CONTENDED:
                    self._contended.popitem(last=False)

    def make_stale(self, node: Node) -> None:
        """It no longer has its name, but still knows where it was."""
        with self.lock:
            if (parent := node.parent) and parent.children and node.is_linked:
                del parent.children[node.name]
                self.set_unstored(node, False)

    def remove(self, node: Node) -> None:
        with self.lock:
            self.make_stale(node)
            node.parent = None

    def move(self, node: Node, parent: Node, name: str) -> None:
        with self.lock:
            is_unstored = node.is_unstored
            self.make_stale(node)
            if replaced := parent.child(name):
                self.remove(replaced)
            self._link(node, parent, name)
            self.set_unstored(node, is_unstored)

    def set_unstored(self, node: Node, is_unstored: bool) -> None:
        with self.lock:
            if (parent := node.parent) is None:
                return
            if is_unstored:
                parent.unstored = parent.unstored or set()
                parent.unstored.add(node)
            elif parent.unstored:
                parent.unstored.discard(node)

    def forget(self, number: int, count: int) -> None:
        with self.lock:
            if (node := self._nodes.get(number)) and node is not self.root:
                node.lookups -= count
                if node.lookups <= 0 and node.opened is None:
                    self._drop(node)

    def closed(self, node: Node) -> None:
        with self.lock:
            node.opened = None
            if node.lookups <= 0:
                self._drop(node)
            elif node.number in self._nodes and stat.S_ISREG(node.metadata.mode):
                self._remember(node)

    def _link(self, node: Node, parent: Node, name: str) -> None:
        assert parent.children is not None
        if before := parent.child(name):
            self.make_stale(before)
        parent.children[name], node.parent, node.name = node, parent, name

    def _remember(self, node: Node) -> None:
        self._files[node.number] = node
        if len(self._files) > MOST_FILES:
            # One that is open is listed again when it is closed.
            _, oldest = self._files.popitem(last=False)
            if oldest.opened is None:
                self._drop(oldest)

    def _drop(self, node: Node) -> None:
        self.make_stale(node)
        self._nodes.pop(node.number, None)
        self._files.pop(node.number, None)

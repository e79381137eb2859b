"""The tree of nodes, with the indexes and sizes that follow from it.

Removing a directory only moves it to the trash, which is swept a little at a time, so that a tree
of a million files goes at once and stalls nobody.

Each directory has a summary of all beneath it, so neither a rename nor an expiry has to walk a
tree. A change updates only its own directory's summary. `settle` carries that upwards later, once
for many changes, and so must be called before a summary is read.
"""

import weakref
from bisect import bisect_right
from collections.abc import Sequence
from itertools import repeat

from sortedcontainers import SortedList

from crail.namenode.state import sizes
from crail.namenode.state.clock import Footprint
from crail.namenode.state.directory import Entries, Extent, Summary
from crail.namenode.state.nodes import Directory, File, Node
from crail.namenode.state.table import ShardedTable
from crail.wire.records import Policy

ROOT = 1
# The parent of a removed directory, until everything in it has been swept away.
TRASH = 0


class EarlierTimes(dict[int, float]):
    """By inode, for a snapshot: what `changed` was in the summaries where it has risen since."""


class Tree:
    def __init__(self, footprint: Footprint) -> None:
        self.nodes = ShardedTable[Node]()
        self.trash: list[int] = []
        # Removed directories that are not swept yet, since files in them may be open.
        self.kept_trees: dict[int, None] = {}
        self.files = self.ttl_directories = 0
        # For each file with a ttl of its own: when that runs out, and its inode.
        self.deadlines: SortedList[tuple[float, int]] = SortedList()
        # For each directory with a ttl and entries: its `scan_at`, and its inode.
        self.scans: SortedList[tuple[float, int]] = SortedList()
        self._footprint = footprint
        # The directories whose summaries have changed since `settle`. A dict keeps the order.
        self._unsettled: dict[int, None] = {}
        self._earlier_times: list[weakref.ref[EarlierTimes]] = []
        self.nodes[ROOT] = root = Directory(
            ROOT, ROOT, "", 0.0, Policy(), 0.0, Entries(), Summary()
        )
        self._root_entries = root.entries

    def find(self, path: str) -> Node | None:
        # Every call comes through here or `descend`, so `Entries.get` is written out in both.
        entries: Entries[Node] | None = self._root_entries
        node = None
        for name in path[1:].split("/"):
            if entries is None:
                return None
            node = entries.parts[bisect_right(entries.bounds, name)].get(name)
            if node is None:
                return self.nodes[ROOT] if path == "/" else None
            entries = node.entries if type(node) is Directory else None
        return node

    def find_each(self, paths: Sequence[str]) -> Sequence[Node | None]:
        """As `find`, but much quicker for the paths in the directory of the first."""
        above = paths[0].rpartition("/")[0] if paths else ""
        directory = self.find(above or "/")
        if type(directory) is not Directory:
            return list(map(self.find, paths))
        # What is left of any other path has a slash, and so is no entry's name.
        nodes = directory.entries.get_each(map(str.removeprefix, paths, repeat(above + "/")))
        if all(nodes):
            return nodes
        return [node or self.find(path) for node, path in zip(nodes, paths, strict=True)]

    def descend(self, names: list[str]) -> list[Node]:
        """The root, and the nodes on the way down `names` for as far as they exist."""
        way = [node := self.nodes[ROOT]]
        for name in names:
            if type(node) is not Directory:
                break
            entries = node.entries
            if (found := entries.parts[bisect_right(entries.bounds, name)].get(name)) is None:
                break
            way.append(node := found)
        return way

    def file(self, inode: int) -> File | None:
        node = self.nodes.get(inode)
        return node if isinstance(node, File) else None

    def directory(self, inode: int) -> Directory:
        """A snapshot may list a node before its parent, for which this then makes a stand-in."""
        try:
            node = self.nodes[inode]
        except KeyError:
            node = Directory(inode, TRASH, "", 0.0, Policy(), 0.0, Entries(), Summary())
            self.nodes[inode] = node
        assert type(node) is Directory
        return node

    def settle(self) -> int:
        """Returns how many directories it went through."""
        steps = 0
        while self._unsettled:
            steps += 1
            # The latest comes first. In a new chain of directories that is the deepest.
            directory = self.nodes.get(self._unsettled.popitem()[0])
            if not isinstance(directory, Directory):
                continue
            summary, ttl = directory.summary, directory.policy.ttl
            memory = summary.memory
            self._footprint.memory += memory - summary.charged
            summary.charged = memory
            if ttl and summary.scan_at is None and directory.entries:
                self.schedule_scan(directory, directory.since + ttl)
            if directory.inode != ROOT and directory.parent != TRASH:
                parent, extent = self.directory(directory.parent), _extent(directory)
                if extent != summary.counted:
                    parent.summary.add(*extent)
                    parent.summary.remove(*summary.counted)
                    summary.counted = extent
                    self._touch(parent, summary.changed)
                elif summary.changed > parent.summary.changed:
                    self._touch(parent, summary.changed)
        return steps

    def schedule_scan(self, directory: Directory, at: float | None) -> None:
        if (planned := directory.summary.scan_at) is not None:
            self.scans.remove((planned, directory.inode))
        directory.summary.scan_at = at
        if at is not None:
            self.scans.add((at, directory.inode))

    def _keep_earlier_times(self) -> EarlierTimes:
        """They are added to for as long as the caller holds them."""
        times = EarlierTimes()
        self._earlier_times.append(weakref.ref(times, self._earlier_times.remove))
        return times

    def _link(self, node: Node, parent: Directory) -> None:
        """Enters a node under its name, which is free or has just been left by `_leave`."""
        self.nodes[node.inode] = node
        parent.entries.put(node.name, node)
        if isinstance(node, File):
            self._count_file(node, parent, 1)
            self._touch(parent, node.since)
        else:
            node.summary.counted = extent = _extent(node)
            parent.summary.add(*extent)
            self._count_directory(node, 1)
            self._touch(parent, node.summary.changed)

    def _leave(self, node: Node, parent: Directory) -> None:
        """Undoes `_link`, but leaves the name and the inode for the caller to reuse or delete."""
        if isinstance(node, File):
            self._count_file(node, parent, -1)
        else:
            parent.summary.remove(*node.summary.counted)
            self._count_directory(node, -1)
        self._unsettled[parent.inode] = None

    def _swap(self, old: Node, new: Node) -> None:
        """Puts another version of a node under the same name."""
        if old.inode == ROOT:
            self.ttl_directories += bool(new.policy.ttl) - bool(old.policy.ttl)
            self.nodes[ROOT] = new
            return
        self._swap_in(self.directory(old.parent), old, new)

    def _swap_in(self, parent: Directory, old: Node, new: Node) -> None:
        if type(old) is File and type(new) is File and not (old.policy.ttl or new.policy.ttl):
            # Most writes come this way. They leave the summary's counts as they are.
            self.nodes[new.inode] = new
            parent.entries.put(new.name, new)
            footprint, growth = self._footprint, len(new.head) - len(old.head)
            footprint.memory += _file_memory(new) - _file_memory(old)
            footprint.small_values += growth
            footprint.snapshot += growth
            self._touch(parent, new.since)
        else:
            self._leave(old, parent)
            self._link(new, parent)
        if new.inode != old.inode:
            del self.nodes[old.inode]

    def _put_in_trash(self, directory: Directory) -> None:
        self.nodes[directory.inode] = directory._replace(parent=TRASH)
        if directory.inode not in self.kept_trees:
            self.trash.append(directory.inode)
        self._count_directory(directory, 1)

    def _forget_emptied(self, directory: Directory) -> None:
        """The end of the directory that is last in the trash."""
        del self.nodes[self.trash.pop()]
        self.schedule_scan(directory, None)
        self._count_directory(directory, -1)
        self._footprint.memory -= directory.summary.charged

    def _touch(self, directory: Directory, at: float | None) -> None:
        """Notes a change in a directory. With no time, it is one that restarts no ttl."""
        if at is not None and at > directory.summary.changed:
            for reference in self._earlier_times:
                if (times := reference()) is not None:
                    times.setdefault(directory.inode, directory.summary.changed)
            directory.summary.changed = at
        self._unsettled[directory.inode] = None

    def _count_file(self, file: File, parent: Directory, sign: int) -> None:
        footprint, name, kept_until = self._footprint, file.name, 0.0
        name_bytes = name_memory = len(name)
        if not name.isascii():
            name_bytes, name_memory = len(name.encode()), sizes.text_memory(name)
        if ttl := file.policy.ttl:
            kept_until = file.since + ttl
            (self.deadlines.add if sign > 0 else self.deadlines.remove)((kept_until, file.inode))
        if sign > 0:
            parent.summary.add(1 + name_bytes, 1, kept_until)
        else:
            parent.summary.remove(1 + name_bytes, 1, kept_until)
        value_bytes = len(file.head)
        self.files += sign
        footprint.nodes += sign
        footprint.memory += sign * (name_memory + _file_memory(file))
        footprint.small_values += sign * value_bytes
        footprint.snapshot += sign * (sizes.NODE_SNAPSHOT + name_bytes + value_bytes)

    def _count_directory(self, directory: Directory, sign: int) -> None:
        footprint, has_ttl = self._footprint, bool(directory.policy.ttl)
        memory = sizes.DIRECTORY + sizes.text_memory(directory.name) + has_ttl * sizes.DIRECTORY_TTL
        self.ttl_directories += sign * has_ttl
        footprint.nodes += sign
        footprint.memory += sign * memory
        footprint.snapshot += sign * (sizes.NODE_SNAPSHOT + sizes.utf8_length(directory.name))


def _file_memory(file: File) -> int:
    """Without its name, blocks or attributes."""
    # To take a named tuple apart is much quicker than to ask for each field by its name.
    inode, _, _, mtime, policy, id, _, head, blocks, since = file
    size = sizes.FILE
    if head:
        size += sizes.VALUE + len(head)
    if blocks:
        size += sizes.BLOCK_LIST
    if policy.ttl:
        size += sizes.FILE_TTL
    # Each of these shares one object with the other field, until an append or a move.
    if id != inode:
        size += sizes.NUMBER
    if since != mtime:
        size += sizes.NUMBER
    return size


def _extent(directory: Directory) -> Extent:
    path_bytes, depth, kept_until = directory.summary.greatest()
    if directory.policy.ttl:
        kept_until = max(kept_until, directory.summary.changed + directory.policy.ttl)
    return 1 + sizes.utf8_length(directory.name) + path_bytes, 1 + depth, kept_until

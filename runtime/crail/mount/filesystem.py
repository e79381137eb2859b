"""Names and metadata, as POSIX has them, on the NameNode's calls."""

import contextlib
import errno
import time
from collections.abc import Callable
from typing import NamedTuple

from crail.client import internal
from crail.client.blocking.client import Client
from crail.mount import mountpoint
from crail.mount.contents import Contents
from crail.mount.files import OpenFile
from crail.mount.listing import Page
from crail.mount.locks import PathLocks, existing
from crail.mount.metadata import Metadata
from crail.mount.nodes import FRESH_SECONDS, Node, NodeTable
from crail.mount.processes import Processes
from crail.mount.spill import SpillFile
from crail.wire import cluster as cluster_calls
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.errors import path_error
from crail.wire.paths import names_of
from crail.wire.records import Entry


class Space(NamedTuple):
    """In bytes of files, so with room for their copies."""

    total: int
    free: int
    files: int


class FileSystem:
    """Safe across threads. The kernel makes the checks that need only what it knows."""

    def __init__(
        self,
        client: Client,
        top: str,
        refresh: Callable[[Node], None],
        processes: Processes,
        spill_file: SpillFile,
    ) -> None:
        self._client = client
        self._ask = internal.session_of(client).ask
        entry = self._ask(top, calls.look_up, top)
        if entry is None:
            remedy = mountpoint.stray_space(top) or "see `crail mkdir`"
            raise path_error(errno.ENOENT, top, f"no such directory in the store; {remedy}")
        if not entry.is_dir:
            raise path_error(
                errno.ENOTDIR, top, "it is a file, and only a directory can be mounted"
            )
        self.nodes = NodeTable(top, entry)
        self._locks = PathLocks(self.nodes)
        self.contents = Contents(client, self.nodes, self._locks, refresh, processes, spill_file)
        self._space, self._space_at = Space(0, 0, 0), -FRESH_SECONDS

    def look_up(self, parent: Node, name: str) -> Node:
        with self.nodes.lock:
            node = parent.child(name)
            if node and node.opened and node.opened.is_ahead:
                return self.nodes.tell(node)
        with self._locks.use(parent, name) as found:
            path, asked_at = existing(found), time.monotonic()
            return self.nodes.found(parent, name, self._entry(node, path), asked_at)

    def refresh(self, node: Node) -> None:
        """Brings a node up to date, unless it is fresh. An open file can only grow."""
        if node.fresh_for or node.is_removed or (node.opened and node.opened.is_ahead):
            return
        if node.is_linked:
            with self._locks.use(node) as path:
                asked_at = time.monotonic()
                entry = self._entry(node, path) if path else None
                if self.nodes.update(node, entry, asked_at):
                    return
        if node.opened is None and node is not self.nodes.root:
            raise path_error(errno.ESTALE, node.name)

    def list_page(self, directory: Node, after: str) -> tuple[Page, list[Node]]:
        with self._locks.use(directory) as path:
            # These come first, so that a file which is published meanwhile is not missed.
            with self.nodes.lock:
                unstored = list(directory.unstored or ())
            return self._ask(path, calls.list_with_attrs, path, after) if path else (), unstored

    def read_link(self, node: Node) -> bytes:
        with self._locks.use(node) as path:
            version = internal.open_version(self._client, existing(path))
        if version.id != node.id:
            raise path_error(errno.ESTALE, node.name)
        if version.size >= limits.PATH_BYTES:
            raise path_error(errno.ENAMETOOLONG, node.name)
        target = bytearray(version.size)
        internal.run(internal.read_range(version, 0, memoryview(target)))
        return bytes(target)

    def create(self, parent: Node, name: str, mode: int, flags: int, pid: int) -> Node:
        with self._locks.use(parent, name) as path:
            _check_new(parent, existing(path))
            node = self.nodes.add(parent, name, _new(mode))
            self.contents.create(node, flags, pid)
        return node

    def make_special(self, parent: Node, name: str, mode: int, content: bytes = b"") -> Node:
        """Makes a symbolic link, a pipe, a socket or an empty file, and stores it at once."""
        with self._locks.use(parent, name) as found:
            _check_new(parent, path := existing(found))
            metadata = _new(mode)
            id = self._client.put(
                path, content, replaces=0, attrs=dict(metadata.changes_from(None))
            )
            node = self.nodes.add(parent, name, metadata)
            node.inode, node.id, node.size = id, id, len(content)
        parent.note_change()
        return node

    def make_directory(self, parent: Node, name: str, mode: int) -> Node:
        with self._locks.use(parent, name) as found:
            _check_new(parent, path := existing(found))
            attrs, asked_at = _new(mode).changes_from(None, with_times=False), time.monotonic()
            entry = self._ask(path, calls.make_directory, path, attrs)
            parent.note_change()
            return self.nodes.found(parent, name, entry, asked_at)

    def remove(self, parent: Node, name: str) -> None:
        with self._locks.change((parent, name)) as (path,):
            node = parent.child(name)
            _check_empty(node, path)
            with self.contents.pinned(node, path):
                if node is None or not node.is_unstored:
                    self._remove_stored(node, path)
                else:
                    self._remove_shadowed(node, path)
                if node is not None:
                    self.nodes.remove(node)
            parent.note_change()

    def rename(self, parent: Node, name: str, to: Node, new_name: str, may_replace: bool) -> None:
        node = parent.child(name)
        if node and node.opened and not node.is_unstored and to.child(new_name):
            # Otherwise the bytes from before its changes would take the place of a good file.
            self.contents.sync_if_changed(node)
        with self._locks.change((parent, name), (to, new_name)) as (old, new):
            node, target = parent.child(name), to.child(new_name)
            _check_new(to, new)
            _check_empty(target, new)
            with self.contents.pinned(target, new):
                if node is None or not node.is_unstored:
                    self._rename_stored(old, new, may_replace)
                else:
                    self._rename_unstored(node, target, old, may_replace)
                if node is not None:
                    self.nodes.move(node, to, new_name)
                elif target is not None:
                    self.nodes.remove(target)
            parent.note_change()
            to.note_change()

    def change_metadata(self, node: Node, change: Callable[[Metadata], Metadata]) -> None:
        """A file that is being written takes the change to the store with its content."""
        self.refresh(node)
        with self._locks.use(node) as path, self.contents.locked(node) as file:
            old = node.metadata
            new = change(old)
            if path and node.is_linked and not (file and file.is_ahead):
                self._ask(path, calls.set_attrs, path, new.changes_from(old))
                node.changed_at = time.monotonic()
            elif file is None and path:
                raise path_error(errno.ESTALE, path)
            node.metadata = new

    def space(self) -> Space:
        if time.monotonic() - self._space_at >= FRESH_SECONDS:
            top = self.nodes.top
            status, copies = (
                self._ask(top, cluster_calls.status),
                self._client.stat(top).replication,
            )
            members = [member for member in status.datanodes if member.state == "live"]
            total = sum(member.capacity for member in members)
            free = total - sum(member.needed for member in members)
            self._space = Space(total // copies, free // copies, status.files)
            self._space_at = time.monotonic()
        return self._space

    def _entry(self, node: Node | None, path: str) -> Entry | None:
        entry = self._ask(path, calls.look_up, path)
        if entry and node and node.opened and node.opened.is_start_of(entry.inode):
            self.contents.follow(node, entry.id, path)
        return entry

    def _remove_stored(self, node: Node | None, path: str) -> None:
        try:
            self._client.remove(path)
        except FileNotFoundError:
            if node is not None:
                self.nodes.make_stale(node)
            raise

    def _remove_shadowed(self, node: Node, path: str) -> None:
        """Removes the stored file, if any, whose place an unpublished one has taken."""
        if isinstance(file := node.opened, OpenFile) and file.shadows:
            with contextlib.suppress(FileNotFoundError):
                self._client.remove(path)
            file.shadows = False

    def _rename_stored(self, old: str, new: str, may_replace: bool) -> None:
        if may_replace:
            self._client.rename(old, new)
        else:
            self._ask(old, calls.rename_new, old, new)

    def _rename_unstored(
        self, node: Node, target: Node | None, old: str, may_replace: bool
    ) -> None:
        """Other clients go on seeing the target, until this file is closed and replaces it."""
        self._remove_shadowed(node, old)
        if not isinstance(file := node.opened, OpenFile):
            return
        # The rename now decides what becomes of a file that has the name by the time of `close`.
        file.is_new = file.is_exclusive = not may_replace
        file.is_appending = False
        if target is not None:
            replaced = target.opened
            file.shadows = not target.is_unstored or (
                isinstance(replaced, OpenFile) and replaced.shadows
            )


def _new(mode: int) -> Metadata:
    now = time.time_ns()
    return Metadata(mode, now, now, now)


def _check_new(parent: Node, path: str) -> None:
    """A new file reaches the NameNode only when it is closed, so its name is checked here."""
    if not parent.is_linked:
        raise path_error(errno.ESTALE, path, "another client has removed its directory")
    names_of(path)


def _check_empty(node: Node | None, path: str) -> None:
    if node is not None and node.unstored:
        raise path_error(errno.ENOTEMPTY, path)

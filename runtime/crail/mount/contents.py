"""Opening, reading, writing and closing files."""

import contextlib
import errno
import logging
import os
from collections.abc import Callable, Iterator

from crail.client import internal
from crail.client.blocking.client import Client
from crail.client.internal import HeldVersion, run
from crail.mount.files import OpenFile
from crail.mount.locks import PathLocks
from crail.mount.memory import MemoryBudget, SparePages
from crail.mount.nodes import Node, NodeTable
from crail.mount.processes import MOST_DESCRIPTORS, SHELL_DESCRIPTORS, Processes
from crail.mount.spill import SpillFile
from crail.wire.errors import describe, path_error

log = logging.getLogger(__name__)


class Contents:
    def __init__(
        self,
        client: Client,
        nodes: NodeTable,
        locks: PathLocks,
        refresh: Callable[[Node], None],
        processes: Processes,
        spill_file: SpillFile,
    ) -> None:
        """`refresh` tells the kernel that what it knows of a node's size and times is wrong."""
        self._client, self._nodes, self._locks, self._refresh = client, nodes, locks, refresh
        self._processes = processes
        self._budget, self._spare = MemoryBudget(spill_file), SparePages(client)

    def open(self, node: Node, flags: int, may_write: bool, pid: int) -> bool:
        """Returns whether the pages that the kernel has of it are still good."""
        file = self._acquire(node)
        try:
            with self._locks.use(node) as path, file.lock:
                if flags & os.O_TRUNC and (node.is_linked or not path):
                    file.begin_anew(path, pid)
                elif path and not (file.is_ahead and node.is_linked):
                    self._open_latest(file, path)
                    if flags & os.O_TRUNC:
                        file.begin_anew(path, pid)
                file.is_read |= flags & os.O_ACCMODE != os.O_WRONLY
                is_cached, file.has_dropped_pages = not node.has_wrong_pages, True
                self._budget.charge(file, file.memory)
                if may_write:
                    file.add_writable_user(pid)
        except BaseException:
            self.release(node)
            raise
        self._budget.make_room()
        return is_cached

    def create(self, node: Node, flags: int, pid: int) -> None:
        """Opens a new node. Other clients see nothing of it until it is closed."""
        file = self._acquire(node)
        with file.lock:
            file.begin_anew(self._nodes.path(node), pid)
            file.is_read = flags & os.O_ACCMODE != os.O_WRONLY
            file.add_writable_user(pid)
            file.is_exclusive = bool(flags & os.O_EXCL)
            file.is_new = file.is_exclusive or not flags & os.O_TRUNC
            file.is_appending = bool(flags & os.O_APPEND) and not flags & os.O_TRUNC
        self._nodes.set_unstored(node, True)

    def read(self, node: Node, offset: int, into: memoryview) -> int:
        file = opened(node)
        self._spare.note_transfer()
        version = None if file.is_ahead else file.version
        if version is None:
            with self._locks.use(node) as path, file.lock:
                if file.is_ahead:
                    return file.read_changed(offset, into)
                version = file.load(path)
        # A version never changes, so its readers need not wait for each other.
        size, known = max(0, min(len(into), version.size - offset)), internal.known_blocks(version)
        run(internal.read_range(version, offset, into[:size]))
        if internal.known_blocks(version) != known:
            with file.lock:
                self._budget.charge(file, file.memory)
            self._budget.make_room()
        return size

    def write(self, node: Node, offset: int, data: memoryview, appends: bool, pid: int) -> None:
        file = opened(node)
        with file.lock:
            if is_begun := file.is_ahead:
                self._write(file, offset, data, appends, pid)
        if not is_begun:
            with self._locks.use(node) as path, file.lock:
                file.begin_change(path, appends)
                self._write(file, offset, data, appends, pid)
        self._spare.note_transfer()
        self._budget.make_room()

    def write_behind(self, node: Node) -> None:
        """Follows the answer to a write, so that the program prepares its next one meanwhile."""
        with self.locked(node) as file:
            if file is not None:
                file.stream()
                self._budget.charge(file, file.memory)

    def truncate(self, node: Node, size: int, is_by_descriptor: bool, pid: int) -> None:
        file = self._acquire(node)
        try:
            with self._locks.use(node) as path, file.lock:
                # No `close` will follow a truncation by name, unless the file is being written.
                must_publish = not (is_by_descriptor or file.is_ahead)
                if must_publish and path:
                    self._open_latest(file, path)
                file.truncate(path, size, pid)
                if must_publish:
                    file.publish(path)
                self._budget.charge(file, file.memory)
        finally:
            self.release(node)
        self._budget.make_room()

    def flush(self, node: Node, pid: int) -> None:
        """A descriptor that could write has been closed."""
        file = opened(node)
        with file.lock:
            file.has_descriptor = None
        file.raise_if_failed()
        if file.is_ahead and self._ends_write(file, pid):
            self.sync(node)

    def expects_close(self, node: Node) -> bool:
        """Whether a `close` is sure to come, and to publish what is written until then."""
        file = opened(node)
        with file.lock:
            if file.has_descriptor is None:
                file.has_descriptor = bool(file.opener) and self._processes.has_open(
                    file.opener, node.inode, MOST_DESCRIPTORS
                )
            return file.has_descriptor

    def sync(self, node: Node, goes_on: bool = False) -> None:
        """If the program `goes_on` with the file, it is held, so that it cannot be evicted."""
        file = opened(node)
        with self._locks.use(node) as path, file.lock:
            size = node.size
            try:
                file.publish(path, goes_on)
            finally:
                self._budget.charge(file, file.memory)
        self._spare.note_transfer()
        if node.size != size or not node.checked_at:
            self._refresh(node)

    def sync_if_changed(self, node: Node) -> None:
        file = self._acquire(node)
        try:
            if file.is_ahead:
                self.sync(node, goes_on=True)
        finally:
            self.release(node)

    def release(self, node: Node, may_write: bool = False) -> None:
        file = opened(node)
        if may_write:
            with file.lock:
                file.writable_users -= 1
                # A close that was not the last may have left changes, and readers may stay long.
                has_changes_left = file.is_ahead and not file.writable_users
            if has_changes_left:
                self._sync_or_log(node)
        while not self._leave(file):
            self._sync_or_log(node)
            with file.lock:
                if file.users == 1 and self._nodes.path(node) is None:
                    file.discard()
        if not file.users:
            self._budget.charge(file, 0)
            if file.has_failed:
                self._refresh(node)

    def follow(self, node: Node, id: int, path: str) -> None:
        """Takes in what other clients have appended to an open file, if `id` says they have."""
        if id <= node.id:
            return
        with self.locked(node) as file:
            version = self._hold(path) if file and not file.is_ahead else None
            if file and version and file.is_start_of(version.inode):
                file.adopt(version)
                self._budget.charge(file, file.memory)
        self._budget.make_room()

    @contextlib.contextmanager
    def locked(self, node: Node | None) -> Iterator[OpenFile | None]:
        """Gives the node's file with its lock, if it is open."""
        file = node.opened if node else None
        if isinstance(file, OpenFile):
            with file.lock:
                yield file
        else:
            yield None

    @contextlib.contextmanager
    def pinned(self, node: Node | None, path: str) -> Iterator[None]:
        """Around a removal from the store, which an open file must outlast."""
        with self.locked(node) as file:
            if file is not None:
                file.pin(path)
            yield

    def _ends_write(self, file: OpenFile, closer: int) -> bool:
        if not closer:
            return True
        node, writers = file.node, file.writers
        are_others = closer not in writers and 0 not in writers
        if are_others and self._processes.is_bystander(closer, writers):
            return False
        # A shell closes the file once it has redirected to it, before its command has written.
        return bool(node.size) or not self._processes.has_open(
            closer, node.inode, SHELL_DESCRIPTORS
        )

    def _sync_or_log(self, node: Node) -> None:
        try:
            self.sync(node)
        except OSError as error:
            log.warning("%s", describe(error))

    def _leave(self, file: OpenFile) -> bool:
        with self._nodes.lock:
            if file.users == 1 and file.is_ahead:
                return False
            file.users -= 1
            if not file.users:
                # Only now is it sure that the kernel has finished dropping them.
                file.node.has_wrong_pages &= not file.has_dropped_pages
                self._nodes.closed(file.node)
        return True

    def _acquire(self, node: Node) -> OpenFile:
        with self._nodes.lock:
            if node.opened is None:
                node.opened = OpenFile(self._client, self._nodes, node)
            file = opened(node)
            file.users += 1
        return file

    def _write(
        self, file: OpenFile, offset: int, data: memoryview, appends: bool, pid: int
    ) -> None:
        node = file.node
        if appends and offset != node.size:
            # Another client has appended, so the kernel has put these bytes in the wrong pages.
            file.distrust_pages()
            self._refresh(node)
        try:
            file.write(None if appends else offset, data, pid)
        finally:
            self._budget.charge(file, file.memory)

    def _open_latest(self, file: OpenFile, path: str) -> None:
        """Gives the node a version that the store has had since the program's call began."""
        node = file.node
        may_be_old_name, version = node.may_be_remembered, self._hold(path)
        if version and node.is_linked:
            if (version.id, version.size) == (node.id, node.size):
                file.version = file.version or version
                return
            if file.is_start_of(version.inode):
                file.adopt(version)
                self._refresh(node)
                return
        has_version = file.version is not None or file.is_ahead
        if may_be_old_name or file.has_failed or not (has_version or version):
            # On this error the kernel looks the name up again, and repeats the call once.
            self._nodes.note_contended(node)
            raise path_error(errno.ESTALE, path, "the file has changed")
        if version and not has_version:
            file.adopt(version)
            self._refresh(node)

    def _hold(self, path: str) -> HeldVersion | None:
        try:
            return internal.hold_version(self._client, path)
        except (FileNotFoundError, IsADirectoryError):
            return None


def opened(node: Node) -> OpenFile:
    file = node.opened
    if not isinstance(file, OpenFile):
        raise path_error(errno.EBADF, node.name)
    return file

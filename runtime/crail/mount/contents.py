"""Opening, reading, writing and closing files."""

import contextlib
import errno
import logging
import os
import time
from collections.abc import Callable, Iterator

from crail.client import internal
from crail.client.blocking.client import Client
from crail.client.internal import HeldVersion, run
from crail.mount import processes
from crail.mount.files import OpenFile
from crail.mount.locks import PathLocks
from crail.mount.memory import MemoryBudget
from crail.mount.nodes import Node, NodeTable
from crail.wire.errors import describe, path_error

log = logging.getLogger(__name__)

_MOST_RETRIES = 1024


class Contents:
    def __init__(
        self, client: Client, nodes: NodeTable, locks: PathLocks, refresh: Callable[[Node], None]
    ) -> None:
        """`refresh` tells the kernel that what it knows of a node's size and times is wrong."""
        self._client, self._nodes, self._locks, self._refresh = client, nodes, locks, refresh
        self._budget = MemoryBudget(client)
        # By thread and path: when an `open` was refused, so that the kernel would try it again.
        self._retries: dict[tuple[int, str], float] = {}

    def open(self, node: Node, flags: int, pid: int) -> bool:
        """Returns whether the pages that the kernel has of it are still good."""
        file = self._acquire(node)
        try:
            with self._locks.use(node) as path, file.lock:
                if flags & os.O_TRUNC and (node.is_linked or not path):
                    file.begin_anew(path, pid)
                elif path and not (file.is_ahead and node.is_linked):
                    self._open_latest(file, path, pid)
                    if flags & os.O_TRUNC:
                        file.begin_anew(path, pid)
                file.is_read |= flags & os.O_ACCMODE != os.O_WRONLY
                is_cached, node.cached_id = node.cached_id == node.id, node.id
                self._budget.charge(file, file.memory)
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
            file.is_exclusive = bool(flags & os.O_EXCL)
            file.is_new = file.is_exclusive or not flags & os.O_TRUNC
            file.is_appending = bool(flags & os.O_APPEND) and not flags & os.O_TRUNC
        self._nodes.set_unstored(node, True)

    def read(self, node: Node, offset: int, into: memoryview) -> int:
        file = opened(node)
        self._budget.note_read(len(into))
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
        self._budget.make_room()

    def truncate(self, node: Node, size: int, is_by_descriptor: bool, pid: int) -> None:
        file = self._acquire(node)
        try:
            with self._locks.use(node) as path, file.lock:
                # No `close` will follow a truncation by name, unless the file is being written.
                must_publish = not (is_by_descriptor or file.is_ahead)
                if must_publish and path:
                    self._open_latest(file, path, pid)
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
        file.raise_if_failed()
        if not file.is_ahead or processes.is_bystander(pid, file.writers):
            return
        if node.size or not processes.has_redirected(pid, node.inode):
            self.sync(node)

    def sync(self, node: Node) -> None:
        file = opened(node)
        with self._locks.use(node) as path, file.lock:
            size = node.size
            try:
                file.publish(path)
            finally:
                self._budget.charge(file, file.memory)
        if node.size != size or not node.checked_at:
            self._refresh(node)

    def release(self, node: Node) -> None:
        file = opened(node)
        while not self._leave(file):
            # The last user has changes left: a mapping writes after the last `close`.
            try:
                self.sync(node)
            except OSError as error:
                log.warning("%s", describe(error))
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

    def _leave(self, file: OpenFile) -> bool:
        with self._nodes.lock:
            if file.users == 1 and file.is_ahead:
                return False
            file.users -= 1
            if not file.users:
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
            node.cached_id = -1
            self._refresh(node)
        try:
            file.write(None if appends else offset, data, pid)
        finally:
            self._budget.charge(file, file.memory)

    def _open_latest(self, file: OpenFile, path: str, pid: int) -> None:
        """Makes sure that the node stands for the version that the store has now.

        If it does not, ESTALE has the kernel look the name up again and repeat the call, once.
        """
        node, version = file.node, self._hold(path)
        is_repeat = self._retries.pop((pid, path), 0.0) > time.monotonic() - 1
        if version and (version.id, version.size) == (node.id, node.size) and node.is_linked:
            file.version = file.version or version
        elif version and node.is_linked and file.is_start_of(version.inode):
            file.adopt(version)
            self._refresh(node)
        elif not is_repeat or file.has_failed:
            if len(self._retries) >= _MOST_RETRIES:
                self._retries.clear()
            self._retries[pid, path] = time.monotonic()
            node.checked_at = 0.0
            raise path_error(errno.ESTALE, path, "the file has changed")
        elif file.version is None and not file.is_ahead:
            if version is None:
                raise path_error(errno.ENOENT, path)
            # It has changed yet again since that lookup, and nobody has read from this node.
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

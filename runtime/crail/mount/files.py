"""An open file: the version that it keeps, and the changes that it has yet to publish."""

import contextlib
import errno
import logging
import threading
import time
from collections.abc import Coroutine
from typing import Any, TypeVar, cast

from crail.client import internal
from crail.client.blocking.client import Client
from crail.client.internal import HeldVersion, Publisher, Revision, run
from crail.mount.metadata import Metadata
from crail.mount.nodes import Node, NodeTable
from crail.mount.spill import SpillFile
from crail.wire import limits
from crail.wire.errors import describe, path_error
from crail.wire.paths import join
from crail.wire.records import Condition

T = TypeVar("T")
log = logging.getLogger(__name__)

_MOST_WRITERS = 16
_BYTES_PER_KNOWN_BLOCK = 700


class OpenFile:
    """One for a node, however often it is open. Its methods need `lock`, unless they say not.

    A `path` of None stands for a file that this mount has removed.
    """

    __slots__ = (
        "_client",
        "_inline",
        "_nodes",
        "_stored",
        "error",
        "has_descriptor",
        "has_dropped_pages",
        "is_appending",
        "is_exclusive",
        "is_new",
        "is_read",
        "lock",
        "node",
        "opener",
        "revision",
        "shadows",
        "users",
        "version",
        "writable_users",
        "writers",
    )

    def __init__(self, client: Client, nodes: NodeTable, node: Node) -> None:
        self._client, self._nodes, self.node = client, nodes, node
        self.lock = threading.Lock()
        self.users = self.writable_users = 0
        # The thread that last opened it for writing, and whether that has yet to close it.
        # A close makes this unknown, since the descriptor may have had a duplicate.
        self.opener = 0
        self.has_descriptor: bool | None = None
        # The bytes in its known inline blocks, after the version's id and count that they are for.
        self._inline = (0, 0), 0
        # It is None while nothing needs it: after a file that is only written has been published,
        # or once a revision has replaced all of it.
        self.version: HeldVersion | None = None
        self.is_read = False
        self.revision: Revision | None = None
        # What the store has, while there is a revision. None if that will replace the file whole.
        self._stored: Metadata | None = None
        # The threads that have made the revision. 0 stands for any that are unknown.
        self.writers: tuple[int, ...] = ()
        # Whether all of the revision was written with O_APPEND, and so can follow others' appends.
        self.is_appending = False
        # Whether its name must still be free when it is published, and whether O_EXCL says so.
        self.is_new = self.is_exclusive = False
        # Whether it is unpublished, and has been renamed over a file that the store still has.
        self.shadows = False
        # Whether it has been opened since the kernel's pages were last found wrong.
        self.has_dropped_pages = False
        # Why its changes were lost. Every later call on it fails with this.
        self.error: OSError | None = None

    @property
    def is_ahead(self) -> bool:
        return self.revision is not None

    @property
    def has_failed(self) -> bool:
        return self.error is not None

    @property
    def memory(self) -> int:
        """What `shrink` would free."""
        version, revision = self.version, self.revision
        size = revision.memory if revision else 0
        if version is None:
            return size
        if known := internal.known_blocks(version):
            if self._inline[0] != (version.id, known):
                self._inline = (version.id, known), internal.inline_bytes(version)
            size += _BYTES_PER_KNOWN_BLOCK * known + self._inline[1]
        return size + (len(version.head) if isinstance(version.head, bytes) else 0)

    def is_start_of(self, inode: int) -> bool:
        version = self.version
        return version is not None and version.inode == inode

    def adopt(self, version: HeldVersion) -> None:
        node = self.node
        if (version.id, version.size) != (node.id, node.size):
            self.distrust_pages()
        self.version, node.id, node.size = version, version.id, version.size

    def add_writable_user(self, thread: int) -> None:
        self.writable_users += 1
        self.opener, self.has_descriptor = thread, True

    def distrust_pages(self) -> None:
        self.node.has_wrong_pages, self.has_dropped_pages = True, False

    def load(self, path: str | None, may_differ: bool = False) -> HeldVersion:
        """Its version. With `may_differ` it takes a later one, if the store has lost its own."""
        self.raise_if_failed()
        if self.version is None:
            try:
                version = internal.hold_version(self._client, path) if path else None
            except (FileNotFoundError, IsADirectoryError):
                version = None
            if version is None or not (may_differ or version.id == self.node.id):
                cause = "another client has replaced or removed the file; open it again"
                raise path_error(errno.ESTALE, path or self.node.name, cause)
            self.adopt(version)
        assert self.version is not None
        return self.version

    def begin_anew(self, path: str | None, writer: int) -> None:
        """Empties it. The store keeps the old bytes until the new ones are published."""
        self.raise_if_failed()
        self.discard()
        self.revision = internal.revise(self._client, self._placed_by(path), None)
        self.version, self._stored, self.is_appending, self.node.size = None, None, False, 0
        self._note_change(writer)

    def begin_change(self, path: str | None, is_appending: bool) -> None:
        if self.revision is not None:
            return
        try:
            version = self.load(path, may_differ=is_appending)
        except OSError as error:
            if not is_appending or error.errno != errno.ESTALE or self.error:
                raise
            # A log that another client has moved away begins again.
            self.begin_anew(path, 0)
        else:
            self.revision = internal.revise(self._client, self._placed_by(path), version)
            self._stored = self.node.metadata
        self.is_appending = is_appending

    def write(self, offset: int | None, data: memoryview, writer: int) -> None:
        """An `offset` of None appends. A change must have been begun."""
        node, revision = self.node, self.revision
        assert revision is not None
        if offset is None:
            offset = node.size
        else:
            self.is_appending = False
        _check_size(node, offset + len(data))
        self._change(revision.write(offset, data))
        node.size = revision.size
        if self.version is not None and revision.drop_old_value():
            self.version = None
        self._note_change(writer)

    def stream(self) -> None:
        """If its blocks cannot be sent, its next write or `close` says why."""
        if self.revision is not None and self.revision.is_streaming:
            with contextlib.suppress(OSError):
                self._change(self.revision.stream())

    def truncate(self, path: str | None, size: int, writer: int) -> None:
        _check_size(self.node, size)
        if not size:
            self.begin_anew(path, writer)
            return
        self.begin_change(path, is_appending=False)
        assert self.revision is not None
        self._change(self.revision.truncate(size))
        self.node.size, self.is_appending = size, False
        self._note_change(writer)

    def read_changed(self, offset: int, into: memoryview) -> int:
        assert self.revision is not None
        size = max(0, min(len(into), self.revision.size - offset))
        run(self.revision.read_into(offset, into[:size]))
        return size

    def publish(self, path: str | None, keeps_hold: bool = False) -> None:
        self.raise_if_failed()
        node, revision, size = self.node, self.revision, self.node.size
        if revision is None or path is None:
            return
        is_shared_append = self.is_appending and not (self.is_exclusive or self.shadows)
        # A log that is only appended to can go on from any version, so a later hold will do.
        needs_version = self.is_read or (keeps_hold and not is_shared_append)
        held: list[HeldVersion] = []
        by = internal.publisher(self._client, held if needs_version else None)
        node.id = self._change(self._commit(revision, path, is_shared_append, by))
        node.note_change()
        if node.parent is not None:
            self._nodes.set_unstored(node, False)
            node.parent.note_change()
        self.version, self.revision, self.writers = None, None, ()
        self.is_new = self.is_exclusive = self.shadows = False
        if is_shared_append or not node.id:
            # Other clients' bytes may lie before these, and the kernel's pages would lack them.
            self.distrust_pages()
            node.checked_at = 0.0
        if held:
            self.adopt(held[0])
        elif self.is_read or keeps_hold:
            self.pin(path, may_differ=is_shared_append or not size)

    def pin(self, path: str, may_differ: bool = False) -> None:
        """Holds its version while it can. If that fails, the next read or write says why."""
        if self.revision is None:
            try:
                self.load(path, may_differ)
            except OSError as error:
                log.debug("%s", describe(error))

    def shrink(self, spill_file: SpillFile) -> None:
        """If its changes cannot be sent away, its next write or `close` says why."""
        if (version := self.version) is not None:
            internal.forget_blocks(version)
            if version.head and isinstance(version.head, bytes):
                version.head = cast(bytes, spill_file.put(version.head))
        if self.revision is not None:
            try:
                self._change(self.revision.spill())
            except OSError as error:
                log.warning("%s", describe(error))

    def discard(self, cause: BaseException | None = None) -> None:
        revision, self.revision = self.revision, None
        if revision is not None:
            run(revision.discard(cause))

    def raise_if_failed(self) -> None:
        if (error := self.error) is not None:
            raise OSError(error.errno, error.strerror, error.filename)

    async def _commit(
        self, revision: Revision, path: str, is_shared_append: bool, by: Publisher
    ) -> int:
        node = self.node
        attrs = node.metadata.changes_from(self._stored)
        if is_shared_append:
            appended = Condition(True, None, attrs, continues=not self.is_new)
            return await revision.commit(path, appended, by)
        if self._stored is not None:
            return await revision.commit(path, Condition(revision.only_adds, node.id, attrs), by)
        is_new = self.is_new and not self.shadows
        try:
            return await revision.commit(path, Condition(False, 0 if is_new else None, attrs), by)
        except FileExistsError:
            if self.is_exclusive or node.size:
                raise
            return 0  # It was only touched, and another client has just made it.

    def _change(self, step: Coroutine[Any, Any, T]) -> T:
        """After a failure the revision is of no use, so the file stays as the store has it."""
        assert self.revision is not None
        self.revision.move(self._placed_by(self._nodes.path(self.node)))
        try:
            return run(step)
        except Exception as error:
            known = isinstance(error, OSError) and error.errno
            cause = f"its changes since the last close or fsync are lost ({describe(error)})"
            self.error = path_error(known or errno.EIO, self.node.name, cause)
            self.version, self.node.checked_at = None, 0.0
            self.distrust_pages()
            self._nodes.make_stale(self.node)
            self.discard(error)
            raise

    def _note_change(self, writer: int) -> None:
        now, old = time.time_ns(), self.node.metadata
        self.node.metadata = Metadata(old.mode, old.atime, now, now, *old[4:])
        if writer not in self.writers:
            self.writers = (*self.writers, writer) if len(self.writers) < _MOST_WRITERS else (0,)

    def _placed_by(self, path: str | None) -> str:
        """Blocks are granted for a path, so a removed file borrows one that nothing has."""
        return path or join(self._nodes.top, f".removed-{id(self):x}")


def _check_size(node: Node, size: int) -> None:
    if size > limits.FILE_BYTES:
        raise path_error(errno.EFBIG, node.name)

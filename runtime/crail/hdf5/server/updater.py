"""Changes one container's head, by compare-and-swap.

Any replica may change the head at any time, so the copy that is cached here may be out of date. A
change is first tried on that copy, which saves a read, and the swap fails if the copy was stale. A
change that raises or changes nothing makes no swap, so then the head's id is checked instead.
"""

import contextlib
import errno
import math
import threading
import time
from collections.abc import Callable

from crail.hdf5.container.directory import CONTENTION_SECONDS, NODES, NewNodes
from crail.hdf5.container.head import Head, SessionRecord, Version
from crail.hdf5.container.tree import EMPTY
from crail.hdf5.server.memory import ServedDirectory
from crail.net.backoff import Backoff
from crail.wire.errors import path_error

_LOST_RACE = (errno.ESTALE, errno.ENOENT)

HeadChange = Callable[[Head, NewNodes], Head]


class HeadUpdater:
    """Serializes this server's changes to one head."""

    def __init__(self, directory: ServedDirectory) -> None:
        self.directory = directory
        self.last_used = time.monotonic()
        self._lock = threading.Lock()
        self._cached: tuple[int, Head] | None = None
        # When the leases of the peers in shared transactions were last checked.
        self.peers_checked = -math.inf

    def create(self, session: str) -> None:
        """Creates the container, with this session as its writer, unless it exists."""
        try:
            self.update(lambda head, _: head)
        except FileNotFoundError:
            empty = Version(0, EMPTY, 0, time.time())
            blank = Head(session, 0, empty, EMPTY, {session: SessionRecord(empty, writer=True)})
            try:
                self._cached = self.directory.swap_head(blank, replaces=0), blank
            except FileExistsError:
                return

    def forget_head(self) -> None:
        self._cached = None

    def update(self, change: HeadChange) -> Head:
        """Applies a change to the current head, retrying lost races, and returns the new head.

        A change that returns its argument writes nothing.
        """
        with self._lock, self.directory.memory.work():
            self.last_used = time.monotonic()
            backoff = Backoff(CONTENTION_SECONDS)
            orphans: list[str] = []
            while True:
                cached, self._cached = self._cached, None
                file_id, head = cached or self._read(orphans)
                nodes = NewNodes(self.directory, head.generation + 1)
                if (
                    result := self._try(change, file_id, head, nodes, just_read=cached is None)
                ) is not None:
                    return result
                orphans += nodes.names
                if cached is None and not backoff.pause():
                    cause = "other ObjectServers kept changing the container"
                    raise path_error(errno.ETIMEDOUT, self.directory.path, cause)

    def _try(
        self, change: HeadChange, file_id: int, head: Head, nodes: NewNodes, just_read: bool
    ) -> Head | None:
        """Returns the new head, or None if `head` turned out to be stale."""
        try:
            changed = change(head, nodes)
        except Exception:
            with contextlib.suppress(OSError):
                nodes.remove_all()
            if self._is_current(file_id, head):
                raise
            return None
        if changed is head:
            if just_read:
                self._cached = file_id, head
            return head if just_read or self._is_current(file_id, head) else None
        changed = changed._replace(generation=head.generation + 1)
        try:
            self._cached = nodes.write_with_head(changed, replaces=file_id), changed
        except OSError as error:
            if error.errno in _LOST_RACE:
                return None
            raise
        return changed

    def _is_current(self, file_id: int, head: Head) -> bool:
        (stat,) = self.directory.client.stat_many([self.directory.head_path])
        if stat is None or stat.id != file_id:
            return False
        self._cached = file_id, head
        return True

    def _read(self, orphans: list[str]) -> tuple[int, Head]:
        """Reads the head. If the container is gone, it removes the nodes of the failed tries."""
        try:
            return self.directory.read_head()
        except OSError as error:
            if orphans and error.errno in (errno.ENOENT, errno.EINVAL):
                self.directory.remove(NODES, orphans)
                self.directory.remove_if_empty()
            raise

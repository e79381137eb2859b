"""One opening of a container: the version that it reads, and its pending changes.

Changes stay in the client until a commit sends them to an ObjectServer in one batch.
"""

import contextlib
import errno
import io
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from crail.client.blocking.client import Client
from crail.hdf5.api import servers
from crail.hdf5.api.arrays.guard import ChangeGuard
from crail.hdf5.api.arrays.workspace import Change, Workspace
from crail.hdf5.api.commits import Commits
from crail.hdf5.api.externals import ExternalSessions
from crail.hdf5.api.identifiers import NewIds
from crail.hdf5.api.lifetime import ClosedInTheEnd
from crail.hdf5.api.opening import open_session
from crail.hdf5.api.writers import LocalWriters
from crail.hdf5.container import calls
from crail.hdf5.container.calls import JoinRequest, OpenMode
from crail.hdf5.container.data import DataFiles, opened_before_fork
from crail.hdf5.container.directory import ContainerDirectory
from crail.hdf5.container.head import Version
from crail.hdf5.container.pins import Pin
from crail.hdf5.iod import operations as ops
from crail.hdf5.iod.pending import PendingVersion
from crail.wire.paths import PathLike

T = TypeVar("T")

_FILES_BEFORE_PRUNING = 4

_local_writers = weakref.WeakValueDictionary[str, "LocalWriters[ContainerSession]"]()


class ObjectClasses(NamedTuple):
    """The classes in which a session's objects are handed to the user.

    In h5py's API every object leads to its `File`, and a `File` is itself a `Group`. So that the
    base classes need not import their subclasses, `File` gives these to each session that it opens.
    """

    file: Callable[..., Any]
    group: Callable[..., Any]
    dataset: Callable[..., Any]
    datatype: Callable[..., Any]


class ContainerSession(ClosedInTheEnd):
    """Callers hold `lock` while they use the workspace. For a reader that lock does nothing."""

    def __init__(
        self,
        client: Client,
        path: PathLike,
        mode: OpenMode,
        classes: ObjectClasses,
        version: int | str | None = None,
    ) -> None:
        self.directory = ContainerDirectory(client, path)
        self.path = self.directory.path
        self.classes = classes
        self.writable = mode != "read"
        self.swmr = False
        self._guard = ChangeGuard(self.path)
        self._make_locks()
        # The open objects, by id. One that has lost its last link stays usable until the next
        # commit.
        self.handles: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
        self.externals: ExternalSessions[ContainerSession] = ExternalSessions()
        self.id = secrets.token_hex(12)
        self.refreshes = 0
        self._writers = _local_writers.setdefault(self.path, LocalWriters())
        self._moves_seen = self._writers.moves
        self._pid = os.getpid()
        self._servers = servers.servers_of(client)
        self._files = DataFiles(self.directory, self.id, _weak_callback(self._make_room))
        self._commits = Commits(self._servers, self.directory, self.id, self._files)
        self._in_transaction: threading.Thread | None = None
        try:
            context, self._pin = open_session(self._servers, self.directory, self.id, mode, version)
            self.container, found = context
            # A copy has the id of its original, so the path must tell them apart.
            self.identity = self.path, self.container
            self._start_from(found)
            self._mark_open()
            if self.writable:
                self._writers.add(self.id, self)
        except BaseException:
            self._servers.release(self.id)
            raise

    @property
    def workspace(self) -> Workspace:
        if self.closed:
            raise ValueError(f"{self.path} is closed")
        workspace = self._workspace
        workspace.mend()
        return workspace

    @property
    def has_changes(self) -> bool:
        with self.lock:
            return not self.closed and self._workspace.has_changes

    @property
    def is_in_transaction(self) -> bool:
        return self._in_transaction is not None

    @property
    def is_behind_this_process(self) -> bool:
        """Whether another writer of this process may have committed since the last refresh."""
        return self._moves_seen != self._writers.moves

    def local_writers(self) -> list["ContainerSession"]:
        """This process's writers of the container, except those in another thread's transaction."""
        return [
            each
            for each in self._writers.sessions()
            if not each.closed
            and (each.container, each._pid) == (self.container, os.getpid())
            and each._in_transaction in (None, threading.current_thread())
        ]

    def writable_workspace(self) -> Workspace:
        """Returns the workspace for a change, or raises if this session may not begin one."""
        self._guard.check_between_calls()
        if not self.writable and not self.closed:
            raise io.UnsupportedOperation(f"{self.path} is open for reading only")
        self._check_process()
        if self._commits.in_doubt and not self._in_transaction:
            self._guard.run(lambda: self._commits.resolve_doubt(self._start_from))
        if len(self._files.uncommitted) >= self._prune_at:
            self.workspace.mend()
            self._guard.run(lambda: self._prune(is_between_calls=True))
        return self.workspace

    def change(self, make: Callable[[], T], part_of: Change | None = None) -> T:
        """Calls `make`, whose changes to the workspace are kept as a whole or not at all."""
        with self.lock:
            return self.writable_workspace().atomically(make, part_of)

    def apply(self, operation: ops.Operation) -> None:
        """One operation is whole by itself, and needs no savepoint."""
        with self.lock:
            self.writable_workspace().apply(operation)

    def apply_all(self, operations: Iterable[ops.Operation]) -> None:
        def make() -> None:
            for operation in operations:
                self.workspace.apply(operation)

        self.change(make)

    def flush(self, replace: bool = False) -> None:
        """Commits what is pending, unless a transaction is open."""
        with self._commit_lock:
            if self._in_transaction:
                if self._in_transaction is not threading.current_thread():
                    raise ValueError(
                        f"cannot flush {self.path}: another thread is in a transaction"
                    )
                return
            if self.writable:
                self.writable_workspace().finish(lambda: self._commit(replace))
            self.externals.flush()

    def refresh(self) -> None:
        with self._commit_lock:
            self._check_between_transactions("refresh")
            self.refreshes += 1
            self.flush()
            if self._commits.in_doubt:
                self._guard.run(lambda: self._commits.resolve_doubt(self._start_from))
            self._moves_seen = self._writers.moves
            _, head = self.directory.read_head()
            if (head.id, head.newest) != (self.container, self.version):
                self._guard.run(self._move_to_newest)
            self.externals.refresh()

    def snapshot(self, name: str) -> None:
        with self._commit_lock:
            self._check_between_transactions("take a snapshot")
            self.writable_workspace()
            self.flush()
            self._servers.call(self.path, calls.snapshot, self.path, self.id, name)

    def remove_snapshot(self, name: str) -> None:
        with self._commit_lock:
            self.writable_workspace()
            if self.directory.find_snapshot(self.directory.read_head()[1], name) is None:
                raise KeyError(f"{self.path} has no snapshot named {name!r}")
            self._servers.call(self.path, calls.remove_snapshot, self.path, self.id, name)

    @contextlib.contextmanager
    def transaction(self, shared: JoinRequest | None) -> Iterator[None]:
        has_begun = False
        try:
            with self._commit_lock:
                self._check_between_transactions("start a transaction")
                self.writable_workspace()
                self.flush()
                has_begun, self._in_transaction = True, threading.current_thread()
            if shared and (salt := self._commits.join(shared, self._start_from)) is not None:
                self.new_ids, self._workspace.digests = NewIds(salt), True
            yield
            with self._commit_lock:
                self.workspace.finish(lambda: self._commit(shared=shared))
            self._in_transaction = None
        except BaseException as error:
            if has_begun:
                try:
                    with self._commit_lock:
                        self._roll_back(error)
                finally:
                    self._in_transaction = None
            raise

    def close(self, commit: bool = True) -> None:
        with self._commit_lock:
            if self.closed:
                return
            self._guard.check_between_calls()
            try:
                if commit and self._pid == os.getpid():
                    self.flush()
            finally:
                self._end()

    def _end(self) -> None:
        if self._pid == os.getpid():
            self._servers.release(self.id)
            if self._pin:
                self._pin.release()
        self.closed = self._workspace.is_replaced = True
        del self._workspace
        if self._pid != os.getpid():
            return
        self._commits.tell(calls.close_container)
        self.externals.close()

    def _commit(self, replace: bool = False, shared: JoinRequest | None = None) -> None:
        if self._workspace.operations or replace or shared:
            self._check_process()
            operations = ops.pack(self._workspace.operations)
            self._commits.commit(operations, replace, shared, self._start_from)

    def _move_to_newest(self) -> None:
        self._check_process()
        if self._pin is None:
            try:
                self._commits.move_to_newest(self._start_from)
                return
            except OSError as error:
                if error.errno != errno.ENOSPC or self.writable:
                    raise
            self._pin, self._commits.in_doubt = Pin(self.directory), False
        head, version = self._pin.take()
        if head.id != self.container:
            raise self.directory.stale()
        self._start_from(version)
        self._servers.release(self.id)

    def _start_from(self, version: Version) -> None:
        self.version = version
        self._writers.moves += self.writable
        self._moves_seen += self.writable
        pending = PendingVersion(self.directory.tree(version.root), version.number + 1)
        earlier = vars(self).get("_workspace")
        self._workspace = Workspace(pending, self._files, self._guard)
        if earlier:
            earlier.is_replaced = True
        self.new_ids = NewIds()
        self._prune_at = _FILES_BEFORE_PRUNING

    def _roll_back(self, error: BaseException) -> None:
        """Drops the pending changes, and tells the peers if the transaction was shared."""
        if self.closed or self._pid != os.getpid():
            return
        self._start_from(self.version)
        for external in self.externals.still_open():
            external._roll_back(error)
        self._commits.abandon(error, self._start_from)

    def _prune(self, is_between_calls: bool = False) -> None:
        """Removes the data files of values that this transaction has since replaced or undone."""
        in_use = self._workspace.files_in_use(self.handles)
        if is_between_calls:
            self._files.drop_unstored(in_use)
        self._files.remove_uncommitted(in_use)
        self._prune_at = 2 * len(self._files.uncommitted) + _FILES_BEFORE_PRUNING

    def _make_room(self) -> None:
        self._prune()
        # If the call fails after all, the next one must drop the files that it leaves in memory.
        self._prune_at = 0
        self._servers.call(self.path, calls.collect, self.path)

    def _check_between_transactions(self, what: str) -> None:
        if self.closed:
            raise ValueError(f"{self.path} is closed")
        if self._in_transaction:
            raise ValueError(f"cannot {what} inside a transaction")

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise opened_before_fork(self.path)


def _weak_callback(method: Any) -> Any:
    """Wraps a method without keeping its object alive, so that a dropped file closes at once."""
    reference = weakref.WeakMethod(method)
    return lambda: (bound := reference()) and bound()

"""A session's transactions, as it sends them to an ObjectServer and learns how they ended.

Each transaction has the next sequence number, and the container's head records how the latest one
ended. So a request can be repeated at any replica. If no reply comes, the transaction is in doubt,
and the session must ask what became of it before it makes any other change.
"""

import contextlib
import errno
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

from crail.hdf5.api.servers import Servers
from crail.hdf5.container import calls
from crail.hdf5.container.calls import CommitOutcome, CommitRequest, JoinRequest
from crail.hdf5.container.data import DataFiles
from crail.hdf5.container.directory import ContainerDirectory
from crail.hdf5.container.head import Version
from crail.hdf5.iod.conflicts import ConflictError
from crail.hdf5.iod.records import DataExtent
from crail.net import interrupts
from crail.wire.calls import Call

# Seconds between polls for a shared transaction's outcome. More peers poll less often each.
_FIRST_POLL, _LAST_POLL, _POLL_PER_PEER = 0.0005, 0.02, 0.0005

StartFrom = Callable[[Version], None]


class TransactionAborted(RuntimeError):
    """A peer raised, died, timed out or repeated a rank. Nothing of the transaction was kept."""


class Commits:
    """`start_from` is given the version that an outcome names, be it a success or a failure.

    It comes with each call, since to keep it would keep a dropped session from closing at once.
    """

    def __init__(
        self,
        servers: Servers,
        directory: ContainerDirectory,
        session: str,
        files: DataFiles,
    ) -> None:
        # True while an ObjectServer may know of a transaction whose outcome the session does not.
        self.in_doubt = False
        self._sequence = 0
        self._servers = servers
        self._directory = directory
        self._path = directory.path
        self._session = session
        self._files = files

    def join(self, shared: JoinRequest, start_from: StartFrom) -> bytes | None:
        """Returns the salt that the peers share, unless the transaction has ended already."""
        self._sequence += 1
        self.in_doubt = True
        answer = self._call(calls.join, self._sequence, shared)
        if isinstance(answer, CommitOutcome):
            self._adopt(answer, start_from)
            return None
        salt: bytes = answer
        return salt

    def commit(
        self, operations: bytes, replace: bool, shared: JoinRequest | None, start_from: StartFrom
    ) -> None:
        batch: bytes | DataExtent = operations
        if shared or len(operations) > calls.INLINE_BATCH:
            batch = self._files.add(operations)
        self._files.upload(last=batch.file if isinstance(batch, DataExtent) else "")
        self._submit(batch, replace, shared, start_from)

    def move_to_newest(self, start_from: StartFrom) -> None:
        self._submit(None, False, None, start_from)

    def resolve_doubt(self, start_from: StartFrom) -> None:
        """Finds out if a commit without a reply took effect. If not, its changes stay pending."""
        outcome = self._call(calls.withdraw, self._sequence, "lost touch with the ObjectServer")
        if outcome.failure is None or outcome.failure.kind == "conflict":
            self._adopt(outcome, start_from)
        self.in_doubt = False

    def abandon(self, error: BaseException, start_from: StartFrom) -> None:
        """Drops the transaction's data, and tells the peers if it was shared."""
        cause = f"raised {type(error).__name__}"
        if interrupts.is_interrupt(error):
            # The next change settles the doubt, and the collector removes the data files.
            if self.in_doubt:
                self.tell(calls.withdraw, self._sequence, cause)
            return
        with contextlib.suppress(OSError, ConflictError, TransactionAborted):
            path = self._path
            if not self.in_doubt:
                self._files.discard()
            elif outcome := self._servers.tell(
                path, calls.withdraw, path, self._session, self._sequence, cause
            ):
                self._adopt(outcome, start_from)

    def tell(self, call: Call[..., Any], *arguments: object) -> None:
        """Sends a call that may be lost. After an interrupt it does not wait for a stuck server."""
        path = self._path
        tell = functools.partial(self._servers.tell, path, call, path, self._session, *arguments)
        if interrupts.is_interrupt(sys.exception()):
            interrupts.run_unless_stuck(tell)
        else:
            tell()

    def _call(self, call: Call[..., Any], *arguments: object) -> Any:
        return self._servers.call(self._path, call, self._path, self._session, *arguments)

    def _submit(
        self,
        batch: bytes | DataExtent | None,
        replace: bool,
        shared: JoinRequest | None,
        start_from: StartFrom,
    ) -> None:
        # A shared transaction took its number when it was joined.
        self._sequence += not shared
        self.in_doubt = True
        request = CommitRequest(self._sequence, self._files.count, batch, replace)
        try:
            outcome = self._call(calls.commit, request)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EINVAL):
                self._files.discard()
                self._directory.remove_if_empty()
                raise self._directory.stale() from None
            if error.errno != errno.ENOSPC:
                raise
            self._servers.call(self._path, calls.collect, self._path)
            outcome = self._call(calls.commit, request)
        pause = _FIRST_POLL
        while outcome is None:
            time.sleep(pause)
            pause = min(1.5 * pause, _LAST_POLL + _POLL_PER_PEER * (shared.peers if shared else 0))
            outcome = self._call(calls.outcome, self._sequence)
        self._adopt(outcome, start_from)

    def _adopt(self, outcome: CommitOutcome, start_from: StartFrom) -> None:
        """The doubt ends last, so that after an interrupt all of this is done again."""
        self._directory.remember_packed(outcome.nodes)
        start_from(outcome.version)
        if outcome.failure is None:
            self._files.mark_committed()
            self.in_doubt = False
            return
        self._files.discard()
        self.in_doubt = False
        kind = ConflictError if outcome.failure.kind == "conflict" else TransactionAborted
        raise kind(f"{self._path}: {outcome.failure.cause}")

"""A DataNode's session with its NameNode: joining, and carrying out commands."""

import errno
import itertools
import logging
import time
from collections.abc import Callable

from crail.datanode.arena import Arena
from crail.datanode.fence import WriteFence
from crail.datanode.jobs import Jobs
from crail.rpc.client import RpcClient
from crail.wire import namenode as calls
from crail.wire.errors import describe
from crail.wire.records import Commands, Registration

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2
_REFUSALS = (errno.EACCES, errno.EPROTO, errno.ESTALE)


def keep_trying(attempt: Callable[[], object], on_failure: Callable[[str], None]) -> None:
    """Repeats `attempt` until it returns. Only a wrong token, protocol or cluster ends that."""
    while True:
        try:
            attempt()
        except OSError as error:
            if error.errno in _REFUSALS:
                raise
            on_failure(describe(error))
            time.sleep(_RETRY_SECONDS)
        else:
            return


class NameNodeSession:
    def __init__(
        self,
        registration: Registration,
        arena: Arena,
        fence: WriteFence,
        jobs: Jobs,
        namenode: RpcClient,
    ) -> None:
        self._enrolment = registration
        self._arena = arena
        self._fence = fence
        self._jobs = jobs
        self._namenode = namenode

    def verify(self) -> None:
        """Checks every block, since a reboot loses whatever had not reached the disk."""
        log.info("the host has rebooted: verifying every block")
        session = self._join(rebooted=True)
        for sequence in itertools.count():
            commands = self._namenode.call(calls.audit, session, sequence)
            if commands is None:
                break
            outcomes = tuple((job.generation, self._jobs.do(session, job)) for job in commands.jobs)
            self._namenode.call(calls.report, session, outcomes)
        self._arena.mark_verified()

    def serve(self, on_online: Callable[[], None]) -> None:
        """Runs one session. It ends only by raising."""
        session = self._join(rebooted=False)
        for sequence in itertools.count():
            if self._jobs.session != session:
                raise ConnectionAbortedError(errno.ECONNABORTED, "the session has ended")
            self._carry_out(self._namenode.call(calls.heartbeat, session, sequence))
            on_online()

    def _join(self, rebooted: bool) -> int:
        session = self._namenode.call(calls.join, self._enrolment, rebooted)
        self._jobs.begin_session(session)
        # Commands to fence may have been lost with the last session, so cut every writer.
        self._fence.fence()
        return session

    def _carry_out(self, commands: Commands) -> None:
        for lease, ticket in commands.fences:
            self._fence.fence(lease, ticket)
        with self._jobs.lock:
            for run in commands.wipes:
                self._arena.wipe(run)
        self._jobs.add(commands.jobs)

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
from crail.rpc.security import ServerSecurity
from crail.wire import cluster as calls
from crail.wire.cluster import Registration
from crail.wire.errors import describe

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2
_REFUSALS = (errno.EACCES, errno.EPROTO, errno.ESTALE)


def keep_trying(
    attempt: Callable[[], object],
    on_failure: Callable[[str], None],
    may_yet_pass: Callable[[OSError], bool] = lambda refusal: False,
) -> None:
    """Repeats `attempt` until it returns. Only a wrong token, protocol or cluster ends that."""
    while True:
        try:
            attempt()
        except OSError as error:
            if error.errno in _REFUSALS and not may_yet_pass(error):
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
        security: ServerSecurity,
    ) -> None:
        self._registration = registration
        self._arena = arena
        self._fence = fence
        self._jobs = jobs
        self._namenode = namenode
        self._security = security
        self._has_rebooted = arena.needs_audit

    def serve(self, on_online: Callable[[], None]) -> None:
        """Runs one session. It ends only by raising."""
        arena, session = self._arena, self._join()
        for sequence in itertools.count():
            if self._jobs.session != session:
                raise ConnectionAbortedError(errno.ECONNABORTED, "the session has ended")
            news = arena.storage.fails, self._security.tls
            commands = self._namenode.call(calls.heartbeat, session, sequence, *news)
            for lease, ticket in commands.fences:
                self._fence.fence(lease, ticket)
            self._jobs.add(commands.jobs)
            if commands.audit_is_over and arena.needs_audit:
                arena.mark_audited()
                log.info("every block has been checked")
            on_online()

    def _join(self) -> int:
        arena = self._arena
        arguments = self._registration, self._has_rebooted, arena.needs_audit
        session, arena.syncs_writes = self._namenode.call(calls.join, *arguments)
        self._has_rebooted = False
        if arena.needs_audit:
            log.info("after a reboot or an upgrade, every block is checked in the background")
        self._jobs.begin_session(session)
        # Commands to fence may have been lost with the last session, so cut every writer.
        self._fence.fence()
        return session

"""One attachment of a backing server to its NameNode. Its jobs end with it."""

import errno
import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from crail.backing.bucket import Bucket
from crail.client.blocking.client import Client
from crail.client.internal import session_of
from crail.wire import backing as calls
from crail.wire import limits
from crail.wire.calls import Call
from crail.wire.errors import describe

P = ParamSpec("P")
R = TypeVar("R")

log = logging.getLogger(__name__)


class Session:
    """Safe across threads."""

    def __init__(self, id: int, path: str, client: Client, bucket: Bucket) -> None:
        self.id = id
        self.path = path
        self.client = client
        self.bucket = bucket
        self.is_over = False
        self._moved: set[int] = set()
        self._last_failure = ""

    def call(self, call: Call[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls the NameNode, and waits while it says "not yet"."""
        return session_of(self.client).ask(self.path, call, *args, **kwargs)

    def note_progress(self, job: int) -> None:
        """Raises once the job is another server's, so that the work on it stops."""
        if self.is_over:
            raise OSError(errno.ECANCELED, "the session with the NameNode has ended")
        self._moved.add(job)

    def take_progress(self) -> set[int]:
        """The jobs that have moved on since this was last called."""
        moved, self._moved = self._moved, set()
        return moved.copy()

    def run(self, job: int, work: Callable[[], None]) -> None:
        """Does the work of a job, and reports it if that fails."""
        try:
            if not self.is_over:
                work()
        except Exception as error:
            self.report_failure([job], error)

    def report_failure(self, jobs: list[int], error: Exception, may_pass: bool = False) -> None:
        if self.is_over:
            return
        if isinstance(error, ConnectionAbortedError):
            self.is_over = True
            return
        cause = as_text(describe(error))
        if cause != self._last_failure and getattr(error, "errno", None) != errno.ECANCELED:
            is_bug = not isinstance(error, OSError | ValueError)
            log.warning("a job failed: %s", cause, exc_info=error if is_bug else None)
        self._last_failure = cause
        code = errno.EAGAIN if may_pass else getattr(error, "errno", None) or errno.EIO
        try:
            for job in jobs:
                self.call(calls.job_failed, self.id, job, code, cause)
        except (OSError, ValueError):
            # The NameNode would wait for these jobs for ever, unless the session ends.
            self.is_over = True


def as_text(text: str) -> str:
    """Fit for a call: UTF-8, and short."""
    return text.encode(errors="backslashreplace").decode()[: limits.PATH_BYTES // 4]

"""Which transport a client asked for, and when "auto" falls back from RDMA to TCP."""

import errno
import logging
import math
import time
from collections.abc import Callable
from typing import TypeVar

from crail.net import forks
from crail.wire.errors import describe
from crail.wire.signals import raise_if_from_handler

log = logging.getLogger("crail")

T = TypeVar("T")

_FIRST_PAUSE = 60.0
_LONGEST_PAUSE = 3600.0


class TransportPolicy:
    """One client's calls and transfers share it, so that a fall-back is logged only once."""

    def __init__(self, transport: str) -> None:
        self.transport = transport
        self._has_warned = False
        # Until then "auto" makes no new RDMA connection to any server.
        self._rdma_resumes_at = 0.0
        self._pause = _FIRST_PAUSE

    @property
    def tries_rdma(self) -> bool:
        return self.transport in ("rdma", "auto") and time.monotonic() >= self._rdma_resumes_at

    def check(self) -> None:
        """Raises if RDMA was asked for by name and this process cannot have it."""
        if self.transport == "rdma":
            with forks.postponed():
                from crail.net.rdma import discovery, library, settings

            settings.GroupSettings.from_environment()
            discovery.Host().devices()
            library.pyverbs()

    def connect(
        self, server: str, over_rdma: Callable[[], T], over_tcp: Callable[[], T]
    ) -> tuple[T, float | None]:
        """Connects to a server that offers RDMA.

        Returns the connection and, if it is over TCP, the time at which to try RDMA again.
        """
        if not self.tries_rdma:
            return over_tcp(), self._rdma_resumes_at
        try:
            return over_rdma(), None
        except OSError as error:
            raise_if_from_handler(error)
            if self.transport != "auto":
                raise
            # If TCP fails too, the server is down, and that says nothing about RDMA.
            connection = over_tcp()
            return connection, self._note_rdma_failure(server, error)

    def _note_rdma_failure(self, server: str, error: OSError) -> float:
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s offers RDMA, but TCP is used: %s", server, describe(error))
        now = time.monotonic()
        if error.errno == errno.ENOTSUP:
            self._rdma_resumes_at = math.inf
        elif self.tries_rdma and error.errno in (errno.ETIMEDOUT, errno.EHOSTUNREACH):
            # The network may be dropping RDMA's packets. Every other server would then cost the
            # same wait, so none is tried for a while.
            self._rdma_resumes_at = now + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return max(self._rdma_resumes_at, now + _FIRST_PAUSE)

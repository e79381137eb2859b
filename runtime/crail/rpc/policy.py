"""Which transport a client asked for, and what "auto" has learnt of RDMA."""

import errno
import logging
import math
import time

from crail.wire.errors import describe

log = logging.getLogger("crail")

_FIRST_PAUSE = 60.0
_LONGEST_PAUSE = 3600.0


class TransportPolicy:
    """One client's calls and transfers share it, so that "auto" explains itself only once."""

    def __init__(self, transport: str) -> None:
        self.transport = transport
        self._explained = False
        # Until then "auto" makes no new RDMA connection to any server.
        self.rdma_from = 0.0
        self._pause = _FIRST_PAUSE

    @property
    def tries_rdma(self) -> bool:
        return self.transport in ("rdma", "auto") and time.monotonic() >= self.rdma_from

    def check(self) -> None:
        """Raises if RDMA was asked for by name and this process cannot have it."""
        if self.transport == "rdma":
            from crail.net.rdma import discovery, library, settings

            settings.GroupSettings.from_environment()
            discovery.Host().devices()
            library.pyverbs()

    def pass_over_rdma(self, server: str, error: OSError) -> float:
        """Returns the time from which that server's RDMA is worth another try."""
        if not self._explained:
            self._explained = True
            log.warning("%s offers RDMA, but TCP is used: %s", server, describe(error))
        now = time.monotonic()
        if error.errno == errno.ENOTSUP:
            self.rdma_from = math.inf
        elif self.tries_rdma and error.errno in (errno.ETIMEDOUT, errno.EHOSTUNREACH):
            # If it is the path that drops packets, each server would cost the same wait.
            self.rdma_from = now + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return max(self.rdma_from, now + _FIRST_PAUSE)

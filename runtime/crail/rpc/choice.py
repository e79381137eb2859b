"""Which transport a client asked for."""

import logging

from crail.wire.errors import describe

log = logging.getLogger("crail")


class Choice:
    """One client's calls and transfers share it, so that "auto" explains itself only once."""

    def __init__(self, transport: str) -> None:
        self.transport = transport
        self._explained = False

    def check(self) -> None:
        """Raises if RDMA was asked for by name and this process cannot have it."""
        if self.transport == "rdma":
            from crail.net.rdma import discovery, library, settings

            settings.GroupSettings.from_environment()
            discovery.Host().devices()
            library.pyverbs()

    def pass_over_rdma(self, server: str, error: OSError) -> None:
        if not self._explained:
            self._explained = True
            log.warning("%s offers RDMA, but TCP is used: %s", server, describe(error))

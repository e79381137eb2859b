"""Who may write to the arena, on any transport, and how they are stopped.

A writer sends bytes straight to pages, and the DataNode does not know whose pages they are. So
before the NameNode gives a page to someone else, it has the old writer's connections cut.
"""

import threading
from collections.abc import Callable

from crail.wire.transfers import TICKET_FAMILY

# Ends a connection, and returns only when no more of its bytes can land.
Cut = Callable[[], None]


def _family(ticket: int) -> int:
    return ticket - ticket % TICKET_FAMILY


class WriteFence:
    """A connection writes under a lease and is known by a ticket, which its client chose."""

    def __init__(self, lease_is_live: Callable[[int], bool]) -> None:
        self._lease_is_live = lease_is_live
        self._lock = threading.Lock()
        self._writers: dict[tuple[int, int], Cut] = {}

    def admit(self, lease: int, ticket: int, cut: Cut) -> bool:
        """Asks the NameNode about the lease, and raises OSError if it does not answer."""
        # It is listed first, so that a fence which arrives before the answer still finds it.
        with self._lock:
            if self._writers.setdefault((lease, ticket), cut) is not cut:
                return False
        live = False
        try:
            live = self._lease_is_live(lease)
        finally:
            if not live:
                self.leave(lease, ticket)
        return live

    def leave(self, lease: int, ticket: int) -> None:
        """Call it once the connection can write no more under this ticket."""
        with self._lock:
            self._writers.pop((lease, ticket), None)

    def fence(self, lease: int = 0, ticket: int = 0) -> None:
        """Cuts the connections of a lease and ticket, where 0 stands for any."""
        with self._lock:
            cuts = [
                cut
                for (its_lease, its_ticket), cut in self._writers.items()
                if lease in (0, its_lease) and ticket in (0, its_ticket, _family(its_ticket))
            ]
        for cut in cuts:
            cut()

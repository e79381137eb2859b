"""The names that a client holds at the NameNode, for as long as its process lives."""

import math

from crail.client.internal import ClientSession, Driver
from crail.endpoints.blocking import run
from crail.wire.records import Holdings, Renewed


class SessionLeases:
    """The `LeaseHolder` of some sessions. The NameNode forgets one that is no longer renewed."""

    interval = math.inf

    def __init__(self) -> None:
        self.held: set[str] = set()

    def hold(self, client_session: ClientSession, name: str) -> None:
        """Returns once the NameNode knows of it."""
        self.held.add(name)
        run(client_session.keep_renewing(self, Holdings(sessions=(name,))))

    @property
    def holdings(self) -> Holdings:
        return Holdings(sessions=tuple(self.held.copy()))

    @property
    def is_needed(self) -> bool:
        return bool(self.held)

    async def after_renewal(self, driver: Driver, replies: list[Renewed]) -> None:
        """A session that has lapsed finds out at its next call."""

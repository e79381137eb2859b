"""All that the core needs of the outside world."""

import io
from collections.abc import Iterable
from typing import Any, ParamSpec, Protocol, TypeVar

from crail.client.core.permits import FilePermits
from crail.endpoints.copies import DataNodes
from crail.wire.calls import Call
from crail.wire.records import ReleasedBlocks

P = ParamSpec("P")
R = TypeVar("R")


class Backoff(Protocol):
    """The time that an operation has left, and the pauses between its attempts."""

    @property
    def left(self) -> float: ...

    def next_pause(self) -> float | None: ...


class Renewal(Protocol):
    """Leases that are renewed in the background."""

    @property
    def interval(self) -> float:
        """The seconds from one renewal to the next."""

    @property
    def is_needed(self) -> bool:
        """Once this is False the driver may forget it, until `keep_renewing` is called again."""

    async def renew(self, driver: "Driver") -> None: ...


class Leases(Protocol):
    """What uploads use of `WriteLeases`, of which a driver keeps one."""

    async def acquire(self, driver: "Driver", holder: object, path: str) -> int: ...

    def release(
        self, holder: object, reusable: bool, unused: ReleasedBlocks | None = None
    ) -> None: ...


class Driver(Protocol):
    """One client in one process. After a fork, `datanodes`, `leases` and `permits` are new."""

    timeout: float
    location: str | None
    leases: Leases
    permits: FilePermits

    @property
    def datanodes(self) -> DataNodes:
        """Raises ValueError once the client is closed."""

    async def call(self, call: Call[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls the NameNode, through lost connections. TimeoutError leaves the outcome unknown."""

    async def call_each(self, call: Call[..., R], arguments: Iterable[tuple[Any, ...]]) -> list[R]:
        """Makes a repeatable call for each tuple of arguments, with several under way."""

    async def block_size(self) -> int: ...

    def now(self) -> float:
        """Seconds on a clock that never steps."""

    def backoff(self, timeout: float, since: float | None = None) -> Backoff: ...

    async def pause(self, backoff: Backoff) -> bool:
        """Waits until the next attempt. False means that the time is up."""

    def new_bytes(self, size: int) -> io.BytesIO:
        """Room for a result. It holds garbage, and `getvalue` does not copy it."""

    def keep_renewing(self, renewal: Renewal) -> None:
        """Has it renewed for as long as it is needed. Asking again meanwhile changes nothing."""

"""All that the core needs of the outside world."""

import io
from collections.abc import Awaitable, Iterable
from typing import Any, ParamSpec, Protocol, TypeVar

from crail.client.core.permits import FilePermits
from crail.endpoints.copies import DataNodes
from crail.wire.calls import Call
from crail.wire.records import Holdings, ReleasedBlocks, Renewed

P = ParamSpec("P")
R = TypeVar("R")


class Backoff(Protocol):
    """The time that an operation has left, and the pauses between its attempts."""

    @property
    def left(self) -> float: ...

    def next_pause(self) -> float | None: ...


class LeaseHolder(Protocol):
    """Leases that are renewed in the background. Its members are used from another thread."""

    @property
    def holdings(self) -> Holdings:
        """All that it holds now. What it leaves out lapses."""

    @property
    def interval(self) -> float:
        """The most seconds between renewals, if `--lease-time` is not what counts for it."""

    @property
    def is_needed(self) -> bool:
        """Once this is False the driver may forget it, until `keep_renewing` is called again."""

    async def after_renewal(self, driver: "Driver", replies: list[Renewed]) -> None:
        """Hands back what the program has dropped. In this thread, no other driver may be used."""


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

    @property
    def leases(self) -> Leases: ...

    @property
    def permits(self) -> FilePermits: ...

    @property
    def client_id(self) -> int:
        """By this the NameNode knows which leases belong to one process."""

    @property
    def datanodes(self) -> DataNodes:
        """Raises ValueError once the client is closed."""

    def call(self, call: Call[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[R]:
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

    async def keep_renewing(self, holder: LeaseHolder, unknown: Holdings | None = None) -> None:
        """Has its leases renewed for as long as it `is_needed`, which it must be already.

        Once this returns, they outlast a pause of this process. `unknown` are those among them that
        no call has told the NameNode of.
        """

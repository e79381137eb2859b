"""The blocking driver: all that a client holds open, in the process that it is in now."""

import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

from crail.client.blocking.renewer import LeaseRenewer
from crail.client.core import driver
from crail.client.core.holds import FileHolds
from crail.client.core.leases import WriteLeases
from crail.client.core.permits import FilePermits
from crail.client.core.requests import UNANSWERED, ask_again
from crail.client.settings import Settings
from crail.endpoints.base import Access
from crail.endpoints.blocking import BlockingDataNodes, run
from crail.endpoints.group import TRANSPORTS, EndpointGroup
from crail.net.backoff import Backoff, attempt_timeout
from crail.net.mapping import unfilled
from crail.rpc.client import RpcClient
from crail.rpc.leader import ROLE, LeaderFinder
from crail.rpc.policy import TransportPolicy
from crail.wire.calls import Call
from crail.wire.records import Holdings

P = ParamSpec("P")
R = TypeVar("R")

_sessions: "weakref.WeakSet[ClientSession]" = weakref.WeakSet()


class ClientSession:
    """A `Driver` whose coroutines block and never suspend, so that `run` can run the core on it.

    Open files share it with their client, and keep it alive.
    """

    leases: driver.Leases
    moved: dict[str, int]
    _datanodes: BlockingDataNodes | None
    _made: list[BlockingDataNodes]

    now = staticmethod(time.monotonic)
    new_bytes = staticmethod(unfilled)

    def __init__(self, settings: Settings, is_awaited: bool = False) -> None:
        self._is_awaited = is_awaited
        self.settings = settings
        self.timeout = settings.timeout
        self.location = settings.location
        self.closed = False
        self.transport_policy = TransportPolicy(settings.transport)
        self._finder = LeaderFinder(settings.address, settings.token)
        self._start(cluster="")
        _sessions.add(self)

    @property
    def datanodes(self) -> BlockingDataNodes:
        return self._datanodes or self._make_datanodes()

    @property
    def group(self) -> EndpointGroup:
        return self.datanodes.group

    def ask(self, path: str, call: Call[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """The core's `ask`, for an operation of one call. Only a failure enters the core."""
        try:
            return self.namenode.call(call, *args, **kwargs)
        except UNANSWERED as error:
            return run(ask_again(self, path, call, args, error))

    async def call(self, call: Call[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.namenode.call(call, *args, **kwargs)

    async def call_each(self, call: Call[..., R], arguments: Iterable[tuple[Any, ...]]) -> list[R]:
        return self.namenode.pipeline(call, arguments)

    async def block_size(self) -> int:
        return self.namenode.greeting.block_size

    def backoff(self, timeout: float, since: float | None = None) -> Backoff:
        return Backoff(timeout, since)

    async def pause(self, backoff: driver.Backoff) -> bool:
        if (seconds := backoff.next_pause()) is not None:
            time.sleep(seconds)
        return seconds is not None

    @property
    def client_id(self) -> int:
        return self.renewer.client_id

    async def keep_renewing(
        self, holder: driver.LeaseHolder, unknown: Holdings | None = None
    ) -> None:
        self.renewer.add(holder, unknown)

    def counters(self) -> dict[str, int]:
        return dict.fromkeys(TRANSPORTS, 0) | self.moved

    def close(self) -> None:
        self.closed = True
        self._disconnect()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        try:
            self._disconnect()
        except Exception:
            # As Python exits it empties the modules, and may do so before it drops the client.
            if not is_exiting():
                raise

    def _start(self, cluster: str) -> None:
        """Makes everything that belongs to one process, and that a forked child must not share."""
        self.pid = os.getpid()
        self.namenode = RpcClient(
            self._finder, self.settings.token, ROLE, self.timeout, cluster, self.transport_policy
        )
        self.leases = WriteLeases(time.monotonic)
        self.holds = FileHolds(time.monotonic)
        self.permits = FilePermits()
        self.moved = {}
        self.renewer = LeaseRenewer(self, self.settings, self.namenode, self._finder)
        self._datanodes = None
        self._made = []

    def _make_datanodes(self) -> BlockingDataNodes:
        if self.closed:
            raise ValueError("the client is closed")
        timeout = attempt_timeout(self.namenode.timeout)
        cluster = self.namenode.greeting.cluster
        access = Access(self.settings.token, cluster, timeout, self._is_awaited)
        # Of those that race here, all use the first one's. A lock would stop a signal handler.
        self._made.append(BlockingDataNodes(EndpointGroup(self.transport_policy, access)))
        made = self._made[0]
        del self._made[1:]
        self._datanodes, self.moved = made, made.group.moved
        return made

    def _disconnect(self) -> None:
        self.renewer.stop()
        self.namenode.close()
        datanodes, self._datanodes = self._datanodes, None
        if datanodes is not None:
            datanodes.group.close()

    def _after_fork(self) -> None:
        self._disconnect()
        if not self.closed:
            self._start(self.namenode.cluster)


def _after_fork() -> None:
    for session in list(_sessions):
        session._after_fork()


os.register_at_fork(after_in_child=_after_fork)

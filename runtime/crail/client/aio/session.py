"""The driver for asyncio. It suspends where the blocking one would wait.

What needs no waiting, or must go on while the loop is busy, is left to a blocking session: the
settings, the endpoints, and the thread that renews leases.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Iterable
from typing import Any, ParamSpec, TypeVar

from crail.client.aio.batching import Batcher
from crail.client.blocking.session import ClientSession
from crail.client.core import driver
from crail.client.core.permits import FilePermits
from crail.client.settings import Settings
from crail.endpoints.awaited import AwaitedDataNodes
from crail.net.awaited import in_thread
from crail.net.backoff import Backoff
from crail.net.mapping import unfilled
from crail.rpc.multiplexed import MultiplexedClient
from crail.wire import namenode as calls
from crail.wire.calls import Call
from crail.wire.records import Holdings

P = ParamSpec("P")
R = TypeVar("R")

_CALLS_AHEAD = 2


class _OnLoop:
    """What a session has for each loop that uses it."""

    def __init__(self, blocking: ClientSession, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.pid = loop, blocking.pid
        self.batcher = Batcher(MultiplexedClient(blocking.namenode, loop), loop)
        self.datanodes: AwaitedDataNodes | None = None
        # The renewer's attempt to connect, which all tasks wait for together.
        self.making_known: asyncio.Future[None] | None = None


class AsyncSession:
    """A `Driver`. Open files share it with their client, and keep it alive."""

    now = staticmethod(time.monotonic)
    new_bytes = staticmethod(unfilled)

    def __init__(self, settings: Settings) -> None:
        self.blocking = ClientSession(settings, is_awaited=True)
        self.timeout = settings.timeout
        self.location = settings.location
        self._loops: dict[asyncio.AbstractEventLoop, _OnLoop] = {}

    @property
    def leases(self) -> driver.Leases:
        return self.blocking.leases

    @property
    def permits(self) -> FilePermits:
        return self.blocking.permits

    @property
    def client_id(self) -> int:
        return self.blocking.client_id

    @property
    def datanodes(self) -> AwaitedDataNodes:
        here, group = self._here(), self.blocking.group
        if here.datanodes is None:
            here.datanodes = AwaitedDataNodes(group, here.loop)
        return here.datanodes

    def call(self, call: Call[P, R], /, *args: P.args, **_: P.kwargs) -> "asyncio.Future[R]":
        here = self._loops.get(asyncio.get_running_loop()) or self._here()
        return here.batcher.call(call, args)

    async def call_each(self, call: Call[..., R], arguments: Iterable[tuple[Any, ...]]) -> list[R]:
        results, under_way = list[R](), deque[asyncio.Future[R]]()
        try:
            for each in arguments:
                under_way.append(self.call(call, *each))
                if len(under_way) == _CALLS_AHEAD:
                    results.append(await under_way.popleft())
            while under_way:
                results.append(await under_way.popleft())
            return results
        finally:
            for future in under_way:
                future.cancel()

    async def connect(self) -> None:
        await self.call(calls.stat, "/")

    async def block_size(self) -> int:
        if not self.blocking.namenode.was_greeted:
            await self.connect()
        return self.blocking.namenode.greeting.block_size

    def backoff(self, timeout: float, since: float | None = None) -> Backoff:
        return Backoff(timeout, since)

    async def pause(self, backoff: driver.Backoff) -> bool:
        if (seconds := backoff.next_pause()) is not None:
            await asyncio.sleep(seconds)
        return seconds is not None

    async def keep_renewing(
        self, holder: driver.LeaseHolder, unknown: Holdings | None = None
    ) -> None:
        renewer, here = self.blocking.renewer, self._here()
        renewer.hold(holder)
        if unknown:
            await in_thread(renewer.add, holder, unknown)
        elif not renewer.is_connected:
            if here.making_known is None or here.making_known.done():
                here.making_known = in_thread(renewer.add, holder)
                # Its error is no news if all who waited for it have been cancelled.
                here.making_known.add_done_callback(asyncio.Future.exception)
            await asyncio.shield(here.making_known)

    def close(self) -> None:
        self.blocking.close()
        loops, self._loops = self._loops, {}
        for each in loops.values():
            if each.loop is asyncio.get_running_loop():
                each.batcher.client.close()
            elif each.pid == self.blocking.pid:
                with contextlib.suppress(RuntimeError):  # That loop has been closed.
                    each.loop.call_soon_threadsafe(each.batcher.client.close)

    def _here(self) -> _OnLoop:
        loop = asyncio.get_running_loop()
        if (here := self._loops.get(loop)) is None:
            if self.blocking.closed:
                raise ValueError("the client is closed")
            for ended in [each for each in self._loops.copy() if each.is_closed()]:
                self._loops.pop(ended, None)
            here = self._loops[loop] = _OnLoop(self.blocking, loop)
        return here

"""Joins the gets, or the small puts, of one turn of the loop into one call.

That spares both ends most of the work of a call. Whatever a batch cannot do for one of its members
is then asked for alone, so each has exactly the outcome that its own call would have had.
"""

import asyncio
import errno
from typing import Any

from crail.rpc.multiplexed import MultiplexedClient, Request
from crail.wire import namenode as calls
from crail.wire.calls import Call
from crail.wire.errors import path_error

# A full batch leaves at once, so the NameNode works on it while the program makes the next.
_BATCH = 64


class Batch(Request):
    """Calls of one kind. Members may join until it is sent."""

    __slots__ = ("client", "futures", "has_room", "members")

    single: Call[..., Any]

    def __init__(self, client: MultiplexedClient, future: "asyncio.Future[Any]") -> None:
        super().__init__(self.single, (), future)
        self.client = client
        self.members: list[tuple[Any, ...]] = []
        self.futures: list[asyncio.Future[Any]] = []
        self.has_room = True
        client.submit(self)

    @property
    def is_wanted(self) -> bool:
        self.has_room = False  # It may be about to be dropped.
        return not all(future.done() for future in self.futures)

    def add(self, arguments: tuple[Any, ...], future: "asyncio.Future[Any]") -> None:
        self.members.append(arguments)
        self.futures.append(future)
        if len(self.members) == _BATCH:
            self.has_room = False
            self.client.flush()

    def to_send(self) -> Request | None:
        self.has_room = False
        if any(map(asyncio.Future.done, self.futures)):
            wanted = [each for each in self._take_members() if not each[1].done()]
            self.members, self.futures = [it for it, _ in wanted], [it for _, it in wanted]
        if len(self.members) > 1:
            self.call, self.arguments = self._joined()
            return self
        return next((self._alone(*member) for member in self._take_members()), None)

    def refuse(self, error: Exception) -> None:
        self._send_alone(self._take_members())

    def fail(self, error: Exception) -> None:
        for member in self._take_members():
            self._alone(*member).fail(error)

    def _joined(self) -> tuple[Call[..., Any], tuple[Any, ...]]:
        raise NotImplementedError

    def _take_members(self) -> list[tuple[tuple[Any, ...], "asyncio.Future[Any]"]]:
        """The last batch stays in memory, and must not keep values there."""
        members = list(zip(self.members, self.futures, strict=True))
        self.members, self.futures, self.arguments, self.has_room = [], [], (), False
        return members

    def _alone(self, arguments: tuple[Any, ...], future: "asyncio.Future[Any]") -> Request:
        request = Request(self.single, arguments, future)
        request.began = self.began
        return request

    def _send_alone(self, members: list[tuple[tuple[Any, ...], "asyncio.Future[Any]"]]) -> None:
        for member in members:
            self.client.submit(self._alone(*member))


class Gets(Batch):
    __slots__ = ()

    single = calls.get

    def succeed(self, result: tuple[Any, ...]) -> None:
        members = self._take_members()
        for ((path,), future), value in zip(members, result, strict=False):
            if future.done():
                pass
            elif value is None:
                future.set_exception(path_error(errno.ENOENT, path))
            else:
                future.set_result(value)
        self._send_alone(members[len(result) :])

    def _joined(self) -> tuple[Call[..., Any], tuple[Any, ...]]:
        return calls.get_many, ([path for (path,) in self.members],)


class Puts(Batch):
    """They have the same policy and condition."""

    __slots__ = ()

    single = calls.put

    def succeed(self, result: tuple[int | None, ...]) -> None:
        members, undone = self._take_members(), []
        for member, id in zip(members, result, strict=False):
            if id is None:
                undone.append(member)
            elif not member[1].done():
                member[1].set_result(id)
        self._send_alone(undone + members[len(result) :])

    def _joined(self) -> tuple[Call[..., Any], tuple[Any, ...]]:
        paths, values, policies, conditions = zip(*self.members, strict=True)
        return calls.put_each, (paths, values, policies[0], conditions[0])


class Batcher:
    """Makes the calls of one client on one loop."""

    def __init__(self, client: MultiplexedClient, loop: asyncio.AbstractEventLoop) -> None:
        self.client = client
        self._new_future = loop.create_future
        self._gets: Gets | None = None
        self._puts: Puts | None = None

    def call(self, call: Call[..., Any], arguments: tuple[Any, ...]) -> "asyncio.Future[Any]":
        future = self._new_future()
        if call is calls.get:
            if (gets := self._gets) is None or not gets.has_room:
                gets = self._gets = Gets(self.client, future)
            gets.add(arguments, future)
        elif call is calls.put:
            puts = self._puts
            if puts is None or not puts.has_room or puts.members[0][2:] != arguments[2:]:
                puts = self._puts = Puts(self.client, future)
            puts.add(arguments, future)
        else:
            self.client.submit(Request(call, arguments, future))
        return future

"""Joins the gets, or the small puts, of one turn of the loop into one call.

That spares both ends most of the work of a call. Whatever a batch cannot do for one of its members
is then asked for alone, so each has exactly the outcome that its own call would have had.
"""

import asyncio
import errno
import itertools
from typing import Any

from crail.rpc.backlog import Request, Single
from crail.rpc.multiplexed import MultiplexedClient
from crail.wire import namenode as calls
from crail.wire.calls import Call
from crail.wire.errors import ProtocolError, path_error

Arguments = tuple[Any, ...]
Future = asyncio.Future[Any]

# A full batch leaves at once, so the NameNode works on it while the program makes the next.
_BATCH = 64


class Batch(Request):
    """Calls of one kind. Members may join until it is sent, or the loop's turn ends."""

    __slots__ = ("client", "futures", "has_room", "members")

    single: Call[..., Any]

    def __init__(self, client: MultiplexedClient) -> None:
        super().__init__(self.single, ())
        self.client = client
        self.members: list[Arguments] = []
        self.futures: list[Future] = []
        self.has_room = True
        client.submit(self)
        # One that joined during an outage would have only the rest of the first one's time-out.
        asyncio.get_running_loop().call_soon(setattr, self, "has_room", False)

    @property
    def is_wanted(self) -> bool:
        self.has_room = False  # It may be about to be dropped.
        return not all(future.done() for future in self.futures)

    def to_send(self) -> Request | None:
        self.has_room = False
        if any(map(asyncio.Future.done, self.futures)):
            wanted = [not future.done() for future in self.futures]
            self.members = list(itertools.compress(self.members, wanted))
            self.futures = list(itertools.compress(self.futures, wanted))
        if len(self.members) > 1:
            self.call, self.arguments = self._joined()
            return self
        return next(map(self._alone, *self._take_members()), None)

    def refuse(self, error: Exception) -> None:
        self._send_alone(*self._take_members())

    def fail(self, error: Exception) -> None:
        for request in map(self._alone, *self._take_members()):
            request.fail(error)

    def _joined(self) -> tuple[Call[..., Any], Arguments]:
        raise NotImplementedError

    def _take_members(self) -> tuple[list[Arguments], list[Future]]:
        """The last batch stays in memory, and must not keep values there."""
        taken = self.members, self.futures
        self.members, self.futures, self.has_room = [], [], False
        self.arguments, self.message = (), b""
        return taken

    def _alone(self, arguments: Arguments, future: Future) -> Request:
        request = Single(self.single, arguments, future)
        request.began = self.began
        return request

    def _send_alone(self, members: list[Arguments], futures: list[Future]) -> None:
        for request in map(self._alone, members, futures):
            self.client.submit(request)


class Gets(Batch):
    __slots__ = ()

    single = calls.get

    def succeed(self, result: tuple[Any, ...]) -> None:
        members, futures = self._take_members()
        for (path,), future, value in zip(members, futures, result, strict=False):
            if future.done():
                pass
            elif value is None:
                future.set_exception(path_error(errno.ENOENT, path))
            else:
                future.set_result(value)
        self._send_alone(members[len(result) :], futures[len(result) :])

    def _joined(self) -> tuple[Call[..., Any], Arguments]:
        return calls.get_many, ([path for (path,) in self.members],)


class Puts(Batch):
    """They have the same policy and condition."""

    __slots__ = ()

    single = calls.put

    def succeed(self, result: tuple[int | None, ...]) -> None:
        if len(result) != len(self.members):
            self.fail(ProtocolError("malformed reply to put_each"))
            return
        for member, future, id in zip(*self._take_members(), result, strict=True):
            if id is None:
                self._send_alone([member], [future])
            elif not future.done():
                future.set_result(id)

    def _joined(self) -> tuple[Call[..., Any], Arguments]:
        paths, values, policies, conditions = zip(*self.members, strict=True)
        return calls.put_each, (paths, values, policies[0], conditions[0])


class Batcher:
    """Makes the calls of one client on one loop."""

    def __init__(self, client: MultiplexedClient, loop: asyncio.AbstractEventLoop) -> None:
        self.client = client
        self._loop = loop
        self._gets: Gets | None = None
        self._puts: Puts | None = None

    def call(self, call: Call[..., Any], arguments: Arguments) -> Future:
        future: Future = asyncio.Future(loop=self._loop)
        batch: Batch | None
        if call is calls.get:
            if (batch := self._gets) is None or not batch.has_room:
                batch = self._gets = Gets(self.client)
        elif call is calls.put:
            batch = self._puts
            if batch is None or not batch.has_room or batch.members[0][2:] != arguments[2:]:
                batch = self._puts = Puts(self.client)
        else:
            self.client.submit(Single(call, arguments, future))
            return future
        batch.members.append(arguments)
        batch.futures.append(future)
        if len(batch.members) == _BATCH:
            batch.has_room = False
            self.client.flush()
        return future

"""Turns requests into calls of a service's methods. It knows nothing of what carries them."""

import inspect
import logging
import math
import socket
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import pydantic

from crail.net import liveness
from crail.rpc import metrics
from crail.wire import limits
from crail.wire.calls import Call, CallId
from crail.wire.errors import EXPECTED, ProtocolError
from crail.wire.framing import Bytes, encode_error, encode_result
from crail.wire.requests import decode_request

log = logging.getLogger(__name__)

_SHOWN_BYTES = 40
_PLAIN = (bytes, int, tuple, list, type(None))


@dataclass(eq=False)
class Caller:
    """The other end of one connection. It is equal to itself alone, so a service may key by it."""

    transport: str
    address: str
    # A TCP connection's socket, while it is open.
    tcp: socket.socket | None = None
    is_watched: bool = False
    # Gives a copy of that socket, which the server leaves alone until the current call has ended.
    lend: Callable[[], socket.socket | None] | None = None

    def watch(self) -> None:
        """Keeps `silence` up to date, and the connection open although the server is crowded."""
        if self.tcp is not None and not self.is_watched:
            liveness.probe_often(self.tcp)
            self.is_watched = True

    def silence(self) -> float:
        """The seconds since the caller's host last showed that the connection is open."""
        try:
            return math.inf if self.tcp is None else liveness.silence(self.tcp)
        except OSError:
            return math.inf

    def __str__(self) -> str:
        return f"{self.address} ({self.transport})"


class Held:
    """A result that may be sent only once `wait` has called back.

    It costs much less than an awaitable, which needs a task. The dispatcher adds the reply.
    """

    __slots__ = ("began", "reply", "result", "stats", "wait")
    reply: bytes
    stats: metrics.CallStats
    began: float

    def __init__(self, result: object, wait: Callable[[Callable[[], None]], None]) -> None:
        self.result = result
        self.wait = wait

    def release(self) -> bytes:
        self.stats.record(perf_counter() - self.began)
        return self.reply


# Serves a request, given who sent it, its id if it has one, and its checked arguments.
# It returns the result, which may be `Held`, or an awaitable of it.
Handler = Callable[[Caller, CallId | None, tuple[Any, ...]], Any]
# Puts a server's own rules, such as journalling, around the handler of a call.
Middleware = Callable[[Call[..., Any], Handler], Handler]


class _Route(NamedTuple):
    call: Call[..., Any]
    check: Callable[[object], tuple[Any, ...]]
    handler: Handler
    stats: metrics.CallStats


class Dispatcher:
    """Serves each call with a service's method of the same name, which may return an awaitable.

    A method that wants to know who is calling declares the keyword argument `caller`.
    """

    def __init__(
        self,
        calls: Iterable[Call[..., Any]],
        *services: object,
        middleware: Middleware = lambda call, handler: handler,
    ) -> None:
        self._routes: dict[str, _Route] = {}
        for call in calls:
            (method,) = (getattr(s, call.name) for s in services if hasattr(s, call.name))
            handler, stats = middleware(call, _handler(method)), metrics.stats_for(call.name)
            self._routes[call.name] = _Route(call, call.check_arguments, handler, stats)

    def answer(self, message: Bytes, caller: Caller) -> bytes | Held | Awaitable[bytes]:
        """The reply to a request. Whatever goes wrong is an error in the reply."""
        began = perf_counter()
        try:
            request = decode_request(message)
            call, check, handler, stats = self._routes[request[0]]
            arguments = request[1]
        except ProtocolError as error:
            return encode_error(error)
        except (LookupError, TypeError):
            start = bytes(message[:_SHOWN_BYTES])
            return encode_error(ProtocolError(f"unknown or malformed call, beginning {start!r}"))
        try:
            try:
                arguments = check(arguments)
            except pydantic.ValidationError as error:
                raise call.bad_arguments(error) from None
            call_id = None
            if call.once:
                if len(request) != 4 or type(request[2]) is not int or type(request[3]) is not int:
                    raise ProtocolError(f"{call.name} needs a call id")
                call_id = request[2:]
            result = handler(caller, call_id, arguments)
            if not isinstance(result, _PLAIN):
                if isinstance(result, Held):
                    result.reply, result.stats, result.began = _success(result.result), stats, began
                    return result
                if inspect.isawaitable(result):
                    return _later(result, caller, stats, began)
            reply = _success(result)
        except Exception as error:
            reply = _failure(error, caller, stats)
        stats.record(perf_counter() - began)
        return reply


def _handler(method: Callable[..., Any]) -> Handler:
    if "caller" in inspect.signature(method).parameters:
        return lambda caller, _, arguments: method(*arguments, caller=caller)
    return lambda caller, _, arguments: method(*arguments)


async def _later(
    result: Awaitable[object], caller: Caller, stats: metrics.CallStats, began: float
) -> bytes:
    try:
        reply = _success(await result)
    except Exception as error:
        reply = _failure(error, caller, stats)
    stats.record(perf_counter() - began)
    return reply


def _success(result: object) -> bytes:
    reply = encode_result(result)
    if len(reply) > limits.MESSAGE_BYTES:
        raise ValueError(f"the reply would take {len(reply)} bytes, over {limits.MESSAGE_BYTES}")
    return reply


def _failure(error: Exception, caller: Caller, stats: metrics.CallStats) -> bytes:
    stats.errors += 1
    if not isinstance(error, EXPECTED):
        log.error("a call from %s failed", caller, exc_info=error)
    return encode_error(error)

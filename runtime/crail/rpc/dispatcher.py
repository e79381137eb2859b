"""Turns requests into calls of a service's methods. It knows nothing of what carries them."""

import inspect
import logging
import reprlib
from collections.abc import Awaitable, Callable, Iterable
from time import perf_counter
from typing import Any, NamedTuple

import pydantic

from crail.rpc import metrics
from crail.wire import limits
from crail.wire.calls import Call, CallId
from crail.wire.errors import EXPECTED, ProtocolError
from crail.wire.framing import Bytes, decode_warily, encode_error, encode_result

log = logging.getLogger(__name__)

Handler = Callable[..., Any]
# Runs a handler with its arguments, unless the call with this id has been run already.
Once = Callable[[CallId, Handler, tuple[Any, ...]], Any]

_PLAIN = (bytes, int, tuple, list, type(None))


class _Route(NamedTuple):
    call: Call[..., Any]
    check: Callable[[object], tuple[Any, ...]]
    handler: Handler
    stats: metrics.CallStats


class Dispatcher:
    """Serves each call with a service's method of the same name, which may return an awaitable."""

    def __init__(
        self, calls: Iterable[Call[..., Any]], *services: object, once: Once | None = None
    ) -> None:
        self._routes: dict[str, _Route] = {}
        for call in calls:
            (handler,) = (getattr(s, call.name) for s in services if hasattr(s, call.name))
            stats = metrics.stats_for(call.name)
            self._routes[call.name] = _Route(call, call.check_arguments, handler, stats)
        self._once = once

    def answer(self, message: Bytes) -> bytes | Awaitable[bytes]:
        """The reply to a request. Whatever goes wrong is an error in the reply."""
        began = perf_counter()
        try:
            request = decode_warily(message)
            call, check, handler, stats = self._routes[request[0]]
            arguments = request[1]
        except ProtocolError as error:
            return encode_error(error)
        except (LookupError, TypeError):
            return encode_error(ProtocolError(f"unknown or malformed call {reprlib.repr(request)}"))
        try:
            try:
                arguments = check(arguments)
            except pydantic.ValidationError as error:
                raise call.bad_arguments(error) from None
            if call.once and self._once is not None:
                if len(request) != 4 or type(request[2]) is not int or type(request[3]) is not int:
                    raise ProtocolError(f"{call.name} needs a call id")
                result = self._once(request[2:], handler, arguments)
            else:
                result = handler(*arguments)
            if not isinstance(result, _PLAIN) and inspect.isawaitable(result):
                return _later(result, stats, began)
            reply = _success(result)
        except Exception as error:
            reply = _failure(error, stats)
        stats.record(perf_counter() - began)
        return reply


async def _later(result: Awaitable[object], stats: metrics.CallStats, began: float) -> bytes:
    try:
        reply = _success(await result)
    except Exception as error:
        reply = _failure(error, stats)
    stats.record(perf_counter() - began)
    return reply


def _success(result: object) -> bytes:
    reply = encode_result(result)
    if len(reply) > limits.MESSAGE_BYTES:
        raise ValueError(f"the reply would take {len(reply)} bytes, over {limits.MESSAGE_BYTES}")
    return reply


def _failure(error: Exception, stats: metrics.CallStats) -> bytes:
    stats.errors += 1
    if not isinstance(error, EXPECTED):
        log.error("a call failed", exc_info=error)
    return encode_error(error)

"""Turns requests into calls of a service's methods. It knows nothing of what carries them."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import pydantic

from crail.wire import limits
from crail.wire.calls import Call, CallId
from crail.wire.errors import EXPECTED, ProtocolError
from crail.wire.framing import Bytes, decode, encode_error, encode_result

log = logging.getLogger(__name__)

Handler = Callable[..., Any]
# Runs a handler with its arguments, unless the call with this id has been run already.
Once = Callable[[CallId, Handler, tuple[Any, ...]], Any]

_PLAIN = frozenset({bytes, int, bool, tuple, list, type(None)})


class Dispatcher:
    """Serves each call with a service's method of the same name, which may return an awaitable."""

    def __init__(
        self, calls: Iterable[Call[..., Any]], *services: object, once: Once | None = None
    ) -> None:
        self._routes: dict[str, tuple[Call[..., Any], Callable[[object], Any], Handler]] = {}
        for call in calls:
            (handler,) = (getattr(s, call.name) for s in services if hasattr(s, call.name))
            self._routes[call.name] = call, call.check_arguments, handler
        self._once = once

    def answer(self, message: Bytes) -> bytes | Awaitable[bytes]:
        """The reply to a request. Whatever goes wrong is an error in the reply."""
        try:
            result = self._run(decode(message))
            if type(result) not in _PLAIN and inspect.isawaitable(result):
                return _later(result)
            return _success(result)
        except Exception as error:
            return _failure(error)

    def _run(self, request: Any) -> Any:
        try:
            call, check, handler = self._routes[request[0]]
            arguments = check(request[1])
        except pydantic.ValidationError as error:
            raise call.bad_arguments(error) from None
        except (LookupError, TypeError):
            raise ProtocolError(f"unknown or malformed call {request!r:.60}") from None
        if not call.once or self._once is None:
            return handler(*arguments)
        if len(request) != 4 or type(request[2]) is not int or type(request[3]) is not int:
            raise ProtocolError(f"{call.name} needs a call id")
        return self._once(request[2:], handler, arguments)


async def _later(result: Awaitable[object]) -> bytes:
    try:
        return _success(await result)
    except Exception as error:
        return _failure(error)


def _success(result: object) -> bytes:
    reply = encode_result(result)
    if len(reply) > limits.MESSAGE_BYTES:
        raise ValueError(f"the reply would take {len(reply)} bytes, over {limits.MESSAGE_BYTES}")
    return reply


def _failure(error: Exception) -> bytes:
    if not isinstance(error, EXPECTED):
        log.error("a call failed", exc_info=error)
    return encode_error(error)

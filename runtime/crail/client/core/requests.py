"""Calls to the NameNode that wait while it says "not yet".

With EAGAIN it says that nothing moves, and with EINPROGRESS that the work goes on. Only the first
counts towards a time-out.
"""

import errno
import math
from collections.abc import Awaitable, Callable
from typing import Any, ParamSpec, TypeVar

from crail.client.core.driver import Driver
from crail.client.core.failures import timed_out
from crail.wire.calls import Call
from crail.wire.errors import path_error
from crail.wire.signals import raise_if_from_handler

P = ParamSpec("P")
R = TypeVar("R")

# The errors of a first attempt that `ask_again` deals with.
UNANSWERED = (BlockingIOError, TimeoutError)
# Makes the call that publishes a file, as `ask` does, and returns the file's id.
Publisher = Callable[..., Awaitable[int]]


async def ask(
    driver: Driver, path: str, call: Call[P, R], /, *args: P.args, **kwargs: P.kwargs
) -> R:
    """Makes a call about `path`, which a time-out then names."""
    try:
        return await driver.call(call, *args, **kwargs)
    except UNANSWERED as error:
        return await ask_again(driver, path, call, args, error)


async def ask_again(
    driver: Driver,
    path: str,
    call: Call[..., R],
    args: tuple[Any, ...],
    error: OSError,
    send: Callable[..., Awaitable[R]] | None = None,
) -> R:
    """Goes on with a call whose first attempt raised `error`. `send` replaces `driver.call`."""
    pauses, since = driver.backoff(math.inf), driver.now()
    cause = _reason_to_wait(path, error)
    while driver.now() - since < driver.timeout and await driver.pause(pauses):
        try:
            return await (send or driver.call)(call, *args)
        except UNANSWERED as again:
            cause = _reason_to_wait(path, again)
            if again.errno == errno.EINPROGRESS:
                since = driver.now()
    raise timed_out(path, driver.timeout, cause) from None


def _reason_to_wait(path: str, error: OSError) -> str:
    """Why the NameNode said "not yet". Raises if the call timed out instead."""
    raise_if_from_handler(error)
    if isinstance(error, TimeoutError):
        raise path_error(errno.ETIMEDOUT, error.filename or path, error.strerror) from None
    return error.strerror or ""

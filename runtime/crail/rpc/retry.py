"""Decides whether, and how, a call that got no reply is sent again. It never waits itself."""

import errno

from crail.net.backoff import Backoff, attempt_timeout
from crail.wire.errors import describe
from crail.wire.signals import raise_if_from_handler

# A wrong token, protocol, cluster or transport stays wrong, however often it is tried.
_FINAL = (errno.EACCES, errno.EPROTO, errno.ESTALE, errno.ENOTSUP)


class Unreachable(TimeoutError):
    """The server did not answer in time, so the call's outcome is unknown."""


def no_answer(server: str, seconds: float, last_error: OSError) -> Unreachable:
    cause = f"no answer for {seconds:g} s ({describe(last_error)})"
    return Unreachable(errno.ETIMEDOUT, f"{server}: {cause}")


def is_final(error: OSError) -> bool:
    return error.errno in _FINAL


def raise_if_final(server: str, error: OSError) -> None:
    raise_if_from_handler(error)
    if is_final(error):
        raise OSError(error.errno, f"{server}: {describe(error)}") from None


class CallRetry:
    """The attempts of one call after its first, which began at `since`."""

    def __init__(self, timeout: float, since: float) -> None:
        self._timeout = timeout
        self._backoff = Backoff(timeout, since)

    @property
    def connect_seconds(self) -> float:
        return min(max(self._backoff.left, 0.05), attempt_timeout(self._timeout))

    @property
    def reply_seconds(self) -> float:
        """Half of what is left: the server may be slow, or this connection may be dead too."""
        left = self._backoff.left
        return max(left / 2, min(left, 1.0))

    def pause_after(self, server: str, error: OSError, give_up: bool) -> float:
        """How long to wait before the next attempt. It raises if there is to be none."""
        raise_if_final(server, error)
        if give_up or (pause := self._backoff.next_pause()) is None:
            raise no_answer(server, self._timeout, error) from None
        return pause

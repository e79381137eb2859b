"""A token that can change while its process runs.

Threads and signal handlers share a `TokenFile` with no lock. Its state is replaced whole, and an
update that is lost is made again by the next reading.
"""

import errno
import logging
import os
import stat
import time
from collections.abc import Callable
from typing import NamedTuple

from crail.wire import tokens
from crail.wire.errors import describe
from crail.wire.signals import raise_if_from_handler
from crail.wire.tokens import TokenSettings

log = logging.getLogger(__name__)

# A client's file may change before a server's does. It does not keep the old token for longer,
# because until then it also trusts a server that has only that one.
_CLIENT_GRACE_SECONDS = 600

_files: dict[str, "TokenFile"] = {}


class _State(NamedTuple):
    settings: TokenSettings
    # The tokens that were replaced, the latest first, each with the time of that.
    replaced: tuple[tuple[str, float], ...] = ()


class TokenFile:
    """It is read for each new connection. While it is missing or bad, its last contents hold."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.default_grace = _CLIENT_GRACE_SECONDS
        # Raises ValueError for a token that must not be taken up.
        self.check: Callable[[str], None] = lambda token: None
        self._is_pipe = False
        self._problem = ""
        try:
            self._state = _State(self._read())
        except (OSError, ValueError) as error:
            raise_if_from_handler(error)
            raise PermissionError(errno.EACCES, self._explain(error)) from None

    @classmethod
    def at(cls, path: str) -> "TokenFile":
        """A process has one for each path, so that all its clients know the same tokens."""
        path = os.path.abspath(os.path.expanduser(path))
        return _files.get(path) or _files.setdefault(path, cls(path))

    @property
    def settings(self) -> TokenSettings:
        return self._state.settings

    def tokens(self) -> tuple[str, ...]:
        settings, replaced = self._refresh(now := time.monotonic())
        grace = self.default_grace if settings.grace is None else settings.grace
        lasting = tuple(each for each in replaced if now - each[1] < grace)
        # What has run out is forgotten, so that a longer grace does not bring it back.
        self._state = _State(settings, lasting)
        return settings.token, *settings.accepted, *(token for token, _ in lasting)

    def _refresh(self, now: float) -> _State:
        old, replaced = state = self._state
        try:
            new = old if self._is_pipe else self._read()
        except (OSError, ValueError) as error:
            raise_if_from_handler(error)
            if (problem := self._explain(error)) != self._problem:
                log.warning("%s; going on with what it held before", problem)
            self._problem = problem
            return state
        self._problem = ""
        listed = new.token, *new.accepted
        unlisted = [each for each in ((old.token, now), *replaced) if each[0] not in listed]
        return _State(new, tuple(unlisted[: tokens.MOST_TOKENS - len(listed)]))

    def _read(self) -> TokenSettings:
        with open(self.path, "rb") as file:
            # A pipe, as from a shell's <(...), can be read only once.
            self._is_pipe = stat.S_ISFIFO(os.fstat(file.fileno()).st_mode)
            data = file.read(tokens.MOST_FILE_BYTES + 1)
        if len(data) > tokens.MOST_FILE_BYTES:
            raise ValueError("it is too long to be a token's file")
        if b"\0" in data:
            raise ValueError("it is not plain text; save it as UTF-8")
        settings = tokens.parse_token_file(data.decode(errors="surrogateescape"))
        for token in settings.token, *settings.accepted:
            self.check(token)
        return settings

    def _explain(self, error: Exception) -> str:
        cause = error.strerror if isinstance(error, OSError) else describe(error)
        return f"cannot use CRAIL_TOKEN_FILE, {self.path}: {cause}"

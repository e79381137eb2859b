"""Whom a server admits and what it encrypts, both of which can change while it runs."""

import asyncio
import errno
import logging
import ssl
import threading
from collections.abc import Callable, Iterable
from typing import Protocol

from crail.rpc.tokens import TokenFile
from crail.wire.handshake import ServerHandshake
from crail.wire.tokens import GRACE_SECONDS, Token, check_length, tokens_of

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5


class Connection(Protocol):
    handshake: ServerHandshake

    def abort(self) -> None: ...


class ServerSecurity:
    """The `Policy` of all of one server's handshakes."""

    def __init__(self, token: Token, tls: bool = True) -> None:
        self.token = token
        # As of the last handshake or look. Unlike `tokens`, this reads no file and logs nothing.
        self.known_tokens = tokens_of(token)
        self._tls = tls
        self._identity: tuple[ssl.SSLContext, bytes] | None = None
        self._making_identity = threading.Lock()
        self._watched: list[Callable[[], Iterable[Connection]]] = []
        if isinstance(token, TokenFile):
            token.default_grace = GRACE_SECONDS

    def tokens(self) -> tuple[str, ...]:
        self.known_tokens = tokens = tokens_of(self.token)
        return tokens

    @property
    def tls(self) -> bool:
        return self._tls and (not isinstance(self.token, TokenFile) or self.token.settings.tls)

    @property
    def context(self) -> ssl.SSLContext:
        return self._own_identity()[0]

    @property
    def certificate(self) -> bytes:
        return self._own_identity()[1]

    def may_yet_pass(self, refusal: OSError) -> bool:
        """Whether the NameNode may only have been given a new token before this server."""
        return refusal.errno == errno.EACCES and isinstance(self.token, TokenFile)

    def prepare_for_network(self) -> None:
        """For a server that listens beyond loopback. It raises if a token is too short."""
        for token in self.tokens():
            check_length(token)
        if isinstance(self.token, TokenFile):
            self.token.check = check_length
        if self.tls:
            self._own_identity()

    def watch(self, connections: Callable[[], Iterable[Connection]]) -> None:
        """Has those of `connections` closed that would no longer be admitted as they are."""
        if isinstance(self.token, TokenFile):
            self._watched.append(connections)
            if len(self._watched) == 1:
                self._look(self.tokens(), self.tls, look_again=False)

    def _own_identity(self) -> tuple[ssl.SSLContext, bytes]:
        """Threads that each made one would prove a certificate other than the one they show."""
        with self._making_identity:
            if self._identity is None:
                # A server on loopback may never need this, and so starts sooner.
                from crail.net.certificate import self_signed

                self._identity = self_signed()
            return self._identity

    def _look(self, tokens_before: tuple[str, ...], tls_before: bool, look_again: bool) -> None:
        tokens, tls = self.tokens(), self.tls
        if has_changed := (tokens, tls) != (tokens_before, tls_before):
            log.info("tokens now accepted: %d; TLS is %s", len(tokens), "on" if tls else "off")
        # The second look finds a handshake that another thread was checking during the first.
        if has_changed or look_again:
            for connections in self._watched:
                for connection in connections():
                    if connection.handshake.is_outdated(tokens, tls):
                        connection.abort()
        asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look, tokens, tls, has_changed)

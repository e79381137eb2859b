"""A server's side of one connection, on any transport: the handshake, then calls, in order."""

import asyncio
import logging
from collections.abc import Callable
from typing import Protocol

from crail.rpc.dispatcher import Caller, Dispatcher
from crail.wire import limits
from crail.wire.errors import describe
from crail.wire.framing import Bytes, encode_error
from crail.wire.handshake import ServerHandshake

log = logging.getLogger(__name__)


class ServerLink(Protocol):
    """What a transport gives a session."""

    caller: Caller

    def send(self, message: bytes) -> None: ...

    def resume(self) -> None:
        """The session is no longer `busy`."""

    def close(self) -> None:
        """Ends the connection, after what was sent."""


class _EndedLink:
    caller = Caller("none", "")

    def send(self, message: bytes) -> None:
        pass

    def resume(self) -> None:
        pass

    def close(self) -> None:
        pass


class Session:
    """Its link hands it messages of up to `limit` bytes, and none while it is `busy`."""

    def __init__(
        self,
        link: ServerLink,
        handshake: ServerHandshake,
        dispatcher: Dispatcher,
        on_end: Callable[["Session"], None],
    ) -> None:
        self.busy = False
        self.limit = limits.HANDSHAKE_BYTES
        self.caller = link.caller
        self._link = link
        self._handshake = handshake
        self._dispatcher = dispatcher
        self._on_end = on_end
        self._answering: asyncio.Future[bytes] | None = None
        self._deadline = asyncio.get_running_loop().call_later(limits.HANDSHAKE_SECONDS, self.close)

    def receive(self, message: Bytes) -> None:
        if not self._handshake.admitted:
            self._shake_hands(message)
            return
        reply = self._dispatcher.answer(message, self.caller)
        if isinstance(reply, bytes):
            self._link.send(reply)
        else:
            self.busy = True
            self._answering = asyncio.ensure_future(reply)
            self._answering.add_done_callback(self._answered)

    def refuse(self, error: OSError) -> None:
        """Tells the peer why, and hangs up."""
        log.warning("refused a connection from %s: %s", self.caller, describe(error))
        self._link.send(encode_error(error))
        self.close()

    def close(self) -> None:
        self.busy = True
        self._link.close()

    def ended(self) -> None:
        """The link calls this when the connection is gone. A handler that waits is cancelled."""
        self.busy = True
        self._deadline.cancel()
        if self._answering is not None:
            self._answering.cancel()
            self._answering = None
        self._on_end(self)
        # Break the cycle with the link, because a NameNode turns full garbage collections off.
        self._link = _EndedLink()

    def _shake_hands(self, message: Bytes) -> None:
        try:
            self._link.send(self._handshake.answer(message))
        except OSError as error:
            self.refuse(error)
        if self._handshake.admitted:
            self.limit = limits.MESSAGE_BYTES
            self._deadline.cancel()

    def _answered(self, answering: asyncio.Future[bytes]) -> None:
        if self._answering is None:
            return
        self._answering = None
        if answering.cancelled():
            self.close()
            return
        self.busy = False
        self._link.send(answering.result())
        self._link.resume()

"""A server's side of one connection, on any transport: the handshake, then calls, in order."""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from crail.rpc.admission import ConnectionTable
from crail.rpc.dispatcher import Caller, Dispatcher, Held
from crail.rpc.tagged import LateReplies
from crail.wire import limits
from crail.wire.errors import describe
from crail.wire.framing import TAG_BYTES, TAGGED, Bytes, encode_error
from crail.wire.handshake import ServerHandshake

log = logging.getLogger(__name__)

# A call that waits for its answer, such as a DataNode's heartbeat, counts as use for this long.
_WAITING_SECONDS = 10.0


class ServerLink(Protocol):
    """What a transport gives a session."""

    caller: Caller

    def send(self, message: bytes) -> None: ...

    def start_tls(self) -> None:
        """Encrypts all that follows. It is asked only of a link on TCP."""

    def resume(self) -> None:
        """The session is no longer `busy`."""

    def close(self) -> None:
        """Ends the connection, after what was sent."""

    def abort(self) -> None:
        """Ends the connection at once."""


class _EndedLink:
    caller = Caller("none", "")

    def send(self, message: bytes) -> None:
        pass

    def start_tls(self) -> None:
        pass

    def resume(self) -> None:
        pass

    def close(self) -> None:
        pass

    def abort(self) -> None:
        pass


class Session:
    """Its link hands it messages of up to `limit` bytes, and none while it is `busy`."""

    def __init__(
        self,
        link: ServerLink,
        handshake: ServerHandshake,
        dispatcher: Dispatcher,
        connections: ConnectionTable["Session"],
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        self.busy = False
        self.limit = limits.HANDSHAKE_BYTES
        self.caller = link.caller
        self.idle_since = monotonic()
        self._link = link
        self.handshake = handshake
        self._dispatcher = dispatcher
        self._connections = connections
        self._on_end = on_end
        self._answering: asyncio.Future[bytes] | None = None
        self._held: Held | None = None
        self._late: LateReplies | None = None
        # Whether it is busy only because too many tagged calls wait.
        self._is_full = False
        self._deadline = asyncio.get_running_loop().call_later(limits.HANDSHAKE_SECONDS, self.abort)
        connections.add(self)

    @property
    def is_watched(self) -> bool:
        return self.caller.is_watched

    def receive(self, message: Bytes) -> None:
        self.idle_since = monotonic()
        if not self.handshake.admitted:
            self._shake_hands(message)
            return
        if message and message[0] == TAGGED:
            self._receive_tagged(memoryview(message))
            return
        reply = self._dispatcher.answer(message, self.caller)
        if isinstance(reply, bytes):
            self._link.send(reply)
            return
        self.busy = True
        self.idle_since += _WAITING_SECONDS
        if isinstance(reply, Held):
            self._held = reply
            reply.wait(self._release)
        else:
            self._answering = asyncio.ensure_future(reply)
            self._answering.add_done_callback(self._answered)

    def refuse(self, error: OSError) -> None:
        """Tells the peer why, and hangs up."""
        log.warning("refused a connection from %s: %s", self.caller, describe(error))
        self._link.send(encode_error(error))
        self.close()

    def close(self) -> None:
        self.busy, self._is_full = True, False
        self._link.close()

    def abort(self) -> None:
        self.busy, self._is_full = True, False
        self._link.abort()

    def ended(self) -> None:
        """The link calls this when the connection is gone. A handler that waits is cancelled."""
        self.busy = True
        self._deadline.cancel()
        self._held = None
        if self._answering is not None:
            self._answering.cancel()
            self._answering = None
        if self._late is not None:
            self._late.drop()
            self._late = None
        self._connections.remove(self)
        self._on_end()
        # Break the cycle with the link, because a NameNode turns full garbage collections off.
        self._link = _EndedLink()

    def _shake_hands(self, message: Bytes) -> None:
        try:
            self._link.send(self.handshake.answer(message))
            if self.handshake.has_tls and not self.handshake.admitted:
                self._link.start_tls()
        except OSError as error:
            self.refuse(error)
        if self.handshake.admitted:
            self.limit = limits.MESSAGE_BYTES
            self._deadline.cancel()
            self._connections.admit(self)

    def _receive_tagged(self, message: memoryview) -> None:
        self.caller.lend = None  # A thread that borrowed the socket would send no tag.
        tag = message[:TAG_BYTES].tobytes()
        reply = self._dispatcher.answer(message[TAG_BYTES:], self.caller)
        if isinstance(reply, bytes):
            self._link.send(tag + reply)
            return
        self._late = self._late or LateReplies(self._send_tagged, self.close)
        self._late.add(tag, reply, len(message))
        self.idle_since += _WAITING_SECONDS
        self.busy = self._is_full = self._late.is_full

    def _send_tagged(self, reply: bytes) -> None:
        self._link.send(reply)
        if self._is_full and self._late and not self._late.is_full:
            self.busy = self._is_full = False
            self._link.resume()

    def _answered(self, answering: asyncio.Future[bytes]) -> None:
        if self._answering is None:
            return
        self._answering = None
        if answering.cancelled():
            self.close()
        else:
            self._send_late(answering.result())

    def _release(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            self._send_late(held.release())

    def _send_late(self, reply: bytes) -> None:
        self.busy = False
        self.idle_since = monotonic()
        if reply:  # It is empty if a thread that borrowed the connection has sent it.
            self._link.send(reply)
        self._link.resume()

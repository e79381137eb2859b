"""Sessions over TCP."""

import asyncio
import logging
import socket
import typing
from collections.abc import Callable

from crail.net import sockets
from crail.net.spin import LoopSpin
from crail.net.tls import TlsSession
from crail.rpc.dispatcher import Caller
from crail.rpc.security import ServerSecurity
from crail.rpc.session import ServerLink, Session
from crail.wire.addresses import Address
from crail.wire.errors import ProtocolError, describe
from crail.wire.framing import JOIN_BELOW, LENGTH, Frames
from crail.wire.handshake import Route

log = logging.getLogger(__name__)

_GATHERED_BYTES = 128 << 10


class TcpLink(asyncio.Protocol):
    """Stops reading while its peer does not, so a client that stalls costs bounded memory."""

    def __init__(
        self,
        open_session: Callable[[ServerLink, Route], Session],
        security: ServerSecurity,
        spin: LoopSpin,
    ) -> None:
        self._security = security
        self._tls: TlsSession | None = None
        self._open_session = open_session
        self._spin = spin
        self._frames = Frames()
        self._peer_is_slow = False
        # While further requests wait, short replies gather here, and then go in one write.
        self._is_gathering = False
        self._gathered = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = typing.cast(asyncio.Transport, transport)
        sockets.tune(connection := transport.get_extra_info("socket"))
        # The kernel no longer knows the peer of a connection that was reset at once.
        host, port, *_ = transport.get_extra_info("peername") or ("unknown", 0)
        self.caller = Caller("tcp", str(Address(host, port)), connection, lend=self._lend)
        self._session = self._open_session(self, sockets.route_of(connection))

    def connection_lost(self, exc: Exception | None) -> None:
        self.caller.tcp = self.caller.lend = None
        self._session.ended()

    def data_received(self, data: bytes) -> None:
        if self._tls is not None and not (data := self._decrypt(self._tls, data)):
            return
        session, size = self._session, len(data) - LENGTH.size
        is_one_message = 0 < size <= session.limit and LENGTH.unpack_from(data)[0] == size
        if is_one_message and not (self._frames.pending or session.busy or self._peer_is_slow):
            session.receive(memoryview(data)[LENGTH.size :])
            if session.busy:
                self._spin.stop()  # A thread may be working on the call, and needs the GIL.
            else:
                self._spin()
        else:
            self._frames.feed(data)
            self.resume()

    def pause_writing(self) -> None:
        self._peer_is_slow = True

    def resume_writing(self) -> None:
        self._peer_is_slow = False
        self.resume()

    def send(self, message: bytes) -> None:
        if self._transport.is_closing():
            return
        length, tls = LENGTH.pack(len(message)), self._tls
        if tls is not None and not tls.is_established:
            return
        if len(message) >= JOIN_BELOW:
            self._flush()
            parts = length, message
            self._transport.writelines(list(tls.encrypt_in_batches(parts)) if tls else parts)
        elif self._is_gathering:
            self._gathered += length + message
            if len(self._gathered) >= _GATHERED_BYTES:
                self._flush()
        else:
            self._transport.write(tls.encrypt(length + message) if tls else length + message)

    def start_tls(self) -> None:
        if self._frames.pending:
            # These bytes came in the clear, and would be taken for encrypted ones.
            raise ProtocolError("it did not wait for TLS to begin")
        self._tls = TlsSession(self._security.context)
        # A thread that borrowed the socket would write past the encryption.
        self.caller.lend = None

    def resume(self) -> None:
        # The handshake's replies go at once, since TLS may begin after any of them.
        self._is_gathering = self._session.handshake.admitted
        wants_more = self._answer_waiting()
        self._is_gathering = False
        self._flush()
        if wants_more:
            self._transport.resume_reading()
            self._spin()
        elif self._frames.pending:
            # While no further request waits, keep reading: that is how a closed connection shows.
            self._transport.pause_reading()

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def abort(self) -> None:
        self.caller.tcp = None
        self._transport.abort()

    def _answer_waiting(self) -> bool:
        """True if it has answered every whole request, and is ready for more."""
        session, frames = self._session, self._frames
        while not (session.busy or self._peer_is_slow):
            frames.limit = session.limit
            try:
                message = frames.next()
            except ProtocolError as error:
                session.refuse(error)
                break
            if message is None:
                return True
            session.receive(message)
        return False

    def _flush(self) -> None:
        if self._gathered and not self._transport.is_closing():
            gathered, self._gathered = self._gathered, bytearray()
            self._transport.write(self._tls.encrypt(gathered) if self._tls else gathered)

    def _decrypt(self, tls: TlsSession, received: bytes) -> bytes:
        try:
            if tls.is_established:
                return tls.decrypt(received)
            tls.feed(received)
            self._transport.write(tls.negotiate())
            return tls.decrypt(b"") if tls.is_established else b""
        except OSError as error:
            log.warning("dropped a connection from %s: %s", self.caller, describe(error))
            self._session.abort()
            return b""

    def _lend(self) -> socket.socket | None:
        """Only while nothing is buffered either way, so that the stream stays in order."""
        if (
            self.caller.tcp is None
            or self._frames.pending
            or self._gathered
            or self._transport.get_write_buffer_size()
        ):
            return None
        try:
            copy = self.caller.tcp.dup()
        except OSError:
            return None
        self._transport.pause_reading()
        return copy

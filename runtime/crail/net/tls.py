"""TLS 1.3 on a connection that is already open.

No authority vouches for a server's certificate. The token does: the handshake's proofs cover the
certificate that each side saw (crail.wire.handshake).

OpenSSL works on buffers here, and never on the socket. So time-outs, polling and forks are handled
as on a plain connection, and one system call moves many records.
"""

import errno
import functools
import ssl
from collections.abc import Iterator, Sequence
from typing import Protocol

from crail.net import forks, sockets
from crail.net.stream import OnSilence
from crail.wire.framing import Bytes

RECORD_BYTES = 16 << 10
_NOTHING = memoryview(b"")
# How much is encrypted or decrypted at a time. OpenSSL's buffers never shrink, so a connection
# keeps about this much for each direction, also while it is idle.
_BATCH_BYTES = 64 << 10
# How much is taken from the socket at a time: while calls are small, and during a long transfer.
_SMALL_RECEIVE_BYTES, _LARGE_RECEIVE_BYTES = 2 * RECORD_BYTES, 256 << 10


def new_context(is_server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    if is_server:
        # Nothing is resumed, and to a client a ticket would look like the end of an idle stream.
        context.num_tickets = 0
    else:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


@functools.cache
def _client_context() -> ssl.SSLContext:
    return new_context(is_server=False)


class TlsSession:
    """One end's state, which does no I/O. With a context it is a server's, and else a client's."""

    def __init__(self, server: ssl.SSLContext | None = None) -> None:
        self.is_established = False
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        # Until it is established, OpenSSL takes global locks that a forked child would inherit.
        with forks.postponed():
            context = server or _client_context()
            self._tls = context.wrap_bio(self._incoming, self._outgoing, server is not None)

    @property
    def peer_certificate(self) -> bytes:
        with forks.postponed():
            certificate = self._tls.getpeercert(binary_form=True)
        if not certificate:
            raise ConnectionResetError(errno.ECONNRESET, "the server showed no certificate")
        return certificate

    @property
    def has_input(self) -> bool:
        """Whether something that was fed has yet to be returned."""
        return bool(self._incoming.pending or self._tls.pending())

    def feed(self, received: Bytes) -> None:
        self._incoming.write(received)

    def negotiate(self) -> bytes:
        """Takes TLS's own handshake as far as it can, and returns what to send."""
        with forks.postponed():
            try:
                self._tls.do_handshake()
                self.is_established = True
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError as error:
                raise _broken(error) from None
        return self._outgoing.read()

    def encrypt(self, *parts: Bytes) -> bytes:
        try:
            for part in parts:
                self._tls.write(part)
        except ssl.SSLError as error:
            raise _broken(error) from None
        return self._outgoing.read()

    def encrypt_in_batches(self, parts: Sequence[Bytes]) -> Iterator[bytes]:
        batch: list[Bytes] = []
        held = 0
        for part in parts:
            for start in range(0, len(part), _BATCH_BYTES):
                piece = memoryview(part)[start : start + _BATCH_BYTES]
                # A short header goes along with the batch that follows it.
                if held + len(piece) > _BATCH_BYTES + RECORD_BYTES:
                    yield self.encrypt(*batch)
                    batch, held = [], 0
                batch.append(piece)
                held += len(piece)
        yield self.encrypt(*batch)

    def decrypt(self, received: bytes) -> bytes:
        """Feeds it `received`, and returns the contents of all the records that are then whole."""
        if len(received) > _BATCH_BYTES:
            starts = range(0, len(received), _BATCH_BYTES)
            return b"".join(self.decrypt(received[at : at + _BATCH_BYTES]) for at in starts)
        self._incoming.write(received)
        records = []
        try:
            while self._incoming.pending:
                if not (record := self._tls.read(RECORD_BYTES)):
                    raise sockets.hung_up()
                records.append(record)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            raise _broken(error) from None
        return b"".join(records)

    def decrypt_into(self, into: memoryview) -> int:
        """Fills as much of `into` as the whole records that were fed allow, which may be none."""
        tls, incoming, size, filled = self._tls, self._incoming, len(into), 0
        try:
            while filled < size and (incoming.pending or tls.pending()):
                # Given a buffer, it returns a count. The type stubs do not know that.
                count: int = tls.read(size - filled, into[filled:])  # type: ignore[assignment]
                if not count:
                    raise sockets.hung_up()
                filled += count
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            raise _broken(error) from None
        return filled


class Carrier(Protocol):
    """What carries a `TlsStream`'s records."""

    def write(self, data: bytes) -> None: ...

    def read_some(self, into: memoryview) -> int: ...


class TlsStream:
    """Blocking reads and writes. Making one runs TLS's handshake."""

    def __init__(self, carrier: Carrier, server: ssl.SSLContext | None = None) -> None:
        self.session = session = TlsSession(server)
        self._carrier = carrier
        self._buffer = memoryview(bytearray(_SMALL_RECEIVE_BYTES))
        # What has been received, and not yet been fed to the session.
        self._unfed = _NOTHING
        while True:
            if answer := session.negotiate():
                carrier.write(answer)
            if session.is_established:
                return
            self._receive()

    @property
    def has_input(self) -> bool:
        """Whether something that was received has yet to be read."""
        return bool(self._unfed) or self.session.has_input

    def write(self, data: bytes) -> None:
        self._carrier.write(self.session.encrypt(data))

    def write_parts(self, parts: Sequence[Bytes], size: int) -> None:
        if size <= RECORD_BYTES:
            self.write(b"".join(parts))
            return
        for batch in self.session.encrypt_in_batches(parts):
            self._carrier.write(batch)

    def read_some(self, into: memoryview) -> int:
        while not (count := self.session.decrypt_into(into)):
            self._receive()
        return count

    def read_parts(self, parts: Sequence[memoryview], size: int) -> None:
        # A small read may be the start of a long wait, for which the large buffer is not kept.
        if size <= RECORD_BYTES and len(self._buffer) > _SMALL_RECEIVE_BYTES and not self.has_input:
            self._buffer = memoryview(bytearray(_SMALL_RECEIVE_BYTES))
        for part in parts:
            while part:
                part = part[self.read_some(part) :]

    def _receive(self) -> None:
        if not (received := self._unfed):
            received = self._buffer[: self._carrier.read_some(self._buffer)]
            if len(received) == len(self._buffer) < _LARGE_RECEIVE_BYTES:
                self._buffer = memoryview(bytearray(_LARGE_RECEIVE_BYTES))
        # Even an empty slice would keep its buffer alive.
        self._unfed = received[_BATCH_BYTES:] or _NOTHING
        self.session.feed(received[:_BATCH_BYTES])


class TlsConnection(TlsStream):
    """A client's encrypted `Stream`."""

    def __init__(self, connection: sockets.Connection) -> None:
        self.connection = connection
        super().__init__(connection)

    @property
    def seconds(self) -> float:
        return self.connection.seconds

    @seconds.setter
    def seconds(self, seconds: float) -> None:
        self.connection.seconds = seconds

    @property
    def on_silence(self) -> OnSilence | None:
        return self.connection.on_silence

    @on_silence.setter
    def on_silence(self, callback: OnSilence | None) -> None:
        self.connection.on_silence = callback

    def has_ended(self) -> bool:
        return self.connection.has_ended()

    def close(self) -> None:
        # Every message has a length, so the peer needs no closing record to notice a cut.
        self.connection.close()


def _broken(error: ssl.SSLError) -> ConnectionResetError:
    """OpenSSL's numbers are no errno values, and a new connection may well work."""
    reason = (error.reason or "closed").lower().replace("_", " ")
    return ConnectionResetError(errno.ECONNRESET, f"the encrypted connection broke ({reason})")

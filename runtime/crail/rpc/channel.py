"""A client's view of a connection that carries whole messages, in order."""

from typing import Protocol

from crail.net import sockets
from crail.net.stream import OnSilence, Stream
from crail.net.tls import TlsConnection
from crail.wire import limits
from crail.wire.errors import ProtocolError
from crail.wire.framing import JOIN_BELOW, LENGTH, Bytes, too_long
from crail.wire.handshake import Greeting, Route, introduce
from crail.wire.tokens import Token, tokens_of

_BUFFER_BYTES = 64 << 10


class Channel(Protocol):
    """One thread uses it at a time. After any error it is good only for `close`."""

    def send(self, message: bytes) -> None: ...

    def receive(self) -> Bytes:
        """The next message, which is valid until the next `receive`."""

    def set_timeout(self, seconds: float) -> None: ...

    def on_silence(self, callback: OnSilence) -> None: ...

    def close(self) -> None:
        """In a forked child, this leaves the parent's connection alone."""


class SocketChannel:
    """A channel on a stream, where each message follows its length."""

    def __init__(self, connection: sockets.Connection) -> None:
        self.connection = connection
        # The handshake may put TLS between the two.
        self.stream: Stream = connection
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        # The part of the buffer that has been received and not yet returned.
        self._start = self._end = 0

    def send(self, message: bytes) -> None:
        size = len(message)
        if size < JOIN_BELOW:
            self.stream.write(LENGTH.pack(size) + message)
        else:
            self.stream.write_parts((LENGTH.pack(size), message), LENGTH.size + size)

    def receive(self) -> Bytes:
        buffer, start, end = self._buffer, self._start, self._end
        if end - start < LENGTH.size:
            start, end = 0, self._refill()
        (size,) = LENGTH.unpack_from(buffer, start)
        start += LENGTH.size
        if start + size <= end:
            self._start, self._end = start + size, end
            return buffer[start : start + size]
        if size > limits.MESSAGE_BYTES:
            raise too_long(size, limits.MESSAGE_BYTES)
        message = memoryview(bytearray(size))
        message[: end - start] = buffer[start:end]
        self._start = self._end = 0
        rest = message[end - start :]
        self.stream.read_parts((rest,), len(rest))
        return message

    def set_timeout(self, seconds: float) -> None:
        self.stream.seconds = seconds

    def on_silence(self, callback: OnSilence) -> None:
        self.stream.on_silence = callback

    def close(self) -> None:
        self.stream.close()

    def start_tls(self) -> bytes:
        """Returns the server's certificate."""
        if self._start != self._end:
            # These bytes came in the clear, and would be taken for encrypted ones.
            raise ProtocolError("it sent more than its challenge")
        self.stream = encrypted = TlsConnection(self.connection)
        return encrypted.session.peer_certificate

    def _refill(self) -> int:
        """Reads until the buffer begins with a whole length, and returns how much it holds."""
        buffer, held = self._buffer, self._end - self._start
        if held:
            buffer[:held] = bytes(buffer[self._start : self._end])
        while held < LENGTH.size:
            held += self.stream.read_some(buffer[held:] if held else buffer)
        return held


def shake_hands(channel: Channel, token: Token) -> Greeting:
    """Proves the token on a new channel, and encrypts it if need be. A failure closes it."""

    def exchange(message: bytes) -> Bytes:
        channel.send(message)
        return channel.receive()

    try:
        if not isinstance(channel, SocketChannel):
            return introduce(tokens_of(token), exchange, _refuse_tls, wants_tls=False)
        is_remote = sockets.route_of(channel.connection) is Route.NETWORK
        return introduce(tokens_of(token), exchange, channel.start_tls, wants_tls=is_remote)
    except ProtocolError as error:
        channel.close()
        raise ProtocolError(f"it does not answer as a Crail server ({error.strerror})") from None
    except BaseException:
        channel.close()
        raise


def _refuse_tls() -> bytes:
    raise ProtocolError("it asks for TLS over RDMA")

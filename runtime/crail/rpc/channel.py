"""A client's view of a connection that carries whole messages, in order."""

import select
from typing import Protocol

from crail.net import sockets
from crail.wire import limits
from crail.wire.errors import ProtocolError
from crail.wire.framing import JOIN_BELOW, LENGTH, Bytes, too_long
from crail.wire.handshake import Greeting, introduce

_FIRST_READ = 64 << 10


class Channel(Protocol):
    """One thread uses it at a time. After any error it is good only for `close`."""

    def send(self, message: bytes) -> None: ...

    def receive(self) -> Bytes:
        """The next message, which is valid until the next `receive`."""

    def set_timeout(self, seconds: float) -> None: ...

    def close(self) -> None:
        """In a forked child, this leaves the parent's connection alone."""


class SocketChannel:
    """A channel on a TCP or unix socket."""

    def __init__(self, connection: sockets.Connection) -> None:
        self.socket = connection
        self._buffer = memoryview(bytearray(_FIRST_READ))
        self._start = self._end = 0

    def send(self, message: bytes) -> None:
        size = len(message)
        if size < JOIN_BELOW:
            sockets.send(self.socket, LENGTH.pack(size) + message)
        else:
            sockets.send_all(self.socket, (LENGTH.pack(size), message), LENGTH.size + size)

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
        sockets.receive_all(self.socket, (rest,), len(rest), self.socket.spin)
        return message

    def set_timeout(self, seconds: float) -> None:
        self.socket.seconds = seconds

    def close(self) -> None:
        self.socket.close()

    def _refill(self) -> int:
        """Reads until the buffer begins with a whole length, and returns how much it holds."""
        buffer, held = self._buffer, self._end - self._start
        if held:
            buffer[:held] = bytes(buffer[self._start : self._end])
        self.socket.spin()
        while held < LENGTH.size:
            try:
                received = self.socket.recv_into(buffer[held:] if held else buffer)
            except BlockingIOError:
                sockets.wait(self.socket, select.POLLIN)
                continue
            if not received:
                raise sockets.hung_up()
            held += received
        return held


def shake_hands(channel: Channel, token: str) -> Greeting:
    """Proves the token on a new channel, which is closed if that fails."""

    def exchange(message: bytes) -> Bytes:
        channel.send(message)
        return channel.receive()

    try:
        return introduce(token, exchange)
    except ProtocolError as error:
        channel.close()
        raise ProtocolError(f"it does not answer as a Crail server ({error.strerror})") from None
    except BaseException:
        channel.close()
        raise

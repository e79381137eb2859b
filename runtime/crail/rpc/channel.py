"""A client's view of a connection that carries whole messages, in order."""

from typing import Protocol

from crail.net.stream import OnSilence, Stream
from crail.wire import limits
from crail.wire.errors import ProtocolError
from crail.wire.framing import JOIN_BELOW, LENGTH, Bytes, too_long
from crail.wire.handshake import Greeting, introduce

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

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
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

    def _refill(self) -> int:
        """Reads until the buffer begins with a whole length, and returns how much it holds."""
        buffer, held = self._buffer, self._end - self._start
        if held:
            buffer[:held] = bytes(buffer[self._start : self._end])
        while held < LENGTH.size:
            held += self.stream.read_some(buffer[held:] if held else buffer)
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

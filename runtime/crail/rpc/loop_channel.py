"""A connection that carries tagged messages, driven by an event loop's callbacks.

It uses the socket itself and no asyncio transport. So a connection that a thread has made, TLS and
all, can be taken over, and an idle one is unknown to the loop and closes when it is dropped.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from time import monotonic

from crail.net.awaited import AwaitedStream
from crail.rpc.channel import SocketChannel
from crail.wire import limits
from crail.wire.errors import ProtocolError
from crail.wire.framing import LENGTH, TAG_BYTES, TAGGED, TAGGED_START, Bytes, too_long

# It is also the most that one turn of the loop takes in, unless a single reply is longer.
_BUFFER_BYTES = 1 << 20


class LoopChannel:
    """After an OSError it is good only for `close`."""

    def __init__(self, channel: SocketChannel, loop: asyncio.AbstractEventLoop) -> None:
        self.on_silence = channel.stream.on_silence
        # When the server last sent something.
        self.heard_at = monotonic()
        self.is_sending = False
        self._stream = AwaitedStream(channel.stream)
        self._descriptor = self._stream.socket.fileno()
        self._loop = loop
        self._is_reading = self._awaits_room = self._was_filled = False
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        # The part of the buffer that has been received and not yet returned.
        self._start = self._end = 0
        self._unsent: Sequence[Bytes] = ()
        self._to_encrypt: Iterator[Sequence[Bytes]] = iter(())

    @property
    def has_input(self) -> bool:
        """Whether `receive` has more to do, although the socket may not show that."""
        return self._stream.has_input and self._was_filled

    def call_when_readable(self, callback: Callable[[], None]) -> None:
        if not self._is_reading:
            self._is_reading = True
            self._loop.add_reader(self._descriptor, callback)

    def stop_reading(self) -> None:
        if self._is_reading:
            self._is_reading = False
            self._loop.remove_reader(self._descriptor)

    def send(self, parts: Sequence[Bytes]) -> None:
        """Takes whole messages, for `flush`. It must not be `is_sending` others."""
        self._to_encrypt, self.is_sending = iter(self._stream.encrypted(parts)), True

    def flush(self, when_writable: Callable[[], None]) -> None:
        """Sends what the socket takes now. If that is not all, it calls back when there is room."""
        while unsent := self._unsent or next(self._to_encrypt, ()):
            self._unsent = self._stream.send_now(unsent)
            if self._unsent:
                self._awaits_room = True
                self._loop.add_writer(self._descriptor, when_writable)
                return
        self.is_sending = False
        self._stop_writing()

    def receive(self) -> Iterator[tuple[int, memoryview]]:
        """The whole replies that have arrived, with their tags. Each is valid until the next."""
        self._fill()
        buffer, end = self._buffer, self._end
        while end - (start := self._start) >= TAGGED_START.size:
            size, mark, tag = TAGGED_START.unpack_from(buffer, start)
            if mark != TAGGED or size < TAG_BYTES:
                raise ProtocolError("a reply has no tag")
            if size > limits.MESSAGE_BYTES + TAG_BYTES:
                raise too_long(size, limits.MESSAGE_BYTES)
            if (stop := start + LENGTH.size + size) > end:
                self._make_room(LENGTH.size + size)
                return
            self._start = stop
            yield tag, buffer[start + TAGGED_START.size : stop]
        self._make_room(TAGGED_START.size)

    def close(self) -> None:
        self.stop_reading()
        self._stop_writing()
        self._stream.socket.close()

    def _stop_writing(self) -> None:
        if self._awaits_room:
            self._awaits_room = False
            self._loop.remove_writer(self._descriptor)

    def _fill(self) -> None:
        buffer, stream = self._buffer, self._stream
        while self._end < len(buffer) and (count := stream.read_now(buffer[self._end :])):
            self._end += count
            self.heard_at = monotonic()
            if not stream.is_encrypted:
                break  # That was all that the socket had.
        self._was_filled = self._end == len(buffer)

    def _make_room(self, size: int) -> None:
        """For a message of this size, whose start is all that is left in the buffer."""
        old, start, held = self._buffer, self._start, self._end - self._start
        if held and start + size <= len(old):
            return
        if len(old) != (wanted := max(size, _BUFFER_BYTES)):
            self._buffer = memoryview(bytearray(wanted))
        self._buffer[:held] = old[start : self._end]
        self._start, self._end = 0, held

"""The RPC client for an event loop. All its calls share one connection, and wait independently.

Requests queue until the end of the loop's turn, and leave in one write. Each has a tag, by which
its reply is known. After a broken or silent connection, those that have no reply are sent again,
in their order and with the ids that make an update take effect once.

The blocking client makes each connection, in a thread. So tokens, TLS and the search for a leader
are the same for both.
"""

import asyncio
import copy
import functools
import math
import secrets
from collections import deque
from time import monotonic
from typing import Any

from crail.net import sockets
from crail.net.awaited import in_thread
from crail.net.backoff import Backoff, attempt_timeout
from crail.rpc.channel import SocketChannel
from crail.rpc.client import RpcClient, result_of
from crail.rpc.loop_channel import LoopChannel
from crail.rpc.retry import no_answer, raise_if_final
from crail.wire import limits
from crail.wire.calls import Call, CallId
from crail.wire.errors import EXPECTED, ProtocolError
from crail.wire.framing import TAG_BYTES, TAGGED, TAGGED_START, encode

# One write takes requests until it has this many, or this many bytes.
_REQUESTS_AT_ONCE, _BYTES_AT_ONCE = 256, 256 << 10
_TAGS = 1 << 32


class Request:
    """A message that awaits its reply. A subclass knows who wants the outcome."""

    __slots__ = ("arguments", "began", "call", "id", "message")

    def __init__(self, call: Call[..., Any], arguments: tuple[Any, ...]) -> None:
        self.call, self.arguments = call, arguments
        self.began = monotonic()
        self.id: CallId | None = None
        self.message = b""

    @property
    def is_wanted(self) -> bool:
        raise NotImplementedError

    def to_send(self) -> "Request | None":
        """What to send in its place, now that its turn has come."""
        return self if self.is_wanted else None

    def succeed(self, result: Any) -> None:
        raise NotImplementedError

    def refuse(self, error: Exception) -> None:
        """The call has failed, and has had no effect."""
        self.fail(error)

    def fail(self, error: Exception) -> None:
        raise NotImplementedError


class Single(Request):
    """A call, and the future of its outcome. Cancelling that before it is sent withdraws it."""

    __slots__ = ("_future",)

    def __init__(
        self, call: Call[..., Any], arguments: tuple[Any, ...], future: asyncio.Future[Any]
    ) -> None:
        super().__init__(call, arguments)
        self._future = future

    @property
    def is_wanted(self) -> bool:
        return not self._future.done()

    def succeed(self, result: Any) -> None:
        if self.is_wanted:
            self._future.set_result(result)

    def fail(self, error: Exception) -> None:
        if self.is_wanted:
            self._future.set_exception(copy.copy(error))


class MultiplexedClient:
    """Calls the server of a blocking client, from one event loop."""

    def __init__(self, blocking: RpcClient, loop: asyncio.AbstractEventLoop) -> None:
        self._blocking = blocking
        self._loop = loop
        self._channel: LoopChannel | None = None
        self._queue: deque[Request] = deque()
        # By tag, the oldest first.
        self._unanswered: dict[int, Request] = {}
        self._last_tag = 0
        # Senders that have no update under way, each with the number of its last.
        self._idle_senders: list[CallId] = []
        self._is_flush_due = self._is_watching = self._is_dialling = self._is_closed = False
        self._search: asyncio.Future[None] | None = None
        # What the attempts since the last reply have come to.
        self._backoff: Backoff | None = None
        self._last_error: OSError = sockets.timed_out()
        self._answered_at = 0.0
        self._silence_allowed = attempt_timeout(blocking.timeout)

    def submit(self, request: Request) -> None:
        if self._is_closed:
            raise ValueError("the client is closed")
        self._queue.append(request)
        self._flush_soon()
        if not self._is_watching:
            self._watch_later()

    def flush(self) -> None:
        """Sends what is queued, as far as the connection takes it now."""
        if (channel := self._channel) is None:
            self._dial()
            return
        try:
            if not channel.is_sending and (parts := self._next_requests(channel)):
                channel.send(parts)
                channel.call_when_readable(self._receive)
            channel.flush(self.flush)
        except OSError as error:
            self._lose_connection(error)
            return
        if self._queue and not channel.is_sending and len(self._unanswered) < limits.TAGGED_CALLS:
            self._flush_soon()

    def close(self) -> None:
        self._is_closed = True
        self._hang_up()
        self._fail_all(ValueError("the client is closed"))

    # Requests and replies

    def _flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            self._loop.call_soon(self._flush_at_end_of_turn)

    def _flush_at_end_of_turn(self) -> None:
        self._is_flush_due = False
        self.flush()

    def _next_requests(self, channel: LoopChannel) -> list[bytes]:
        queue, unanswered, parts, size = self._queue, self._unanswered, list[bytes](), 0
        if not unanswered:
            channel.heard_at = monotonic()  # The silence until now was ours.
        most = min(len(unanswered) + _REQUESTS_AT_ONCE, limits.TAGGED_CALLS)
        while queue and len(unanswered) < most and size < _BYTES_AT_ONCE:
            if request := self._encoded(queue.popleft()):
                self._last_tag = tag = (self._last_tag + 1) % _TAGS
                unanswered[tag] = request
                length = len(request.message) + TAG_BYTES
                parts += TAGGED_START.pack(length, TAGGED, tag), request.message
                size += length
        return parts

    def _encoded(self, queued: Request) -> Request | None:
        if queued.message:  # It is being sent again.
            if queued.is_wanted:
                return queued
            self._retire(queued)
            return None
        if (request := queued.to_send()) is None:
            return None
        if request.call.once:
            idle = self._idle_senders
            sender, number = idle.pop() if idle else (secrets.randbits(63), 0)
            request.id = sender, number + 1
        try:
            request.message = encode((request.call.name, request.arguments, *(request.id or ())))
            if (size := len(request.message) + TAG_BYTES) > limits.MESSAGE_BYTES:
                raise ValueError(f"a request of {size} bytes is over {limits.MESSAGE_BYTES}")
        except (TypeError, ValueError, OverflowError) as error:
            self._retire(request)
            request.refuse(error)
            return None
        # Its wait in the queue does not count, for as long as others were answered meanwhile.
        request.began = max(request.began, self._answered_at)
        return request

    def _retire(self, request: Request) -> None:
        """If it still reaches the server, the sender's next update has it refused."""
        if request.id:
            self._idle_senders.append(request.id)

    def _receive(self) -> None:
        if (channel := self._channel) is None:
            return
        try:
            for tag, reply in channel.receive():
                if (request := self._unanswered.pop(tag, None)) is not None:
                    self._settle(request, reply)
                self._answered_at, self._backoff = channel.heard_at, None
        except OSError as error:
            self._lose_connection(error)
            return
        if channel.has_input:
            self._loop.call_soon(self._receive)
        if self._queue:
            self._flush_soon()

    def _settle(self, request: Request, reply: memoryview) -> None:
        self._retire(request)
        try:
            result = result_of(request.call, reply)
        except ProtocolError as error:
            request.fail(error)
        except EXPECTED as error:
            request.refuse(error)
        else:
            request.succeed(result)

    def _fail_all(self, error: Exception) -> None:
        while self._queue:
            self._retire(request := self._queue.popleft())
            request.fail(error)

    # The connection

    def _dial(self) -> None:
        while self._queue and not self._queue[0].is_wanted:
            self._retire(self._queue.popleft())
        if self._queue and not self._is_dialling:
            self._is_dialling = True
            in_thread(self._blocking.new_tcp_channel).add_done_callback(self._dialled)

    def _dialled(self, dialling: "asyncio.Future[SocketChannel]") -> None:
        self._is_dialling = False
        error = dialling.exception()
        if error is None and not self._is_closed:
            self._channel = LoopChannel(dialling.result(), self._loop)
            self._expire()
            self.flush()
        elif isinstance(error, OSError) and self._blocking.cluster:
            self._try_again(error)
        elif isinstance(error, Exception):
            self._fail_all(error)  # A first contact has had its attempts.

    def _hang_up(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()
        self._queue.extendleft(reversed(self._unanswered.values()))
        self._unanswered.clear()

    def _lose_connection(self, error: OSError) -> None:
        self._hang_up()
        self._try_again(error)

    def _try_again(self, error: OSError) -> None:
        try:
            raise_if_final(self._blocking.name, error)
        except OSError as final:
            self._fail_all(final)
            return
        if self._backoff is None:
            self._backoff = Backoff(math.inf)
            self._silence_allowed = attempt_timeout(self._blocking.timeout)
        if isinstance(error, TimeoutError):
            # The server may only be slow.
            self._silence_allowed = min(2 * self._silence_allowed, self._blocking.timeout / 2)
        self._last_error, self._is_dialling = error.with_traceback(None), True
        self._loop.call_later(self._backoff.next_pause() or 0, self._end_pause)

    def _end_pause(self) -> None:
        self._is_dialling = False
        self._dial()

    # Time-outs. One timer serves all the calls, since one for each would cost more than a call.

    def _watch_later(self, may_put_off: bool = True) -> None:
        self._is_watching = True
        self._loop.call_later(sockets.NEXT_SILENCE, self._watch, monotonic(), may_put_off)

    def _watch(self, since: float, may_put_off: bool) -> None:
        # If the program has blocked the loop, replies may be there that have yet to be read.
        is_put_off = may_put_off and monotonic() - since > 2 * sockets.NEXT_SILENCE
        self._receive()
        if not is_put_off:
            if self._channel is not None and self._unanswered:
                self._mind_silence(self._channel)
            if self._blocking.cluster:
                self._expire()
        if self._queue or self._unanswered:
            self._watch_later(may_put_off=not is_put_off)
            return
        self._is_watching = False
        if self._channel is not None:
            self._channel.stop_reading()

    def _mind_silence(self, channel: LoopChannel) -> None:
        silence, allowed = monotonic() - channel.heard_at, attempt_timeout(self._blocking.timeout)
        left = (max(allowed, self._silence_allowed) if self._backoff else allowed) - silence
        if left <= 0:
            self._lose_connection(sockets.timed_out())
        elif silence >= sockets.FIRST_SILENCE and channel.on_silence and self._search is None:
            self._search = in_thread(channel.on_silence, left)
            self._search.add_done_callback(functools.partial(self._searched, channel))

    def _searched(self, channel: LoopChannel, search: "asyncio.Future[None]") -> None:
        self._search = None
        if isinstance(error := search.exception(), OSError) and channel is self._channel:
            self._lose_connection(error)

    def _expire(self) -> None:
        timeout, queue = self._blocking.timeout, self._queue
        before, late = monotonic() - timeout, list[Request]()
        for tag in [tag for tag, request in self._unanswered.items() if request.began < before]:
            late.append(self._unanswered.pop(tag))
        is_stalled = self._answered_at < before
        while queue and queue[0].began < before and (is_stalled or queue[0].message):
            late.append(queue.popleft())
        cause = self._last_error if self._backoff else sockets.timed_out()
        for request in late:
            self._retire(request)
            request.fail(no_answer(self._blocking.name, timeout, cause))
        if late and queue:
            self._flush_soon()

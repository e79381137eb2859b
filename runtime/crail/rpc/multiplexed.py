"""The RPC client for an event loop. All its calls share one connection, and wait independently.

Requests queue until the end of the loop's turn, and leave in one write. Each has a tag, by which
its reply is known. After a broken or silent connection, those that have no reply are sent again,
in their order and with the ids that make an update take effect once.

The blocking client makes each connection, in a thread. So tokens, TLS and the search for a leader
are the same for both.
"""

import asyncio
import functools
import math
import os
from time import monotonic

from crail.net import sockets
from crail.net.awaited import in_thread
from crail.net.backoff import Backoff, attempt_timeout
from crail.rpc.backlog import Backlog, Request
from crail.rpc.channel import SocketChannel
from crail.rpc.client import RpcClient, result_of
from crail.rpc.loop_channel import LoopChannel
from crail.rpc.retry import no_answer, raise_if_final
from crail.wire.errors import EXPECTED, ProtocolError


class MultiplexedClient:
    """Calls the server of a blocking client, from one event loop."""

    def __init__(self, blocking: RpcClient, loop: asyncio.AbstractEventLoop) -> None:
        self._blocking = blocking
        self._loop = loop
        self._pid = os.getpid()
        self._channel: LoopChannel | None = None
        self._backlog = Backlog()
        self._is_flush_due = self._is_watching = self._is_dialling = self._is_closed = False
        self._search: asyncio.Future[None] | None = None
        # What the attempts since the last reply have come to.
        self._backoff: Backoff | None = None
        self._last_error: OSError = sockets.timed_out()
        self._silence_allowed = attempt_timeout(blocking.timeout)

    def submit(self, request: Request) -> None:
        if self._is_closed:
            raise ValueError("the client is closed")
        self._backlog.queue.append(request)
        self._flush_soon()
        if not self._is_watching:
            self._watch_later()

    def flush(self) -> None:
        """Sends what is queued, as far as the connection takes it now."""
        if (channel := self._channel) is None:
            self._dial()
            return
        if not self._backlog.unanswered:
            channel.heard_at = monotonic()  # The silence until now was ours.
        try:
            if not channel.is_sending and (parts := self._backlog.next_messages()):
                channel.send(parts)
                channel.call_when_readable(self._receive)
            channel.flush(self.flush)
        except OSError as error:
            self._lose_connection(error)
            return
        if self._backlog.can_send and not channel.is_sending:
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

    def _receive(self) -> None:
        if (channel := self._channel) is None:
            return
        try:
            for tag, reply in channel.receive():
                if (request := self._backlog.take(tag)) is not None:
                    self._settle(request, reply)
                self._backlog.answered_at, self._backlog.answered_tag = channel.heard_at, tag
                self._backoff = None
        except OSError as error:
            self._lose_connection(error)
            return
        if channel.has_input:
            self._loop.call_soon(self._receive)
        if self._backlog.can_send:
            self._flush_soon()

    def _settle(self, request: Request, reply: memoryview) -> None:
        try:
            result = result_of(request.call, reply)
        except ProtocolError as error:
            request.fail(error)
        except EXPECTED as error:
            request.refuse(error)
        else:
            request.succeed(result)

    def _fail_all(self, error: Exception) -> None:
        for request in self._backlog.take_all():
            request.fail(error)

    # The connection

    def _dial(self) -> None:
        if self._pid != os.getpid():
            # A fork closes the child's connection. On a new one, its updates would have the same
            # ids as the parent's, and the server would take one for a repeat of the other.
            cause = "this event loop used the client before a fork, and is the parent's"
            self._fail_all(ValueError(f"{cause}; make a new one, as `asyncio.run` does"))
        self._backlog.drop_unwanted()
        if self._backlog.queue and not self._is_dialling:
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
        self._backlog.start_again()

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
            if self._channel is not None and self._backlog.unanswered:
                self._mind_silence(self._channel)
            if self._blocking.cluster:
                self._expire()
        if not self._backlog.is_empty:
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
        timeout = self._blocking.timeout
        cause = self._last_error if self._backoff else sockets.timed_out()
        for request in self._backlog.take_older_than(monotonic() - timeout):
            request.fail(no_answer(self._blocking.name, timeout, cause))
        if self._backlog.can_send:
            self._flush_soon()

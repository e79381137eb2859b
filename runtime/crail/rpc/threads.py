"""Serves calls that block, in a pool of threads.

Handing a call to a thread, and its reply back to the event loop, wakes two sleepers, and that costs
more than a small call does. So a thread borrows its caller's TCP connection, sends the reply
itself, and serves the next request too if that follows at once.
"""

import asyncio
import contextlib
import select
import socket
import time
from collections.abc import Awaitable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from crail.net.spin import FOR_A_REQUEST, SocketSpin
from crail.rpc.dispatcher import Caller, Dispatcher
from crail.wire.calls import Call
from crail.wire.framing import LENGTH, Bytes

_LINGER_MILLISECONDS = 5
_LONGEST_LOAN_SECONDS = 1.0
# Longer requests and replies are left to the event loop.
_MESSAGE_BYTES = 32 << 10
_SOCKET_SECONDS = 1.0


class ThreadedDispatcher(Dispatcher):
    """The service's methods return their results, and no awaitables."""

    def __init__(self, calls: Iterable[Call[..., Any]], service: object, threads: int) -> None:
        super().__init__(calls, service)
        self._pool = ThreadPoolExecutor(threads)
        self._unfinished: set[object] = set()
        # With more calls than this under way, no thread waits for a request.
        self._most_loans = threads // 4

    def answer(self, message: Bytes, caller: Caller) -> Awaitable[bytes]:
        """The reply is empty if it has been sent."""
        is_quiet = len(self._unfinished) < self._most_loans
        connection = caller.lend() if caller.lend and is_quiet else None
        # A view is of a buffer that the transport will use again.
        request = message.tobytes() if isinstance(message, memoryview) else message
        work = self._pool.submit(self._serve, request, caller, connection)
        self._unfinished.add(work)
        work.add_done_callback(self._unfinished.discard)
        if connection:
            work.add_done_callback(lambda _: connection.close())
        return asyncio.wrap_future(work)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _serve(self, request: Bytes, caller: Caller, connection: socket.socket | None) -> bytes:
        reply = self._reply_to(request, caller)
        if connection is None:
            return reply
        connection.settimeout(_SOCKET_SECONDS)
        spin, poll = SocketSpin(connection.fileno(), FOR_A_REQUEST), select.poll()
        poll.register(connection, select.POLLIN)
        deadline = time.monotonic() + _LONGEST_LOAN_SECONDS
        while (
            len(reply) <= _MESSAGE_BYTES
            and len(self._unfinished) <= self._most_loans
            and time.monotonic() < deadline
        ):
            if not (_send(connection, reply) and (spin() or poll.poll(_LINGER_MILLISECONDS))):
                return b""
            if (following := _whole_request(connection)) is None:
                return b""
            reply = self._reply_to(following, caller)
        return reply

    def _reply_to(self, request: Bytes, caller: Caller) -> bytes:
        reply = super().answer(request, caller)
        assert isinstance(reply, bytes)
        return reply


def _send(connection: socket.socket, reply: bytes) -> bool:
    """If the peer does not take it, this ends the connection, and the client repeats its call."""
    try:
        connection.sendall(LENGTH.pack(len(reply)) + reply)
    except OSError:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        return False
    return True


def _whole_request(connection: socket.socket) -> bytes | None:
    """Takes a request if all of it has arrived, and else takes nothing."""
    with contextlib.suppress(OSError):
        waiting = connection.recv(_MESSAGE_BYTES, socket.MSG_PEEK)
        if len(waiting) > LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(waiting)[0]
            if end <= len(waiting):
                return connection.recv(end)[LENGTH.size :]
    return None

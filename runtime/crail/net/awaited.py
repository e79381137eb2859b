"""Waits that leave an event loop free: for a socket, for a thread, and for the loop's next turn.

Bytes move only while the task that wants them runs. No callback, thread or kernel is left holding
its buffer, so a task that is cancelled touches that buffer no more.
"""

import asyncio
import contextlib
import errno
import select
import socket
import typing
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any, TypeVar

from crail.net import sockets
from crail.net.stream import Stream
from crail.net.sweeper import start_thread
from crail.net.tls import TlsConnection
from crail.wire.framing import Bytes

T = TypeVar("T")

_SLICE_SECONDS = 0.002
_AT_ONCE = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_ENCRYPTED_BYTES = 64 << 10


def in_thread(work: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
    """Runs rare blocking work in a thread of its own. If this is cancelled, the result is dropped.

    The loop's own executor may be full of the program's work, and its threads delay an exit.
    """
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def settle(setter: Callable[[Any], None], outcome: object) -> None:
        if not future.done():
            setter(outcome)

    def report(setter: Callable[[Any], None], outcome: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(settle, setter, outcome)

    def run() -> None:
        try:
            report(future.set_result, work(*arguments))
        except OSError as error:
            # The traceback would lead back to the future, and that cycle would keep `work` alive.
            report(future.set_exception, error.with_traceback(None))
        except Exception as bug:
            report(future.set_exception, bug)

    if not start_thread(run):
        future.set_exception(OSError(errno.ENOMEM, "this process may start no more threads"))
    return future


async def until_ready(descriptors: Sequence[int], event: int, seconds: float) -> None:
    """Waits until one of them has the event, POLLIN or POLLOUT, or raises TimeoutError."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[bool] = loop.create_future()
    is_read = event == select.POLLIN

    def wake(is_ready: bool) -> None:
        if not future.done():
            future.set_result(is_ready)

    timer = loop.call_later(seconds, wake, False)
    try:
        for descriptor in descriptors:
            (loop.add_reader if is_read else loop.add_writer)(descriptor, wake, True)
        if await future:
            return
    finally:
        timer.cancel()
        for descriptor in descriptors:
            (loop.remove_reader if is_read else loop.remove_writer)(descriptor)
    # It may be the program that has blocked the loop for that long.
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, event)
    sockets.poll_for(poll, 0, None)


class TimeSlice:
    """The share of each turn of a loop that all of a client's transfers may take together.

    Memory is always ready, and a fast peer nearly so. A long transfer would never have to wait.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._ends_at = 0.0
        self._queue = asyncio.Lock()

    def is_spent(self) -> bool:
        if self._ends_at:
            return perf_counter() > self._ends_at
        self._ends_at = perf_counter() + _SLICE_SECONDS
        self._loop.call_soon(self._renew)
        return False

    async def wait_if_spent(self) -> None:
        if self.is_spent():
            # One goes on in each turn, or all of them would make the next turn long.
            async with self._queue:
                await asyncio.sleep(0)

    def _renew(self) -> None:
        self._ends_at = 0.0


class AwaitedStream:
    """Uses a `Stream` without blocking. Between two messages, a thread may use that one instead."""

    def __init__(self, stream: Stream) -> None:
        self._tls = None
        if isinstance(stream, TlsConnection):
            self._tls, stream = stream.session, stream.connection
        self.socket = typing.cast(sockets.Connection, stream)

    @property
    def is_encrypted(self) -> bool:
        return self._tls is not None

    @property
    def has_input(self) -> bool:
        """Whether something has left the socket, and has yet to be read."""
        return self._tls is not None and self._tls.has_input

    def read_now(self, into: memoryview) -> int:
        """Receives what has arrived, which may be nothing."""
        tls = self._tls
        try:
            if tls is None:
                if count := self.socket.recv_into(into, 0, _AT_ONCE):
                    return count
                raise sockets.hung_up()
            while not (count := tls.decrypt_into(into)):
                if not (received := self.socket.recv(_ENCRYPTED_BYTES, _AT_ONCE)):
                    raise sockets.hung_up()
                tls.feed(received)
            return count
        except BlockingIOError:
            return 0

    def encrypted(self, parts: Sequence[Bytes]) -> Iterable[Sequence[Bytes]]:
        """What `send_now` must be given, in turn, in order to send `parts`."""
        if self._tls is None:
            return (parts,)
        return ((batch,) for batch in self._tls.encrypt_in_batches(parts))

    def send_now(self, parts: Sequence[Bytes]) -> Sequence[Bytes]:
        """Sends as much as the socket takes, and returns the rest."""
        try:
            return sockets.skip_bytes(parts, self.socket.sendmsg(parts, (), _AT_ONCE))
        except BlockingIOError:
            return parts

    async def read_parts(self, parts: Iterable[memoryview], time_slice: TimeSlice) -> None:
        for part in parts:
            while part:
                await time_slice.wait_if_spent()
                if count := self.read_now(part):
                    part = part[count:]
                else:
                    await self._until(select.POLLIN)

    async def write_parts(self, parts: Sequence[Bytes], time_slice: TimeSlice) -> None:
        for rest in self.encrypted(parts):
            await time_slice.wait_if_spent()
            while rest := self.send_now(rest):
                await self._until(select.POLLOUT)

    async def _until(self, event: int) -> None:
        await until_ready((self.socket.fileno(),), event, self.socket.seconds)

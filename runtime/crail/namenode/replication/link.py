"""A standby's connection to its leader, on the event loop, with one call under way at a time."""

import asyncio
import errno
import socket
import typing
from typing import Any, Self

from crail.namenode.replication import timing
from crail.namenode.replication.clock import now
from crail.net import sockets
from crail.net.awaited import in_thread
from crail.net.tls import TlsConnection, TlsSession
from crail.rpc.channel import SocketChannel, shake_hands
from crail.wire import limits
from crail.wire.addresses import Address
from crail.wire.calls import Call
from crail.wire.errors import ProtocolError
from crail.wire.framing import LENGTH, Bytes, Frames, encode
from crail.wire.handshake import expect
from crail.wire.tokens import Token

_CONNECT_SECONDS = 2.0


class LeaderLink(asyncio.Protocol):
    def __init__(self, tls: TlsSession | None) -> None:
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._frames = Frames(limits.MESSAGE_BYTES)
        self._reply: asyncio.Future[Bytes] | None = None
        self._asked_at = 0.0
        self._error: OSError | None = None

    @classmethod
    async def connect(cls, address: Address, token: Token, cluster: str) -> Self:
        connection, tls = await in_thread(_dial, address, token, cluster)
        _, link = await asyncio.get_running_loop().create_connection(
            lambda: cls(tls), sock=connection
        )
        return link

    def ask(self, call: Call[..., Any], *arguments: object) -> asyncio.Future[Bytes]:
        """Sends the request before it returns."""
        if self._error is not None:
            raise self._error
        request = encode((call.name, arguments))
        framed = LENGTH.pack(len(request)) + request
        self._transport.write(framed if self._tls is None else self._tls.encrypt(framed))
        self._reply, self._asked_at = self._loop.create_future(), now()
        return self._reply

    def close(self) -> None:
        if self._reply is not None:
            self._reply.cancel()
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = typing.cast(asyncio.Transport, transport)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.cancel()
        self._fail(sockets.hung_up())

    def data_received(self, data: bytes) -> None:
        if self._tls is not None:
            try:
                data = self._tls.decrypt(data)
            except OSError as error:
                self._fail(error)
                return
        message: Bytes | None
        size = len(data) - LENGTH.size
        if size > 0 and not self._frames.pending and LENGTH.unpack_from(data)[0] == size:
            message = memoryview(data)[LENGTH.size :]
        else:
            self._frames.feed(data)
            try:
                message = self._frames.next()
            except ProtocolError as error:
                self._fail(error)
                return
        if message is not None and self._reply is not None and not self._reply.done():
            self._reply.set_result(message)

    def _watch(self) -> None:
        """One timer serves all calls, which come too often to have one each."""
        self._watchdog = self._loop.call_later(timing.HEARTBEAT, self._watch)
        is_waiting = self._reply is not None and not self._reply.done()
        if is_waiting and now() - self._asked_at > timing.LEADER_SILENCE:
            self._fail(TimeoutError(errno.ETIMEDOUT, "it does not answer"))

    def _fail(self, error: OSError) -> None:
        self._error = self._error or error
        if self._reply is not None and not self._reply.done():
            self._reply.set_exception(self._error)
            self._reply.exception()  # Otherwise asyncio logs it, if nobody gets to wait for it.
        self._transport.abort()


def _dial(address: Address, token: Token, cluster: str) -> tuple[socket.socket, TlsSession | None]:
    with sockets.connect(address, _CONNECT_SECONDS) as connection:
        greeting = shake_hands(channel := SocketChannel(connection), token)
        expect(greeting, "NameNode", cluster)
        tls = channel.stream.session if isinstance(channel.stream, TlsConnection) else None
        return socket.socket(fileno=connection.detach()), tls

"""The one blocking client. A call runs in its caller's thread, on a connection of its own."""

import errno
import secrets
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

import pydantic

from crail.net import sockets
from crail.net.backoff import Backoff, one_try
from crail.rpc.channel import Channel, SocketChannel, shake_hands
from crail.rpc.policy import TransportPolicy
from crail.wire import limits
from crail.wire.addresses import Address, parse_address
from crail.wire.calls import Call
from crail.wire.errors import describe
from crail.wire.framing import Bytes, decode_reply, encode
from crail.wire.handshake import Greeting, expect

P = ParamSpec("P")
R = TypeVar("R")

_IDLE_LINES = 16
_FIRST_CONTACT_SECONDS = 4.0
# Trying again cannot help with these.
_FINAL = (errno.EACCES, errno.EPROTO, errno.ESTALE, errno.ENOTSUP)


class Unreachable(TimeoutError):
    """The server did not answer in time, so the call's outcome is unknown."""


class _Line:
    """One caller's turn at the server. Its id outlives a connection, so repeats are recognised."""

    __slots__ = ("caller", "changes", "channel")

    def __init__(self) -> None:
        self.caller = secrets.randbits(63)
        self.changes = 0
        self.channel: Channel | None = None

    def hang_up(self) -> None:
        if self.channel is not None:
            self.channel.close()
            self.channel = None


class RpcClient:
    """Calls one server, from any number of threads, through its restarts and lost replies."""

    def __init__(
        self,
        address: Address,
        token: str,
        role: str,
        timeout: float,
        cluster: str = "",
        choice: TransportPolicy | None = None,
    ) -> None:
        self.address = address
        self.token = token
        self.role = role
        self.timeout = min(timeout, limits.RETRY_SECONDS)
        self.cluster = cluster
        self.local_host = ""
        self._greeting: Greeting | None = None
        self._try_seconds = one_try(self.timeout)
        self._idle: list[_Line] = []
        self._closed = False
        self._choice = choice or TransportPolicy("tcp")
        self._rdma_address = ""
        self._rdma_from = 0.0

    @property
    def greeting(self) -> Greeting:
        return self._greeting or self.connect(self.timeout)

    def connect(self, seconds: float = _FIRST_CONTACT_SECONDS) -> Greeting:
        """Makes contact now, and gives up early on an address at which nobody listens."""
        self._choice.check()
        backoff = Backoff(min(seconds, self.timeout))
        line = _Line()
        while line.channel is None:
            try:
                line.channel = self._dial(self._try_seconds)
            except OSError as error:
                if error.errno in _FINAL:
                    raise self._named(error) from None
                if not backoff.pause():
                    raise self._unreached(error) from None
        self._put_back(line)
        return self.greeting

    def call(self, call: Call[P, R], /, *args: P.args, **_: P.kwargs) -> R:
        """Makes a call, whose arguments go by position, and repeats it until it is answered."""
        line = self._take()
        if call.once:
            line.changes += 1
            request = encode((call.name, args, line.caller, line.changes))
        else:
            request = encode((call.name, args))
        try:
            return self._result(call, self._exchange(line, request))
        finally:
            self._put_back(line)

    def pipeline(
        self, call: Call[..., R], arguments: Iterable[tuple[Any, ...]], depth: int = 2
    ) -> Iterator[R]:
        """Makes a repeatable call for each tuple of arguments, with `depth` of them under way.

        Either the requests or the answers must be small enough to wait in the socket.
        """
        line = self._take()
        waiting: deque[bytes] = deque()
        requests = (encode((call.name, args)) for args in arguments)
        try:
            while True:
                while len(waiting) < depth and (request := next(requests, None)):
                    waiting.append(request)
                    _send_ahead(line, request)
                if not waiting:
                    return
                reply = _receive_ahead(line)
                if reply is None:
                    # What was sent ahead went with the connection.
                    results = [self._result(call, self._exchange(line, r)) for r in waiting]
                    waiting.clear()
                    yield from results
                else:
                    waiting.popleft()
                    yield self._result(call, reply)
        finally:
            if waiting:
                line.hang_up()
            self._put_back(line)

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._take_idle().hang_up()

    def _exchange(self, line: _Line, request: bytes) -> Bytes:
        if len(request) > limits.MESSAGE_BYTES:
            raise ValueError(f"a request of {len(request)} bytes is over {limits.MESSAGE_BYTES}")
        began = time.monotonic()
        backoff = None
        while True:
            try:
                channel = line.channel
                if channel is None:
                    left = self._try_seconds if backoff is None else max(backoff.left, 0.05)
                    channel = line.channel = self._dial(min(left, self._try_seconds))
                if backoff is not None:
                    channel.set_timeout(max(backoff.left / 2, min(backoff.left, 1.0)))
                channel.send(request)
                reply = channel.receive()
                if backoff is not None:
                    channel.set_timeout(self._try_seconds)
                return reply
            except OSError as error:
                line.hang_up()
                if error.errno in _FINAL:
                    raise self._named(error) from None
                backoff = backoff or Backoff(self.timeout, since=began)
                if self._closed or not backoff.pause():
                    cause = f"no answer for {self.timeout:g} s ({describe(error)})"
                    raise Unreachable(errno.ETIMEDOUT, f"{self._name}: {cause}") from None
            except BaseException:
                # The reply may yet come, and must not be taken for the next call's.
                line.hang_up()
                raise

    def _dial(self, timeout: float) -> Channel:
        """TCP makes the first contact, and carries the calls unless RDMA is wanted and offered."""
        choice = self._choice
        if known := self._rdma_address:
            try:
                return self._dial_rdma(known, timeout)
            except OSError as error:
                # The server may have moved, and TCP will tell where.
                self._rdma_address = ""
                if isinstance(error, TimeoutError):
                    raise
        tcp = SocketChannel(sockets.connect(self.address, timeout))
        self.local_host = tcp.socket.getsockname()[0]
        offered = self._greet(tcp).rdma
        if not (offered and choice.tries_rdma and time.monotonic() >= self._rdma_from):
            return tcp
        try:
            channel = self._dial_rdma(offered, timeout)
        except BaseException as error:
            if choice.transport == "auto" and isinstance(error, OSError):
                self._rdma_from = choice.pass_over_rdma(self._name, error)
                return tcp
            tcp.close()
            raise
        tcp.close()
        self._rdma_address = offered
        return channel

    def _dial_rdma(self, address: str, timeout: float) -> Channel:
        from crail.net.rdma.settings import GroupSettings
        from crail.rpc.rdma_channel import RdmaChannel

        timeout = min(timeout, GroupSettings.from_environment().connect_timeout)
        channel = RdmaChannel(parse_address(address), timeout)
        self._greet(channel)
        return channel

    def _greet(self, channel: Channel) -> Greeting:
        greeting = shake_hands(channel, self.token)
        try:
            expect(greeting, self.role, self.cluster)
        except OSError:
            channel.close()
            raise
        self.cluster, self._greeting = greeting.cluster, greeting
        channel.set_timeout(self._try_seconds)
        return greeting

    @staticmethod
    def _result(call: Call[..., R], reply: Bytes) -> R:
        try:
            return call.check_result(decode_reply(reply))
        except pydantic.ValidationError as error:
            raise call.bad_result(error) from None

    def _take(self) -> _Line:
        if self._closed:
            raise ValueError("the client is closed")
        return self._take_idle()

    def _take_idle(self) -> _Line:
        try:
            return self._idle.pop()
        except IndexError:
            return _Line()

    def _put_back(self, line: _Line) -> None:
        if self._closed or len(self._idle) >= _IDLE_LINES:
            line.hang_up()
        else:
            self._idle.append(line)

    @property
    def _name(self) -> str:
        return f"the {self.role} at {self.address}"

    def _named(self, error: OSError) -> OSError:
        return OSError(error.errno, f"{self._name}: {describe(error)}")

    def _unreached(self, error: OSError) -> OSError:
        # With a greeting it has answered, and what failed was RDMA.
        hint = "" if self._greeting else "; check its address and that it runs"
        cause = f"cannot reach {self._name}: {describe(error)}{hint}"
        if isinstance(error, TimeoutError):
            return Unreachable(errno.ETIMEDOUT, cause)
        return ConnectionRefusedError(errno.ECONNREFUSED, cause)


def _send_ahead(line: _Line, request: bytes) -> None:
    if line.channel is not None:
        try:
            line.channel.send(request)
        except OSError:
            line.hang_up()


def _receive_ahead(line: _Line) -> Bytes | None:
    if line.channel is not None:
        try:
            return line.channel.receive()
        except OSError:
            line.hang_up()
    return None

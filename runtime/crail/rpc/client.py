"""The blocking RPC client.

A call runs in its caller's thread, on a connection that no other call is using. That spares small
calls a hand-over between threads, which would cost more than the call itself. A call that gets no
reply is sent again over a new connection. If it changes something it carries a caller's id and a
number, by which the server recognises the repeat.
"""

import errno
import math
import secrets
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

import pydantic

from crail.net import sockets
from crail.net.backoff import Backoff, attempt_timeout
from crail.rpc.channel import Channel, SocketChannel, shake_hands
from crail.rpc.policy import TransportPolicy
from crail.rpc.resolver import FixedAddress, Resolver
from crail.rpc.retry import CallRetry, Unreachable, raise_if_final
from crail.wire import limits
from crail.wire.addresses import Address, parse_address
from crail.wire.calls import Call
from crail.wire.errors import describe
from crail.wire.framing import Bytes, decode_reply, encode
from crail.wire.handshake import Greeting, expect

P = ParamSpec("P")
R = TypeVar("R")

_IDLE_CALLERS = 16
_FIRST_CONTACT_SECONDS = 4.0


class _Caller:
    """An identity that makes one call at a time, and the connection that it now uses."""

    __slots__ = ("changes", "channel", "id")

    def __init__(self) -> None:
        self.id = secrets.randbits(63)
        self.changes = 0
        self.channel: Channel | None = None

    def disconnect(self) -> None:
        if self.channel is not None:
            self.channel.close()
            self.channel = None


class RpcClient:
    """Calls one server, from any number of threads, through its restarts and lost replies.

    `timeout` bounds a whole call, and `connect_seconds` each attempt to connect.
    """

    def __init__(
        self,
        server: Address | Resolver,
        token: str,
        role: str,
        timeout: float,
        cluster: str = "",
        policy: TransportPolicy | None = None,
        connect_seconds: float = math.inf,
    ) -> None:
        self._resolver = FixedAddress(server) if isinstance(server, Address) else server
        self._token = token
        self._role = role
        self.timeout = min(timeout, limits.RETRY_SECONDS)
        self.cluster = cluster
        # This host's address on the way to the server, once there has been a connection.
        self.local_host = ""
        self._greeting: Greeting | None = None
        self._attempt_seconds = attempt_timeout(self.timeout)
        self._connect_seconds = connect_seconds
        self._idle: list[_Caller] = []
        self._closed = False
        self._policy = policy or TransportPolicy("tcp")
        # For a server's TCP address, the RDMA address that has worked.
        self._rdma_addresses: dict[Address, str] = {}
        self._retry_rdma_at = 0.0

    @property
    def greeting(self) -> Greeting:
        return self._greeting or self.connect(self.timeout)

    def connect(self, seconds: float = _FIRST_CONTACT_SECONDS) -> Greeting:
        """Makes contact now, and gives up early on an address at which nobody listens."""
        self._policy.check()
        backoff = Backoff(min(seconds, self.timeout))
        caller = _Caller()
        while caller.channel is None:
            try:
                caller.channel = self._dial(self._attempt_seconds)
            except OSError as error:
                raise_if_final(self._name, error)
                if not backoff.pause():
                    raise self._connect_error(error) from None
        self._put_back(caller)
        return self.greeting

    def call(self, call: Call[P, R], /, *args: P.args, **_: P.kwargs) -> R:
        """Makes a call, whose arguments go by position, and repeats it until it is answered."""
        caller = self._take()
        if call.once:
            caller.changes += 1
            request = encode((call.name, args, caller.id, caller.changes))
        else:
            request = encode((call.name, args))
        try:
            return self._result(call, self._exchange(caller, request))
        finally:
            self._put_back(caller)

    def pipeline(
        self, call: Call[..., R], arguments: Iterable[tuple[Any, ...]], depth: int = 2
    ) -> Iterator[R]:
        """Makes a repeatable call for each tuple of arguments, with `depth` of them under way.

        Either the requests or the replies must fit the socket's buffer. Otherwise both sides could
        be stuck in sending, with neither receiving.
        """
        caller = self._take()
        waiting: deque[bytes] = deque()
        requests = (encode((call.name, args)) for args in arguments)
        try:
            while True:
                while len(waiting) < depth and (request := next(requests, None)):
                    waiting.append(request)
                    _send_ahead(caller, request)
                if not waiting:
                    return
                reply = _receive_ahead(caller)
                if reply is None:
                    # The connection broke, so every unanswered request is sent again, singly.
                    results = [self._result(call, self._exchange(caller, r)) for r in waiting]
                    waiting.clear()
                    yield from results
                else:
                    waiting.popleft()
                    yield self._result(call, reply)
        finally:
            if waiting:
                caller.disconnect()
            self._put_back(caller)

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._take_idle().disconnect()

    def _exchange(self, caller: _Caller, request: bytes) -> Bytes:
        if len(request) > limits.MESSAGE_BYTES:
            raise ValueError(f"a request of {len(request)} bytes is over {limits.MESSAGE_BYTES}")
        began = time.monotonic()
        retry = None
        while True:
            try:
                channel = caller.channel
                if channel is None:
                    seconds = self._attempt_seconds if retry is None else retry.connect_seconds
                    channel = caller.channel = self._dial(seconds)
                if retry is not None:
                    channel.set_timeout(retry.reply_seconds)
                channel.send(request)
                reply = channel.receive()
                if retry is not None:
                    channel.set_timeout(self._attempt_seconds)
                return reply
            except OSError as error:
                caller.disconnect()
                retry = retry or CallRetry(self.timeout, since=began)
                time.sleep(retry.pause_after(self._name, error, give_up=self._closed))
            except BaseException:
                # The reply may yet come, and must not be taken for the next call's.
                caller.disconnect()
                raise

    def _dial(self, timeout: float) -> Channel:
        address = self._resolver.address()
        try:
            return self._dial_address(address, min(timeout, self._connect_seconds))
        except OSError as error:
            self._resolver.failed(address, error)
            raise

    def _dial_address(self, address: Address, timeout: float) -> Channel:
        """TCP makes the first contact, and carries the calls unless RDMA is wanted and offered."""
        if known := self._rdma_addresses.get(address):
            try:
                return self._dial_rdma(known, timeout)
            except OSError as error:
                # The server may have moved. Its greeting over TCP will give the new RDMA address.
                self._rdma_addresses.pop(address, None)
                if isinstance(error, TimeoutError):
                    raise
        connection = sockets.connect(address, timeout)
        self.local_host = connection.getsockname()[0]
        tcp: Channel = SocketChannel(connection)
        offered = self._greet(tcp).rdma
        if not offered or time.monotonic() < self._retry_rdma_at:
            return tcp
        try:
            channel, retry_rdma_at = self._policy.connect(
                self._name, lambda: self._dial_rdma(offered, timeout), lambda: tcp
            )
        except BaseException:
            tcp.close()
            raise
        if retry_rdma_at is None:
            tcp.close()
            self._rdma_addresses[address] = offered
        else:
            self._retry_rdma_at = retry_rdma_at
        return channel

    def _dial_rdma(self, address: str, timeout: float) -> Channel:
        from crail.net.rdma.settings import GroupSettings
        from crail.rpc.rdma_channel import RdmaChannel

        timeout = min(timeout, GroupSettings.from_environment().connect_timeout)
        channel = RdmaChannel(parse_address(address), timeout)
        self._greet(channel)
        return channel

    def _greet(self, channel: Channel) -> Greeting:
        greeting = shake_hands(channel, self._token)
        try:
            expect(greeting, self._role, self.cluster)
        except OSError:
            channel.close()
            raise
        self.cluster, self._greeting = greeting.cluster, greeting
        channel.set_timeout(self._attempt_seconds)
        return greeting

    @staticmethod
    def _result(call: Call[..., R], reply: Bytes) -> R:
        try:
            return call.check_result(decode_reply(reply))
        except pydantic.ValidationError as error:
            raise call.bad_result(error) from None

    def _take(self) -> _Caller:
        if self._closed:
            raise ValueError("the client is closed")
        return self._take_idle()

    def _take_idle(self) -> _Caller:
        try:
            return self._idle.pop()
        except IndexError:
            return _Caller()

    def _put_back(self, caller: _Caller) -> None:
        if self._closed or len(self._idle) >= _IDLE_CALLERS:
            caller.disconnect()
        else:
            self._idle.append(caller)

    @property
    def _name(self) -> str:
        return f"the {self._role} at {self._resolver.address()}"

    def _connect_error(self, error: OSError) -> OSError:
        # If it has greeted us, its address is right, and what failed was RDMA.
        hint = "" if self._greeting else "; check its address and that it runs"
        cause = f"cannot reach {self._name}: {describe(error)}{hint}"
        if isinstance(error, TimeoutError):
            return Unreachable(errno.ETIMEDOUT, cause)
        return ConnectionRefusedError(errno.ECONNREFUSED, cause)


def _send_ahead(caller: _Caller, request: bytes) -> None:
    if caller.channel is not None:
        try:
            caller.channel.send(request)
        except OSError:
            caller.disconnect()


def _receive_ahead(caller: _Caller) -> Bytes | None:
    if caller.channel is not None:
        try:
            return caller.channel.receive()
        except OSError:
            caller.disconnect()
    return None

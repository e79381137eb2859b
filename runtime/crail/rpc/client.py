"""The blocking RPC client.

A call runs in its caller's thread, on a connection that no other call is using. That spares small
calls a hand-over between threads, which would cost more than the call itself. A call that gets no
reply is sent again over a new connection. If it changes something it carries a caller's id and a
number, by which the server recognises the repeat.

A connection is taken from its caller for each exchange, and is given back only with the whole
reply. So whatever ends a call early, its reply is never taken for another's.
"""

import errno
import functools
import math
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import pydantic

from crail.net import forks, sockets
from crail.net.backoff import Backoff, attempt_timeout
from crail.rpc.channel import Channel, SocketChannel, shake_hands
from crail.rpc.leader import NotLeading
from crail.rpc.policy import TransportPolicy
from crail.rpc.pool import ConnectionPool, Slot
from crail.rpc.resolver import FixedAddress, Resolver
from crail.rpc.retry import CallRetry, Unreachable, no_answer, raise_if_final
from crail.wire import limits
from crail.wire.addresses import Address, parse_address
from crail.wire.calls import Call, Kind, validator
from crail.wire.errors import describe
from crail.wire.framing import Bytes, decode_reply, encode
from crail.wire.handshake import Greeting, expect
from crail.wire.signals import raise_if_from_handler
from crail.wire.tokens import Token

P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C", bound=Channel)

_FIRST_CONTACT_SECONDS = 4.0
_FAILOVER_SECONDS = 10.0
_SESSION = Kind.SESSION

# pydantic imports most of itself for its first validator. If a call did that, a child that was
# forked meanwhile would find those modules locked for ever.
validator(Greeting)
_checked_before: set[Call[..., Any]] = set()


def result_of(call: Call[..., R], reply: Bytes) -> R:
    try:
        if call in _checked_before:
            return call.check_result(decode_reply(reply))
        # pydantic's compiled core takes locks the first time that it meets each kind of value.
        with forks.postponed():
            result = call.check_result(decode_reply(reply))
        _checked_before.add(call)
        return result
    except pydantic.ValidationError as error:
        raise call.bad_result(error) from None


class _Caller(Slot):
    """An identity that makes one call at a time, and the connection that it now uses."""

    __slots__ = ("changes", "channel", "id")

    def __init__(self) -> None:
        self.id = secrets.randbits(63)
        self.changes = 0
        self.channel: Channel | None = None

    def close(self) -> None:
        channel, self.channel = self.channel, None
        if channel is not None:
            channel.close()


class RpcClient:
    """Calls one server, from any number of threads, through its restarts and lost replies.

    `timeout` bounds a whole call, and `connect_seconds` each attempt to connect.
    """

    def __init__(
        self,
        server: Address | Resolver,
        token: Token,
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
        self._pool = ConnectionPool(_Caller, keep_one=True)
        self._closed = False
        self._policy = policy or TransportPolicy("tcp")
        # For a server's TCP address, the RDMA address that has worked.
        self._rdma_addresses: dict[Address, str] = {}
        self._retry_rdma_at = 0.0

    @property
    def greeting(self) -> Greeting:
        return self._greeting or self.connect(self.timeout)

    @property
    def was_greeted(self) -> bool:
        return self._greeting is not None

    def connect(self, seconds: float = _FIRST_CONTACT_SECONDS) -> Greeting:
        """Makes contact now, and gives up early on an address at which nobody listens."""
        channel = self._make_contact(self._dial, seconds)
        caller = self._pool.take(0, is_urgent=True)
        caller.close()
        caller.channel = channel
        self._pool.put_back(caller)
        return self.greeting

    def new_tcp_channel(self) -> SocketChannel:
        """A connection for the caller to keep: by one attempt or, at first, as `connect` does."""
        if self.cluster:
            return self._dial_tcp(self._attempt_seconds)
        return self._make_contact(self._dial_tcp, _FIRST_CONTACT_SECONDS)

    def call(self, call: Call[P, R], /, *args: P.args, **_: P.kwargs) -> R:
        """Makes a call, whose arguments go by position, and repeats it until it is answered."""
        began = time.monotonic()
        caller = self._take(call)
        try:
            if call.once:
                caller.changes += 1
                request = encode((call.name, args, caller.id, caller.changes))
            else:
                request = encode((call.name, args))
            return result_of(call, self._exchange(caller, request, began))
        finally:
            self._pool.put_back(caller)

    def pipeline(
        self, call: Call[..., R], arguments: Iterable[tuple[Any, ...]], depth: int = 2
    ) -> list[R]:
        """Makes a repeatable call for each tuple of arguments, with `depth` of them under way.

        Either the requests or the replies must fit the socket's buffer. Otherwise both sides could
        be stuck in sending, with neither receiving.
        """
        requests = (encode((call.name, args)) for args in arguments)
        results: list[R] = []
        unanswered: deque[bytes] = deque()
        caller = self._take(call)
        channel, caller.channel = caller.channel, None
        try:
            while True:
                while len(unanswered) < depth and (request := next(requests, None)):
                    unanswered.append(request)
                    channel = _send_ahead(channel, request)
                if not unanswered:
                    caller.channel, channel = channel, None
                    return results
                if (reply := _receive_ahead(channel)) is not None:
                    unanswered.popleft()
                    results.append(result_of(call, reply))
                    continue
                # The connection broke, so every unanswered request is sent again, singly.
                while unanswered:
                    reply = self._exchange(caller, unanswered.popleft(), time.monotonic())
                    results.append(result_of(call, reply))
                channel, caller.channel = caller.channel, None
        finally:
            self._pool.put_back(caller)
            if channel is not None:
                channel.close()

    def close(self) -> None:
        self._closed = True
        self._pool.close()

    def _exchange(self, caller: _Caller, request: bytes, began: float) -> Bytes:
        if len(request) > limits.MESSAGE_BYTES:
            raise ValueError(f"a request of {len(request)} bytes is over {limits.MESSAGE_BYTES}")
        channel, caller.channel = caller.channel, None
        was_idle, retry = channel, None
        while True:
            try:
                if channel is None:
                    seconds = self._attempt_seconds if retry is None else retry.connect_seconds
                    channel = self._dial(seconds)
                if retry is not None:
                    channel.set_timeout(retry.reply_seconds)
                channel.send(request)
                reply = channel.receive()
                if retry is not None:
                    channel.set_timeout(self._attempt_seconds)
                caller.channel = channel
                return reply
            except BaseException as error:
                failed, channel = channel, None
                if failed is not None:
                    failed.close()
                if not isinstance(error, OSError):
                    raise
                # A crowded server closes idle connections, which is no reason to pause.
                if not (failed and failed is was_idle and isinstance(error, ConnectionError)):
                    retry = retry or CallRetry(self.timeout, since=began)
                    time.sleep(retry.pause_after(self.name, error, give_up=self._closed))

    def _make_contact(self, dial: Callable[[float], C], seconds: float) -> C:
        self._policy.check()
        began = time.monotonic()
        backoff = Backoff(min(max(seconds, _FAILOVER_SECONDS), self.timeout))
        while True:
            try:
                return dial(min(self._attempt_seconds, max(backoff.left, 0.05)))
            except OSError as error:
                raise_if_final(self.name, error)
                is_early = time.monotonic() - began < seconds
                if not (is_early or _may_be_failover(error)) or not backoff.pause():
                    raise self._connect_error(error) from None

    def _dial(self, timeout: float) -> Channel:
        timeout = min(timeout, self._connect_seconds)
        return self._resolver.connect(functools.partial(self._dial_address, timeout), timeout)

    def _dial_address(self, rdma_seconds: float, address: Address, tcp_seconds: float) -> Channel:
        """TCP makes the first contact, and carries the calls unless RDMA is wanted and offered."""
        if known := self._rdma_addresses.get(address):
            try:
                return self._dial_rdma(address, known, rdma_seconds)
            except OSError as error:
                # The server may have moved. Its greeting over TCP will give the new RDMA address.
                self._rdma_addresses.pop(address, None)
                if isinstance(error, TimeoutError):
                    raise
        tcp: Channel = self._open_socket(address, tcp_seconds)
        greeting = self._greet(address, tcp)
        if not greeting.rdma or time.monotonic() < self._retry_rdma_at:
            return tcp
        try:
            channel, retry_rdma_at = self._policy.connect(
                self.name,
                lambda: self._dial_rdma(address, greeting.rdma, rdma_seconds),
                lambda: tcp,
            )
        except BaseException:
            tcp.close()
            raise
        if retry_rdma_at is not None:
            self._retry_rdma_at = retry_rdma_at
            return channel
        tcp.close()
        # Where the lead can move, TCP is the quicker way to learn that it has.
        if not greeting.members:
            self._rdma_addresses[address] = greeting.rdma
        return channel

    def _dial_tcp(self, timeout: float) -> SocketChannel:
        def dial(address: Address, seconds: float) -> SocketChannel:
            self._greet(address, channel := self._open_socket(address, seconds))
            return channel

        return self._resolver.connect(dial, timeout)

    def _open_socket(self, address: Address, seconds: float) -> SocketChannel:
        connection = sockets.connect(address, seconds)
        self.local_host = connection.getsockname()[0]
        return SocketChannel(connection)

    def _dial_rdma(self, address: Address, rdma_address: str, timeout: float) -> Channel:
        with forks.postponed():
            from crail.net.rdma.settings import GroupSettings
            from crail.rpc.rdma_channel import RdmaChannel

        timeout = min(timeout, GroupSettings.from_environment().connect_timeout)
        channel = RdmaChannel(parse_address(rdma_address), timeout)
        if self._greet(address, channel).members:
            self._rdma_addresses.pop(address, None)
        return channel

    def _greet(self, address: Address, channel: Channel) -> Greeting:
        greeting = shake_hands(channel, self._token)
        try:
            expect(greeting, self._role, self.cluster)
            self._resolver.greeted(address, channel, greeting)
        except OSError:
            channel.close()
            raise
        if self._greeting and self._greeting.epoch < greeting.epoch:
            self._pool.trim(0)  # The idle connections are to a former leader, which may be silent.
        self.cluster, self._greeting = greeting.cluster or self.cluster, greeting
        channel.set_timeout(self._attempt_seconds)
        return greeting

    def _take(self, call: Call[..., Any]) -> _Caller:
        if self._closed:
            raise ValueError("the client is closed")
        try:
            # A call that keeps a session alive must not wait behind others.
            return self._pool.take(self.timeout, call.kind is _SESSION)
        except ConnectionAbortedError:
            raise ValueError("the client is closed") from None
        except TimeoutError as error:
            raise_if_from_handler(error)
            raise no_answer(self.name, self.timeout, error) from None

    @property
    def name(self) -> str:
        return f"the {self._role} at {self._resolver}"

    def _connect_error(self, error: OSError) -> OSError:
        # If it has greeted us, its address is right.
        has_answered = self._greeting or isinstance(error, NotLeading)
        hint = "" if has_answered else "; check its address and that it runs"
        cause = f"cannot reach {self.name}: {describe(error)}{hint}"
        if isinstance(error, TimeoutError):
            return Unreachable(errno.ETIMEDOUT, cause)
        return ConnectionRefusedError(errno.ECONNREFUSED, cause)


def _may_be_failover(error: OSError) -> bool:
    """Whether a leader's host may be down, or a standby may be about to take over."""
    return isinstance(error, NotLeading | TimeoutError) or error.errno == errno.EHOSTUNREACH


def _send_ahead(channel: Channel | None, request: bytes) -> Channel | None:
    """Returns the channel, unless it has broken."""
    if channel is not None:
        try:
            channel.send(request)
            return channel
        except OSError as error:
            channel.close()
            raise_if_from_handler(error)
    return None


def _receive_ahead(channel: Channel | None) -> Bytes | None:
    if channel is not None:
        try:
            return channel.receive()
        except OSError as error:
            channel.close()
            raise_if_from_handler(error)
    return None

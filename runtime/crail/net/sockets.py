"""Blocking sockets whose every wait has a bound."""

import codecs
import errno
import os
import select
import socket
import struct
import time
import weakref
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from crail.net.spin import SocketSpin
from crail.net.stream import OnSilence
from crail.wire.addresses import Address, is_loopback
from crail.wire.errors import describe
from crail.wire.framing import Bytes
from crail.wire.handshake import Route
from crail.wire.signals import ignoring

_BACKLOG = 1024
_NO_SIGNAL = socket.MSG_NOSIGNAL
_TEN_MILLISECONDS = struct.pack("ll", 0, 10_000)
# The first is longer than a NameNode holds a DataNode's heartbeat.
FIRST_SILENCE, NEXT_SILENCE = 1.5, 0.25
# Unlike TCP's, this buffer does not grow by itself. A small one makes the two sides of a large
# write take turns. The kernel grants no more than net.core.wmem_max.
_UNIX_BUFFER_BYTES = 1 << 20

_connections: "set[weakref.ref[Connection]]" = set()

# Resolving a name would import this on first use, and another thread might fork meanwhile.
codecs.lookup("idna")


class Connection(socket.socket):
    """A client's TCP or unix socket, as a `Stream`.

    Python's own time-outs add a `poll` to every call, and the kernel's start again at each signal.
    So the kernel is told to wait for 10 ms, which is nearly always enough. After that the socket
    raises BlockingIOError, and `wait` sees to the rest of the time-out.
    """

    def __init__(self, family: int, seconds: float) -> None:
        # It is listed before it has a descriptor, so that no fork comes in between.
        _connections.add(weakref.ref(self, _connections.discard))
        super().__init__(family)
        self.seconds = seconds
        self.on_silence: OnSilence | None = None
        self._spin = SocketSpin(self.fileno())

    # An interrupt can drop a connection anywhere. That is expected, so it closes with no warning.
    __del__ = socket.SocketType.close

    def dial(self, address: Any) -> None:
        """Connects, or closes the socket and raises."""
        try:
            self.settimeout(self.seconds)
            self.connect(address)
        except BaseException:
            self.close()
            raise
        self.settimeout(None)
        self.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TEN_MILLISECONDS)
        self.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TEN_MILLISECONDS)

    def write(self, data: bytes) -> None:
        try:
            sent = self.send(data, _NO_SIGNAL)
        except BlockingIOError:
            sent = 0
        if sent < len(data):
            send_all(self, (data[sent:],), len(data) - sent)

    def write_parts(self, parts: Sequence[Bytes], size: int) -> None:
        send_all(self, parts, size)

    def read_some(self, into: memoryview) -> int:
        slept_at = None if self._spin() else perf_counter()
        while True:
            try:
                received = self.recv_into(into)
            except BlockingIOError:
                wait(self, select.POLLIN)
                continue
            if not received:
                raise hung_up()
            if slept_at is not None:
                self._spin.slept(perf_counter() - slept_at)
            return received

    def read_parts(self, parts: Sequence[memoryview], size: int) -> None:
        receive_all(self, parts, size, self._spin)

    def has_ended(self) -> bool:
        # No reply is awaited, so the only thing to read can be the end of the stream.
        if (descriptor := self.fileno()) < 0:
            return True
        poll = select.poll()
        poll.register(descriptor, select.POLLIN)
        return bool(poll.poll(0))

    def read_descriptor(self, size: int) -> tuple[bytes, int]:
        """Receives `size` bytes that come with a file descriptor, on a unix socket."""
        wait(self, select.POLLIN)
        data, descriptors, _, _ = socket.recv_fds(self, size, 1)
        if len(data) != size or not descriptors:
            raise hung_up()
        return data, descriptors[0]


def listen(address: Address) -> socket.socket:
    """Listens on a TCP address. An empty host stands for every address, IPv4 and IPv6."""
    try:
        if address.host in ("", "::") and socket.has_dualstack_ipv6():
            return socket.create_server(
                address, family=socket.AF_INET6, backlog=_BACKLOG, dualstack_ipv6=True
            )
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = describe(error).partition(" (while")[0]
        raise OSError(error.errno, f"cannot listen on {address}: {cause}") from None


def listen_unix(name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(_unix_address(name))
        listener.listen(_BACKLOG)
    except OSError as error:
        listener.close()
        raise OSError(error.errno, f"cannot listen on {name}: {describe(error)}") from None
    return listener


def connect(address: Address, timeout: float) -> Connection:
    """Connects, resolving the name anew, so that a server that has moved is followed."""
    *others, last = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    for family, *_, place in others:
        with ignoring(OSError):
            return _connect_tcp(family, place, timeout)
    return _connect_tcp(last[0], last[-1], timeout)


def _connect_tcp(family: int, place: Any, timeout: float) -> Connection:
    connection = Connection(family, timeout)
    connection.dial(place)
    # With nobody listening on a local port, TCP can connect a socket to itself.
    if connection.getsockname() == connection.getpeername():
        connection.close()
        raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
    tune(connection)
    return connection


def connect_unix(name: str, timeout: float) -> Connection:
    connection = Connection(socket.AF_UNIX, timeout)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNIX_BUFFER_BYTES)
    connection.dial(_unix_address(name))
    return connection


def route_of(connection: socket.socket) -> Route:
    if connection.family == socket.AF_UNIX:
        return Route.NOT_TCP
    # The kernel no longer knows the peer of a connection that was reset at once.
    with ignoring(OSError):
        if is_loopback(connection.getpeername()[0]):
            return Route.LOOPBACK
    return Route.NETWORK


def tune(connection: socket.socket) -> None:
    """Sends at once, and notices within a minute that an idle peer's host is gone."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)


def wait(connection: socket.socket, event: int) -> None:
    """Waits until a `Connection` is ready, for as long as its time-out."""
    poll = select.poll()
    poll.register(connection, event)
    poll_for(poll, getattr(connection, "seconds", 0), getattr(connection, "on_silence", None))


def poll_for(
    poll: "select.poll", seconds: float, on_silence: OnSilence | None
) -> list[tuple[int, int]]:
    """The descriptors that are ready, or TimeoutError if none is within `seconds`."""
    deadline, step = time.monotonic() + seconds, FIRST_SILENCE if on_silence else seconds
    while not (ready := poll.poll(1000 * max(0, min(step, seconds)))):
        if on_silence is None or (seconds := deadline - time.monotonic()) <= 0:
            raise timed_out() from None
        on_silence(seconds)
        seconds, step = deadline - time.monotonic(), NEXT_SILENCE
    return ready


def timed_out() -> TimeoutError:
    return TimeoutError(errno.ETIMEDOUT, "no answer in time")


def hung_up() -> ConnectionResetError:
    return ConnectionResetError(errno.ECONNRESET, "the peer closed the connection")


def send_all(connection: socket.socket, parts: Sequence[Bytes], size: int) -> None:
    """Sends `parts`, which hold `size` bytes together, without joining them."""
    while True:
        try:
            sent = connection.sendmsg(parts, (), _NO_SIGNAL)
        except BlockingIOError:
            wait(connection, select.POLLOUT)
            continue
        if sent == size:
            return
        parts, size = skip_bytes(parts, sent), size - sent


def receive_all(
    connection: socket.socket,
    parts: Sequence[memoryview],
    size: int,
    spin: SocketSpin | None = None,
) -> None:
    """Fills `parts`, which hold `size` bytes together.

    With `spin` it polls before each receive, even in the middle of a transfer, because a sender
    loses time whenever it has to wake the receiver.
    """
    while True:
        flags = socket.MSG_DONTWAIT if spin and spin() else socket.MSG_WAITALL
        try:
            received = connection.recvmsg_into(parts, 0, flags)[0]
        except BlockingIOError:
            wait(connection, select.POLLIN)
            continue
        if received == size:
            return
        if not received:
            raise hung_up()
        parts, size = skip_bytes(parts, received), size - received


def skip_bytes(parts: Sequence[Bytes], done: int) -> list[memoryview]:
    rest = []
    for part in parts:
        if done < len(part):
            rest.append(memoryview(part)[done:])
        done = max(0, done - len(part))
    return rest


def _unix_address(name: str) -> str:
    return "\0" + name[1:] if name.startswith("@") else name


def _close_in_child() -> None:
    """A copy of a descriptor would keep its connection open after the parent had closed it."""
    for reference in _connections.copy():
        if (connection := reference()) is not None:
            socket.SocketType.close(connection)


os.register_at_fork(after_in_child=_close_in_child)

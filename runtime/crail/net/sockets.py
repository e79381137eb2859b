"""Blocking sockets whose every wait has a bound."""

import errno
import socket
import struct
from collections.abc import Sequence

from crail.wire.addresses import Address
from crail.wire.errors import describe
from crail.wire.framing import Bytes

_TIMEVAL = struct.Struct("ll")
_BACKLOG = 1024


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


def connect(address: Address, timeout: float) -> socket.socket:
    """Connects, resolving the name anew, so that a server that has moved is followed."""
    connection = socket.create_connection(address, timeout)
    # With nobody listening on a local port, TCP can connect a socket to itself.
    if connection.getsockname() == connection.getpeername():
        connection.close()
        raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
    tune(connection)
    set_timeout(connection, timeout)
    return connection


def connect_unix(name: str, timeout: float) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        set_timeout(connection, timeout)
        connection.connect(_unix_address(name))
    except OSError:
        connection.close()
        raise
    return connection


def tune(connection: socket.socket) -> None:
    """Sends at once, and notices within a minute that an idle peer's host is gone."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)


def set_timeout(connection: socket.socket, seconds: float) -> None:
    """Bounds waits in the kernel, which saves the `poll` that Python's time-outs add to each call.

    A wait that runs out raises BlockingIOError; see `timed_out`.
    """
    connection.settimeout(None)
    timeval = _TIMEVAL.pack(*divmod(max(1000, int(seconds * 1e6)), 1_000_000))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)


def timed_out() -> TimeoutError:
    return TimeoutError(errno.ETIMEDOUT, "no answer in time")


def hung_up() -> ConnectionResetError:
    return ConnectionResetError(errno.ECONNRESET, "the peer closed the connection")


def send_all(connection: socket.socket, parts: Sequence[Bytes], size: int) -> None:
    """Sends `parts`, which hold `size` bytes together, without joining them."""
    try:
        while (sent := connection.sendmsg(parts, (), socket.MSG_NOSIGNAL)) < size:
            parts, size = _after(parts, sent), size - sent
    except BlockingIOError:
        raise timed_out() from None


def receive_all(connection: socket.socket, parts: Sequence[memoryview], size: int) -> None:
    """Fills `parts`, which hold `size` bytes together."""
    try:
        while (received := connection.recvmsg_into(parts, 0, socket.MSG_WAITALL)[0]) < size:
            if not received:
                raise hung_up()
            parts, size = _after(parts, received), size - received
    except BlockingIOError:
        raise timed_out() from None


def _after(parts: Sequence[Bytes], done: int) -> list[memoryview]:
    rest = []
    for part in parts:
        if done < len(part):
            rest.append(memoryview(part)[done:])
        done = max(0, done - len(part))
    return rest


def _unix_address(name: str) -> str:
    return "\0" + name[1:] if name.startswith("@") else name

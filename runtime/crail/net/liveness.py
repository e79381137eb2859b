"""Tells whether a peer's process exists, by a TCP connection that its kernel keeps answering."""

import socket
import struct

_PROBE_SECONDS = 1
_PROBES = 120
# tcpi_last_data_recv and tcpi_last_ack_recv of Linux's struct tcp_info, in milliseconds.
_LAST_RECEIVED = struct.Struct("52xII")


def probe_often(connection: socket.socket) -> None:
    """Has the kernel ask the peer's for an acknowledgement after each second of quiet."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_SECONDS)


def silence(connection: socket.socket) -> float:
    """The seconds since anything came from the peer's kernel."""
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_RECEIVED.size)
    milliseconds: int = min(_LAST_RECEIVED.unpack(info))
    return milliseconds / 1000

"""A DataNode's end of a connection, in the clear or encrypted. Its calls block until it is cut."""

import socket
import ssl
from collections.abc import Sequence

from crail.datanode.storage import Storage
from crail.net import sockets
from crail.net.spin import FOR_A_REQUEST, SocketSpin
from crail.net.tls import TlsStream
from crail.wire.blocks import Span


class PlainLink:
    """The kernel moves the bytes straight between the socket and the arena."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self.await_request = SocketSpin(connection.fileno(), FOR_A_REQUEST)
        self._await_bytes = SocketSpin(connection.fileno())

    def read_header(self, into: memoryview) -> bool:
        """False at the end of the stream."""
        return self._socket.recv_into(into, 0, socket.MSG_WAITALL) == len(into)

    def read(self, into: memoryview) -> None:
        sockets.receive_all(self._socket, (into,), len(into), self._await_bytes)

    def read_some(self, into: memoryview) -> int:
        if not (count := self._socket.recv_into(into)):
            raise sockets.hung_up()
        return count

    def write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def write_spans(self, storage: Storage, spans: Sequence[Span]) -> None:
        storage.send(self._socket, spans)

    def has_request(self) -> bool:
        try:
            return bool(self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except BlockingIOError:
            return False


class TlsLink:
    """Making one runs TLS's handshake."""

    def __init__(self, plain: PlainLink, context: ssl.SSLContext) -> None:
        self._plain = plain
        self._stream = TlsStream(plain, context)

    def await_request(self) -> bool:
        return self._stream.has_input or self._plain.await_request()

    def read_header(self, into: memoryview) -> bool:
        self.read(into)
        return True

    def read(self, into: memoryview) -> None:
        self._stream.read_parts((into,), len(into))

    def write(self, data: bytes) -> None:
        self._stream.write(data)

    def write_spans(self, storage: Storage, spans: Sequence[Span]) -> None:
        for parts in storage.batches(spans):
            self._stream.write_parts(parts, sum(map(len, parts)))

    def has_request(self) -> bool:
        return self._stream.has_input or self._plain.has_request()

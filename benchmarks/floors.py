"""The least that moving bytes can cost in Python: a bare socket, and a copy out of a mapping."""

import contextlib
import multiprocessing
import socket
import tempfile
from collections.abc import Callable, Iterator

from crail.net.mapping import Mapping, prefer_huge_pages
from crail.wire.blocks import checksum

CHUNK = 1 << 20


def mapping_of(data: bytes) -> memoryview:
    """Shared memory that holds `data`, in huge pages if an arena would have them."""
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        prefer_huge_pages(file.fileno(), len(data))
        file.truncate(len(data))
        mapping = Mapping(file.fileno(), writable=True).view
    mapping[:] = data
    return mapping


def copy_out(mapping: memoryview, buffer: memoryview) -> None:
    for start in range(0, len(mapping), CHUNK):
        buffer[:] = mapping[start : start + CHUNK]


def copy_out_checked(mapping: memoryview, buffer: memoryview) -> None:
    for start in range(0, len(mapping), CHUNK):
        buffer[:] = mapping[start : start + CHUNK]
        checksum(buffer)


class BareSocket:
    def __init__(self, connection: socket.socket, size: int) -> None:
        self._socket, self._size = connection, size

    def read(self, buffer: memoryview) -> None:
        self._socket.sendall(b"r")
        for _ in range(self._size // CHUNK):
            self._socket.recv_into(buffer, 0, socket.MSG_WAITALL)

    def write(self, data: memoryview) -> None:
        self._socket.sendall(b"w")
        for start in range(0, self._size, CHUNK):
            self._socket.sendall(data[start : start + CHUNK])
        self._socket.recv(1)


@contextlib.contextmanager
def bare_socket(mapping: memoryview) -> Iterator[BareSocket]:
    """Another process sends the mapping's bytes, or receives into it, with no framing or checks."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.get_context("fork").Process(
            target=_serve, args=(listener, mapping), daemon=True
        )
        server.start()
        with socket.create_connection(listener.getsockname()) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            yield BareSocket(connection, len(mapping))
    server.kill()


def _serve(listener: socket.socket, mapping: memoryview) -> None:
    connection, _ = listener.accept()
    answer(connection, mapping, lambda chunk: connection.recv_into(chunk, 0, socket.MSG_WAITALL))


def answer(
    connection: socket.socket, mapping: memoryview, fill: Callable[[memoryview], object]
) -> None:
    """Sends the whole mapping for each "r" that comes, and receives into it for each "w"."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while request := connection.recv(1):
        for start in range(0, len(mapping), CHUNK):
            if request == b"r":
                connection.sendall(mapping[start : start + CHUNK])
            else:
                fill(mapping[start : start + CHUNK])
        if request == b"w":
            connection.sendall(b".")

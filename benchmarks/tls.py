"""The store between two hosts, as it runs by default: encrypted. The hosts are network namespaces.

python -m benchmarks.tls [--rounds 9]
"""

import argparse
import contextlib
import multiprocessing
import os
import socket
import ssl
import tempfile
from collections.abc import Iterator

from benchmarks import floors, peers
from benchmarks.measure import interleave, print_table
from benchmarks.store import BULK, CALLS, KIB, MIB, Row, bulk_write, gets, once, ours, values
from crail.net.certificate import self_signed
from crail.net.tls import new_context
from tests.cluster import Cluster
from tests.hosts import Host, two_hosts


def _fill(connection: ssl.SSLSocket, buffer: memoryview) -> None:
    while buffer:
        buffer = buffer[connection.recv_into(buffer) :]


def _serve(listener: socket.socket, mapping: memoryview) -> None:
    connection = self_signed()[0].wrap_socket(listener.accept()[0], server_side=True)
    floors.answer(connection, mapping, lambda chunk: _fill(connection, chunk))


@contextlib.contextmanager
def bare_tls_socket(server: Host, mapping: memoryview) -> Iterator[ssl.SSLSocket]:
    with server.entered(), socket.create_server((server.ip, 0)) as listener:
        process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(listener, mapping), daemon=True
        )
        process.start()
        address = listener.getsockname()
    with new_context(is_server=False).wrap_socket(socket.create_connection(address)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield connection
    process.kill()


def rows(stack: contextlib.ExitStack, server: Host) -> list[Row]:
    def bare_read() -> None:
        bare.sendall(b"r")
        for _ in range(BULK // MIB):
            _fill(bare, buffer)

    def bare_write() -> None:
        bare.sendall(b"w")
        for start in range(0, BULK, MIB):
            bare.sendall(memoryview(data)[start : start + MIB])
        bare.recv(1)

    def read() -> None:
        with fs.open("/bulk") as file:
            while file.readinto(buffer):
                pass

    def has_read() -> bool:
        matches = buffer == data[-MIB:]
        buffer[:] = bytes(MIB)
        return matches

    data, buffer = os.urandom(BULK), memoryview(bytearray(MIB))
    bare = stack.enter_context(bare_tls_socket(server, floors.mapping_of(data)))
    scratch = stack.enter_context(tempfile.TemporaryDirectory())
    with server.entered():
        options = {"sync": "interval", "each": {"socket_dir": scratch}}
        cluster = stack.enter_context(Cluster(1, "1536Mi", host=server.ip, **options))
    valkey = stack.enter_context(peers.valkey_over_tls(server, scratch))
    fs, shm = cluster.connect(transport="tcp"), cluster.connect(transport="shm")
    assert not cluster.status().without_tls
    shm.put("/bulk", data)
    small, floor = values("small", 1000, 4 * KIB), "a bare TLS socket"
    write, get = bulk_write(fs, shm, data), gets(ours(fs), small, CALLS)
    return [
        Row("bulk read", once(read, has_read), floor, once(bare_read, has_read), 0.85, BULK),
        Row("bulk write", write, floor, once(bare_write, lambda: True), 0.85, BULK),
        Row("4 KiB get", get, "Valkey GET over TLS", gets(valkey, small, CALLS), 1.5),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    peers.install_and_isolate()
    table = [["Task", "Ours: median (p99)", "Peer", "Its median (p99)", "Ratio", "Target"]]
    with two_hosts() as (server, client), client.entered(), contextlib.ExitStack() as stack:
        for row in rows(stack, server):
            interleave([row.ours, row.peer], rounds)
            figures = row.figure(row.ours), row.peer_name, row.figure(row.peer)
            table.append([row.task, *figures, *row.outcome()])
    print_table(table)


if __name__ == "__main__":
    main()

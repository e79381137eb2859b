"""Keeps a NameNode of its own busy with gets. It runs on this tree, and on the release's.

The requests are made beforehand and the replies only compared, so the NameNode sets the pace. Each
line of input, "joined" or "single", runs a round and is answered with the seconds of one get.
"""

import os
import socket
import sys
import time

import crail
from crail.net import sockets
from crail.rpc.channel import SocketChannel, shake_hands
from crail.wire.addresses import Address
from crail.wire.framing import LENGTH, encode

_FILES, _IN_A_WRITE, _WRITES_AHEAD, _GETS = 1024, 64, 4, 32_768


def _framed(message: object) -> bytes:
    packed = encode(message)
    return LENGTH.pack(len(packed)) + packed


def _exchange(files: dict[str, bytes], paths: list[str], joined: bool) -> tuple[bytes, bytes]:
    if joined:
        return _framed(("get_many", (paths,))), _framed((None, [files[path] for path in paths]))
    requests = b"".join(_framed(("get", (path,))) for path in paths)
    return requests, b"".join(_framed((None, files[path])) for path in paths)


def _seconds_a_get(connection: socket.socket, files: dict[str, bytes], joined: bool) -> float:
    paths = list(files)
    starts = range(0, _FILES, _IN_A_WRITE)
    exchanges = [_exchange(files, paths[at : at + _IN_A_WRITE], joined) for at in starts]
    exchanges *= _GETS // _FILES
    received = bytearray(len(exchanges[0][1]))
    began = time.perf_counter()
    connection.sendall(b"".join(request for request, _ in exchanges[:_WRITES_AHEAD]))
    for number, (_, reply) in enumerate(exchanges):
        rest = memoryview(received)
        while rest:
            rest = rest[connection.recv_into(rest, 0, socket.MSG_WAITALL) :]
        if number + _WRITES_AHEAD < len(exchanges):
            connection.sendall(exchanges[number + _WRITES_AHEAD][0])
        assert received == reply
    return (time.perf_counter() - began) / _GETS


def main() -> None:
    with crail.LocalCluster(datanodes=0, objectservers=0) as cluster:
        files = {f"/small/{n:04}": os.urandom(int(sys.argv[1])) for n in range(_FILES)}
        cluster.connect().put_many(files)
        host, _, port = cluster.url.removeprefix("crail://").partition(":")
        connection = sockets.connect(Address(host, int(port)), 30)
        shake_hands(SocketChannel(connection), cluster.token)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, bytes(16))
        for line in sys.stdin:
            print(_seconds_a_get(connection, files, line.strip() == "joined"), flush=True)


if __name__ == "__main__":
    main()

"""A server whose threads borrow connections keeps each connection's replies whole and in order."""

import socket

from crail.hdf5.container import calls
from crail.net import sockets
from crail.rpc.channel import SocketChannel, shake_hands
from crail.wire.framing import LENGTH, decode, encode


def test_requests_may_come_in_pieces_or_ahead_of_their_replies(make_cluster):
    cluster = make_cluster(0)
    server = cluster.add_objectserver()

    def framed(number):
        # The reply is an error that names the path. Some requests are too long for a thread.
        padding = b"x" * 50_000 * (number % 7 == 0)
        request = f"/absent{number}", "0" * 24, (1, 0, padding, False)
        message = encode((calls.commit.name, request))
        return LENGTH.pack(len(message)) + message

    with sockets.connect(server.address, 30) as connection:
        shake_hands(channel := SocketChannel(connection), cluster.token)
        stream, sent = b"".join(map(framed, range(200))), 0
        for number in range(200):
            needed = sum(len(framed(earlier)) for earlier in range(number + 1))
            upto = max(sent, needed + (0, 0, 2, 30, 200)[number % 5])
            connection.write(stream[sent:upto])
            sent = upto
            assert decode(channel.receive())[0][-1] == f"/absent{number}"
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(1) == b""

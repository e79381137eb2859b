"""No token, no entry; and no input ends a server."""

import errno
import os
import socket
import threading
import urllib.request

import msgpack
import pytest

import crail
from crail.net import sockets
from crail.rpc.channel import SocketChannel, shake_hands
from crail.wire import namenode as calls
from crail.wire.blocks import Copy
from crail.wire.framing import LENGTH, decode_reply, encode
from crail.wire.transfers import MAP_REQUEST, Op, bind_request, transfer_request
from tests.cluster import run_cli
from tests.data import KIB, MIB, noise, raises_errno
from tests.faults.proxy import Proxy
from tests.waiting import until


@pytest.fixture(params=["namenode", "datanode", "unix"])
def dial(calm_cluster, request):
    datanode = calm_cluster.datanodes[0]
    return {
        "namenode": lambda: sockets.connect(calm_cluster.namenode.address, 60),
        "datanode": lambda: sockets.connect(datanode.address, 60),
        "unix": lambda: sockets.connect_unix(f"@crail/{datanode.id}", 60),
    }[request.param]


def everything_from(connection):
    """What the server says before it hangs up."""
    received = b""
    connection.settimeout(60)
    with connection:
        try:
            while data := connection.recv(65536):
                received += data
        except ConnectionResetError:
            pass
    return received


def framed(message):
    return LENGTH.pack(len(message)) + message


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_every_listener_refuses_a_wrong_token(dial):
    with pytest.raises(PermissionError, match="wrong token"):
        shake_hands(SocketChannel(dial()), "not the token")


@pytest.mark.parametrize(
    "opening",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        LENGTH.pack(1 << 30),
        framed(b""),
        framed(b"\xc1"),
        framed(encode(("status", ()))),
        MAP_REQUEST,
    ],
)
def test_every_listener_hangs_up_on_anything_but_the_handshake(calm_cluster, dial, opening):
    connection = dial()
    connection.sendall(opening)
    assert len(everything_from(connection)) < 200
    assert shake_hands(SocketChannel(dial()), calm_cluster.token).cluster


def test_a_newer_protocol_is_refused_by_name(dial):
    channel = SocketChannel(dial())
    channel.send(encode(("crail", 99, b"")))
    with raises_errno(errno.EPROTO, "speaks protocol 99 and the server 2"):
        decode_reply(channel.receive())


def test_a_silent_stranger_is_dropped(calm_cluster):
    members = calm_cluster.namenode, calm_cluster.datanodes[0]
    connections = [sockets.connect(member.address, 60) for member in members]
    assert [everything_from(connection) for connection in connections] == [b"", b""]


def test_the_token_never_crosses_the_wire(calm_cluster, home):
    with Proxy(calm_cluster.namenode.address, record=True) as proxy:
        calm_cluster.connect(url=proxy.address.url).put(f"{home}/f", b"in the clear")
    assert b"in the clear" in proxy.recorded
    assert calm_cluster.token.encode() not in proxy.recorded


def test_bad_calls_get_errors_and_the_connection_lives_on(calm_cluster):
    channel = SocketChannel(sockets.connect(calm_cluster.namenode.address, 60))
    shake_hands(channel, calm_cluster.token)
    cases = [
        (b"\xc1", "malformed message"),
        (b"\x91" * 5000 + b"\x00", "malformed message"),
        (encode(7), "unknown or malformed call"),
        (encode(("keep_up", ())), "unknown or malformed call"),
        (encode(({}, ())), "unknown or malformed call"),
        (encode(("get", (5,))), "get: bad path"),
        (encode(("get", ("/a", "/b"))), r"get takes \(path\)"),
        (encode(("get_many", (("/a",) * 2000,))), "at most 1024"),
        (encode(("put", ("/a", bytes(17 * KIB), None, None), 1, 1)), "put: bad value"),
        (encode(("put", ("/a", b"", None, None))), "needs a call id"),
        (encode(("put", ("/a/../b", b"", None, None), 1, 2)), "normal form"),
        (encode(("publish", (5, "/a", (), None, None), 1, 3)), "lease lapsed"),
        (msgpack.packb(("heartbeat", (5, 0, False, True))), "ended this session"),
    ]
    for request, _ in cases:
        channel.send(request)
    for _, cause in cases:
        with pytest.raises((OSError, ValueError), match=cause):
            decode_reply(channel.receive())
    channel.stream.sendall(LENGTH.pack(1 << 31))
    with raises_errno(errno.EPROTO, "over the limit"):
        decode_reply(channel.receive())


@pytest.mark.parametrize(
    "request_bytes",
    [
        transfer_request(Op.READ, Copy(1, 1, ((1 << 40, 1),)), 0, 10),
        transfer_request(Op.READ, Copy(1, 1, ((0, 1),)), 0, 1 << 31),
        transfer_request(Op.WRITE, Copy(1, 1, ((0, 1),)), 0, 4) + b"data",
        transfer_request(Op.READ_PAGES, Copy(1, 1, ((0, 1),)), 1, 10),
        MAP_REQUEST,
        b"\x63" + bytes(31),
    ],
)
def test_a_datanode_drops_a_transfer_that_it_may_not_make(calm_cluster, request_bytes):
    connection = sockets.connect(calm_cluster.datanodes[0].address, 60)
    shake_hands(SocketChannel(connection), calm_cluster.token)
    connection.sendall(bind_request(lease=5, ticket=1) + request_bytes)
    assert everything_from(connection) in (b"", bytes(8))


def test_the_mapped_arena_cannot_be_written(calm_cluster):
    with sockets.connect_unix(f"@crail/{calm_cluster.datanodes[0].id}", 60) as connection:
        shake_hands(SocketChannel(connection), calm_cluster.token)
        connection.settimeout(60)
        connection.sendall(MAP_REQUEST)
        (descriptor,) = socket.recv_fds(connection, 8, 1)[1]
    with raises_errno(errno.EBADF):
        os.pwrite(descriptor, b"x", 0)
    os.close(descriptor)


def test_pipelined_calls_are_answered_in_order_and_a_stalled_reader_costs_little(make_cluster):
    def resident():
        with open(f"/proc/{cluster.namenode.pid}/statm") as statm:
            return int(statm.read().split()[1]) * 4 * KIB

    cluster = make_cluster(0)
    fs = cluster.connect()
    fs.put_many({f"/{n}": noise(16 * KIB, n) for n in range(3)})
    channel = SocketChannel(sockets.connect(cluster.namenode.address, 60))
    shake_hands(channel, cluster.token)
    before = resident()
    requests = b"".join(framed(encode((calls.get.name, (f"/{n % 3}",)))) for n in range(6000))
    sender = threading.Thread(target=channel.stream.write, args=(requests,))
    sender.start()
    for _ in range(200):
        fs.stat("/")
    assert resident() - before < 16 * MIB
    values = [noise(16 * KIB, n) for n in range(3)]
    assert all(decode_reply(channel.receive()) == values[n % 3] for n in range(6000))
    sender.join()


def test_connecting_names_what_is_wrong(calm_cluster):
    with pytest.raises(PermissionError, match=r"the NameNode at .*wrong token"):
        calm_cluster.connect(token="wrong")
    with pytest.raises(PermissionError, match="set CRAIL_TOKEN"):
        crail.connect(calm_cluster.url)
    with pytest.raises(ValueError, match="set CRAIL_URL"):
        crail.connect()
    with pytest.raises(ValueError, match="not 'udp'"):
        calm_cluster.connect(transport="udp")
    with raises_errno(errno.EPROTO, "expected a NameNode, but a DataNode answered"):
        calm_cluster.connect(url=calm_cluster.datanodes[0].address.url)
    port = free_port()
    with pytest.raises(ConnectionError, match=f"cannot reach the NameNode at 127.0.0.1:{port}"):
        calm_cluster.connect(url=f"127.0.0.1:{port}", timeout=0.3)
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(TimeoutError):
        calm_cluster.connect(url=f"127.0.0.1:{mute.getsockname()[1]}", timeout=0.3)


def test_no_server_starts_without_a_token(tmp_path):
    for command in ["namenode"], ["datanode", "--capacity", "1Mi"]:
        result = run_cli(*command, "--dir", tmp_path, environment={"CRAIL_TOKEN": " \n"})
        assert (result.returncode, "set CRAIL_TOKEN" in result.stderr) == (1, True)


def test_a_cluster_works_over_ipv6(make_cluster):
    if not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    fs = make_cluster(1, host="[::1]").connect(transport="tcp")
    fs.put("/f", noise(MIB))
    assert fs.get("/f") == noise(MIB)


def test_servers_report_readiness_and_metrics(make_cluster):
    def fetch(port, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return opener.open(f"http://127.0.0.1:{port}{path}", timeout=60).read().decode()
        except urllib.error.HTTPError as error:
            return f"{error.code} {error.read().decode()}"

    names, data = free_port(), free_port()
    cluster = make_cluster(1, http=f"127.0.0.1:{names}", each={"http": f"127.0.0.1:{data}"})
    fs = cluster.connect(transport="tcp")
    fs.put("/f", noise(MIB))
    assert fs.get_many(["/f"]) == [noise(MIB)]
    with pytest.raises(FileNotFoundError):
        fs.get("/absent")
    assert fetch(names, "/readyz") == fetch(data, "/readyz") == "ready\n"
    assert {
        "crail_files 1.0",
        'crail_datanodes{state="live"} 1.0',
        'crail_rpc_calls_total{call="publish"} 1.0',
        'crail_rpc_errors_total{call="get"} 1.0',
        'crail_rpc_seconds_count{call="get_many"} 1.0',
        f'crail_used_bytes{{member="{cluster.datanodes[0].id}"}} 1.048576e+06',
    } <= set(fetch(names, "/metrics").splitlines())
    read = 'crail_block_bytes_total{direction="read",transport="tcp"} 1.048576e+06'
    assert read in fetch(data, "/metrics")
    cluster.namenode.kill()
    until(lambda: fetch(data, "/readyz").startswith("503 the NameNode at"))

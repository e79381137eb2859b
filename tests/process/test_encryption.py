"""What a relay between two hosts can do, which is nothing but break the connection."""

import contextlib
import errno
import json
import re
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from crail import h5
from crail.net import sockets
from crail.net.certificate import self_signed
from crail.net.tls import TlsConnection, new_context
from crail.rpc.channel import SocketChannel, shake_hands
from crail.wire.addresses import Address
from crail.wire.framing import LENGTH, decode, decode_reply, encode, encode_result
from crail.wire.handshake import PROTOCOL
from tests.cluster import Cluster, run_cli
from tests.data import KIB, MIB, noise, raises_errno
from tests.faults.proxy import Proxy
from tests.process.namenodes import ReplicatedCluster
from tests.stepping import Stepper, interrupt, succeeds_in_child
from tests.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:.*awaited")

SECRET = b"a-secret-that-must-not-be-seen"


@pytest.fixture(scope="module")
def cluster(hosts):
    """Its servers are on the first host. Its DataNode is reached through the second."""
    servers, clients = hosts
    with servers.entered():
        cluster = Cluster(1, host="0.0.0.0", each={"advertise": clients.ip}, block_size="256Ki")
    with cluster:
        with servers.entered():
            cluster.add_objectserver(advertise=clients.ip)
        members = cluster.namenode, *cluster.datanodes, *cluster.objectservers
        with clients.entered(), contextlib.ExitStack() as stack:
            for member in members:
                member.address = Address(servers.ip, port := member.address.port)
                member.relay = stack.enter_context(Proxy(member.address, (clients.ip, port), True))
            cluster.note_address(cluster.namenode)
            yield cluster


@pytest.fixture
def fs(cluster):
    with cluster.connect(url=cluster.namenode.relay.address.url) as fs:
        yield fs


@pytest.fixture(params=["namenode", "datanode"])
def server(cluster, request):
    return cluster.namenode if request.param == "namenode" else cluster.datanodes[0]


def read_message(connection):
    with connection.makefile("rb", buffering=0) as stream:
        return stream.read(*LENGTH.unpack(stream.read(LENGTH.size)))


def framed(message):
    return LENGTH.pack(len(message)) + message


def all_until_the_end(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while data := connection.recv(64 * KIB):
            received += data
    return received


@contextlib.contextmanager
def relayed(cluster, target, ip):
    """Yields a client's handshake that is under way, and a relay's sockets to both ends."""
    with socket.create_server((ip, 0)) as listener, ThreadPoolExecutor(1) as thread:
        channel = SocketChannel(sockets.connect(Address(*listener.getsockname()), 20))
        greeting = thread.submit(shake_hands, channel, cluster.token)
        with listener.accept()[0] as client, socket.create_connection(target, 20) as server:
            client.settimeout(20)
            yield greeting, client, server


def test_a_relay_sees_no_name_and_no_byte(cluster, fs):
    large = SECRET * 100_000
    fs.put(f"/{SECRET.decode()}", SECRET)
    fs.put("/large", large)
    with h5.File("/container", "w", client=fs) as file:
        file.attrs[SECRET.decode()] = 1
    assert (fs.get(f"/{SECRET.decode()}"), fs.get("/large")) == (SECRET, large)
    with fs.open("/large") as file:
        assert file.pread(len(SECRET), 10 * len(SECRET)) == SECRET
    assert len(cluster.datanodes[0].relay.recorded) > 2 * len(large)
    for member in cluster.namenode, *cluster.datanodes, *cluster.objectservers:
        assert member.relay.recorded
        assert SECRET not in member.relay.recorded


def test_what_a_relay_alters_is_not_taken(cluster, fs):
    for member, data in (cluster.namenode, noise(15 * KIB)), (cluster.datanodes[0], noise(MIB)):
        member.relay.blocks_to_garble = 1
        fs.put("/altered", data)
        assert (member.relay.blocks_to_garble, fs.get("/altered")) == (0, data)


def test_a_recorded_connection_cannot_be_replayed(cluster):
    class Recording(sockets.Connection):
        def write(self, data):
            said.append(data)
            super().write(data)

    said, fs = [], cluster.connect()
    with Recording(socket.AF_INET, 20) as connection:
        connection.dial(cluster.namenode.address)
        shake_hands(channel := SocketChannel(connection), cluster.token)
        fs.put("/once", b"")
        channel.send(encode(("remove", ("/once", False), 1, 1)))
        decode_reply(channel.receive())
    fs.put("/once", b"")
    with socket.create_connection(cluster.namenode.address, 20) as again:
        again.sendall(said[0])
        read_message(again)
        again.sendall(b"".join(said[1:]))
        all_until_the_end(again)
    assert fs.exists("/once")


def test_a_relay_with_a_certificate_of_its_own_is_refused(cluster, hosts, server):
    with relayed(cluster, server.address, hosts[1].ip) as (greeting, client, upstream):
        upstream.sendall(framed(read_message(client)))
        client.sendall(framed(read_message(upstream)))
        with (
            self_signed()[0].wrap_socket(client, server_side=True) as client,
            new_context(is_server=False).wrap_socket(upstream) as upstream,
        ):
            upstream.sendall(framed(read_message(client)))
            client.sendall(framed(read_message(upstream)))
            with pytest.raises(PermissionError, match="wrong token"):
                greeting.result()


@pytest.mark.parametrize("deceived", ["client", "both"])
def test_a_relay_cannot_talk_either_side_out_of_tls(cluster, hosts, server, deceived):
    # On the server's own host, the relay can pass for a local client that needs no TLS.
    with contextlib.ExitStack() as stack:
        stack.enter_context(hosts[0].entered())
        target = ("127.0.0.1", server.address.port) if deceived == "both" else server.address
        greeting, client, upstream = stack.enter_context(relayed(cluster, target, hosts[0].ip))
        *hello, wants_tls = decode(read_message(client))
        upstream.sendall(framed(encode((*hello, deceived == "client"))))
        challenge, has_tls = decode_reply(read_message(upstream))
        assert (wants_tls, has_tls) == (True, deceived == "client")
        client.sendall(framed(encode_result((challenge, False))))
        if has_tls:
            upstream = stack.enter_context(new_context(is_server=False).wrap_socket(upstream))
        upstream.sendall(framed(read_message(client)))
        client.sendall(framed(read_message(upstream)))
        with pytest.raises(PermissionError, match="wrong token"):
            greeting.result()


def test_a_server_speaks_only_tls_1_3_to_another_host(server):
    older = new_context(is_server=False)
    older.minimum_version = older.maximum_version = ssl.TLSVersion.TLSv1_2
    with socket.create_connection(server.address, 20) as connection:
        connection.sendall(framed(encode(("crail", PROTOCOL, bytes(16), False))))
        assert decode_reply(read_message(connection))[1] is True
        with pytest.raises((ssl.SSLError, ConnectionError)):
            older.wrap_socket(connection)


def test_nothing_that_came_in_the_clear_passes_for_encrypted(cluster, hosts):
    with relayed(cluster, cluster.namenode.address, hosts[1].ip) as (greeting, client, upstream):
        upstream.sendall(framed(read_message(client)) + framed(b"slipped in"))
        client.sendall(framed(read_message(upstream)) + framed(b"slipped in"))
        assert b"did not wait for TLS" in all_until_the_end(upstream)
        with raises_errno(errno.EPROTO, "more than its challenge"):
            greeting.result()


@pytest.mark.parametrize("local_at", ["the client", "the server", "both"])
def test_a_connection_that_looks_local_at_one_end_is_encrypted(cluster, hosts, server, local_at):
    listen = hosts[0].ip if local_at == "the server" else "127.0.0.1"
    target = hosts[0].ip if local_at == "the client" else "127.0.0.1"
    with hosts[0].entered(), Proxy((target, server.address.port), (listen, 0)) as forward:
        with contextlib.closing(SocketChannel(sockets.connect(forward.address, 20))) as channel:
            assert shake_hands(channel, cluster.token).tls
        assert isinstance(channel.stream, TlsConnection) == (local_at != "both")


def test_an_idle_connection_keeps_little_of_what_it_has_carried(cluster, server):
    def kept_after(connections):
        for _ in range(connections):
            client = stack.enter_context(cluster.connect())
            client.put_many(values)
            assert client.get_many(values) == list(values.values())
        status = Path(f"/proc/{server.pid}/status").read_text()
        return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) * KIB

    is_namenode = server is cluster.namenode
    size, count = (16 * KIB, 128) if is_namenode else (256 * KIB, 2)
    values = {f"/idle/{number}": noise(size) for number in range(count)}
    with contextlib.ExitStack() as stack:
        before = kept_after(4)
        assert (kept_after(24) - before) / 24 < 512 * KIB


def test_a_client_is_safe_under_interrupts_and_forks(cluster, fs):
    fs.put("/steady", data := noise(40 * KIB))
    stepper = Stepper(interrupt)
    while stepper.goes_on:
        stepper.run(lambda: fs.get("/steady"))
        assert fs.get("/steady") == data, stepper.place
    assert succeeds_in_child(lambda: fs.put("/copy", fs.get("/steady")))
    assert fs.get("/copy") == data


@pytest.mark.parametrize("tls", [True, False])
def test_standbys_and_repairs_are_encrypted_unless_tls_is_off(hosts, tls):
    home, other = hosts
    # Servers reach each other only through relays, which have the other host's address.
    options = {"advertise": other.ip} | ({} if tls else {"no_tls": True})
    with contextlib.ExitStack() as stack, home.entered():
        with other.entered():
            proxies = (Proxy((home.ip, port), (other.ip, port), True) for port in (1, 2, 3))
            relays = [stack.enter_context(proxy) for proxy in proxies]
        cluster = ReplicatedCluster(0, 1, listen=f"{home.ip}:1", each=options, **options)
        stack.enter_context(cluster).add_namenode(listen=f"{home.ip}:2")
        cluster.add_datanode(listen=f"{home.ip}:3")
        fs = cluster.connect(transport="shm")
        fs.put("/small", SECRET)
        fs.put("/large", SECRET.upper() * 10_000)
        with other.entered():
            cluster.add_datanode(listen=f"{other.ip}:4")
        until(lambda: len(relays[2].recorded) > len(SECRET) * 10_000)
        assert (SECRET in relays[0].recorded) != tls
        assert (SECRET.upper() in relays[2].recorded) != tls
        assert json.loads(cluster.cli("status", "--json").stdout)["tls"] == tls
        shown = "TLS 1.3" if tls else "TLS is off on the NameNode, DataNode data0, DataNode data1"
        assert shown in cluster.cli("doctor").stdout


@pytest.mark.parametrize("command", [["namenode", "--dir=d"], ["objectserver"]])
def test_a_server_beyond_loopback_refuses_a_short_token(hosts, tmp_path, command):
    environment = {"CRAIL_TOKEN": "fifteen-letters", "CRAIL_URL": "crail://127.0.0.1:1"}
    with hosts[0].entered():
        result = run_cli(*command, "--listen=:0", environment=environment, cwd=tmp_path)
    assert (result.returncode, "at least 16 characters" in result.stderr) == (1, True)
    assert not list(tmp_path.iterdir())

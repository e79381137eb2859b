"""The RPC server on send and receive. It runs in a thread here, so that its work can be seen."""

import asyncio
import contextlib
import errno
import gc
import os
import threading

import pytest
import uvloop

from crail.net.rdma.connection import INLINE, SEND, SIGNALED, QueuePair
from crail.net.rdma.discovery import Host
from crail.net.rdma.messages import Messenger, Queues
from crail.net.rdma.settings import RPC_BUFFER
from crail.net.rdma.verbs import Completions
from crail.rpc import rdma
from crail.rpc.channel import shake_hands
from crail.rpc.client import RpcClient
from crail.rpc.dispatcher import Dispatcher
from crail.rpc.policy import TransportPolicy
from crail.rpc.rdma_channel import QueueSizes, RdmaChannel
from crail.rpc.security import ServerSecurity
from crail.rpc.server import RpcServer
from crail.rpc.tcp import TcpLink
from crail.wire import limits
from crail.wire.addresses import Address, parse_address
from crail.wire.calls import call
from crail.wire.framing import decode_reply, encode
from crail.wire.handshake import Greeting
from tests.data import KIB, MIB, noise, raises_errno
from tests.rdma.rig import ADDRESS
from tests.rdma.tools import holdings
from tests.waiting import until

TOKEN = "secret"


@call
def echo(data: bytes) -> bytes: ...


@call
def hold() -> None: ...


@call
def cpus() -> tuple[int, ...]: ...


@call
def who() -> str: ...


class Server:
    def __init__(self, port=0):
        self.loop = uvloop.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        self.go_on = asyncio.Event()
        self.rpc = None
        try:
            self.rpc = RpcServer(
                Dispatcher([echo, hold, cpus, who], self),
                ServerSecurity(TOKEN),
                Greeting("Test", "c"),
            )
            listening = self.rpc.listen(Address("127.0.0.1", port), ADDRESS)
            self.address = asyncio.run_coroutine_threadsafe(listening, self.loop).result()
        except BaseException:
            self.close()
            raise

    def echo(self, data):
        return data

    async def hold(self):
        await self.go_on.wait()

    def who(self, *, caller):
        return str(caller)

    def cpus(self):
        return tuple(os.sched_getaffinity(0))

    @property
    def connections(self):
        return len(self.rpc._tcp.all() + self.rpc._listeners[0].connections.all())

    def is_current(self):
        return threading.current_thread() is self.thread

    def client(self, token=TOKEN):
        return contextlib.closing(
            RpcClient(self.address, token, "Test", 60, "", TransportPolicy("rdma"))
        )

    def dial(self, *shape):
        return RdmaChannel(parse_address(self.rpc.greeting.rdma), 30, *shape)

    def channel(self):
        channel = self.dial()
        shake_hands(channel, TOKEN)
        return channel

    def works(self):
        with self.client() as client:
            return client.call(echo, b"still here") == b"still here"

    def close(self):
        if not self.loop.is_closed():
            if self.rpc:
                self.loop.call_soon_threadsafe(self.rpc.close)
            self.loop.call_soon_threadsafe(self.loop.call_soon, self.loop.stop)
            self.thread.join()
            self.loop.close()


@pytest.fixture(scope="module")
def gid():
    return Host().listening_gid(ADDRESS)


@pytest.fixture
def serve(configure, gid, monkeypatch):
    # Reading the table of GIDs again for each server would take the guest a second or two.
    monkeypatch.setattr(Host, "listening_gid", lambda *_: gid)
    with contextlib.ExitStack() as servers:

        def start(port=0, **settings):
            configure("rpc", **settings)
            return servers.enter_context(contextlib.closing(Server(port)))

        yield start


def request(data):
    return encode(("echo", (data,)))


def test_tcp_carries_only_the_first_contact(serve, watch):
    on_tcp = watch(TcpLink, "data_received", lambda _, link, data: data)
    with serve().client() as client:
        # The pipeline has a connection to itself, so the calls within it have to make another.
        words = ((client.call(echo, word),) for word in (b"one", b"two", b"three"))
        assert client.pipeline(echo, words) == [b"one", b"two", b"three"]
    assert len(on_tcp) == 2  # The two steps of one handshake.


@pytest.mark.parametrize("queues", [{}, {"recv_queue": 1, "send_queue": 1}], ids=["default", "1"])
def test_messages_of_any_size(serve, queues):
    with serve(**queues).client() as client:
        for size in 0, *range(RPC_BUFFER - 17, RPC_BUFFER - 9), 2 * RPC_BUFFER, MIB + 1:
            assert client.call(echo, noise(size)) == noise(size)


@pytest.mark.parametrize("recv_queue", [1, 2, 7])
def test_a_burst_waits_for_recv_queue_and_loses_nothing(serve, recv_queue):
    """A queue pair here is set never to retry for want of a buffer: one overrun would break it."""
    server = serve(recv_queue=recv_queue)
    channel, messages = server.channel(), [noise(n * 500) for n in range(40)]
    channel.send(encode(("hold", ())))
    channel.set_timeout(1)
    sent = 0
    with contextlib.suppress(TimeoutError):
        for sent in range(1, 40):  # noqa: B007
            channel.send(request(b"early"))
    # Credit for the call that is being served may have come back, and none for any after it.
    assert sent - 1 in range(recv_queue // 2, recv_queue + 1)
    server.loop.call_soon_threadsafe(server.go_on.set)
    channel.set_timeout(30)
    for message in messages:
        channel.send(request(message))
    expected = [None, *[b"early"] * sent, *messages]
    assert [decode_reply(channel.receive()) for _ in expected] == expected


@pytest.mark.parametrize("send_queue", [1, 3])
def test_send_queue_bounds_the_sends_in_flight(serve, watch, send_queue):
    server = serve(send_queue=send_queue)
    in_flight = watch(
        Messenger, "_send", lambda _, m, *sent: server.is_current() and m._posted - m._completed
    )
    with server.client() as client:
        client.call(echo, noise(100 * KIB))
    assert max(in_flight) == send_queue


@pytest.mark.parametrize(("max_inline", "expected"), [(0, [0, 0]), (40, [INLINE, 0])])
def test_max_inline(serve, watch, max_inline, expected):
    server = serve(max_inline=max_inline)
    channel = server.channel()
    flags = watch(QueuePair, "post", lambda _, *post: post[3] if server.is_current() else None)
    for data in b"short", noise(40):
        channel.send(request(data))
        assert decode_reply(channel.receive()) == data
    until(lambda: len(flags) == 4)
    assert [each & INLINE for each in flags if each is not None] == expected


@pytest.mark.parametrize("poll_size", [1, 3])
def test_poll_size_bounds_each_poll(serve, watch, poll_size):
    server = serve(poll_size=poll_size)
    channels = [server.channel() for _ in range(5)]
    taken = watch(Completions, "poll", lambda found, *_: server.is_current() and len(found))
    busy, all_sent = threading.Event(), threading.Event()
    server.loop.call_soon_threadsafe(lambda: (busy.set(), all_sent.wait(60)))
    busy.wait(60)
    for channel in channels:
        channel.send(request(b"x"))
    all_sent.set()
    assert [decode_reply(channel.receive()) for channel in channels] == [b"x"] * 5
    assert max(taken) == poll_size


@pytest.mark.parametrize(("cluster_size", "queues"), [(1, 5), (2, 3), (5, 1)])
def test_cluster_size_connections_share_a_completion_queue(serve, cluster_size, queues):
    server = serve(cluster_size=cluster_size)
    gc.collect()
    before = holdings()["cq"]
    channels = [server.channel() for _ in range(5)]
    assert holdings()["cq"] - before == len(channels) + queues


@pytest.mark.parametrize("polling", [True, False])
def test_polling_spins_and_waiting_does_not(serve, watch, polling):
    server = serve(polling=polling)
    armed = watch(Completions, "arm", lambda *_: server.is_current())
    channel = server.channel()
    channel.send(request(b"x"))
    assert decode_reply(channel.receive()) == b"x"
    polls = watch(Completions, "poll", lambda *_: None)
    for _ in range(20):
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), server.loop).result()
    assert (len(polls) >= 20, any(armed)) == (polling, not polling)


def test_a_handler_knows_its_caller(serve):
    with serve().client() as client:
        address, transport = client.call(who).split()
    assert (parse_address(address).host, transport) == (ADDRESS, "(rdma)")


def test_affinity(serve):
    last = max(os.sched_getaffinity(0))
    with serve(affinity=last).client() as client:
        assert client.call(cpus) == (last,)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_inline": RPC_BUFFER}, "CRAIL_RPC_MAX_INLINE=8192 is more than"),
        ({"recv_queue": 32768, "cluster_size": 1 << 20}, "CRAIL_RPC_.* needs max_"),
        ({"recv_queue": 4000, "cluster_size": 1}, "bytes for each connection"),
        ({"cluster_size": 1 << 20}, "CRAIL_RPC_CLUSTER_SIZE.* needs max_cqe"),
    ],
)
def test_what_the_device_cannot_do_is_refused_at_the_start(serve, settings, cause):
    with pytest.raises(ValueError, match=cause):
        serve(**settings)


def test_a_wrong_token_is_refused_over_rdma_too(serve):
    server = serve()
    with pytest.raises(PermissionError, match="wrong token"):
        shake_hands(server.dial(), "wrong")
    stranger = server.dial()
    stranger.send(request(b"let me in"))
    with raises_errno(errno.EPROTO, "expected Crail's handshake"):
        decode_reply(stranger.receive())
    until(lambda: not server.connections)


def test_bad_clients_lose_only_their_own_connections(serve):
    server = serve(recv_queue=2)
    good = server.channel()

    with pytest.raises(ConnectionRefusedError, match="this version of Crail's RDMA protocol"):
        server.dial(QueueSizes(Queues(receives=2, sends=2, buffer=16)))

    long_winded = server.dial()
    long_winded.send(bytes(limits.HANDSHAKE_BYTES + 1))
    with raises_errno(errno.EPROTO, "over the limit of 1024"):
        decode_reply(long_winded.receive())

    headless = server.channel()
    headless.pair.post(1 << 19, SEND, SIGNALED, ())
    with raises_errno(errno.EPROTO, "no header"):
        decode_reply(headless.receive())

    greedy = server.channel()
    greedy.send(encode(("hold", ())))
    greedy._messenger._credits = 4
    with contextlib.suppress(OSError):
        for _ in range(4):
            greedy.send(request(b"more"))

    until(lambda: server.connections == 1)
    good.send(request(b"fine"))
    assert decode_reply(good.receive()) == b"fine"


@pytest.mark.parametrize("step", ["accept", "establish"])
def test_a_connection_that_fails_half_way_does_not_end_the_server(serve, monkeypatch, step):
    server = serve()

    def fail(*_):
        raise OSError(errno.ENOMEM, "out of queue pairs")

    with monkeypatch.context() as patch:
        patch.setattr(QueuePair, step, fail)
        with pytest.raises(OSError, match="out of queue pairs"):
            server.dial()
    until(lambda: not server.connections)
    assert server.works()


def test_a_crowded_server_closes_the_longest_idle_connection(serve, monkeypatch):
    monkeypatch.setattr(limits, "CONNECTIONS", 2)
    monkeypatch.setattr(limits, "UNPROVED_CONNECTIONS", 1)
    server = serve()
    used, idle = server.channel(), server.channel()
    _strangers = [server.dial() for _ in range(3)]
    for channel in idle, used:
        channel.send(request(b"kept"))
        assert decode_reply(channel.receive()) == b"kept"
    _newcomer = server.channel()
    until(lambda: server.connections == 2)
    used.send(request(b"still kept"))
    assert decode_reply(used.receive()) == b"still kept"


def test_a_client_that_vanishes_without_a_word_is_found_out(serve, monkeypatch, watch):
    monkeypatch.setattr(rdma, "_PROBE_SECONDS", 0.1)
    server = serve()
    idle, vanished = server.channel(), server.channel()
    vanished.pair.close()  # Its rdma_cm id stays, so the server is told nothing.
    until(lambda: server.connections == 1)
    idle.send(request(b"awake"))
    assert decode_reply(idle.receive()) == b"awake"


def test_shutdown_tells_the_clients_and_leaves_nothing(serve):
    def verbs_objects():
        return {kind: count for kind, count in holdings().items() if kind != "descriptors"}

    gc.collect()
    before = verbs_objects()
    server = serve()
    channel = server.channel()
    channel.send(encode(("hold", ())))
    assert verbs_objects()["qp"] == before["qp"] + 2
    server.loop.call_soon_threadsafe(server.rpc.close)
    with pytest.raises(ConnectionResetError):
        channel.receive()
    channel.close()
    until(lambda: verbs_objects() == before)


def test_a_client_follows_a_restart(serve):
    server = serve()
    with server.client() as client:
        assert client.call(echo, b"before") == b"before"
        server.close()
        serve(port=server.address.port)
        assert client.call(echo, b"after") == b"after"

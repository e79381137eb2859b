"""What is over a limit is refused by name, by servers that have little memory to spare."""

import contextlib
import errno
import re
import resource
from pathlib import Path

import pytest

from crail.net import sockets
from crail.rpc.channel import SocketChannel, shake_hands
from crail.wire import limits
from crail.wire.framing import TAG_BYTES, TAGGED, decode_reply, encode
from tests.cluster import Cluster
from tests.data import raises_errno

LARGE = limits.MESSAGE_BYTES - 100
LONG = limits.REQUEST_TEXT_BYTES - 100
MANY = limits.REQUEST_ITEMS - 100


def cap_memory(pid, spare):
    used = int(re.search(r"VmData:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10
    resource.prlimit(pid, resource.RLIMIT_DATA, (used + spare, used + spare))


@pytest.fixture(scope="module")
def capped():
    with Cluster(0) as cluster:
        cluster.connect().put("/kept", b"whole")  # Starts the thread that syncs.
        cap_memory(cluster.namenode.pid, 4 * limits.MESSAGE_BYTES)
        yield cluster
        assert cluster.connect().get("/kept") == b"whole"


def admitted(cluster, address):
    channel = SocketChannel(sockets.connect(address, 60))
    shake_hands(channel, cluster.token)
    return channel


def ask_all(channel, requests):
    """Returns the results. Tagged requests go some hundreds at a time, and share their syncs."""
    results = []
    for start in range(0, len(requests), 500):
        for tag, request in enumerate(some := requests[start : start + 500]):
            channel.send(bytes([TAGGED]) + tag.to_bytes(4) + encode(request))
        replies = sorted(bytes(channel.receive()) for _ in some)
        results += [decode_reply(reply[TAG_BYTES:]) for reply in replies]
    return results


def array_of(count):
    return b"\xdd" + count.to_bytes(4)


REQUESTS = {
    "long path": (lambda: encode(("get", ("/" * LONG,))), "at most 4096"),
    "long new path": (lambda: encode(("mkdir", ("/a" * (LONG // 2), None), 1, 1)), "at most 4096"),
    "deep path": (lambda: encode(("mkdir", ("/a" * 257, None), 2, 1)), "256 names deep"),
    "large value": (
        lambda: encode(("put", ("/a", bytes(LARGE), None, None), 3, 1)),
        "at most 16384",
    ),
    "large batch": (lambda: encode(("stat_many", (("/a",) * MANY,))), "at most 1024"),
    "many wrong blocks": (
        lambda: encode(("publish", (1, "/a", (None,) * MANY, None, None), 4, 1)),
        "bad written.0",
    ),
    "many wrong keys": (lambda: encode(("give_back", (1, ((-1,) * MANY, ())))), "bad returned"),
    "large attribute": (
        lambda: encode(("set_attrs", ("/kept", (("k", bytes(LARGE)),)), 7, 1)),
        "at most 4096",
    ),
    "many attributes": (
        lambda: encode(
            ("set_attrs", ("/kept", [(str(n), bytes(4096)) for n in range(4096)]), 8, 1)
        ),
        "4096 bytes in all",
    ),
    "many small puts": (
        lambda: encode(("put_each", (("/a",) * 2000, (bytes(16384),) * 2000, None, None), 9, 1)),
        "at most 128",
    ),
    "long bucket URL": (lambda: encode(("attach", ("/b", ("u" * LONG,), "", 0))), "at most 4096"),
    "long listing": (
        lambda: encode(("merge_listing", (1, 1, 0, (("k" * 800, 0, "", 0.0),) * 6000, (), True))),
        "at most 1024",
    ),
    "many holds": (lambda: encode(("list_holds", (1, 1, ((1, 1),) * 10_000, True))), "most 1024"),
    "many cuts": (
        lambda: encode(("add_split_inputs", (1, (("/a", (1, 1, 0, bytes(LARGE))),), True), 10, 1)),
        "at most 8388608",
    ),
    "many arguments": (lambda: encode(("get", (None,) * MANY)), "get"),
    "long name of a call": (lambda: encode((bytes(LARGE), ())), "unknown or malformed call"),
    "wide text": (lambda: encode(("get", ("😀" + "x" * LARGE,))), "bytes of text"),
    "deep nesting": (lambda: b"\x91" * MANY, "nested too deeply"),
    "endless nesting": (lambda: b"\x91" * LARGE, "over 32768 items"),
    "arrays that are only announced": (lambda: array_of(MANY) * 1000 + bytes(MANY), "32768 items"),
    "long array": (lambda: array_of(LARGE) + b"\x80" * LARGE, "over 32768 items"),
    "many lists": (lambda: array_of(999) + (array_of(MANY) + b"\x90" * MANY) * 999, "32768 items"),
    "small map": (lambda: encode(("mkdir", ("/a", {bytes(999): 0}), 5, 1)), "malformed"),
    "large map": (lambda: encode(("mkdir", ("/a", {bytes(LARGE): 0}), 6, 1)), "has a map"),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_over_a_limit_gets_a_short_refusal(capped, name):
    request, cause = REQUESTS[name]
    with contextlib.closing(admitted(capped, capped.namenode.address)) as channel:
        channel.send(request())
        reply = channel.receive()
        assert len(reply) < 500
        with pytest.raises((OSError, ValueError), match=cause):
            decode_reply(reply)
        channel.send(encode(("get", ("/kept",))))
        assert decode_reply(channel.receive()) == b"whole"


def test_paths_work_up_to_their_limits_and_no_further(capped):
    fs = capped.connect()
    for path in "/d" * 256, "/" + "é" * 127 + "x", ("/" + "n" * 255) * 16:
        fs.put(path, b"x")
        assert fs.get(path) == b"x"
    for path, limit in [
        ("/e" * 257, "256 names"),
        ("/" + "é" * 128, "255 bytes"),
        (("/" + "m" * 255) * 16 + "/x", "4096 bytes"),
    ]:
        with raises_errno(errno.ENAMETOOLONG, limit):
            fs.put(path, b"x")


def test_batches_larger_than_a_message_are_split(capped):
    fs = capped.connect()
    files = {f"/batch/{n}": n.to_bytes(4) * 4096 for n in range(2500)}
    assert sum(map(len, files.values())) > limits.MESSAGE_BYTES
    fs.put_many(files)
    assert fs.get_many(files) == list(files.values())
    fs.remove("/batch", recursive=True)
    assert fs.stat_many(["/" + "p" * 4000] * 10_000) == [None] * 10_000


@pytest.fixture
def channel(capped):
    with contextlib.closing(admitted(capped, capped.namenode.address)) as channel:
        yield channel


def test_evictable_directories_are_counted(capped, channel):
    paths = [f"/caches/{n}" for n in range(limits.EVICTABLE_DIRECTORIES)]
    ask_all(channel, [("set_evictable", (p, None, True), 100 + n, 1) for n, p in enumerate(paths)])
    fs = capped.connect()
    with raises_errno(errno.ENOSPC, "1024 directories are evictable"):
        fs.mkdir("/caches/more", evictable=True)
    fs.remove(paths[0])
    fs.mkdir("/caches/more", evictable=True)


def test_backed_directories_and_their_pins_are_counted(capped, channel):
    fs, options = capped.connect(), ("file:///bucket", True)
    names = [f"/backed/0/{n}" for n in range(limits.PINS + 1)]
    fs.put_many(dict.fromkeys(names, b""))
    attach = [("attach", (f"/backed/{n}", options, "", 0)) for n in range(257)]
    ask_all(channel, attach[:1])
    pin = [("pin", (name,), 10_000 + n, 1) for n, name in enumerate(names)]
    ask_all(channel, pin[:-1])
    with raises_errno(errno.ENOSPC, "16384 pins"):
        ask_all(channel, pin[-1:])
    ask_all(channel, attach[1:-1])
    with raises_errno(errno.ENOSPC, "256 backed directories"):
        ask_all(channel, attach[-1:])


def test_holds_and_their_holders_are_counted(make_cluster):
    cluster = make_cluster(1, lease_time=3600)
    cluster.connect().put("/f", bytes(limits.SMALL_VALUE + 1))
    cap_memory(cluster.namenode.pid, 4 * limits.MESSAGE_BYTES)
    with contextlib.closing(admitted(cluster, cluster.namenode.address)) as channel:
        join = [("begin_listing_holds", (n + 1,)) for n in range(limits.WATCHED_CONNECTIONS + 1)]
        ticket, *_ = ask_all(channel, join[:-1])
        with raises_errno(errno.ENFILE, "16384 clients"):
            ask_all(channel, join[-1:])
        for start in range(0, limits.HOLDS, limits.BATCH):
            holds = [(number, 1) for number in range(start, start + limits.BATCH)]
            assert ask_all(channel, [("list_holds", (1, ticket, holds, False))]) == [True]
        with raises_errno(errno.EMFILE, "262144 files"):
            ask_all(channel, [("hold_file", ("/f", 1, limits.HOLDS))])

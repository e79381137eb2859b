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
from crail.wire.framing import decode_reply, encode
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

"""A NameNode gets every call with arguments of the right types, in no sensible order.

It must refuse what makes no sense, keep serving, and write a journal that it can replay.
"""

import contextlib
import inspect
import os
import random
import types
import typing
from collections import defaultdict

import pytest

from crail.net import sockets
from crail.rpc.channel import SocketChannel, shake_hands
from crail.wire import backing, namenode
from crail.wire.blocks import pack_placed
from crail.wire.calls import calls_in
from crail.wire.framing import TAG_BYTES, TAGGED, decode, encode

CALLS = [*calls_in(namenode), *calls_in(backing)]
ROUNDS = 5000
PATHS = ["/a", "/b", "/a/x", "/a/y", "/b/x", "/b/x/y", "/c/z"]
ODD_TEXTS = ["", "/", "//", "/a/", "/a/../b", "a\0", "/\0", "é" * 200, "x/", "posix.times"]
NUMBERS = [0, 0, 1, 1, 2, 3, 4096, 1 << 20]
ODD_NUMBERS = [-1, 255, 1 << 32, 1 << 50, (1 << 63) - 1, (1 << 64) - 1]
FLOATS = [1000.0, 1000.0, 1e-300, 1e300, 0.0, float("inf"), float("nan")]
# The parameters that take the numbers in a call's reply. Any other gets those of any reply.
FEEDS = {
    "attach": "session",
    "join": "session",
    "open_lease": "lease",
    "take_jobs": "job",
    "begin_splits": "id",
    "begin_listing_holds": "ticket",
    "stage": "draft",
}


class Arguments:
    def __init__(self, seed):
        self.rng, self.learned = random.Random(seed), defaultdict(list)

    def learn(self, call, reply):
        if isinstance(reply, tuple):
            for part in reply:
                self.learn(call, part)
        elif type(reply) is int and reply:
            self.learned[FEEDS.get(call.name)].append(reply)

    def make(self, shape, name):
        rng, origin, parts = self.rng, typing.get_origin(shape), typing.get_args(shape)
        is_odd = rng.random() < 0.1
        if origin is typing.Annotated:
            return self.make(parts[0], name)
        if origin in (typing.Union, types.UnionType):
            return self.make(rng.choice(parts), name)
        if origin is typing.Literal:
            return rng.choice(parts)
        if origin is tuple:
            parts = parts[:1] * rng.randrange(3) if parts[-1] is ... else parts
            return [self.make(part, name) for part in parts]
        if hasattr(shape, "_fields"):
            return [self.make(part, field) for field, part in shape.__annotations__.items()]
        if shape is str:
            paths = name in ("path", "paths", "old", "new", "files", "inputs")
            return rng.choice(ODD_TEXTS if is_odd else PATHS if paths else ["x", "y", "x/y"])
        if shape is bytes:
            placed = pack_placed([[abs(self.make(int, None)) for _ in range(4)]])
            return rng.choice([b"", b"x", bytes(8), placed])
        if shape is int:
            is_fed = name in FEEDS.values()
            known = self.learned[name if is_fed else None][-4:]
            usual = [1 << 24] if name == "capacity" else (known if is_fed else known + NUMBERS)
            numbers = ODD_NUMBERS if is_odd or not usual else usual
            # Replies depend on timing. Unlike `choice`, this draws alike however many there are.
            return numbers[int(rng.random() * len(numbers))]
        if shape is float and name == "ttl":
            return 1000.0  # A short one on the root would rightly remove every file.
        return rng.choice({float: FLOATS, bool: [False, True], types.NoneType: [None]}[shape])


def parameters(call):
    return [(call._hints[name], name) for name in inspect.signature(call._stub).parameters]


@pytest.mark.parametrize("seed", range(int(os.environ.get("CRAIL_TEST_SEEDS", 1))))
def test_no_call_harms_a_namenode(make_cluster, seed):
    cluster, arguments = make_cluster(0), Arguments(seed)
    cluster.connect().put("/kept", b"whole")
    shapes, sent, served = {call: parameters(call) for call in CALLS}, [], set()
    with contextlib.closing(SocketChannel(sockets.connect(cluster.namenode.address, 60))) as link:
        shake_hands(link, cluster.token)
        for number in range(ROUNDS):
            call = arguments.rng.choice(CALLS)
            values = [arguments.make(*each) for each in shapes[call]]
            sent.append((call, values))
            # A tagged call that waits holds up no other, so the reply to `peers` ends the round.
            link.send(bytes([TAGGED]) + number.to_bytes(4) + encode((call.name, values, 1, number)))
            link.send(encode(("peers", ())))
            while (reply := link.receive())[0] == TAGGED:
                call, values = sent[int.from_bytes(reply[1:TAG_BYTES])]
                error, result = decode(reply[TAG_BYTES:])
                if error is None:
                    served.add(call)
                    arguments.learn(call, result)
                else:
                    is_refusal = error[0] in ("OSError", "ValueError") and "its log" not in error[2]
                    assert is_refusal, (call.name, values, error)
    assert len(served) > len(CALLS) * 2 / 3
    cluster.namenode.restart()
    assert cluster.connect().get("/kept") == b"whole"
    assert "Traceback" not in cluster.namenode.log.read_text()

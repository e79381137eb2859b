"""Tagged messages, at both ends of a connection."""

import asyncio
import contextlib
import random
import socket
import time

import pytest

from crail.net import sockets
from crail.rpc.backlog import Backlog, Single
from crail.rpc.channel import SocketChannel, shake_hands
from crail.rpc.loop_channel import LoopChannel
from crail.rpc.tagged import LateReplies
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.errors import ProtocolError
from crail.wire.framing import TAG_BYTES, TAGGED, TAGGED_START, decode, encode
from tests.data import MIB


def framed(tag, message):
    return TAGGED_START.pack(len(message) + TAG_BYTES, TAGGED, tag) + message


def replies(channel, count):
    messages = (bytes(channel.receive()) for _ in range(count))
    return {int.from_bytes(it[1:TAG_BYTES]): decode(it[TAG_BYTES:]) for it in messages}


@pytest.fixture
def channel(cluster):
    connection = sockets.connect(cluster.namenode.address, 60)
    with contextlib.closing(SocketChannel(connection)) as channel:
        shake_hands(channel, cluster.token)
        yield channel


def test_more_waiting_calls_than_the_limit_are_all_answered(channel, home):
    # Adding up is answered later, so these fill the server's room for waiting calls.
    tags = range(limits.TAGGED_CALLS + 200)
    channel.connection.write(b"".join(framed(tag, encode(("usage", (home,)))) for tag in tags))
    assert {tag: error for tag, (error, _) in replies(channel, len(tags)).items()} == dict.fromkeys(
        tags
    )


@pytest.mark.parametrize(("size", "most"), [(9, limits.TAGGED_CALLS), (4 * MIB, 8)])
async def test_waiting_calls_are_bounded_in_number_and_in_bytes(size, most):
    sent, waiting = [], []
    late = LateReplies(sent.append, pytest.fail)
    while not late.is_full:
        waiting.append(asyncio.Future())
        late.add(b"tag", waiting[-1], size)
    assert len(waiting) == most
    waiting[0].set_result(b"reply")
    await asyncio.sleep(0)
    assert (sent, late.is_full) == ([b"tagreply"], False)


async def test_a_reply_restarts_the_time_out_of_later_requests_alone_and_not_for_ever():
    backlog = Backlog()
    overtaken, _, behind = requests = [Single(calls.get, ("/",), asyncio.Future()) for _ in "abc"]
    backlog.queue += requests
    backlog.next_messages()
    now = time.monotonic()
    backlog.take(2)
    backlog.answered_at, backlog.answered_tag = now + 9, 2
    assert backlog.take_older_than(now + 5) == [overtaken]
    backlog.answered_at = now + limits.REMEMBER_SECONDS
    assert backlog.take_older_than(backlog.answered_at - limits.RETRY_SECONDS) == [behind]


def test_a_damaged_request_gets_an_error_and_spoils_no_other(channel, home):
    choices = random.Random(0)
    for tag in range(0, 400, 2):
        channel.connection.write(framed(tag, choices.randbytes(choices.randrange(30))))
        channel.connection.write(framed(tag + 1, encode(("stat", (home,)))))
    assert all(bool(error) != tag % 2 for tag, (error, _) in replies(channel, 400).items())
    uneven = "put_each", ((f"{home}/a", f"{home}/b"), (b"",), None, None), 1, 1
    channel.connection.write(framed(7, encode(uneven)))
    assert "a value for each path" in replies(channel, 1)[7][0][2]


@contextlib.contextmanager
def channel_and_peer():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connection = sockets.connect(sockets.Address(*listener.getsockname()), 60)
        with connection, listener.accept()[0] as peer:
            yield LoopChannel(SocketChannel(connection), asyncio.get_running_loop()), peer


async def test_replies_are_put_together_however_they_are_cut():
    choices = random.Random(1)
    sizes = choices.choices([0, 1, 300, 70_000, MIB - 9, MIB + 1], [9, 9, 9, 9, 1, 1], k=150)
    sent = [(tag, choices.randbytes(size)) for tag, size in enumerate(sizes)]
    rest, received = memoryview(b"".join(framed(*reply) for reply in sent)), []
    with channel_and_peer() as (channel, peer):
        peer.setblocking(False)
        while len(received) < len(sent):
            with contextlib.suppress(BlockingIOError):
                rest = rest[peer.send(rest[: choices.choice([1, 7, 5000, 300_000])]) :]
            received += ((tag, bytes(reply)) for tag, reply in channel.receive())
    assert received == sent


@pytest.mark.parametrize("start", [(9, 0x92, 0), (4, TAGGED, 0), (1 << 31, TAGGED, 0)])
async def test_a_reply_without_a_tag_or_of_a_wrong_length_is_refused(start):
    with channel_and_peer() as (channel, peer):
        peer.sendall(TAGGED_START.pack(*start))
        with pytest.raises(ProtocolError):
            list(channel.receive())

"""A file that stays open keeps what it has published, however soon another client replaces it.

These drive the mount's open file in this process, so that they can step in before a commit's reply.
"""

import os

import pytest

from crail.client import internal
from crail.client.internal import Reader, session_of
from crail.mount.files import OpenFile
from crail.mount.metadata import Metadata
from crail.mount.nodes import NodeTable
from crail.rpc.channel import SocketChannel
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.framing import decode
from tests.process.namenodes import ReplicatedCluster
from tests.waiting import until

BLOCK = 64 << 10
LARGE, PAGED = 3 * BLOCK, (limits.PAGE_OF_BLOCKS + 1) * BLOCK
COMMITS = {"put", "put_and_hold", "rewrite_value", "publish_placed", "rewrite", "publish_draft"}


@pytest.fixture
def before_reply(monkeypatch):
    """Runs a function once the NameNode has made the next commit. Its error loses the reply."""
    send, receive, waiting, armed = SocketChannel.send, SocketChannel.receive, [], {}

    def sending(channel, request):
        if waiting and decode(request)[0] in COMMITS:
            armed[channel] = waiting.pop()
        send(channel, request)

    def receiving(channel):
        reply = receive(channel)
        if channel in armed:
            armed.pop(channel)()
        return reply

    monkeypatch.setattr(SocketChannel, "send", sending)
    monkeypatch.setattr(SocketChannel, "receive", receiving)
    return waiting.append


def changed_file(fs, path, old, offset, data):
    """With no `old` it is written anew. An `offset` of None is for O_APPEND."""
    session = session_of(fs)
    fs.put(path, old or b"")
    nodes = NodeTable("/", session.ask("/", calls.look_up, "/"))
    entry = session.ask(path, calls.look_up, path)
    file = OpenFile(fs, nodes, nodes.add(nodes.root, path[1:], Metadata.of(entry)))
    file.is_read = True
    if old is None:
        file.begin_anew(path, 0)
    else:
        file.adopt(internal.hold_version(fs, path))
        file.begin_change(path, is_appending=offset is None)
    file.write(offset, memoryview(data), 0)
    return file


def read(fs, file, path):
    return Reader(session_of(fs), file.load(path)).read()


@pytest.mark.parametrize("loses_reply", [False, True])
@pytest.mark.parametrize(
    ("old_size", "offset", "size"),
    [
        *[(None, 0, size) for size in (100, LARGE, PAGED)],
        *[(100, 5, 10), (100, 5, LARGE), (LARGE, 5, 10), (LARGE, 5, PAGED)],
        *[(100, 100, 10), (LARGE, LARGE, 10), (100, None, 10), (LARGE, None, LARGE)],
    ],
)
def test_every_way_of_committing_keeps_its_version(
    store, before_reply, old_size, offset, size, loses_reply
):
    def replace():
        other.put("/published", b"theirs")
        if loses_reply:
            raise ConnectionResetError

    old, data = old_size and os.urandom(old_size), os.urandom(size)
    expected = bytearray(old or b"")
    with store.connect() as fs, store.connect() as other:
        file = changed_file(fs, "/published", old, offset, data)
        if offset is None:
            with other.open("/published", "ab") as log:
                log.write(b"earlier")
            expected += b"earlier" + data
        else:
            expected[offset : offset + size] = data
        before_reply(replace)
        file.publish("/published")
        assert other.get("/published") == b"theirs"
        other.remove("/published")
        assert (file.node.size, read(fs, file, "/published") == expected) == (len(expected), True)


def test_a_commit_whose_reply_is_lost_in_a_failover_keeps_its_version(before_reply):
    def fail_over():
        holds = session_of(fs).holds
        listings = holds._listings
        cluster.namenode.kill()
        other.remove("/f")
        # The client reports its holds to the new leader before it knows what it has committed.
        until(lambda: holds._listings > listings + 1)
        raise ConnectionResetError

    with ReplicatedCluster(1, block_size="64Ki") as cluster:
        cluster.wait_for_roles(a="leader", b="standby")
        fs, other, data = cluster.connect(), cluster.connect(), os.urandom(LARGE)
        file = changed_file(fs, "/f", bytes(LARGE), 0, data)
        before_reply(fail_over)
        file.publish("/f")
        # The version from before the commit goes once the new leader knows all the holds.
        until(lambda: cluster.used() == LARGE)
        assert (other.exists("/f"), read(fs, file, "/f") == data) == (False, True)
        del file
        until(lambda: cluster.used() == 0)

"""A crowded server takes every newcomer, and closes the connection that has been idle longest."""

import contextlib
import resource

import pytest

from crail.net import sockets
from crail.rpc.channel import SocketChannel, shake_hands
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.framing import encode
from crail.wire.records import Holdings
from tests.data import MIB, noise
from tests.waiting import until


@pytest.fixture
def dial():
    """Opens a connection that stays idle. Without a token, it never begins its handshake."""

    def dial(address, token=None):
        is_unix = isinstance(address, str)
        stream = (sockets.connect_unix if is_unix else sockets.connect)(address, 60)
        channel = streams.enter_context(contextlib.closing(SocketChannel(stream)))
        if token:
            shake_hands(channel, token)
        return stream

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < limits.CONNECTIONS + 500:
        pytest.skip("the limit on open files is too low")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.ExitStack() as streams:
        yield dial


# A server with few descriptors has lower limits, which makes these tests quick.
FEW_DESCRIPTORS = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))"


@pytest.mark.parametrize("listener", ["objectserver", "datanode", "unix"])
def test_the_idlest_makes_room_but_not_for_a_stranger(make_cluster, dial, tmp_path, listener):
    (tmp_path / "sitecustomize.py").write_text(FEW_DESCRIPTORS)
    cluster, is_datanode = make_cluster(0), listener != "objectserver"
    add = cluster.add_datanode if is_datanode else cluster.add_objectserver
    server = add(environment={"PYTHONPATH": str(tmp_path)})
    address = f"@crail/{server.id}" if listener == "unix" else server.address
    proved, unproved = (614, 153) if is_datanode else (307, 76)
    idle = [dial(address, cluster.token) for _ in range(proved + 1)]
    until(idle[0].has_ended)
    strangers = [dial(address) for _ in range(unproved + 100)]
    until(strangers[99].has_ended, timeout=limits.HANDSHAKE_SECONDS / 2)
    assert not any(stream.has_ended() for stream in idle[1:])
    dial(address, cluster.token)
    until(idle[1].has_ended)


def test_a_crowded_namenode_takes_datanodes_and_admins_and_keeps_a_paused_writer(
    make_cluster, dial
):
    cluster = make_cluster(2)
    fs = cluster.connect()
    fs.put("/f", data := noise(4 * MIB))
    cluster.datanodes[0].kill()
    presence = SocketChannel(watched := dial(cluster.namenode.address, cluster.token))
    presence.send(encode((calls.renew.name, (1, Holdings(), True))))
    presence.receive()
    for _ in range(limits.CONNECTIONS + 100):
        dial(cluster.namenode.address, cluster.token)
    cluster.datanodes[0].start()
    assert [member.state for member in cluster.status().datanodes] == ["live", "live"]
    assert fs.get("/f") == data
    assert not watched.has_ended()
    assert cluster.namenode.log.read_text().count("has left") == 1

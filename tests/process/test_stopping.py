"""What the store does and says while its servers stop and start."""

import signal

from tests.data import MIB, noise
from tests.waiting import until


def test_blocks_are_not_missing_while_their_datanode_has_time_to_rejoin(make_cluster):
    cluster = make_cluster(1, dead_time=3)
    cluster.connect().put("/f", noise(MIB))
    cluster.datanodes[0].pause()
    cluster.namenode.restart()
    status = cluster.status()
    assert (status.missing, status.datanodes[0].shown_state) == (0, "joining")
    until(lambda: cluster.status().missing == 1)
    assert cluster.datanodes[0].status.shown_state == "dead"


def test_datanodes_that_are_told_to_stop_move_only_the_blocks_that_would_be_lost(make_cluster):
    cluster = make_cluster(2, dead_time=60)
    fs, (first, second) = cluster.connect(timeout=5, location="host0"), cluster.datanodes
    fs.put("/once", noise(5 * MIB), replication=1)
    fs.put("/twice", noise(3 * MIB, 1))
    third = cluster.add_datanode(location="host1")
    with fs.open("/open", "wb", replication=1) as writer:
        writer.write(bytearray(2 * MIB))
        first.server.process.terminate()
        until(lambda: "moving its only copies" in first.log.read_text())
    assert first.server.process.wait(60) == 0
    assert (first.status.used, cluster.status().missing) == (3 * MIB, 0)

    # It is an ordinary member again, and takes the blocks of two that stop together.
    first.start()
    second.server.process.terminate()
    assert (third.kill(signal.SIGTERM), second.server.process.wait(60)) == (0, 0)
    assert cluster.status().missing == 0
    stored = [noise(5 * MIB), noise(3 * MIB, 1), bytes(2 * MIB)]
    assert fs.get_many(["/once", "/twice", "/open"]) == stored


def test_a_datanode_stops_once_the_room_is_used_up(make_cluster):
    cluster = make_cluster(1)
    cluster.connect().put("/f", noise(6 * MIB), replication=1)
    full, small = cluster.datanodes[0], cluster.add_datanode(capacity="4Mi")
    assert full.kill(signal.SIGTERM) == 0
    assert (small.status.used, cluster.status().missing) == (4 * MIB, 2)
    assert small.kill(signal.SIGTERM) == 0
    assert "WARNING" not in full.log.read_text() + small.log.read_text()


def test_nothing_moves_for_an_expected_restart_or_after_a_second_signal(make_cluster):
    cluster = make_cluster(1)
    cluster.connect().put("/f", noise(8 * MIB), replication=1)
    holder, slow = cluster.datanodes[0], cluster.add_datanode(repair_rate="64Ki")
    with cluster.admin() as admin:
        admin.expect_restart(holder.id)
    assert holder.kill(signal.SIGTERM) == 0
    assert "moving" not in holder.log.read_text()

    holder.start().server.process.terminate()
    until(lambda: "moving its only copies" in holder.log.read_text())
    assert holder.kill(signal.SIGTERM) == 0
    assert slow.status.used == 0


def test_a_datanode_stops_though_its_namenode_is_gone(make_cluster):
    cluster = make_cluster(1)
    cluster.namenode.kill()
    assert cluster.datanodes[0].kill(signal.SIGTERM) == 0
    assert "cannot move its only copies" in cluster.datanodes[0].log.read_text()

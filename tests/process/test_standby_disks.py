"""A standby whose disk is full, or whose snapshot is cut short."""

import signal
import uuid

from tests.data import KIB
from tests.process.namenodes import ReplicatedCluster
from tests.process.test_failover import says
from tests.process.test_journal_disk import fill_disk
from tests.waiting import until


def put_small_values(fs, count):
    fs.put_many({f"/values/{uuid.uuid4()}": bytes(16 * KIB) for _ in range(count)})


def test_a_standby_leaves_while_it_still_has_the_room_that_a_leader_needs():
    with ReplicatedCluster(namenodes=1) as cluster:
        a, b, fs = cluster.namenode, cluster.add_namenode(disk="16Mi"), cluster.connect()
        fs.put_many(dict.fromkeys(paths := [f"/empty/{number}" for number in range(2000)], b""))
        fill_disk(b.disk)
        until(lambda: put_small_values(fs, 2) or cluster.roles()["b"] != "standby", interval=0)
        says(b, "give it more room")
        refused = cluster.cli("promote", "--accept-loss", b.address)
        assert "a leads, so there is no loss to accept" in refused.stderr
        # It would have led with this much room, had the leader died just before.
        a.kill()
        says(b, "--accept-loss")
        assert cluster.cli("promote", "--accept-loss", b.address).returncode == 0
        for path in paths:
            fs.remove(path)


def test_a_standby_without_room_for_a_snapshot_says_so_and_waits_for_room():
    with ReplicatedCluster(namenodes=1) as cluster:
        a, b, fs = cluster.namenode, cluster.add_namenode(disk="64Mi"), cluster.connect()
        b.kill()
        # This is more than the leader keeps of its latest entries.
        put_small_values(fs, 1100)
        fill_disk(b.disk)
        segments = set(b.directory.glob("journal-*"))
        b.start(wait=False)
        says(b, "no room for the leader's snapshot")
        assert set(b.directory.glob("journal-*")) == segments
        (b.disk.path / "another program's").unlink()
        b.wait()
        a.kill(signal.SIGTERM)
        assert len(fs.listdir("/values")) == 1100


def test_a_snapshot_that_is_cut_short_leaves_the_old_journal_and_is_sent_again():
    def pause_in_snapshot():
        until(lambda: list(b.directory.glob("snapshot-*.tmp")), interval=0.001)
        b.pause()

    with ReplicatedCluster() as cluster:
        (a, b), fs = cluster.namenodes, cluster.connect()
        b.kill()
        put_small_values(fs, 3000)
        b.start(wait=False)
        pause_in_snapshot()
        a.kill()
        b.resume()
        says(b, "it may lack acknowledged changes")
        a.start()
        pause_in_snapshot()
        b.restart()
        a.kill(signal.SIGTERM)
        assert len(fs.listdir("/values")) == 3000

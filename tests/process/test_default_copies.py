"""With nothing set, a file has a copy on each of two hosts, for as long as there are two."""

import errno
import re

import pytest

from tests.data import KIB, MIB, noise, raises_errno
from tests.waiting import until


def hosts(fs, path):
    return {tuple(sorted(block.locations)) for block in fs.locations(path)}


def test_the_loss_of_any_host_loses_nothing(make_cluster):
    cluster = make_cluster(3)
    fs, files = cluster.connect(transport="tcp"), {f"/{n}": noise(3 * MIB, n) for n in range(4)}
    fs.put_many(files)
    assert fs.stat("/0").replication == 2
    cluster.datanodes[1].kill()
    assert fs.get_many(files) == list(files.values())


def test_copies_follow_the_hosts_as_they_come_and_are_drained(make_cluster):
    cluster = make_cluster(1, "8Mi")
    cluster.add_datanode(location="host0")
    fs, data = cluster.connect(), noise(3 * MIB)
    fs.put("/f", data)
    fs.put("/scratch", data, replication=1)
    assert (hosts(fs, "/f"), fs.stat("/f").replication) == ({("host0",)}, 1)
    assert cluster.status().under_replicated == 0

    second = cluster.add_datanode(location="host1")
    until(lambda: hosts(fs, "/f") == {("host0", "host1")})
    assert (hosts(fs, "/scratch"), fs.stat("/f").replication) == ({("host0",)}, 2)

    assert cluster.cli("drain", second.id).returncode == 0
    second.kill()
    assert (fs.get("/f"), cluster.used(), cluster.status().under_replicated) == (data, 6 * MIB, 0)


def test_writes_go_on_without_a_dead_host_and_get_their_copy_when_it_returns(make_cluster):
    cluster = make_cluster(2, dead_time=1)
    fs = cluster.connect(transport="tcp")
    fs.put("/before", noise(MIB, 1))
    cluster.datanodes[1].kill()
    fs.put("/during", noise(MIB, 2))
    assert cluster.status().under_replicated == 2
    cluster.datanodes[1].start()
    until(lambda: cluster.status().under_replicated == 0)
    cluster.datanodes[0].kill()
    assert fs.get_many(["/before", "/during"]) == [noise(MIB, 1), noise(MIB, 2)]


def test_a_host_that_is_gone_for_good_can_be_drained(make_cluster):
    cluster = make_cluster(2, dead_time=1)
    fs, gone = cluster.connect(transport="tcp"), cluster.datanodes[1].id
    fs.put("/f", noise(2 * MIB))
    cluster.datanodes[1].kill()
    assert cluster.cli("drain", gone).returncode == 0
    assert (cluster.status().under_replicated, fs.get("/f")) == (0, noise(2 * MIB))


def test_a_full_second_host_is_an_error_and_not_one_copy_in_silence(make_cluster):
    cluster = make_cluster(1, "8Mi")
    cluster.add_datanode(location="host0")
    cluster.add_datanode(location="host1", capacity="1Mi")
    fs = cluster.connect()
    with raises_errno(errno.ENOSPC, "copy 2 .* on another host .* lower replication"):
        fs.put("/f", noise(2 * MIB))
    fs.put("/f", noise(2 * MIB), replication=1)


@pytest.mark.parametrize("replication", [1, None])
def test_a_full_store_gives_figures_that_add_up(make_cluster, replication):
    fs = make_cluster(2, "4Mi").connect()
    fs.put_many({f"/{n}": noise(20 * KIB, n) for n in range(8)})
    with raises_errno(errno.ENOSPC, "unfinished writes hold 6Mi") as raised:
        fs.put("/large", bytes(16 * MIB), replication=replication)
    needed, free = map(int, re.findall(r"(\d+)Ki", raised.value.strerror))
    assert needed == 1024 > free > 0


def test_a_drained_member_is_still_drained_when_it_returns_after_long(make_cluster):
    cluster = make_cluster(2, "8Mi", dead_time=0.5)
    member = cluster.datanodes[0]
    assert cluster.cli("drain", member.id).returncode == 0
    member.kill()
    until(lambda: len(cluster.status().datanodes) == 1)
    cluster.namenode.restart()
    member.start()
    assert member.status.state == "drained"
    assert cluster.cli("drain", "--cancel", member.id).returncode == 0
    assert member.status.state == "live"


def test_a_file_that_has_lost_its_only_datanode_does_not_replace_a_good_one(make_cluster):
    cluster = make_cluster(2, dead_time=0.3)
    fs = cluster.connect(location="host0")
    fs.put("/f", b"good")
    file = fs.open("/f", "wb", replication=1)
    file.write(bytearray(MIB))
    cluster.datanodes[0].kill()
    until(lambda: cluster.datanodes[0].status.state == "dead")
    with raises_errno(errno.EIO, "only on DataNodes that are down"):
        file.close()
    assert fs.get("/f") == b"good"

"""Copies, repair, checksums, drains and fences."""

import errno
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from crail.client import fsck
from crail.net import sockets
from tests.cluster import is_stopped
from tests.data import KIB, MIB, noise, raises_errno
from tests.faults.proxy import Proxy
from tests.waiting import until


def hosts(fs, path):
    return [sorted(block.locations) for block in fs.locations(path)]


def spoil(datanode, data):
    """Flips a bit in the member's copy of `data`."""
    with (datanode.directory / "arena").open("r+b") as arena:
        arena.seek(arena.read().index(data) + 100)
        arena.write(bytes([data[100] ^ 1]))


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_the_loss_of_a_datanode_loses_nothing_and_is_repaired(make_cluster, transport):
    cluster = make_cluster(3, replication=2, dead_time=2)
    fs, data = cluster.connect(transport=transport), noise(12 * MIB + 1)
    fs.put("/f", data)
    with fs.open("/f") as reader, fs.open("/g", "wb") as writer:
        assert reader.read(3 * MIB) == data[: 3 * MIB]
        writer.write(data[: 3 * MIB])
        cluster.datanodes[0].kill()
        writer.write(data[3 * MIB :])
        assert reader.read() == data[3 * MIB :]
    until(lambda: hosts(fs, "/f") == hosts(fs, "/g") == [["host1", "host2"]] * 13)
    assert cluster.status().under_replicated == 0

    cluster.datanodes[0].start()
    until(lambda: cluster.datanodes[0].status.used == 0)
    cluster.datanodes[1].kill()
    assert cluster.connect(transport=transport).get_many(["/f", "/g"]) == [data, data]


def test_a_stopped_datanode_is_passed_over(make_cluster):
    cluster = make_cluster(3, replication=2)
    fs, data = cluster.connect(transport="tcp", timeout=8), noise(6 * MIB)
    fs.put("/f", data)
    cluster.datanodes[0].pause()
    assert fs.get("/f") == data
    fs.put("/g", data)
    assert hosts(fs, "/g") == [["host1", "host2"]] * 6


def test_copies_go_to_other_racks_else_hosts_else_members(make_cluster):
    cluster = make_cluster(0, replication=2, block_size="64Ki")
    fs = cluster.connect()
    for datanode in [cluster.add_datanode(False, location="a", rack="r1") for _ in range(2)]:
        datanode.wait()
    fs.put("/first", noise(256 * KIB))
    assert hosts(fs, "/first") == [["a", "a"]] * 4
    cluster.add_datanode(location="b", rack="r1")
    until(lambda: hosts(fs, "/first") == [["a", "b"]] * 4, what="copies to move apart")
    cluster.add_datanode(location="c", rack="r2")
    fs.put("/second", noise(512 * KIB))
    assert all("c" in places for places in hosts(fs, "/second"))


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_bad_copy_is_skipped_and_replaced(make_cluster, transport):
    cluster = make_cluster(2, "8Mi", replication=2)
    data = noise(MIB)
    cluster.connect().put("/f", data)
    spoil(cluster.datanodes[0], data)
    assert cluster.connect(transport=transport, location="host0").get("/f") == data
    arena = cluster.datanodes[0].directory / "arena"
    until(lambda: data in arena.read_bytes() and cluster.status().under_replicated == 0)
    cluster.datanodes[1].kill()
    assert cluster.connect(transport=transport).get("/f") == data


def test_fsck_names_damaged_files_and_those_short_of_copies(make_cluster):
    cluster = make_cluster(2, "8Mi", replication=1)
    fs = cluster.connect(location="host0")
    fs.put_many({"/d/spoilt": noise(MIB, 1), "/d/fine": noise(MIB, 2), "/small": b"x"})
    fs.put("/twice", noise(MIB, 3), replication=2)
    spoil(cluster.datanodes[0], noise(MIB, 1))
    assert cluster.cli("fsck").returncode == 0
    verified = cluster.cli("fsck", "--verify")
    assert (verified.returncode, "/d/spoilt" in verified.stdout) == (1, True)
    with raises_errno(errno.EIO, "no good copy.*/d/spoilt"):
        fs.get("/d/spoilt")
    cluster.datanodes[1].kill()
    until(lambda: cluster.status()[2:4] == (1, 1), what="one block short and one missing")
    report = json.loads(cluster.cli("fsck", "--json").stdout)
    states = {problem["path"]: problem["state"] for problem in report["problems"]}
    assert states == {"/d/spoilt": "damaged", "/twice": "short of copies"}


@pytest.mark.parametrize("verify", [False, True])
def test_fsck_waits_for_the_datanodes_after_a_restart_of_the_namenode(make_cluster, verify):
    cluster = make_cluster(2, "8Mi", dead_time=2)
    fs, (late, gone) = cluster.connect(location="host0"), cluster.datanodes
    fs.put("/once", noise(MIB), replication=1)
    fs.put("/twice", noise(MIB))
    late.pause()
    gone.kill()
    cluster.namenode.restart()
    with raises_errno(errno.ETIMEDOUT, "has not joined since the NameNode's restart"):
        list(fsck.check(cluster.connect(timeout=0.2), verify=verify))
    late.resume()
    assert [file.state for file in fsck.check(fs, verify=verify)] == ["healthy", "short of copies"]


def test_a_read_waits_for_the_only_copy_until_its_member_is_lost(make_cluster):
    cluster = make_cluster(1, dead_time=1)
    fs = cluster.connect(transport="tcp")
    fs.put("/f", noise(MIB))
    cluster.datanodes[0].kill()
    with pytest.raises(TimeoutError, match=r"DataNode .*refused"):
        cluster.connect(timeout=0.5).get("/f")
    with raises_errno(errno.EIO, "no good copy"):
        fs.get("/f")
    with raises_errno(errno.ENOSPC, "found 0"):
        fs.put("/g", noise(MIB))
    cluster.datanodes[0].start()
    assert fs.get("/f") == noise(MIB)


def test_a_drain_moves_everything_while_readers_and_writers_carry_on(make_cluster):
    def keep_busy():
        turns = 0
        while not drained.is_set():
            turns += 1
            fs.put("/busy", noise(MIB, turns % 3))
            assert fs.get_many(["/busy", "/0"]) == [noise(MIB, turns % 3), files["/0"]]
        return turns

    cluster = make_cluster(2, each={"repair_rate": "16Mi"})
    fs, drained = cluster.connect(), threading.Event()
    files = {f"/{n}": noise(2 * MIB + n) for n in range(8)}
    fs.put_many(files)
    with fs.open("/7") as early, ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        try:
            result = cluster.cli("drain", cluster.datanodes[0].id)
        finally:
            drained.set()
        assert (result.returncode, busy.result() > 0) == (0, True), result.stderr
        cluster.namenode.restart()
        assert cluster.datanodes[0].status[5:8:2] == ("drained", 0)
        cluster.datanodes[0].kill()
        assert early.read() == files["/7"]
    assert fs.get_many(files) == list(files.values())


def test_a_drain_without_room_says_how_much_is_lacking_and_goes_on_later(make_cluster):
    cluster = make_cluster(2, "4Mi", replication=1)
    fs, member = cluster.connect(), cluster.datanodes[0]
    fs.put("/f", noise(6 * MIB))
    result = cluster.cli("drain", member.id, "--timeout", 3)
    assert (result.returncode, "lack 2Mi" in result.stderr) == (1, True), result.stderr
    cluster.add_datanode()
    until(lambda: member.status.state == "drained")
    assert fs.get("/f") == noise(6 * MIB)
    assert cluster.cli("drain", "--cancel", member.id).returncode == 0
    assert member.status.state == "live"
    assert "no DataNode has the id" in cluster.cli("drain", "nobody").stderr


LAPSING_WRITER = """
import crail, os, signal
with crail.connect().open("/lapsed", "wb") as file:
    for _ in range(4):  # By now it holds spare blocks, which it fills without asking again.
        file.write(bytearray(b"w" * (1 << 20)))
    os.kill(os.getpid(), signal.SIGSTOP)
    file.write(b"w" * (4 << 20))
"""


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_writer_whose_lease_lapsed_never_touches_another_file(make_cluster, transport):
    cluster = make_cluster(1, "16Mi", lease_time=1)
    proxy = Proxy(cluster.namenode.address)
    own = {"CRAIL_TRANSPORT": transport, "CRAIL_URL": proxy.address.url}
    command, environment = [sys.executable, "-c", LAPSING_WRITER], os.environ | cluster.environment
    with proxy, subprocess.Popen(command, env=environment | own, stderr=-1, text=True) as writer:
        try:
            until(lambda: is_stopped(writer.pid))
            proxy.cut()  # To the NameNode it is now dead. Its DataNode connections stay open.
            until(lambda: cluster.used() == 0)
            cluster.connect().put("/victim", noise(16 * MIB))
        finally:
            writer.send_signal(signal.SIGCONT)
        assert "lease lapsed" in writer.communicate(timeout=120)[1]
    assert cluster.connect().get_many(["/victim", "/lapsed"]) == [noise(16 * MIB), None]


def test_a_write_that_is_delivered_late_lands_nowhere(make_cluster):
    cluster = make_cluster(1, "1Mi", each={"advertise": "127.0.0.2"})
    address = cluster.datanodes[0].address
    with Proxy(address, ("127.0.0.2", address.port)) as proxy:
        fs = cluster.connect(transport="tcp", timeout=8)
        fs.put("/f", noise(20 * KIB, 1))
        fs.remove("/f")
        proxy.hold()
        fs.put("/f", noise(20 * KIB, 2))
        fs.remove("/f")
        fs.put("/victim", noise(MIB))
        proxy.release()
        until(lambda: len(proxy._pairs) == 1)
        assert fs.get("/victim") == noise(MIB)


def test_a_stream_over_near_and_far_datanodes_keeps_its_connections(make_cluster, monkeypatch):
    def counted(*arguments):
        connects.append(arguments)
        return connect(*arguments)

    cluster = make_cluster(1, block_size="64Ki", replication=1)
    cluster.add_datanode(socket_dir=cluster.directory / "far")
    next((cluster.directory / "far").iterdir()).unlink()
    fs, block = cluster.connect(), bytearray(64 * KIB)
    fs.put("/file", data := noise(40 * len(block)))
    connect, connects = sockets.connect, []
    monkeypatch.setattr(sockets, "connect", counted)
    with fs.open("/file") as file:
        assert b"".join(bytes(block) for _ in iter(lambda: file.readinto(block), 0)) == data
    assert fs.counters() == {"tcp": len(data), "shm": len(data), "rdma": 0}
    assert not connects

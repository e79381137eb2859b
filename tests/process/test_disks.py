"""DataNodes on disks that lose power, fail or fill up."""

import contextlib
import errno
import fcntl
import json
import os
import struct
import subprocess

import pytest

from crail.wire.arena import PAGE
from tests.data import MIB, noise, raises_errno
from tests.waiting import until

_EXT4_SHUT_DOWN, _WITHOUT_FLUSHING = 0x8004587D, struct.pack("I", 2)


def fail(disk):
    """From now on every read and write of its files gives EIO."""
    descriptor = os.open(disk.path, os.O_RDONLY)
    fcntl.ioctl(descriptor, _EXT4_SHUT_DOWN, _WITHOUT_FLUSHING)
    os.close(descriptor)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_what_was_acknowledged_outlasts_a_power_cut(make_cluster, transport):
    cluster = make_cluster(1, "32Mi", each={"disk": "64Mi"})
    fs, (datanode,) = cluster.connect(transport=transport), cluster.datanodes
    member, files = datanode.id, {"/large": noise(12 * MIB + 1), "/small": noise(20_000)}
    fs.put("/large", noise(4 * MIB))
    fs.put_many(files)
    datanode.cut_power().start()
    assert (datanode.id, fs.get_many(files)) == (member, list(files.values()))
    with fs.open("/large") as file:
        before = sum(fs.counters().values())
        assert file.pread(10, 5 * MIB) == files["/large"][5 * MIB :][:10]
        assert sum(fs.counters().values()) == before + 10, "its stamps were lost"


@pytest.mark.parametrize("sync", ["always", "interval"])
def test_what_was_drained_outlasts_a_power_cut(make_cluster, sync):
    cluster = make_cluster(1, "16Mi", replication=1, sync=sync)
    fs = cluster.connect()
    fs.put("/f", noise(5 * MIB))
    receiver = cluster.add_datanode(disk="64Mi")
    with cluster.admin() as admin:
        admin.drain(cluster.datanodes[0].id)
        until(lambda: admin.status().datanodes[0].state == "drained", interval=0.005)
    receiver.cut_power().start()
    cluster.datanodes[0].kill()
    assert fs.get("/f") == noise(5 * MIB)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
@pytest.mark.parametrize("fault", ["cut short", "every call fails"])
def test_a_failing_disk_gives_the_other_copy_or_an_error(make_cluster, transport, fault):
    cluster = make_cluster(0, "16Mi")
    failing, *_ = [cluster.add_datanode(False, disk="64Mi"), cluster.add_datanode(False)]
    for datanode in [*cluster.datanodes]:
        datanode.wait()
    fs, data = cluster.connect(transport=transport, location="host0"), noise(3 * MIB)
    fs.put("/twice", data)
    fs.put("/once", data, replication=1)
    cluster.add_datanode()
    with fs.open("/twice") as file:
        assert file.read() == data
        if fault == "cut short":
            os.truncate(failing.directory / "arena", MIB // 2)
        else:
            fail(failing.disk)
        with raises_errno(errno.EIO, "no good copy"):
            fs.get("/once")
        assert (file.pread(10, 2 * MIB), fs.get("/twice")) == (data[2 * MIB :][:10], data)
    fs.put("/after", data)
    assert fs.get("/after") == data
    until(lambda: cluster.cli("fsck", "--verify", "/twice").returncode == 0)
    assert failing.running


def test_an_arena_whose_holes_cannot_be_filled_is_refused(make_cluster):
    (datanode,) = make_cluster(1, "32Mi", each={"disk": "64Mi"}).datanodes
    datanode.kill()
    arena, junk = datanode.directory / "arena", datanode.disk.path / "junk"
    subprocess.run(["fallocate", "--punch-hole", "-o", "4K", "-l", "32M", arena], check=True)
    datanode.disk.sync()
    subprocess.run(["fallocate", "-l", "40M", junk], check=True)
    with pytest.raises(OSError, match=r"has holes.*No space left.*more room"):
        datanode.start()
    junk.unlink()
    datanode.disk.sync()
    datanode.start()
    assert arena.stat().st_blocks * 512 >= arena.stat().st_size


def test_an_open_write_goes_on_through_a_power_cut(make_cluster):
    cluster = make_cluster(1, "16Mi", each={"disk": "64Mi"})
    fs, data = cluster.connect(), noise(4 * MIB)
    with fs.open("/f", "wb") as file:
        file.write(bytearray(data[: 2 * MIB]))
        cluster.datanodes[0].cut_power().start()
        file.write(data[2 * MIB :])
    assert fs.get("/f") == data


@pytest.mark.parametrize("hosts", [2, 3])
def test_writes_go_on_without_a_disk_that_fails(make_cluster, hosts):
    cluster = make_cluster(hosts - 1, "16Mi")
    failing = cluster.add_datanode(disk="64Mi")
    fs = cluster.connect(timeout=10, location=f"host{hosts - 1}")
    fs.put("/before", noise(MIB))
    fail(failing.disk)
    fs.put("/during", noise(3 * MIB))
    assert fs.get("/during") == noise(3 * MIB)
    assert len(fs.locations("/during")[0].locations) == hosts - 1
    if hosts == 3:
        until(lambda: failing.status.used == 0, what="its copies to be made anew elsewhere")
    assert cluster.status().under_replicated == (3 if hosts == 2 else 0)


def test_a_disk_that_works_again_gets_its_copies(make_cluster):
    cluster = make_cluster(1, "16Mi")
    failing, fs = cluster.add_datanode(disk="64Mi"), cluster.connect(timeout=10)
    with failing.disk.failing():
        fs.put("/f", noise(2 * MIB))
        with raises_errno(errno.ETIMEDOUT, f"whose disk fails .{failing.id}"):
            cluster.connect(timeout=0.3).put("/twice", noise(MIB), replication=2)
    until(lambda: cluster.status().under_replicated == 0)
    cluster.datanodes[0].kill()
    assert fs.get("/f") == noise(2 * MIB)


@contextlib.contextmanager
def unreadable(datanode):
    """Meanwhile its blocks cannot be read, though nothing is lost."""
    with open(datanode.directory / "arena", "r+b", buffering=0) as arena:
        saved = arena.read()
        arena.truncate(PAGE)
        yield
        arena.seek(0)
        arena.write(saved)


def test_a_drain_keeps_the_only_copy_while_it_cannot_be_read(make_cluster):
    cluster = make_cluster(1, "8Mi", each={"disk": "64Mi"}, replication=1)
    fs, (leaving,) = cluster.connect(), cluster.datanodes
    fs.put("/f", noise(MIB))
    cluster.add_datanode()
    with unreadable(leaving):
        drain = cluster.cli("drain", "--timeout", 1, leaving.id)
        assert (drain.returncode, "crail fsck" in drain.stderr) == (1, True)
    until(lambda: leaving.status.state == "drained")
    assert fs.get("/f") == noise(MIB)


def test_an_unreadable_copy_is_kept_while_the_other_is_away(make_cluster):
    cluster = make_cluster(2, "8Mi", each={"disk": "64Mi"}, scrub_time=1)
    fs, (flaky, gone) = cluster.connect(timeout=3), cluster.datanodes
    fs.put("/f", noise(MIB))
    gone.kill()
    with unreadable(flaky):
        until(lambda: flaky.log.read_text().count("at byte 0: ") > 1 or not flaky.status.used)
    assert fs.get("/f") == noise(MIB)


def test_status_shows_a_disk_that_fails(make_cluster):
    cluster = make_cluster(1, "16Mi")
    failing = cluster.add_datanode(disk="64Mi")
    with failing.disk.failing():
        cluster.connect(timeout=10).put("/f", noise(MIB))
        shown = json.loads(cluster.cli("status", "--json").stdout)["datanodes"]
        assert {m["name"]: m["state"] for m in shown} == {"data0": "live", "data1": "failing"}
    until(lambda: failing.status.shown_state == "live")

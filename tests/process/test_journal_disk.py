"""The NameNode on a disk that others fill, that hangs, or that fails."""

import concurrent.futures
import contextlib
import errno
import os
import signal
import subprocess
import threading
import time

import pytest

from tests.data import KIB, MIB, noise, raises_errno
from tests.disks import Disk
from tests.waiting import until


def fill_disk(disk):
    with (disk.path / "another program's").open("ab", buffering=0) as file:
        for size in MIB, 4 * KIB:
            with contextlib.suppress(OSError):
                while file.write(bytes(size)):
                    pass


def write_until_refused(fs):
    with raises_errno(errno.ENOSPC, "journal is full"):
        for number in range(10_000):
            fs.put(f"/written/{number}", bytes(16 * KIB))


@contextlib.contextmanager
def kept_full(disk):
    """Another program takes every block that becomes free."""

    def keep_filling():
        while not enough.wait(0.001):
            fill_disk(disk)

    fill_disk(disk)
    enough, filler = threading.Event(), threading.Thread(target=keep_filling)
    filler.start()
    try:
        yield
    finally:
        enough.set()
        filler.join()


def test_all_can_be_read_and_removed_while_another_program_keeps_the_disk_full(make_cluster):
    cluster = make_cluster(1, disk="24Mi", sync="interval")
    fs, namenode = cluster.connect(), cluster.namenode
    paths = [f"/one by one/{number}" for number in range(12_000)]
    fs.put_many(dict.fromkeys([*paths, "/tree/a/b"], b""))
    fs.put("/large", noise(MIB))
    fs.put("/expires", b"", ttl=3)
    with kept_full(namenode.disk):
        write_until_refused(fs)
        for stop in signal.SIGKILL, signal.SIGTERM:
            namenode.kill(stop)
            namenode.start()
            cluster.datanodes[0].restart()
            assert fs.get("/large") == noise(MIB)
            for _ in range(6000):
                fs.remove(paths.pop())
        for path in "/tree", "/one by one", "/written", "/large":
            fs.remove(path, recursive=True)
        until(lambda: fs.listdir("/") == [] and cluster.used() == 0)
    namenode.restart()
    assert fs.listdir("/") == []


def test_what_is_removed_from_a_disk_that_another_program_filled_can_be_used(make_cluster):
    cluster = make_cluster(0, disk="24Mi")
    fs = cluster.connect()
    fs.put_many({f"/old/{number}": bytes(16 * KIB) for number in range(300)})
    fill_disk(cluster.namenode.disk)
    write_until_refused(fs)
    fs.remove("/old", recursive=True)
    fs.put_many({f"/new/{number}": bytes(16 * KIB) for number in range(100)})
    cluster.namenode.cut_power().start()
    assert len(fs.listdir("/new")) == 100


def test_a_copy_on_write_disk_that_the_store_fills_gives_an_error_and_room_again(make_cluster):
    with Disk("128Mi", "btrfs") as disk:
        (disk.path / "ballast").write_bytes(bytes(38 * MIB))
        disk.sync()
        cluster = make_cluster(0, dir=disk.path / "namenode")
        fs = cluster.connect()
        write_until_refused(fs)
        cluster.namenode.restart()
        names = fs.listdir("/written")
        for name in names:
            fs.remove(f"/written/{name}")
        fs.put_many({f"/new/{name}": bytes(8 * KIB) for name in names})
        assert len(fs.listdir("/new")) == len(names) > 100


def test_a_disk_that_hangs_costs_no_lease_and_no_session(make_cluster):
    cluster = make_cluster(1, disk="64Mi", lease_time=0.5, dead_time=1)
    fs, namenode = cluster.connect(), cluster.namenode
    fs.put("/old", b"old")
    file = fs.open("/open", "wb")
    file.write(noise(3 * MIB))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        subprocess.run(["fsfreeze", "--freeze", namenode.disk.path], check=True)
        try:
            put, end = pool.submit(cluster.connect().put, "/new", b"new"), time.monotonic() + 2
            while time.monotonic() < end:
                assert fs.get("/old") == b"old"
            assert not put.done()
        finally:
            subprocess.run(["fsfreeze", "--unfreeze", namenode.disk.path], check=True)
        put.result()
    file.close()
    assert fs.get_many(["/open", "/new"]) == [noise(3 * MIB), b"new"]
    assert namenode.log.read_text().count(" joined ") == 1


@pytest.mark.parametrize("sync", ["always", "interval"])
def test_a_sync_that_fails_stops_the_server(make_cluster, sync):
    cluster = make_cluster(0, disk="64Mi", sync=sync)
    fs, namenode = cluster.connect(timeout=0.5), cluster.namenode
    fs.put("/before", noise(16 * KIB))
    namenode.disk.sync()
    with namenode.disk.failing():
        with pytest.raises(TimeoutError) if sync == "always" else contextlib.suppress(TimeoutError):
            fs.put("/during", noise(16 * KIB))
        assert namenode.server.process.wait(60) == 1
    assert "cannot write the journal" in namenode.log.read_text()
    # What only the page cache held must not become a hole beneath later changes.
    namenode.options["sync"] = "always"
    namenode.start()
    fs = cluster.connect()
    fs.put("/after", b"")
    names = fs.listdir("/")
    namenode.cut_power().start()
    assert fs.listdir("/") == names
    assert {"before", "after"} <= set(names)


def test_a_synced_end_that_reads_as_zeros_after_a_power_cut_is_refused(make_cluster):
    cluster = make_cluster(0, disk="64Mi")
    fs, namenode = cluster.connect(), cluster.namenode
    for number in range(100):
        fs.put(f"/{number}", b"value")
    watermark = namenode.directory / "synced"
    until(lambda: namenode.disk.holds(watermark.read_bytes()))
    namenode.cut_power()
    journal = namenode.directory / "journal-00000001"
    data = journal.read_bytes()
    journal.write_bytes(data[:4096].ljust(len(data), b"\0"))
    with pytest.raises(OSError, match=r"was synced up to.*truncate -s \d+") as caught:
        namenode.start()
    os.truncate(journal, int(str(caught.value).split("truncate -s ")[1].rstrip(")")))
    namenode.start()
    assert 0 < len(fs.listdir("/")) < 100

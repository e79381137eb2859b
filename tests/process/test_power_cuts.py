"""With nothing set, what the NameNode has acknowledged outlasts the loss of its host's power."""

import itertools
import os
import threading

import crail
from tests.data import KIB, MIB, noise
from tests.disks import Disk
from tests.waiting import until


def test_every_acknowledged_change_is_kept(make_cluster):
    cluster = make_cluster(1, disk="64Mi")
    fs = cluster.connect()
    values = {f"/k/{n}": noise(n * 20) for n in range(300)} | {"/large": noise(MIB)}
    for path, value in values.items():
        fs.put(path, value)
    cluster.namenode.cut_power().start()
    assert fs.get_many(list(values)) == list(values.values())
    fs.rename("/k", "/moved")
    fs.remove("/large")
    cluster.namenode.cut_power().start()
    assert fs.listdir("/") == ["moved"]


def test_a_cluster_is_the_same_after_a_cut_at_its_very_first_start(make_cluster):
    with Disk() as disk:
        cluster = make_cluster(0, dir=disk.path / "made" / "on" / "the way")
        cluster.namenode.disk, before = disk, cluster.status().cluster_id
        cluster.namenode.cut_power().start()
        assert cluster.status().cluster_id == before


def test_a_cut_during_a_compaction_loses_nothing(make_cluster):
    cluster = make_cluster(0, disk="256Mi")
    namenode, fs = cluster.namenode, cluster.connect()
    live = {f"/live/{n}": noise(16 * KIB) for n in range(500)}
    fs.put_many(live)
    acknowledged, enough = [], threading.Event()

    def make_garbage():
        for turn in itertools.takewhile(lambda _: not enough.is_set(), itertools.count()):
            fs.put_many({f"/turns/{turn}": b""} | {f"/{n}": bytes(16 * KIB) for n in range(50)})
            acknowledged.append(str(turn))

    def is_paused_in_a_snapshot():
        namenode.pause()
        if any(namenode.directory.glob("snapshot-*.tmp")):
            return True
        return namenode.resume()

    writer = threading.Thread(target=make_garbage)
    writer.start()
    try:
        until(is_paused_in_a_snapshot, interval=0.002)
        namenode.cut_power().start()
        # The next one replaces the older files, which must not go before it is safe.
        older = set(os.listdir(namenode.directory))
        until(lambda: not older <= set(os.listdir(namenode.directory)), interval=0.001)
        namenode.cut_power().start()
    finally:
        enough.set()
        writer.join()
    assert set(fs.listdir("/turns")) == set(acknowledged)
    assert fs.get_many(list(live)) == list(live.values())


def test_a_local_cluster_with_a_directory_syncs():
    with Disk() as disk:
        with crail.LocalCluster(0, directory=disk.path / "local", objectservers=0) as cluster:
            fs = cluster.connect()
            for n in range(100):
                fs.put(f"/{n}", b"")
            cluster._group.servers[0].process.kill()
        disk.cut_power()
        with crail.LocalCluster(0, directory=disk.path / "local", objectservers=0) as cluster:
            assert len(cluster.connect().listdir("/")) == 100

"""Promise 9, on real NameNodes. tests/unit/replication covers the orders that events can have."""

import concurrent.futures
import contextlib
import http.client
import itertools
import re
import shutil
import signal
import subprocess
import threading

import pytest

from crail.wire.leadership import Record
from tests.cluster import Member
from tests.process.namenodes import ReplicatedCluster, wipe
from tests.process.test_connections import free_port
from tests.waiting import until

BLOCK = bytes(range(256)) * 1024


def says(namenode, text):
    until(lambda: text in namenode.log.read_text())


def refusal(cluster):
    with pytest.raises(OSError, match="NameNode") as failure:
        cluster.connect(timeout=0.5)
    return str(failure.value)


@contextlib.contextmanager
def appending(cluster, path="/log"):
    """Appends numbers meanwhile. Afterwards, each must be there once and in order."""
    fs, done, counted = cluster.connect(), threading.Event(), []

    def append():
        for number in itertools.takewhile(lambda _: not done.wait(0.002), itertools.count()):
            with fs.open(path, "ab") as file:
                file.write(b"%d," % number)
            counted.append(number)

    def goes_on():
        before = len(counted)
        until(lambda: len(counted) > before + 3 or (work.done() and work.result()))

    with concurrent.futures.ThreadPoolExecutor() as threads:
        work = threads.submit(append)
        try:
            goes_on()
            yield goes_on
            goes_on()
        finally:
            done.set()
    work.result()
    assert fs.get(path) == b"".join(b"%d," % number for number in counted)


@pytest.mark.parametrize("sync", ["always", "interval"])
def test_calls_files_and_splits_go_on_through_a_stop_and_a_kill(sync):
    with ReplicatedCluster(1, sync=sync, block_size="64Ki") as cluster:
        (a, b), fs = cluster.namenodes, cluster.connect()
        assert cluster.roles() == {"a": "leader", "b": "standby"}
        fs.put("/before", BLOCK)
        fs.put("/lines", b"line\n" * 3)
        fs.create_splits("job", ["/lines"], size=5, mode="queue")
        splits = iter(fs.splits("job"))
        offsets = [next(splits).offset]
        with appending(cluster) as goes_on, fs.open("/open", "wb") as file:
            file.write(BLOCK)
            assert a.kill(signal.SIGTERM) == 0
            goes_on()
            assert cluster.roles() == {"a": "away", "b": "leader"}
            file.write(BLOCK)
            a.start()
            wipe(b)
            goes_on()
            file.write(BLOCK)
        offsets += [split.offset for split in splits]
        assert sorted(offsets) == [0, 5, 10]
        # New blocks must not be given the pages of old ones.
        fs.put("/after", BLOCK[::-1])
        assert [fs.get(path) for path in ("/before", "/open")] == [BLOCK, BLOCK * 3]
        b.start()
        cluster.wait_for_roles(a="leader", b="standby")


def test_a_frozen_leader_is_replaced_and_shows_nothing_old_when_it_wakes():
    with ReplicatedCluster(1, namenodes=3) as cluster:
        a, fs, idle = cluster.namenodes[0], cluster.connect(), cluster.connect()
        fs.put("/x", b"old")
        assert idle.get("/x") == b"old"
        a.pause()
        fs.put("/x", b"new")
        fs.put("/block", BLOCK)
        a.resume()
        assert idle.get("/x") == b"new"
        until(lambda: sorted(cluster.roles().values()) == ["leader", "standby", "standby"])
        assert cluster.roles()["a"] == "standby"


def test_nothing_is_acknowledged_until_a_frozen_standby_is_out_and_it_then_may_not_lead():
    with ReplicatedCluster() as cluster:
        (a, b), fs = cluster.namenodes, cluster.connect()
        fs.put("/shared", b"1")
        b.pause()
        # This one may yet reach b, from its socket's buffer.
        fs.put("/shared", b"2")
        assert cluster.roles() == {"a": "leader", "b": "away"}
        fs.put("/only-on-a", b"3")
        assert "leads" in cluster.cli("promote", "--accept-loss", a.address).stdout
        a.kill()
        b.resume()
        command = f"crail promote --accept-loss {b.address}"
        says(b, command)
        until(lambda: re.search("may lack acknowledged changes.*bring back a", refusal(cluster)))
        assert "--accept-loss" in cluster.cli("promote", b.address).stderr
        assert cluster.cli(*command.split()[1:]).returncode == 0
        assert fs.listdir("/") == ["shared"]
        a.start()
        assert "b leads" in cluster.cli("promote", "--accept-loss", a.address).stderr
        b.kill(signal.SIGTERM)
        assert fs.listdir("/") == ["shared"]


def test_a_lone_namenode_gains_a_standby_and_loses_it_again(make_cluster):
    cluster = make_cluster(0)
    lone, arbiter = cluster.namenode, cluster.directory / "arbiter"
    cluster.connect().put_many({f"/many/{number}": b"x" * 4096 for number in range(1000)})
    lone.options["arbiter"] = arbiter
    lone.restart()
    with appending(cluster):
        options = {"arbiter": arbiter, "cluster_id": cluster.status().cluster_id, "name": "new"}
        new = Member(cluster, "namenode", "new", options).start()
    log = cluster.connect().get("/log")
    wipe(lone)
    fs = cluster.connect()
    assert fs.get("/log") == log
    assert "running" in cluster.cli("forget", "new").stderr
    assert cluster.cli("forget", lone.address).returncode == 0
    assert [namenode.name for namenode in cluster.status().namenodes] == ["new"]
    del new.options["arbiter"]
    new.restart()
    assert len(fs.listdir("/many")) == 1000


def test_a_journal_that_may_be_behind_neither_runs_alone_nor_passes_for_its_original():
    with ReplicatedCluster() as cluster:
        (a, b), fs = cluster.namenodes, cluster.connect()
        a.pause()
        shutil.copytree(a.directory, backup := cluster.directory / "backup")
        a.resume()
        fs.put("/after-the-backup", b"x")
        b.pause()
        wipe(a)
        b.kill()
        refused = cluster.cli("namenode", "--dir", backup, "--listen", "127.0.0.1:0")
        assert refused.returncode == 1
        assert "start it with --arbiter" in refused.stderr
        backup.rename(a.directory)
        a.start(wait=False)
        says(a, "its journal was emptied, copied or cut")
        b.start()
        a.wait()
        assert fs.get("/after-the-backup") == b"x"


def test_a_pair_serves_without_its_arbiter_and_writes_a_lost_record_again():
    with ReplicatedCluster() as cluster:
        (a, b), fs = cluster.namenodes, cluster.connect()
        record = cluster.arbiter.read_text()
        cluster.arbiter.write_text("garbage")
        for namenode in a, b:
            says(namenode, "cannot use the arbiter")
        fs.put("/x", b"1")
        cluster.arbiter.unlink()
        until(lambda: cluster.arbiter.exists() and in_sync(cluster) == in_sync(cluster, record))
        for namenode in a, b:
            namenode.pause()
        cluster.arbiter.unlink()
        for namenode in a, b:
            namenode.kill()
        for namenode in [a.start(wait=False), b.start(wait=False)]:
            namenode.wait()
        assert fs.get("/x") == b"1"


def in_sync(cluster, text=None):
    return set(Record.from_json(text or cluster.arbiter.read_text()).in_sync)


def test_after_a_power_cut_of_both_the_cluster_comes_back_with_all_that_was_acknowledged():
    with ReplicatedCluster(disk="32Mi") as cluster:
        (a, b), fs = cluster.namenodes, cluster.connect()
        for number in range(20):
            fs.put(f"/{number}", b"x" * 4096)
        for namenode in a, b:
            namenode.pause()
        for namenode in a, b:
            namenode.cut_power()
        # The standby alone must have it all.
        b.start()
        assert len(fs.listdir("/")) == 20
        a.start()
        cluster.wait_for_roles(a="standby", b="leader")


def test_a_leader_whose_disk_hangs_hands_over_and_comes_back_with_the_disk():
    with ReplicatedCluster(namenodes=1, disk="32Mi") as cluster:
        disk = cluster.namenode.disk.path
        cluster.add_namenode()
        with appending(cluster) as goes_on:
            subprocess.run(["fsfreeze", "--freeze", disk], check=True)
            try:
                goes_on()
                assert cluster.leader().name == "b"
            finally:
                subprocess.run(["fsfreeze", "--unfreeze", disk], check=True)
            cluster.wait_for_roles(a="standby", b="leader")


def test_a_standby_compacts_its_journal_reports_its_role_and_returns_from_far_behind():
    def page(namenode, path):
        with contextlib.closing(http.client.HTTPConnection(namenode.options["http"])) as connection:
            connection.request("GET", path)
            return connection.getresponse().read().decode()

    def churn():
        for turn in range(3):
            fs.put_many({f"/{number}": bytes([turn]) * 16_000 for number in range(1000)})

    with ReplicatedCluster(namenodes=1, http=f"127.0.0.1:{free_port()}") as cluster:
        a, b = cluster.namenode, cluster.add_namenode(http=f"127.0.0.1:{free_port()}")
        fs, first = cluster.connect(), set(b.directory.glob("snapshot-*"))
        until(lambda: churn() or not first & set(b.directory.glob("snapshot-*")))
        assert page(a, "/readyz") == page(b, "/readyz") == "ready\n"
        assert "crail_namenodes_in_sync 2.0" in page(a, "/metrics")
        assert "crail_namenode_leader 0.0" in page(b, "/metrics")
        assert "crail_files" not in page(b, "/metrics")
        a.kill(signal.SIGTERM)
        churn()
        fs.put("/0", b"last")
        a.start()
        assert "a follows, and needs a snapshot" in b.log.read_text()
        assert "crail_namenode_leader 1.0" in page(b, "/metrics")
        b.kill(signal.SIGTERM)
        assert fs.get_many(["/0", "/999"]) == [b"last", bytes([2]) * 16_000]

"""Policies that change in place, and the copies that follow them."""

import errno
import json
import time

import pytest

from tests.data import KIB, noise, raises_errno
from tests.waiting import until

DATA = noise(20 * 64 * KIB)


def places(fs, path):
    return {tuple(sorted(block.locations)) for block in fs.locations(path)}


def copies(fs, path):
    return {len(hosts) for hosts in places(fs, path)}


def test_copies_follow_up_and_down_and_outlast_a_replacement(make_cluster):
    cluster = make_cluster(3, block_size="64Ki")
    fs = cluster.connect()
    fs.put("/f", DATA, replication=1, ttl=3600)
    before = fs.stat("/f")
    for replication, expected in (3, 3), (None, 2), (1, 1):
        fs.configure("/f", replication=replication)
        until(lambda: copies(fs, "/f") == {expected})  # noqa: B023
        assert fs.stat("/f") == before._replace(replication=expected)
        assert fs.get("/f") == DATA
    assert cluster.used() == len(DATA)
    fs.put("/f", DATA)
    assert (copies(fs, "/f"), fs.stat("/f").expires) == ({1}, None)
    with raises_errno(errno.ENOSPC, "needs 4 DataNodes, found 3"):
        fs.configure("/f", replication=4)
    with raises_errno(errno.ENOSPC, "in tier 1 or above"):
        fs.configure("/f", tier=1)
    with raises_errno(errno.ENOSPC, "needs 4 DataNodes, found 3"):
        fs.configure("/", replication=4, recursive=True)
    fs.put("/new", DATA)
    assert copies(fs, "/new") == {2}
    assert cluster.status().under_replicated == 0


def test_copies_move_between_tiers_and_keep_their_hosts_apart(make_cluster):
    def used():
        return [datanode.status.used // len(DATA) for datanode in cluster.datanodes]

    cluster = make_cluster(0, block_size="64Ki")
    for tier, host in (0, "a"), (0, "b"), (1, "a"), (1, "b"):
        cluster.add_datanode(False, tier=tier, location=host)
    for datanode in cluster.datanodes:
        datanode.wait()
    fs = cluster.connect()
    fs.put("/f", DATA)
    fs.configure("/f", tier=1)
    until(lambda: used() == [0, 0, 1, 1])
    fs.put("/f", DATA[::-1])
    assert used() == [0, 0, 1, 1]
    fs.configure("/f", tier=None)
    cluster.namenode.restart()
    until(lambda: used() == [1, 1, 0, 0])
    assert (places(fs, "/f"), fs.get("/f")) == ({("a", "b")}, DATA[::-1])


def test_set_reaches_a_whole_tree_only_when_asked_to(calm_cluster, home):
    def crail(*arguments):
        done = calm_cluster.cli(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    fs, deep = calm_cluster.connect(), f"{home}/a/b/large"
    fs.mkdir(home, replication=1)
    fs.put_many({deep: DATA} | {f"{home}/a/{n}": b"" for n in range(1100)})
    fs.configure(home, replication=2)
    assert fs.stat(deep).replication == 1
    crail("set", "-R", "--replication", "2", "--ttl", "3600", home)
    assert {stat.replication for _, stat in fs.walk(home)} == {2}
    until(lambda: copies(fs, deep) == {2})
    expires = json.loads(crail("stat", "--json", deep))["expires"]
    assert expires == fs.stat(f"{home}/a").expires == pytest.approx(time.time() + 3600, abs=120)
    assert "expires:" in crail("stat", deep)
    crail("set", "--ttl", "none", home)
    assert fs.stat(deep).expires is None


def test_mistakes_are_named(calm_cluster, home):
    fs = calm_cluster.connect()
    with pytest.raises(FileNotFoundError):
        fs.configure(f"{home}/missing", ttl=5)
    with pytest.raises(ValueError, match="positive number"):
        fs.configure(home, ttl=0)
    for arguments, cause in ([], "name what to change"), (["--ttl", "1h"], "number of seconds"):
        done = calm_cluster.cli("set", *arguments, home)
        assert (done.returncode, cause in done.stderr) == (2, True), done.stderr

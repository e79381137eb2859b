"""A backed directory while its bucket, its servers and its NameNode change or fail."""

import errno
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster import Cluster
from tests.data import KIB, MIB, noise, raises_errno
from tests.process.namenodes import ReplicatedCluster
from tests.waiting import until


@pytest.fixture(scope="module")
def shared_cluster():
    with Cluster(datanodes=1, block_size="64Ki") as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """Each test backs a path of its own."""
    yield shared_cluster
    for server in shared_cluster.backings:
        if server.running:
            server.kill()


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as pool:
        yield pool


def test_changes_in_the_bucket_show_and_others_cost_nothing(cluster, bucket, proxy):
    bucket.put_all({"stays": b"1", "changes": b"old", "d/goes": b"3"})
    cluster.add_backing("/follows", bucket.url, proxy.environment, refresh=0.1)
    fs = cluster.connect()
    assert fs.get("/follows/changes") == b"old"
    before = fs.stat("/follows/stays")
    bucket.put("changes", b"newer")
    bucket.delete("d/goes")
    bucket.put("comes", b"4")
    until(lambda: fs.listdir("/follows") == ["changes", "comes", "stays"])
    until(lambda: fs.get("/follows/changes") == b"newer")
    assert fs.stat("/follows/stays") == before
    journal, listings = next(cluster.namenode.directory.glob("journal-*")), proxy.count("list")
    written = journal.read_bytes()
    until(lambda: proxy.count("list") > listings + 3)
    assert journal.read_bytes() == written


def test_a_read_gives_one_version_and_lookups_list_nothing(cluster, bucket, proxy):
    old, new = noise(MIB, "old"), noise(MIB, "new")
    bucket.put_all({"open": old, "cold": old, "gone": old})
    server = cluster.add_backing("/versions", bucket.url, proxy.environment, refresh=3600)
    fs = cluster.connect()
    with fs.open("/versions/open") as file:
        assert file.pread(10, 0) == old[:10]
        bucket.put_all({"open": new, "cold": new})
        bucket.delete("gone")
        with raises_errno(errno.ESTALE):
            file.pread(10, MIB - 10)
    assert fs.get_many(["/versions/open", "/versions/cold", "/versions/gone"]) == [new, new, None]
    assert not any(fs.exists(f"/versions/{number}") for number in range(100))
    # One is the server's check of its keys.
    assert (proxy.count("list") <= 2, server.status.error) == (True, None)


def test_a_load_follows_objects_that_have_changed_since_the_listing(cluster, bucket):
    bucket.put_all({"same-size": b"one", "emptied": b"x", "gone": b"x"})
    cluster.add_backing("/loaded", bucket.url, bucket.environment, refresh=3600)
    bucket.put_all({"same-size": b"two", "emptied": b""})
    bucket.put("same-size", b"six")
    bucket.delete("gone")
    fs = cluster.connect()
    fs.load("/loaded/same-size")
    fs.load("/loaded")
    assert (fs.usage("/loaded").resident, fs.exists("/loaded/gone")) == (3, False)
    assert fs.get_many(["/loaded/same-size", "/loaded/emptied"]) == [b"six", b""]


def test_calls_wait_for_the_first_listing(cluster, bucket, proxy, threads):
    bucket.put("d/file", b"x")
    held = proxy.inject("hold", "list", times=2)
    server = cluster.add_backing("/first", bucket.url, proxy.environment, wait=False)
    until(lambda: server.status)
    fs = cluster.connect()
    calls = [threads.submit(call, "/first/d/file") for call in (fs.get, fs.exists)]
    calls += threads.submit(fs.listdir, "/first"), threads.submit(fs.get_many, ["/first/d/file"])
    with pytest.raises(TimeoutError, match="not been listed yet"):
        cluster.connect(timeout=0.3).stat("/first/d/file")
    held.release.set()
    assert [call.result() for call in calls] == [b"x", True, ["d"], [b"x"]]


def test_an_outage_is_waited_out_while_the_rest_is_served(cluster, bucket, proxy, threads):
    data = noise(MIB)
    bucket.put_all({"here": b"here", "there": data})
    server = cluster.add_backing("/outage", bucket.url, proxy.environment)
    fs, impatient = cluster.connect(), cluster.connect(timeout=0.5)
    fs.load("/outage/here")
    proxy.inject((503, "SlowDown"), times=10**6)
    waiting = threads.submit(fs.get, "/outage/there")
    until(lambda: "SlowDown" in (server.status.error or ""))
    failed, here = impatient.get_many(["/outage/there", "/outage/here"], on_error="return")
    assert (type(failed), "SlowDown" in str(failed), here) == (TimeoutError, True, b"here")
    proxy.heal()
    proxy.inject("cut", "get")
    assert waiting.result() == data
    until(lambda: server.status.error is None)


def test_a_slow_fetch_is_progress(cluster, bucket, proxy):
    bucket.put("slow", data := noise(64 * KIB))
    cluster.add_backing("/slow", bucket.url, proxy.environment)
    proxy.inject("trickle", "get")
    assert cluster.connect(timeout=1).get("/slow/slow") == data


def test_a_dead_servers_jobs_go_to_another(cluster, bucket, proxy, threads):
    bucket.put("file", data := noise(MIB))
    first = cluster.add_backing("/replicas", bucket.url, proxy.environment)
    held = proxy.inject("hold", "get", times=100)
    reading = threads.submit(cluster.connect().get, "/replicas/file")
    assert held.reached.wait(60)
    cluster.add_backing("/replicas", bucket.url + "/", bucket.environment)
    first.kill()
    assert reading.result() == data


def test_wrong_keys_are_reported_and_never_shown(cluster, bucket):
    bucket.put_all(dict.fromkeys(["file", *"abcdefgh"], b"x"))
    wrong = bucket.environment | {"AWS_SECRET_ACCESS_KEY": "not-the-secret"}
    server = cluster.add_backing("/keys", bucket.url, wrong, wait=False)
    until(lambda: server.status and "secret key is wrong" in (server.status.error or ""))
    with raises_errno(errno.EACCES, "secret key is wrong"):
        cluster.connect().get("/keys/file")
    shown = cluster.cli("status").stdout + server.log.read_text()
    assert ("secret key is wrong" in shown, "not-the-secret" in shown) == (True, False)
    cluster.add_backing("/keys", bucket.url, bucket.environment)
    assert cluster.connect().get_many(f"/keys/{key}" for key in "abcdefgh") == [b"x"] * 8
    assert server.kill(signal.SIGTERM) == 0
    until(lambda: server.status.error is None)


def test_a_directory_preloads_reports_odd_names_and_detaches(cluster, tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/file").write_bytes(data := noise(MIB))
    (tmp_path / os.fsdecode(b"caf\xe9")).write_bytes(b"x")
    (tmp_path / "circle").symlink_to("circle")
    (tmp_path / "broken").symlink_to("nowhere")
    used, fs = cluster.used(), cluster.connect()
    server = cluster.add_backing("/local", tmp_path, preload=True)
    until(lambda: server.status.preloaded == 1)
    assert (server.status.resident, server.status.refused) == (MIB, 3)
    assert "caf" in (shown := cluster.cli("status").stdout), shown

    for path, url, cause in (
        ("/local", tmp_path / "d", "it is backed by"),
        ("/local/d", tmp_path, "cannot lie in another"),
    ):
        refused = cluster.cli("backing", "--path", path, "--url", url)
        assert (refused.returncode, cause in refused.stderr) == (1, True), refused.stderr
    with cluster.admin() as admin, raises_errno(errno.EBUSY, server.name):
        admin.detach("/local")
    server.kill()
    assert fs.get("/local/d/file") == data
    until(lambda: not server.status.servers)
    assert cluster.cli("backing", "--path", "/local/", "--detach").returncode == 0
    assert (fs.exists("/local"), server.status) == (False, None)
    until(lambda: cluster.used() == used)
    assert (tmp_path / "d/file").read_bytes() == data


def test_it_outlasts_a_failover_and_a_restart(bucket, proxy, threads):
    objects = {name: noise(300 * KIB, name) for name in ("warm", "cold", "late")}
    bucket.put_all(objects)
    with ReplicatedCluster(datanodes=1, block_size="64Ki") as cluster:
        cluster.wait_for_roles(a="leader", b="standby")
        server = cluster.add_backing("/b", bucket.url, proxy.environment)
        fs = cluster.connect()
        fs.load("/b/warm")
        before = list(fs.walk("/b"))
        held = proxy.inject("hold", "get")
        reading = threads.submit(fs.get, "/b/cold")
        assert held.reached.wait(60)
        cluster.namenodes[0].kill()
        assert reading.result() == objects["cold"]
        held.release.set()
        cluster.namenodes[1].restart()
        server.wait()
        assert list(fs.walk("/b")) == before
        assert fs.get_many(f"/b/{name}" for name in objects) == list(objects.values())
        assert (server.status.fetched, server.status.resident) == (300 * KIB, 900 * KIB)


def test_an_open_reader_goes_on_when_blocks_come_back_with_other_edges(make_cluster, tmp_path):
    (tmp_path / "file").write_bytes(data := noise(MIB))
    cluster = make_cluster(1, capacity="2Mi", block_size="256Ki")
    server, fs = cluster.add_backing("/b", tmp_path), cluster.connect()
    with fs.open("/b/file") as file:
        assert file.pread(MIB, 0) == data
        fs.free("/b")
        fs.put("/over-its-pages", bytes(2 * MIB))
        fs.remove("/over-its-pages")
        cluster.namenode.options["block_size"] = "64Ki"
        cluster.namenode.restart()
        server.wait()
        assert file.pread(200 * KIB, 10) == data[10 : 10 + 200 * KIB]
        assert file.read() == data
    assert {block.size for block in fs.locations("/b/file")} == {64 * KIB}

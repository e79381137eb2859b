"""Evictable directories. tests/unit/store/test_cache_model.py has the finer rules."""

import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import zarr

from crail import h5
from crail.client.internal import Reader, hold_version, session_of
from tests.data import raises_errno
from tests.waiting import until

BLOCK = 64 << 10


def cache_of(make_cluster, datanodes=2, **options):
    cluster = make_cluster(datanodes, **{"capacity": "2Mi", "block_size": "64Ki", **options})
    assert cluster.cli("mkdir", "--evictable", "/kv").returncode == 0
    return cluster, cluster.connect()


def test_the_least_recently_read_entries_give_way_whole_to_any_write(make_cluster):
    cluster, fs = cache_of(make_cluster)
    fs.put("/kv/open", held := os.urandom(BLOCK))
    version = hold_version(fs, "/kv/open")
    fs.put("/kv/tiny", b"frees no page")
    for n in range(60):
        fs.put_many({f"/kv/{n:02}/a": bytes(BLOCK), f"/kv/{n:02}/deep/b": bytes(BLOCK)})
        fs.get("/kv/00/deep/b")
    first, *rest = [name for name in fs.listdir("/kv") if name.isdigit()]
    assert (first, rest) == ("00", [f"{n:02}" for n in range(60 - len(rest), 60)])
    assert len(rest) >= 26, "one copy each, and nearly all the room"
    assert {fs.usage(f"/kv/{name}").files for name in rest} == {2}
    status = json.loads(cluster.cli("status", "--json").stdout)
    assert (status["evictable"], status["evictions"]) == (["/kv"], 59 - len(rest))
    assert fs.exists("/kv/tiny")

    cluster.namenode.restart()
    fs.put("/checkpoint", data := os.urandom(28 * BLOCK))
    assert (fs.get("/checkpoint"), fs.stat("/checkpoint").replication) == (data, 2)
    assert Reader(session_of(fs), version).read() == held
    with pytest.raises(OSError, match="the store is full") as refused:
        fs.put("/more", bytes(8 * BLOCK))
    assert refused.value.errno == errno.ENOSPC


def test_an_append_to_an_entry_that_was_evicted_meanwhile_is_refused(make_cluster):
    _, fs = cache_of(make_cluster, datanodes=0, memory="1Mi")
    with fs.open("/kv/log", "ab") as log:
        log.write(b"start")
    log = fs.open("/kv/log", "ab")
    log.write(b"end")
    fs.put_many({f"/kv/{n}": bytes(16_000) for n in range(40)})
    with raises_errno(errno.ESTALE, "evicted"):
        log.close()
    assert not fs.exists("/kv/log")


def test_many_writers_share_a_full_cache(make_cluster):
    _, fs = cache_of(make_cluster, capacity="4Mi")

    def churn(worker):
        for n in range(60):
            fs.put(f"/kv/{worker}-{n}", data := os.urandom(BLOCK + 999 * n))
            assert fs.get_many([f"/kv/{worker}-{n}"])[0] in (data, None)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(churn, range(8)))


def test_small_values_give_way_too(make_cluster):
    _, fs = cache_of(make_cluster, datanodes=0, memory="1Mi")
    fs.put("/kv/hot", b"hot")
    for batch in range(20):
        fs.put_many({f"/kv/{batch}-{n}": bytes(1000) for n in range(50)})
        assert fs.get("/kv/hot") == b"hot"
    assert (fs.exists("/kv/19-49"), fs.exists("/kv/0-0")) == (True, False)
    # Plain files take the budget for values, and then names take all the memory.
    fs.put_many({f"/plain/{n}": bytes(1000) for n in range(200)})
    for batch in range(40):
        fs.put_many({f"/kv/empty-{batch}-{n}": b"" for n in range(100)})
    assert len(fs.listdir("/plain")) == 200


def test_a_lost_or_damaged_block_is_a_miss_and_holds_nothing_up(make_cluster):
    cluster, _ = cache_of(make_cluster, datanodes=3)
    fs = cluster.connect(transport="tcp", timeout=10)
    values = {f"/kv/{n}": os.urandom(BLOCK) for n in range(12)}
    fs.put_many(values)
    at = {path: fs.locations(path)[0].locations[0] for path in values}
    damaged = next(path for path in values if at[path] == "host0")
    arena = cluster.datanodes[0].directory / "arena"
    with arena.open("r+b") as file:
        file.seek(arena.read_bytes().index(values[damaged]))
        file.write(bytes(9))
    with pytest.raises(FileNotFoundError):
        fs.get(damaged)

    cluster.datanodes[1].kill()
    kept = {path: data for path, data in values.items() if at[path] != "host1" and path != damaged}
    until(lambda: cluster.datanodes[1].status.state == "dead")
    assert cluster.status()[2:4] == (0, 0), "none is short of copies or missing"
    assert fs.get_many(values) == [kept.get(path) for path in values]
    assert cluster.cli("fsck").returncode == 0

    # The drain needs the room of the cache on host0, and drops the cache on host2.
    fs.put("/plain", data := os.urandom(24 * BLOCK), replication=1)
    fs.put_many({f"/kv/more-{n}": bytes(BLOCK) for n in range(60)})
    assert cluster.cli("drain", cluster.datanodes[2].id).returncode == 0
    assert fs.get("/plain") == data


def test_what_leaves_a_cache_gets_its_copies_and_stays(make_cluster):
    cluster, fs = cache_of(make_cluster)
    for path in "/kv/file", "/kv/tree/a/b", "/kv/left":
        fs.put(path, bytes(BLOCK))
        assert fs.stat(path).replication == 1
    fs.rename("/kv/file", "/file")
    fs.rename("/kv/tree", "/tree")
    fs.mkdir("/kv", evictable=False)
    fs.put("/kv/new", bytes(BLOCK))
    until(lambda: cluster.used() == 4 * 2 * BLOCK)
    with pytest.raises(OSError, match="the store is full"):
        fs.put("/large", bytes(30 * BLOCK))
    assert fs.usage("/").files == 4
    with pytest.raises(TypeError, match="True or False"):
        fs.mkdir("/kv", evictable="no")
    with pytest.raises(FileExistsError):
        fs.mkdir("/file", evictable=True)


def test_a_power_cut_may_cost_a_cache_its_entries_and_costs_other_files_nothing(make_cluster):
    cluster, fs = cache_of(make_cluster, datanodes=1, each={"disk": "64Mi"})
    data = os.urandom(3 * BLOCK)

    def is_lost_by_a_power_cut():
        fs.put("/plain", data)
        fs.put("/kv/entry", data)
        cluster.datanodes[0].cut_power().start()
        plain, entry = fs.get_many(["/plain", "/kv/entry"])
        assert plain == data
        assert entry in (data, None)
        return entry is None

    # The DataNode's own sync, once a second, may come first.
    until(is_lost_by_a_power_cut)


def test_a_holder_that_died_before_a_restart_gives_way_to_a_full_cache(make_cluster):
    cluster, fs = cache_of(make_cluster, datanodes=1, lease_time=1)
    fs.put_many({f"/kv/{n}": bytes(BLOCK) for n in range(40)})
    holder = cluster.connect()
    version = hold_version(holder, "/kv/39")
    cluster.namenode.kill()
    holder.close()
    cluster.namenode.start()
    fs.put("/checkpoint", bytes(32 * BLOCK))
    assert not fs.exists(version.path)


def test_a_zarr_store_or_container_needs_a_subdirectory_of_a_cache(make_cluster):
    cluster, fs = cache_of(make_cluster)
    cluster.add_objectserver()
    token = {"token": cluster.environment["CRAIL_TOKEN"]}

    def make_array(path, **more):
        zarr.create_array(fs.url + path, shape=(4,), dtype="u1", storage_options=token, **more)

    fs.put("/draft", b"{}")
    for make in (
        lambda: h5.File("/kv", "w", client=fs),
        lambda: make_array("/kv"),
        lambda: make_array("/kv", zarr_format=2),
        lambda: fs.put("/kv/zarr.json", bytes(BLOCK)),
        lambda: fs.rename("/draft", "/kv/.zgroup"),
    ):
        with raises_errno(errno.EINVAL, "put it in a subdirectory"):
            make()
    make_array("/kv/array")
    fs.put("/kv/head", b"an ordinary entry")
    assert fs.exists("/kv/array/zarr.json")

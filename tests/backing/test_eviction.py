"""Buckets that are larger than the store."""

import contextlib
import errno
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from crail.client.internal import hold_version
from tests.backing.buckets import S3Bucket
from tests.backing.places import Place
from tests.copying.trees import plant, stored
from tests.data import KIB, MIB, noise, raises_errno
from tests.waiting import until

STORE = 8 * MIB
SHARDS = {f"set/{number:03}": noise(250 * KIB + number, number) for number in range(130)}
OBJECTS = {
    **SHARDS,
    **{f"labels/{number}": noise(MIB, f"label{number}") for number in range(7)},
    "large": noise(3 * STORE + 5),
}


@pytest.fixture(scope="module")
def full_bucket(minio):
    bucket = S3Bucket(minio)
    bucket.put_all(OBJECTS)
    return bucket


@pytest.fixture
def cluster(make_cluster, full_bucket):
    cluster = make_cluster(2, capacity=STORE // 2, block_size="64Ki")
    cluster.add_backing("/data", full_bucket.url, full_bucket.environment)
    return cluster


def backing(cluster):
    return cluster.status().backings[0]


def test_four_times_the_store_is_read_for_epochs_by_many_and_gives_way_to_a_checkpoint(cluster):
    fs = cluster.connect()

    def read(key):
        assert fs.get(f"/data/{key}") == SHARDS[key]

    with ThreadPoolExecutor(16) as readers:
        list(readers.map(read, SHARDS))
        epoch = readers.map(read, random.Random(1).sample(sorted(SHARDS), len(SHARDS)))
        fs.put("/checkpoint", checkpoint := noise(2 * MIB))
        list(epoch)
    assert fs.get("/checkpoint") == checkpoint
    assert len(fs.listdir("/data/set")) == len(SHARDS)
    status = backing(cluster)
    assert status.evictions > 0
    assert status.fetched < 2.3 * sum(map(len, SHARDS.values())), "little is evicted unread"


def test_one_object_larger_than_the_store_is_read_in_order_and_at_random(cluster):
    fs, data = cluster.connect(), OBJECTS["large"]

    def read_at_random(seed):
        for offset in random.Random(seed).sample(range(len(data)), 25):
            assert file.pread(100_000, offset) == data[offset : offset + 100_000]

    with fs.open("/data/large") as file, ThreadPoolExecutor(8) as readers:
        assert file.read() == data
        cluster.namenode.restart()
        whole = readers.submit(fs.get, "/data/large")
        list(readers.map(read_at_random, range(7)))
        assert whole.result() == data


def test_pins_hold_until_they_are_freed(cluster):
    fs = cluster.connect()
    with raises_errno(errno.ENOSPC):
        fs.load("/data/set", pin=True)
    assert cluster.cli("load", "--pin", "/data/labels").returncode == 0
    with raises_errno(errno.ENOSPC):
        fs.load("/", pin=True)  # It takes back its own pin, and no other.
    cluster.namenode.restart()
    # Only an eighth of the store is left to read through.
    keys = sorted(SHARDS)[:8]
    assert fs.get_many([f"/data/{key}" for key in keys]) == [SHARDS[key] for key in keys]
    assert fs.usage("/data/labels").resident == 7 * MIB
    with pytest.raises(OSError, match="crail free"):
        fs.put("/checkpoint", bytes(MIB))
    with raises_errno(errno.EBUSY):
        fs.free("/data/labels/0")

    fs.put("/plain", plain := noise(100 * KIB))
    assert cluster.cli("free", "/").returncode == 0
    assert (fs.usage("/data").resident, fs.get("/plain")) == (0, plain)
    assert fs.get("/data/labels/0") == OBJECTS["labels/0"]
    fs.put("/checkpoint", bytes(3 * MIB + 700 * KIB))


def test_lost_blocks_are_fetched_again_and_hold_nothing_up(cluster):
    fs = cluster.connect(transport="tcp", timeout=10)
    data = OBJECTS["labels/0"]
    with fs.open("/data/labels/0") as file:
        assert file.read() == data
        arena = cluster.datanodes[0].directory / "arena"
        with arena.open("r+b") as damaged:
            damaged.seek(64 * KIB)
            damaged.write(bytes(2 * MIB))
        assert fs.get("/data/labels/0") == data
        cluster.datanodes[1].kill()
        until(lambda: cluster.datanodes[1].status.state == "dead")
        assert cluster.status()[2:4] == (0, 0), "none is short of copies or missing"
        assert file.pread(len(data), 0) == data
    assert cluster.cli("fsck").returncode == 0
    # No other DataNode could take its blocks.
    assert cluster.cli("drain", cluster.datanodes[0].id).returncode == 0
    assert fs.usage("/data").resident == 0


def test_caches_with_a_replication_of_their_own_still_give_way_and_miss(cluster):
    fs, data = cluster.connect(transport="tcp", timeout=10), OBJECTS["labels/0"]
    fs.load("/data/labels")
    fs.configure("/data/labels", replication=1, recursive=True)
    fs.mkdir("/kv", evictable=True, replication=1)
    values = {f"/kv/{number}": noise(64 * KIB, number) for number in range(128)}
    fs.put_many(values)
    fs.load("/data/labels/0")
    cluster.datanodes[1].kill()
    until(lambda: cluster.datanodes[1].status.state == "dead")
    assert fs.get("/data/labels/0") == data
    found = dict(zip(values, fs.get_many(values), strict=True))
    assert {value and value == values[path] for path, value in found.items()} == {None, True}


def test_backed_and_evictable_directories_lie_apart(cluster, full_bucket):
    fs = cluster.connect()
    for path in "/", "/data", "/data/set":
        with raises_errno(errno.EINVAL):
            fs.mkdir(path, evictable=True)
    fs.mkdir("/kv", evictable=True)
    for refused in fs.free, lambda path: fs.load(path, pin=True):
        with pytest.raises(OSError, match="evictable directory"):
            refused("/kv")
    cluster.environment |= full_bucket.environment
    refusal = cluster.cli("backing", "--path", "/kv/in", "--url", full_bucket.url)
    assert "/kv is evictable" in refusal.stderr


def test_writers_wait_while_only_dirty_files_are_left(make_cluster, bucket, proxy):
    cluster = make_cluster(2, capacity="2Mi", block_size="64Ki")
    place = Place(cluster, bucket, proxy.environment)
    fs, files = place.fs, {str(number): noise(600 * KIB + 7, number) for number in range(12)}
    fault = proxy.inject("hold", "put", times=99)
    fs.put_many({place / key: files[key] for key in "012"})
    with pytest.raises(TimeoutError, match="written back"):
        cluster.connect(timeout=0.5).put("/other", files["3"])
    assert fs.usage(place.path)[:2] == (3 * len(files["0"]), 2 * 3 * 604 * KIB)
    with ThreadPoolExecutor(1) as thread:
        rest = thread.submit(lambda: [fs.put(place / key, files[key]) for key in list(files)[3:]])
        fault.release.set()
        rest.result()
    assert place.persisted() == files
    assert fs.stat(place / "11").replication == 1

    # The blocks around an edit are evicted, and come back with other edges, before it ends.
    fs.put(place / "log", b"head")
    with fs.open(place / "log", "ab") as file:
        file.write(files["0"])
    fs.persist(place.path)
    with fs.open(place / "log", "r+b") as file:
        file.seek(100_004)
        file.write(b"edit")
        fs.free(place.path)
        assert fs.get(place / "log") == b"head" + files["0"]
    assert fs.stat(place / "log").replication == 2
    edited = b"head" + files["0"][:100_000] + b"edit" + files["0"][100_004:]
    assert fs.get(place / "log") == place.persisted()["log"] == edited


def test_an_open_file_is_evicted_last(cluster):
    fs = cluster.connect()
    fs.load("/data/labels/0")
    version = hold_version(fs, "/data/labels/0")
    fs.get_many([f"/data/{key}" for key in SHARDS])
    assert fs.usage(version.path).resident == MIB
    fs.put("/checkpoint", bytes(STORE // 2))
    assert fs.usage(version.path).resident == 0


def test_a_mount_that_died_before_a_restart_holds_up_no_eviction(make_cluster, full_bucket):
    cluster = make_cluster(1, capacity=STORE, block_size="64Ki", lease_time=600)
    cluster.add_backing("/data", full_bucket.url, full_bucket.environment)
    fs = cluster.connect(timeout=10)
    fs.put("/old", noise(100 * KIB))
    holder = (
        "from crail.client.internal import hold_version; it = hold_version(crail.connect(), '/old')"
    )
    command = sys.executable, "-c", f"import crail, os; {holder}; os._exit(0)"
    subprocess.run(command, env=os.environ | cluster.environment, check=True)
    cluster.namenode.restart()
    fs.remove("/old")  # It is kept, since nobody knows yet whether that mount has it open.
    assert fs.get("/data/large") == OBJECTS["large"]
    fs.put("/checkpoint", noise(2 * MIB))


def test_a_tree_is_fetched_whole_for_its_rename_while_readers_need_the_room(make_cluster, tmp_path):
    tree = {f"{number:02}": noise(100 * KIB, number) for number in range(40)}
    plant(tmp_path, {"other": bytes(16 * MIB), **{f"old/{name}": tree[name] for name in tree}})
    cluster = make_cluster(1, capacity="8Mi", block_size="64Ki")
    cluster.add_backing("/b", tmp_path, write_back=True)
    fs = cluster.connect()

    def rename():
        fs.rename("/b/old", "/out")
        return fs.usage("/out")

    with ThreadPoolExecutor() as thread:
        renamed = thread.submit(rename)
        while not renamed.done():
            with contextlib.suppress(FileNotFoundError):
                fs.free("/b/old")
            assert fs.get("/b/other") == bytes(16 * MIB)
    assert renamed.result().resident == 40 * 100 * KIB
    assert stored(fs, "/out") == tree

"""Every way in, on objects that nobody has read before. All share one cluster and one bucket."""

import asyncio
import errno
import io
import json
import random
from concurrent.futures import ThreadPoolExecutor

import fsspec
import h5py
import numpy
import pytest

from crail import aio, h5
from tests.backing.buckets import S3Bucket
from tests.cluster import Cluster
from tests.data import KIB, MIB, noise, raises_errno


def hdf5_file():
    with h5py.File(stored := io.BytesIO(), "w") as file:
        file.create_dataset("grid", data=numpy.arange(200_000).reshape(400, 500), chunks=(50, 50))
    return stored.getvalue()


LINES = b"".join(b"line %d\n" % number for number in range(40_000))
SIZES = 0, 1, 100_000, 64 * KIB, 3 * MIB + 5
OBJECTS = {
    **{f"get/{size}": noise(size) for size in SIZES},
    **{f"many/{number:03}": noise(number * 700) for number in range(150)},
    **{f"aio/{number}": noise(100_000, number) for number in range(40)},
    **{f"load/{number}/x": noise(300 * KIB, number) for number in range(6)},
    **{name: noise(4 * MIB + 1, name) for name in ("stream", "random", "crowd", "untouched")},
    **{f"{way}/lines.txt": LINES for way in ("text", "splits", "fsspec", "cli")},
    "grid.h5": hdf5_file(),
    "empty/": b"",
    "ünï code +%20/a b": b"odd",
}


@pytest.fixture(scope="module")
def cluster(minio):
    bucket = S3Bucket(minio)
    bucket.put_all({f"set/{key}": data for key, data in OBJECTS.items()} | {"settle": b"outside"})
    with Cluster(datanodes=2, capacity="128Mi", block_size="64Ki") as cluster:
        cluster.add_backing("/data/set", f"{bucket.url}/set/", bucket.environment)
        yield cluster


@pytest.fixture
def fs(cluster):
    with cluster.connect() as client:
        yield client


@pytest.fixture
def fetched(cluster):
    """Gives the bytes that have come from the bucket since the test began."""
    before = cluster.backings[0].status.fetched
    return lambda: cluster.backings[0].status.fetched - before


def test_every_object_is_a_file_before_anything_is_fetched(fs, fetched):
    found = {path: stat.size for path, stat in fs.walk("/data/set") if not stat.is_dir}
    assert found == {f"/data/set/{k}": len(v) for k, v in OBJECTS.items() if k != "empty/"}
    assert fs.listdir("/data/set/empty") == []
    assert not fs.exists("/data/set/missing")
    assert fetched() == 0


def test_get_fetches_once(fs, fetched):
    for _ in range(2):
        assert [fs.get(f"/data/set/get/{size}") for size in SIZES] == list(map(noise, SIZES))
    assert fs.get("/data/set/ünï code +%20/a b") == b"odd"
    assert fetched() == sum(SIZES) + 3


def test_get_many(fs, fetched):
    keys = [key for key in OBJECTS if key.startswith("many/")]
    fs.get(f"/data/set/{keys[70]}")
    found = fs.get_many([f"/data/set/{key}" for key in [*keys, "missing"]])
    assert found == [*map(OBJECTS.get, keys), None]
    assert fetched() == sum(len(OBJECTS[key]) for key in keys)


def test_a_stream_in_pieces_of_any_size(fs, fetched):
    chance, parts = random.Random(0), []
    with fs.open("/data/set/stream") as file:
        while part := file.read(chance.choice([1, 1000, 70_000, 300_000])):
            parts.append(part)
    assert b"".join(parts) == OBJECTS["stream"]
    assert fetched() == len(OBJECTS["stream"])
    with fs.open("/data/set/text/lines.txt", "r") as file:
        assert list(file) == LINES.decode().splitlines(keepends=True)


def test_a_read_at_random_fetches_only_its_blocks(fs, fetched):
    with fs.open("/data/set/random") as file:
        for offset in 3 * MIB + 10, MIB, 2 * MIB + 64 * KIB - 5:
            assert file.pread(10, offset) == OBJECTS["random"][offset : offset + 10]
    assert fetched() == fs.usage("/data/set/random").resident == 4 * 64 * KIB
    assert fs.get("/data/set/random") == OBJECTS["random"]
    assert fetched() == len(OBJECTS["random"])


def test_a_crowd_of_readers_fetches_each_byte_once(cluster, fetched):
    clients = [cluster.connect() for _ in range(16)]
    with ThreadPoolExecutor(len(clients)) as threads:
        read = threads.map(lambda fs: fs.get("/data/set/crowd") == OBJECTS["crowd"], clients)
        assert all(read)
    assert fetched() == len(OBJECTS["crowd"])


def test_asyncio(cluster, fetched):
    keys = [key for key in OBJECTS if key.startswith("aio/")]

    async def read():
        async with await aio.connect(cluster.url, cluster.token) as fs:
            await fs.load("/data/set/aio/0")
            return await asyncio.gather(*(fs.get(f"/data/set/{key}") for key in keys * 2))

    assert asyncio.run(read()) == [OBJECTS[key] for key in keys * 2]
    assert fetched() == 100_000 * len(keys)


def test_splits(fs):
    fs.create_splits("lines", "/data/set/splits", size="100Ki", delimiter=b"\n")
    assert b"".join(sorted((s.read() for s in fs.splits("lines")), key=LINES.index)) == LINES


def test_fsspec(cluster):
    store = fsspec.filesystem("crail", url=cluster.url, token=cluster.token)
    assert store.cat_file("/data/set/fsspec/lines.txt", 200_000, 200_010) == LINES[200_000:200_010]
    assert store.cat("/data/set/fsspec/*.txt") == {"/data/set/fsspec/lines.txt": LINES}


def test_h5py_reads_an_hdf5_file(fs):
    with fs.open("/data/set/grid.h5") as stored, h5py.File(stored) as file:
        assert file["grid"][399, 490:492].tolist() == [199_990, 199_991]


def test_a_container_that_was_copied_to_a_bucket_can_be_read(cluster, fs, tmp_path):
    cluster.add_objectserver()
    with h5.File("/made", "w", client=fs) as file:
        file["values"] = numpy.arange(50_000)
    for path, stat in fs.walk("/made"):
        if not stat.is_dir:
            (copy := tmp_path / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(fs.get(path))
    cluster.add_backing("/containers", tmp_path)
    with h5.File("/containers/made", "r", client=fs) as file:
        assert file["values"][-1] == 49_999


def test_the_command_line_fetches_only_what_it_reads(cluster, fetched):
    assert cluster.cli("fsck", "--verify", "/data/set").returncode == 0
    blocks = json.loads(cluster.cli("stat", "--json", "/data/set/untouched").stdout)["blocks"]
    assert [(each["size"], each["locations"]) for each in blocks] == [(4 * MIB + 1, [])]
    assert fetched() == 0
    assert cluster.cli("cat", "/data/set/cli/lines.txt", text=False).stdout == LINES
    status = json.loads(cluster.cli("status", "--json").stdout)
    assert (status["missing"], status["under_replicated"]) == (0, 0)
    assert ("/data/set", "ready") in [(it["path"], it["state"]) for it in status["backings"]]


def test_load_brings_a_tree_in(cluster, fs, fetched):
    assert fs.usage("/data/set/load").resident == 0
    fs.load("/data/set/load/0/x")
    assert fs.usage("/data/set/load").resident == 300 * KIB
    assert cluster.cli("load", "/data/set/load").returncode == 0
    usage = fs.usage("/data/set/load")
    assert usage.resident == usage.size == usage.stored == fetched()
    assert fs.get("/data/set/load/5/x") == OBJECTS["load/5/x"]
    assert fetched() == usage.size
    with raises_errno(errno.ENOENT):
        fs.load("/data/set/missing")


def test_a_read_only_directory_refuses_every_change(fs):
    fs.put("/data/plain", b"x")
    file, before = "/data/set/untouched", list(fs.walk("/data/set"))

    def write(mode):
        with fs.open(file, mode) as opened:
            opened.write(b"x")

    for change in (
        lambda: fs.put("/data/set/new", b"x"),
        lambda: fs.put(file, bytes(MIB)),
        lambda: fs.put_many({"/data/set/new": b"x"}),
        lambda: write("ab"),
        lambda: fs.mkdir("/data/set/new"),
        lambda: fs.remove(file),
        lambda: fs.remove("/data/set/get", recursive=True),
        lambda: fs.rename(file, "/data/out"),
        lambda: fs.rename("/data/plain", "/data/set/in"),
        lambda: fs.set_attrs(file, {"k": b"v"}),
        lambda: fs.configure("/data/set", ttl=1),
    ):
        with raises_errno(errno.EROFS):
            change()
    for change in (
        lambda: fs.remove("/data", recursive=True),
        lambda: fs.rename("/data/set", "/other"),
        lambda: fs.rename("/data/plain", "/data", replace=True),
    ):
        with raises_errno(errno.EBUSY, "--detach"):
            change()
    fs.mkdir("/data/set/get")
    fs.put("/data/settle", b"beside it")
    fs.configure("/data", ttl=3600)
    assert fs.stat("/data/settle").expires is not None
    assert fs.stat(file).expires is None, "no ttl removes a backed directory"
    assert list(fs.walk("/data/set")) == before
    fs.configure("/data", ttl=None)

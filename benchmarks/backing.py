"""Epochs over a backed directory, beside s3fs reading the same MinIO.

MinIO is on loopback and in memory, so this is the store's worst case: a real bucket is slower.
"""

import multiprocessing
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import fsspec

from benchmarks.measure import Trial, interleave, print_table
from tests.backing.buckets import S3Bucket
from tests.cluster import Cluster
from tests.lab.minio import Minio

MIB = 1 << 20
SMALL, SMALL_COUNT, BATCH = 100_000, 384, 64
LARGE, LARGE_COUNT = 64 * MIB, 3
READERS, ROUNDS = 64, 3

Row = tuple[str, str, str, str, str]
Epoch = Callable[[], list[bytes]]


def trial(
    epoch: Epoch, expected: list[bytes], before: Callable[[], object] = lambda: None
) -> Trial:
    def run() -> list[float]:
        before()
        began = time.perf_counter()
        read = epoch()
        seconds = time.perf_counter() - began
        if read != expected:
            raise AssertionError("an epoch read the wrong bytes")
        return [seconds]

    return Trial(run)


def compare(
    cluster: Cluster, s3: Any, bucket: str, kind: str, objects: dict[str, bytes]
) -> Iterator[Row]:
    """Each epoch reads in a shuffled order, as training does."""
    fs, top = cluster.connect(), f"/data/{kind}"
    keys = random.Random(0).sample(sorted(objects), len(objects))
    paths, urls = [f"/data/{key}" for key in keys], [f"{bucket}/{key}" for key in keys]
    expected, starts = [objects[key] for key in keys], range(0, len(keys), BATCH)

    def cold(epoch: Epoch) -> Trial:
        return trial(epoch, expected, lambda: fs.free(top))

    def singly() -> list[bytes]:
        return [fs.get(path) for path in paths]

    def loaded() -> list[bytes]:
        fs.load(top)
        return singly()

    def in_batches() -> list[Any]:
        return [data for at in starts for data in fs.get_many(paths[at : at + BATCH])]

    def s3_in_batches() -> list[bytes]:
        found = {url: data for at in starts for url, data in s3.cat(urls[at : at + BATCH]).items()}
        return [found[url] for url in urls]

    theirs = trial(lambda: [s3.cat_file(url) for url in urls], expected)
    is_small = kind == "small"
    what = "100 KB objects" if is_small else "64 MiB objects"
    rows = [
        (f"first epoch, {what}", cold(singly), theirs, "0.8"),
        ("the same after `load`, which is timed too", cold(loaded), theirs, "1"),
    ]
    if is_small:
        batched = cold(in_batches), trial(s3_in_batches, expected)
        rows.append((f"first epoch, in batches of {BATCH}", *batched, "0.8"))
    later = trial(singly, expected, lambda: fs.load(top))
    rows.append((f"a later epoch, {what}", later, theirs, "10" if is_small else "5"))
    interleave({id(each): each for row in rows for each in row[1:3]}.values(), ROUNDS)
    size = sum(map(len, expected))
    for name, ours, other, target in rows:
        speeds = (f"{size / each.median / 1e6:,.0f} MB/s" for each in (ours, other))
        yield name, next(speeds), next(speeds), f"{ours.speed_against(other):.2f}", target


def crowd(cluster: Cluster, path: str, data: bytes) -> Row:
    """How often each byte is fetched when many processes read one cold object at once."""

    def read() -> None:
        with cluster.connect().open(path) as file:
            ready.wait()
            for at in range(0, len(data), MIB):
                if file.read(MIB) != data[at : at + MIB]:
                    os._exit(1)

    cluster.connect().free(path)
    context, before = multiprocessing.get_context("fork"), cluster.backings[0].status.fetched
    ready = context.Barrier(READERS)
    readers = [context.Process(target=read) for _ in range(READERS)]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()
    if any(reader.exitcode for reader in readers):
        raise AssertionError("a reader failed")
    times = (cluster.backings[0].status.fetched - before) / len(data)
    return (
        f"{READERS} readers of one cold object: fetches of each byte",
        f"{times:.2f}",
        "",
        "",
        "1",
    )


def peak_memory(pid: int) -> Row:
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return "the backing server's peak memory", f"{int(kib) >> 10} MiB", "", "", "512 MiB"


def main() -> None:
    small = {f"small/{number:04}": os.urandom(SMALL) for number in range(SMALL_COUNT)}
    large = {f"large/{number}": os.urandom(LARGE) for number in range(LARGE_COUNT)}
    minio = Minio()
    try:
        bucket = S3Bucket(minio)
        bucket.put_all(small | large)
        os.environ.update(minio.environment)
        s3 = fsspec.filesystem("s3", endpoint_url=minio.url)
        with Cluster(datanodes=1, capacity="1Gi") as cluster:
            server = cluster.add_backing("/data", bucket.url, bucket.environment)
            rows = [
                *compare(cluster, s3, bucket.name, "small", small),
                *compare(cluster, s3, bucket.name, "large", large),
                crowd(cluster, "/data/large/0", large["large/0"]),
                peak_memory(server.pid),
            ]
    finally:
        minio.close()
    print_table([("what", "Crail", "s3fs", "ratio", "target"), *rows])


if __name__ == "__main__":
    main()

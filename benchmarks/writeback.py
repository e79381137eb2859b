"""Writing to a bucket through the store, beside s3fs writing to the same MinIO.

MinIO is on loopback and in memory, so this is the store's worst case: a real bucket is slower.
"""

import itertools
import os
import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import fsspec

from benchmarks.backing import MIB, Row, peak_memory
from benchmarks.measure import Trial, duration, interleave, print_table
from tests.backing.buckets import S3Bucket
from tests.backing.places import Place
from tests.cluster import Cluster
from tests.lab.minio import Minio

ROUNDS = 3
_serial = itertools.count()


def compare(place: Place, s3: Any, other: str, what: str, size: int, count: int) -> Iterator[Row]:
    data, written = os.urandom(size), list[float]()

    def through_the_store() -> list[float]:
        top, began = place / str(next(_serial)), time.perf_counter()
        place.fs.put_many({f"{top}/{number}": data for number in range(count)})
        written.append(time.perf_counter() - began)
        place.fs.persist(top)
        seconds = time.perf_counter() - began
        if place.bucket.get(f"{top.rpartition('/')[2]}/{count - 1}") != data:
            raise AssertionError("the bucket has the wrong bytes")
        place.fs.remove(top, recursive=True)
        place.fs.persist(top)
        return [seconds]

    def directly() -> list[float]:
        files = {f"{other}/{number}": data for number in range(count)}
        began = time.perf_counter()
        s3.pipe(files)
        return [time.perf_counter() - began]

    ours, theirs = Trial(through_the_store), Trial(directly)
    interleave([ours, theirs], ROUNDS)
    for until, seconds in (
        ("the writer goes on", median(written)),
        ("`persist` returns", ours.median),
    ):
        ratio = f"{theirs.median / seconds:.2f}"
        yield f"{what}, until {until}", duration(seconds), duration(theirs.median), ratio, ""


def main() -> None:
    minio = Minio()
    try:
        os.environ.update(minio.environment)
        s3 = fsspec.filesystem("s3", endpoint_url=minio.url)
        with Cluster(datanodes=2, capacity="512Mi") as cluster:
            place, other = Place(cluster, S3Bucket(minio)), S3Bucket(minio)
            rows = [
                *compare(place, s3, other.name, "a file of 256 MiB", 256 * MIB, 1),
                *compare(place, s3, other.name, "300 files of 100 KB", 100_000, 300),
                peak_memory(place.server.pid),
            ]
    finally:
        minio.close()
    print_table([("what", "Crail", "s3fs", "ratio", "target"), *rows])


if __name__ == "__main__":
    main()

"""What eviction costs a writer: `put` into a full evictable directory, and into an empty store.

Each figure is a whole round's time, so the puts that evict or wait count in full.

python -m benchmarks.eviction [--rounds 7]
"""

import argparse
import contextlib
import itertools
import os
import time
from collections.abc import Iterator

import crail
from benchmarks.measure import Trial, duration, interleave, print_table
from benchmarks.store import on_disk
from tests.cluster import Cluster

KIB, MIB = 1 << 10, 1 << 20
TARGET = 0.7
# The size of a value, how many a round puts, and how many fill the store.
SHAPES = (4 * KIB, 2000, 8192), (100 * KIB, 500, 2700), (MIB, 128, 256), (16 * MIB, 8, 16)


def puts(fs: crail.Client, value: bytes, count: int, empties: bool) -> Trial:
    names = (f"/kv/{len(value)}-{number}" for number in itertools.count())

    def run() -> list[float]:
        paths = list(itertools.islice(names, count))
        began = time.perf_counter()
        for path in paths:
            fs.put(path, value)
        seconds = time.perf_counter() - began
        assert fs.get(paths[-1]) == value
        for path in paths if empties else ():
            fs.remove(path)
        return [seconds / count]

    return Trial(run)


def rows(sync: str, rounds: int) -> Iterator[tuple[object, ...]]:
    with contextlib.ExitStack() as stack:
        full, empty = (
            stack.enter_context(Cluster(1, "256Mi", memory="128Mi", sync=sync, dir=on_disk(stack)))
            for _ in range(2)
        )
        full_fs, empty_fs = full.connect(transport="tcp"), empty.connect(transport="tcp")
        for fs in full_fs, empty_fs:
            fs.mkdir("/kv", evictable=True)
        for size, count, to_fill in SHAPES:
            value, count = os.urandom(size), count // 4 if sync == "always" else count
            full_fs.put_many({f"/kv/old-{size}-{number}": value for number in range(to_fill)})
            before = full.status().evictions
            ours, other = puts(full_fs, value, count, False), puts(empty_fs, value, count, True)
            interleave([ours, other], rounds)
            assert full.status().evictions > before
            assert not empty.status().evictions
            times = duration(ours.median), duration(other.median)
            yield f"{size // KIB:,} KiB", sync, *times, f"{ours.speed_against(other):.2f}", TARGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    header = "put of", "--sync", "full cache", "empty store", "ratio", "target"
    print_table([header, *rows("always", rounds), *rows("interval", rounds)])


if __name__ == "__main__":
    main()

"""How much of their input workers read locally, and what handing out a split costs."""

import itertools
import os
import random
from collections.abc import Iterator

import crail
from benchmarks.measure import Trial, duration, interleave, print_table, timed

MIB = 1 << 20


def local_share(cluster: crail.LocalCluster, mode: str) -> float:
    """A worker at each location. They ask in a random order, as workers of uneven speed do."""
    fs, dice = cluster.connect(), random.Random(1)
    places = [block.locations for block in fs.locations("/input")]
    fs.create_splits(mode, ["/input"], size=MIB, mode=mode)
    locations = sorted({place for held in places for place in held})
    workers = [(at, cluster.connect(location=at).splits(mode, at)) for at in locations]
    local = 0
    for _ in places:
        location, splits = dice.choice(workers)
        with next(splits) as split:
            local += len(split.read()) * (location in places[split.index])
    return local / fs.stat("/input").size


def handing_out(cluster: crail.LocalCluster, count: int) -> Trial:
    fs, names = cluster.connect(location="node1"), (f"{count}-{n}" for n in itertools.count())

    def run() -> list[float]:
        fs.create_splits(name := next(names), ["/input"], size=fs.stat("/input").size // count)
        splits: Iterator[crail.Split] = fs.splits(name)
        samples = timed(lambda _: next(splits).done(), [(None, None)] * 1000)
        fs.remove_splits(name)
        return samples

    return Trial(run)


def main() -> None:
    with crail.LocalCluster(4, "64Mi", objectservers=0) as cluster:
        cluster.connect().put("/input", os.urandom(200 * MIB))
        rows = [
            (f"bytes read locally, `{m}`", f"{local_share(cluster, m):.0%}")
            for m in ("local", "queue")
        ]
        few, many = handing_out(cluster, 1000), handing_out(cluster, 100_000)
        interleave([few, many], 5)
    rows.append(("take and finish one of 1,000 splits", duration(few.median)))
    rows.append(("take and finish one of 100,000 splits", duration(many.median)))
    rows.append(("the slowest of those, which locates a batch", duration(many.samples[-1])))
    print_table([("what", "measured"), *rows])


if __name__ == "__main__":
    main()

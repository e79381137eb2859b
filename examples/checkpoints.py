"""Sharded checkpoints: each rank writes its shard, and one rename publishes them all.

A reader sees every shard of a step or none. Run it again, and it resumes from the newest.

    crail local -- python examples/checkpoints.py
"""

from array import array
from concurrent.futures import ProcessPoolExecutor

import crail

RANKS, WEIGHTS, STEPS, KEPT = 4, 250_000, 3, 2
PUBLISHED, STAGING = "/checkpoints/published", "/checkpoints/staging"


def train(fs, rank, previous, staged):
    """Runs one step of one rank in a worker process, which gets a pickled copy of the client."""
    weights = array("f", [rank]) * WEIGHTS
    if previous:
        with fs.open(f"{previous}/rank-{rank}") as shard:
            shard.readinto(weights)
    fs.put(f"{staged}/rank-{rank}", array("f", (weight + 1 for weight in weights)))


def advance(fs, ranks):
    names = fs.listdir(PUBLISHED)
    previous = f"{PUBLISHED}/{names[-1]}" if names else None
    name = f"{int(names[-1]) + 1 if names else 1:06}"
    staged = f"{STAGING}/{name}"
    for shard in [ranks.submit(train, fs, rank, previous, staged) for rank in range(RANKS)]:
        shard.result()  # If a rank failed, this raises and nothing is published.
    fs.rename(staged, f"{PUBLISHED}/{name}")
    for old in [*names, name][:-KEPT]:
        fs.remove(f"{PUBLISHED}/{old}", recursive=True)
    print(f"published step {int(name)}: {RANKS} shards")


def main():
    with crail.connect() as fs, ProcessPoolExecutor(RANKS) as ranks:
        fs.mkdir(PUBLISHED)
        for _ in range(STEPS):
            advance(fs, ranks)


if __name__ == "__main__":
    main()

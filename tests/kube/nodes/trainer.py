"""A Job's program that knows only files. It takes steps until the file `stop` appears."""

import hashlib
import itertools
import os
import random
import time
from pathlib import Path

SHARDS = 200
FEATURES = random.Random("features").randbytes(4 << 20)


def shard(number):
    return random.Random(number).randbytes(100_000)


def checkpoint(step, features, shard):
    """Every byte of it depends on every byte that was read. Some take more than one block."""
    seed = hashlib.sha256(b"%d" % step + features + shard).digest()
    return random.Random(seed).randbytes(50_000 if step % 10 else 1_500_000)


def train(store):
    checkpoints = store / "bucket/checkpoints"
    checkpoints.mkdir()
    for step in itertools.count():
        began = time.monotonic()
        features = (store / "features").read_bytes()
        data = checkpoint(step, features, (store / f"bucket/shards/{step % SHARDS}").read_bytes())
        (checkpoints / str(step)).write_bytes(data)
        (checkpoints / "next").write_bytes(data)
        os.replace(checkpoints / "next", checkpoints / "latest")
        print(f"step {step} took {time.monotonic() - began:.1f} s")
        if (store / "stop").exists():
            return
        time.sleep(0.5)


if __name__ == "__main__":
    train(Path("/store"))

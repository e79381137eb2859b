"""A data loader: forked workers fetch shuffled batches, as those of PyTorch's DataLoader do.

The workers inherit the client, which connects anew in each of them.

    crail local -- python examples/loader.py
"""

import multiprocessing
import os
import random
import time
import zlib

import crail

SAMPLES, BATCH, WORKERS, EPOCHS = 1000, 50, 3, 2

fs = crail.connect()


def stage():
    """Samples of 1 to 64 kB: the small ones stay in the NameNode, and the rest go to DataNodes."""
    rng = random.Random(0)
    sizes = (rng.randrange(1000, 64_000) for _ in range(SAMPLES))
    fs.put_many({f"/samples/{n}": rng.randbytes(size) for n, size in enumerate(sizes)})


def load(paths):
    """Fetches a whole batch with one call. A checksum stands in for decoding each sample."""
    return os.getpid(), [zlib.crc32(sample) for sample in fs.get_many(paths)]


def main():
    stage()
    paths = [f"/samples/{name}" for name in fs.listdir("/samples")]
    with multiprocessing.get_context("fork").Pool(WORKERS) as pool:
        for epoch in range(EPOCHS):
            random.Random(epoch).shuffle(paths)
            batches = [paths[start : start + BATCH] for start in range(0, len(paths), BATCH)]
            began, workers, seen = time.perf_counter(), set(), []
            for worker, batch in pool.imap(load, batches):
                workers.add(worker)
                seen += batch
            rate = len(seen) / (time.perf_counter() - began)
            print(
                f"epoch {epoch}: {len(seen)} samples with checksum {sum(seen)}, "
                f"from {len(workers)} workers, {rate:,.0f} a second"
            )


if __name__ == "__main__":
    main()

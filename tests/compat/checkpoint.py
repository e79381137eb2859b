"""Makes a trainer's checkpoint, with the state of its loader.

Run `python -m tests.compat.checkpoint NAME` when either gains a version. Older samples stay.
"""

import sys
import zipfile

import torch
import torch.distributed.checkpoint as dcp

from crail.torch import CheckpointWriter, SplitLoader
from tests.cluster import Cluster
from tests.compat.sample import SAMPLES

WEIGHTS = torch.arange(12.0).reshape(3, 4)


def make_loader(fs):
    fs.put_many({f"/input/{n}": bytes(range(4 * n, 4 * n + 4)) for n in range(5)})
    fs.create_splits("train", "/input", mode="queue", seed=3)
    return SplitLoader("train", lambda split: split.read(), repeatable=True, lookahead=0, client=fs)


def main(name):
    with Cluster(0) as cluster:
        fs = cluster.connect()
        batches = iter(loader := make_loader(fs))
        seen = [int(next(batches)) for _ in range(10)]
        state = {"weights": WEIGHTS, "seen": bytes(seen), "loader": loader}
        dcp.save(state, storage_writer=CheckpointWriter("/checkpoint", client=fs))
        batches.close()
        with zipfile.ZipFile(SAMPLES / f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for entry in fs.listdir("/checkpoint"):
                archive.writestr(entry, fs.get(f"/checkpoint/{entry}"))


if __name__ == "__main__":
    main(*sys.argv[1:])

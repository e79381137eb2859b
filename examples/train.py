"""Trains a small model to predict the next byte of Python's own source, and outlasts a kill.

It keeps its data and its checkpoint in the store. Here a rank is killed at step 150, and torchrun
starts the job again, which goes on from the last checkpoint with every sample that that lacked:

    crail local -- torchrun --standalone --nproc-per-node=2 --max-restarts=1 \
        examples/train.py --die-at=150

It also runs alone, or with another number of ranks or workers than last time.
"""

import argparse
import os
import signal
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import crail
from crail.torch import CheckpointReader, CheckpointWriter, SplitLoader

DATA, CHECKPOINT, SPLITS = "/train/data", "/train/latest", "train"
SAMPLE_BYTES, CONTEXT = 64, 4


def stage(fs, size):
    if not fs.exists(DATA):
        sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        fs.put(DATA, b"".join(path.read_bytes() for path in sources)[:size])
    fs.create_splits(SPLITS, DATA, size="8Ki", delimiter=b"\n", seed=0)


def read(split):
    text = split.read()
    for start in range(0, len(text), SAMPLE_BYTES):
        yield torch.tensor(list(text[start : start + SAMPLE_BYTES].ljust(SAMPLE_BYTES)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, 16)
        self.layers = nn.Sequential(nn.Linear(16 * CONTEXT, 64), nn.ReLU(), nn.Linear(64, 256))

    def forward(self, texts):
        """The loss of guessing each byte from those before it."""
        contexts = texts[:, :-1].unfold(1, CONTEXT, 1)
        guesses = self.layers(self.embedding(contexts).flatten(2))
        return nn.functional.cross_entropy(guesses.flatten(0, 1), texts[:, CONTEXT:].flatten())


class Run:
    """All that a checkpoint keeps, apart from the loader."""

    def __init__(self):
        self.model = nn.parallel.DistributedDataParallel(Model())
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.step = self.samples = 0

    def train_on(self, batch):
        self.optimizer.zero_grad()
        (loss := self.model(batch)).backward()
        self.optimizer.step()
        dist.all_reduce(samples := torch.tensor(len(batch)))
        self.step, self.samples = self.step + 1, self.samples + int(samples)
        return loss.item()

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "counts": (self.step, self.samples)}

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts)
        self.step, self.samples = state["counts"]


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(options):
    fs, rank = crail.connect(), dist.get_rank()
    if rank == 0:
        stage(fs, options.kib << 10)
    dist.barrier()
    loader = SplitLoader(
        SPLITS, read, 32, shuffle=True, buffer_size=256, num_workers=options.workers
    )
    run = Run()
    state = {"run": run, "loader": loader}
    if is_resumed := fs.exists(CHECKPOINT):
        dcp.load(state, storage_reader=CheckpointReader(CHECKPOINT))
        say(f"resumed at step {run.step}, in epoch {loader.epoch}")

    # A save in the background needs a group of its own, since training goes on in the default one.
    how = {"storage_writer": CheckpointWriter(CHECKPOINT), "process_group": dist.new_group()}
    saving = None
    while loader.epoch < options.epochs:
        for batch in loader:
            loss = run.train_on(batch)
            if run.step % options.save_every == 0:
                if saving:
                    saving.result()
                saving = dcp.async_save(state, **how)
                say(f"step {run.step}: loss {loss:.2f}")
            if run.step == options.die_at and rank == 0 and not is_resumed:
                os.kill(os.getpid(), signal.SIGKILL)
        say(f"finished epoch {loader.epoch}, with {run.samples} samples so far")
    if saving:
        saving.result()
    dcp.save(state, **how)


def parse_options(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kib", type=int, default=400, help="how much text to train on")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--save-every", type=int, default=40, metavar="STEPS")
    parser.add_argument("--die-at", type=int, metavar="STEP", help="unless the run was resumed")
    return parser.parse_args(arguments)


def join_ranks():
    store, rank, size = dist.HashStore(), 0, 1
    if "RANK" in os.environ:
        store, rank, size = next(dist.rendezvous("env://"))
        # After a restart, torchrun's store still has the addresses of the ranks that died.
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


if __name__ == "__main__":
    options = parse_options()
    join_ranks()
    train(options)
    dist.destroy_process_group()

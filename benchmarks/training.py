"""Reads into buffers and PyTorch's checkpoints, with one client, one copy and `--sync interval`.

python -m benchmarks.training [--rounds 5] [--only buffers|checkpoints]
"""

import argparse
import contextlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator

import torch
import torch.distributed.checkpoint as dcp

import crail
from benchmarks import peers
from benchmarks.measure import Trial, interleave, print_table
from benchmarks.store import MIB, Row, on_disk, once, values
from crail.torch import CheckpointReader, CheckpointWriter
from tests.cluster import Cluster

BATCH = 64


def buffer_rows(fs: crail.Client, stack: contextlib.ExitStack) -> Iterator[Row]:
    items, table = values("blocks", BATCH, MIB), torch.zeros(BATCH, MIB, dtype=torch.uint8)
    expected = torch.frombuffer(bytearray().join(items.values()), dtype=torch.uint8).view_as(table)

    def is_filled() -> bool:
        matches = torch.equal(table.view(torch.int64), expected.view(torch.int64))
        table[:, ::4096] = 0
        return matches

    def five_times(trial: Trial) -> Trial:
        return Trial(lambda: [seconds for _ in range(5) for seconds in trial.run()])

    mooncake = stack.enter_context(peers.mooncake()).store
    for key, value in items.items():
        fs.put(key, value)
        mooncake.put(key, value)
    assert not mooncake.register_buffer(table.data_ptr(), table.nbytes)
    buffers = dict(zip(items, table, strict=True))
    places = list(items), [row.data_ptr() for row in table], [MIB] * BATCH
    ours = five_times(once(lambda: fs.get_many_into(buffers), is_filled))
    peer = five_times(once(lambda: mooncake.batch_get_into(*places), is_filled))
    yield Row("get_many_into, 64 x 1 MiB, tcp", ours, "Mooncake", peer, 1.5, table.nbytes)


def transformer() -> dict[str, torch.Tensor]:
    """The 1 GiB of a model's 32 layers, in bfloat16."""
    shapes = {"q": (1024, 1024), "k": (1024, 1024), "v": (1024, 1024), "o": (1024, 1024)}
    shapes |= {"gate": (4096, 1024), "up": (4096, 1024), "down": (1024, 4096), "norm": (1024,)}
    noise = torch.frombuffer(bytearray(os.urandom(9 * MIB)), dtype=torch.bfloat16)
    names = [(f"{layer}.{name}", shape) for layer in range(32) for name, shape in shapes.items()]
    return {
        name: noise[at : at + torch.Size(shape).numel()].clone().view(shape)
        for at, (name, shape) in enumerate(names)
    }


def checkpoint_rows(clients: dict[str, crail.Client], stack: contextlib.ExitStack) -> Iterator[Row]:
    state = transformer()
    loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    size = sum(tensor.nbytes for tensor in state.values())
    folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")) + "/latest"

    def is_loaded() -> bool:
        pairs = [(state[key].view(torch.int64), it.view(torch.int64)) for key, it in loaded.items()]
        matches = all(torch.equal(*pair) for pair in pairs)
        for _, tensor in pairs:
            tensor.view(-1)[::512] = 0
        return matches

    def save_there() -> list[float]:
        # Freeing the last one's pages is left out of the peer's time.
        shutil.rmtree(folder, ignore_errors=True)
        return once(lambda: dcp.save(state, checkpoint_id=folder), lambda: True).run()

    def rows(transport: str, fs: crail.Client) -> Iterator[Row]:
        writer, reader = CheckpointWriter("/ckpt", client=fs), CheckpointReader("/ckpt", client=fs)
        ours = once(lambda: dcp.save(state, storage_writer=writer), lambda: True)
        task = f"a 1 GiB checkpoint, {transport}"
        yield Row(f"save {task}", ours, "FileSystemWriter", Trial(save_there), 1, size)
        ours = once(lambda: dcp.load(loaded, storage_reader=reader), is_loaded)
        peer = once(lambda: dcp.load(loaded, checkpoint_id=folder), is_loaded)
        yield Row(f"load {task}", ours, "FileSystemReader", peer, 1, size)

    for transport, fs in clients.items():
        yield from rows(transport, fs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["buffers", "checkpoints"])
    options = parser.parse_args()
    peers.install_and_isolate()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    table: list[tuple[object, ...]] = [("task", "ours", "peer", "its speed", "ratio", "target")]
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(Cluster(1, "2560Mi", dir=on_disk(stack), sync="interval"))
        clients = {transport: cluster.connect(transport=transport) for transport in ("shm", "tcp")}
        parts = {
            "buffers": buffer_rows(clients["tcp"], stack),
            "checkpoints": checkpoint_rows(clients, stack),
        }
        for row in (row for name in parts if options.only in (None, name) for row in parts[name]):
            interleave([row.ours, row.peer], options.rounds)
            figures = row.figure(row.ours), row.peer_name, row.figure(row.peer)
            table.append((row.task, *figures, *row.outcome()))
    print_table(table)


if __name__ == "__main__":
    main()

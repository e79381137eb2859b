"""The store beside its peers, with its journal on a disk.

Rows that name neither syncing nor copies have one client, one copy and `--sync interval`.

python -m benchmarks.store [--rounds 9] [--only TEXT] [--chart FILE.svg]
"""

import argparse
import contextlib
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import crail
from benchmarks import floors, peers
from benchmarks.crowd import crowd_puts
from benchmarks.measure import Trial, duration, interleave, print_table, timed
from tests.cluster import Cluster

KIB, MIB = 1 << 10, 1 << 20
BULK = 512 * MIB
CALLS = 2000


class Row(NamedTuple):
    task: str
    ours: Trial
    peer_name: str
    peer: Trial
    target: float | None
    # With a size, the figure is a rate.
    size: int = 0

    def figure(self, trial: Trial) -> str:
        if 0 < self.size < MIB:
            return f"{1 / trial.median:,.0f} a second"
        if self.size:
            return f"{self.size / trial.median / 1e9:.2f} GB/s"
        return f"{duration(trial.median)} ({duration(trial.p99)})"

    def outcome(self) -> tuple[str, str]:
        """The ratio, and the target with its verdict."""
        ratio = self.ours.speed_against(self.peer)
        verdict = f"{self.target:g}" + ", missed" * (ratio < self.target) if self.target else ""
        return f"{ratio:.2f}", verdict


def values(prefix: str, count: int, size: int) -> dict[str, bytes]:
    return {f"/{prefix}/{number}": os.urandom(size) for number in range(count)}


def gets(store: SimpleNamespace, items: dict[str, bytes], calls: int) -> Trial:
    for key, value in items.items():
        store.put(key, value)
    cases = random.Random(1).choices(list(items.items()), k=calls)
    return Trial(lambda: timed(store.get, cases))


def puts(store: SimpleNamespace, items: dict[str, bytes]) -> Trial:
    """Each round writes new keys, reads them back, and removes them."""

    def run() -> list[float]:
        samples = timed(lambda item: store.put(*item), ((item, None) for item in items.items()))
        timed(store.get, items.items())
        for key in items:
            store.clear(key)
        return samples

    return Trial(run)


def batches(store: SimpleNamespace, items: dict[str, bytes]) -> Trial:
    dice = random.Random(2)
    keys = [dice.sample(list(items), 128) for _ in range(100)]
    cases = [(batch, [items[key] for key in batch]) for batch in keys]
    return Trial(lambda: timed(store.get_many, cases))


def preads(fs: crail.Client, data: bytes) -> Trial:
    file, dice = fs.open("/bulk"), random.Random(3)

    def run() -> list[float]:
        offsets = [dice.randrange(BULK // 4096) * 4096 for _ in range(CALLS)]
        cases = [(offset, data[offset : offset + 4096]) for offset in offsets]
        return timed(lambda offset: file.pread(4096, offset), cases)

    return Trial(run)


def once(work: Callable[[], object], check: Callable[[], bool]) -> Trial:
    def run() -> list[float]:
        began = time.perf_counter()
        work()
        seconds = time.perf_counter() - began
        assert check(), "wrong bytes"
        return [seconds]

    return Trial(run)


def holds(fs: crail.Client, path: str, data: bytes) -> bool:
    with fs.open(path) as file:
        return all(file.read(MIB) == data[at : at + MIB] for at in range(0, BULK + 1, MIB))


def bulk_write(tcp: crail.Client, shm: crail.Client, data: bytes, **options: int) -> Trial:
    def write() -> None:
        with tcp.open("/written", "wb", **options) as file:
            for start in range(0, BULK, MIB):
                file.write(view[start : start + MIB])

    def was_written() -> bool:
        matches = holds(shm, "/written", data)
        shm.remove("/written")
        return matches

    view = memoryview(data)
    return once(write, was_written)


def ours(fs: crail.Client) -> SimpleNamespace:
    return SimpleNamespace(put=fs.put, get=fs.get, get_many=fs.get_many, clear=fs.remove)


def on_disk(stack: contextlib.ExitStack) -> str:
    """A directory for a journal, which lies on a disk as it would on a volume."""
    peers.CACHE.mkdir(parents=True, exist_ok=True)
    return stack.enter_context(tempfile.TemporaryDirectory(dir=peers.CACHE))


def synced_rows() -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(Cluster(1, dir=on_disk(stack)))
        valkey, name = stack.enter_context(peers.valkey(on_disk(stack))), "Valkey SET, synced"
        new = values("new", CALLS // 4, 4 * KIB)
        fs = ours(cluster.connect(transport="tcp"))
        yield Row("4 KiB put, synced", puts(fs, new), name, puts(valkey, new), 1)
        for kind, shape in ("threads", (1, 64)), ("processes", (64, 1)):
            crowd, peer = (
                stack.enter_context(crowd_puts(connect, *shape, 100, 4 * KIB))
                for connect in (lambda: ours(cluster.connect(transport="tcp")), valkey.connect)
            )
            yield Row(f"4 KiB put, synced, 64 {kind}", crowd, name, peer, 1, 4 * KIB)


def copies_rows(data: bytes) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(Cluster(2, "768Mi", dir=on_disk(stack)))
        tcp, shm = cluster.connect(transport="tcp"), cluster.connect(transport="shm")
        two, one = (bulk_write(tcp, shm, data, replication=copies) for copies in (2, 1))
        yield Row("bulk write, tcp, two copies", two, "one copy", one, 0.45, BULK)


def bulk_rows(
    tcp: crail.Client, shm: crail.Client, data: bytes, stack: contextlib.ExitStack
) -> Iterator[Row]:
    def read(fs: crail.Client) -> Trial:
        def stream() -> None:
            with fs.open("/bulk") as file:
                while file.readinto(buffer):
                    pass

        assert holds(fs, "/bulk", data)
        return once(stream, has_last_chunk)

    def has_last_chunk() -> bool:
        matches = buffer.obj == data[-MIB:]
        buffer[:8] = bytes(8)
        return matches

    def write_bare() -> None:
        mapping[-8:] = bytes(8)
        bare.write(view)

    buffer, view, mapping = memoryview(bytearray(MIB)), memoryview(data), floors.mapping_of(data)
    bare = stack.enter_context(floors.bare_socket(mapping))
    floor = once(lambda: bare.read(buffer), has_last_chunk)
    yield Row("bulk read, tcp", read(tcp), "a bare socket", floor, 0.8, BULK)
    floor = once(write_bare, lambda: mapping[-MIB:] == data[-MIB:])
    yield Row("bulk write, tcp", bulk_write(tcp, shm, data), "a bare socket", floor, 0.7, BULK)
    floor = once(lambda: floors.copy_out(mapping, buffer), has_last_chunk)
    yield Row("bulk read, shm", read(shm), "a copy from a mapping", floor, 0.75, BULK)
    floor = once(lambda: floors.copy_out_checked(mapping, buffer), has_last_chunk)
    yield Row("bulk read, shm", read(shm), "that copy and its checksum", floor, None, BULK)


def all_rows(stack: contextlib.ExitStack) -> Iterator[Row]:
    yield from synced_rows()
    data = os.urandom(BULK)
    yield from copies_rows(data)

    options = {"dir": on_disk(stack), "sync": "interval", "replication": 1}
    cluster = stack.enter_context(Cluster(1, "1536Mi", **options))
    tcp, shm = cluster.connect(transport="tcp"), cluster.connect(transport="shm")
    shm.put("/bulk", data)
    yield from bulk_rows(tcp, shm, data, stack)

    valkey, mooncake, vineyard = (
        stack.enter_context(start()) for start in (peers.valkey, peers.mooncake, peers.vineyard)
    )
    small, new = values("small", 1000, 4 * KIB), values("new", CALLS, 4 * KIB)
    get = gets(valkey, small, CALLS)
    yield Row("4 KiB get", gets(ours(tcp), small, CALLS), "Valkey GET", get, 1.65)
    with peers.valkey(on_disk(stack), "interval") as journalled:
        put = puts(journalled, new)
        yield Row("4 KiB put", puts(ours(tcp), new), "Valkey SET, journalled", put, 1.5)
        with mock.patch.dict(os.environ, CRAIL_POLLING="false"):
            options["dir"] = on_disk(stack)
            no_polling = ours(stack.enter_context(Cluster(0, **options)).connect())
        task, peer = "4 KiB get, no polling", Trial(get.run)
        yield Row(task, gets(no_polling, small, CALLS), "Valkey GET", peer, None)
        task, peer = "4 KiB put, no polling", Trial(put.run)
        yield Row(task, puts(no_polling, new), "Valkey SET, journalled", peer, None)
    mget = batches(valkey, small)
    yield Row("get_many, 128 x 4 KiB", batches(ours(tcp), small), "Valkey MGET", mget, 1.5)
    yield Row("4 KiB pread, tcp", preads(tcp, data), "Valkey GET", Trial(get.run), 2)
    yield Row("4 KiB pread, shm", preads(shm, data), "Valkey GET", Trial(get.run), 10)

    large, new = values("large", 64, MIB), values("newer", 64, MIB)
    for name, peer in ("Valkey", valkey), ("Mooncake", mooncake):
        yield Row("1 MiB get, tcp", gets(ours(tcp), large, 100), name, gets(peer, large, 100), 1)
        yield Row("1 MiB put, tcp", puts(ours(tcp), new), name, puts(peer, new), 1)
    peer = gets(vineyard, large, 100)
    yield Row("1 MiB get, shm", gets(ours(shm), large, 100), "Vineyard", peer, 1)


def draw(rows: list[Row], path: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(8, 5.4), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    ratios = [row.ours.speed_against(row.peer) for row in rows]
    labels = [f"{row.task} / {row.peer_name}" for row in rows]
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color="#3b7dd8", label="measured")
    axes.scatter([row.target for row in rows], places, s=200, c="black", marker="|", label="target")
    for place, ratio in zip(places, ratios, strict=True):
        axes.text(27, place, f"{ratio:.2f}", ha="right", va="center")
    axes.set(xscale="log", xlim=(0.35, 28), xlabel="our speed, as a multiple of the peer's")
    axes.set_xticks([0.5, 1, 2, 5, 10], ["0.5", "1", "2", "5", "10"])
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.legend(loc="lower center")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", default="", help="rows whose task holds this text")
    parser.add_argument("--chart", default=os.environ.get("CHART"))
    options = parser.parse_args()
    peers.install_and_isolate()
    rows = []
    with contextlib.ExitStack() as stack:
        for row in all_rows(stack):
            if options.only in row.task:
                interleave([row.ours, row.peer], options.rounds)
                rows.append(row)
    table = [("task", "ours: median (p99)", "peer", "its median (p99)", "ratio", "target")]
    for row in rows:
        ours, theirs = row.figure(row.ours), row.figure(row.peer)
        table.append((row.task, ours, row.peer_name, theirs, *row.outcome()))
    print_table(table)
    if options.chart:
        draw([row for row in rows if row.target], options.chart)


if __name__ == "__main__":
    main()

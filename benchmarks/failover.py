"""What a standby costs, and how long clients wait when it takes over.

python -m benchmarks.failover [--files N]... [speed] [stop] [kill] [freeze]
"""

import argparse
import concurrent.futures
import contextlib
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from benchmarks.growth import write_journal
from benchmarks.measure import duration, interleave, print_table, timed
from benchmarks.peers import CACHE
from benchmarks.stalls import Figure, longest_stall
from benchmarks.store import gets, on_disk, ours, puts, values
from tests.cluster import Cluster, Member
from tests.process.namenodes import ReplicatedCluster
from tests.waiting import until

FAULTS = {
    "stop": ("is told to stop", signal.SIGTERM, "1 s"),
    "kill": ("is killed", signal.SIGKILL, "3 s"),
    "freeze": ("freezes", signal.SIGSTOP, "10 s"),
}


def speed() -> Iterator[Figure]:
    for sync in "always", "interval":
        with contextlib.ExitStack() as stack:
            lone = stack.enter_context(Cluster(0, sync=sync, dir=on_disk(stack)))
            pair = stack.enter_context(ReplicatedCluster(0, 1, sync=sync, dir=on_disk(stack)))
            pair.add_namenode(dir=on_disk(stack))
            stores = [ours(each.connect()) for each in (pair, lone)]
            new, old = values("new", 500, 4096), values("old", 500, 4096)
            tasks = {
                "put": ([puts(store, new) for store in stores], "0.5"),
                "get": ([gets(store, old, 2000) for store in stores], "0.9"),
            }
            for task, (trials, target) in tasks.items():
                interleave(trials, 9)
                times = " against ".join(duration(trial.median) for trial in trials)
                what = f"4 KiB `{task}` with a standby over a lone NameNode, `sync: {sync}`"
                yield what, f"{times}: {trials[0].speed_against(trials[1]):.2f}", target
            assert pair.roles() == {"a": "leader", "b": "standby"}


def journal_of(files: int) -> Path:
    """It takes minutes to make, so it is kept. Delete it when the journal's records change."""
    kept = CACHE / f"journal-of-{files}"
    if not kept.exists():
        directory = Path(tempfile.mkdtemp(dir=CACHE))
        filler = multiprocessing.Process(target=write_journal, args=(directory, files))
        filler.start()
        filler.join()
        assert filler.exitcode == 0
        directory.rename(kept)
    return kept


def longest_wait(cluster: ReplicatedCluster, leader: Member, fault: signal.Signals) -> float:
    """The slowest `put` around a fault. It writes a block, so the DataNode must follow too."""
    fs, block, done = cluster.connect(), os.urandom(64 << 10), threading.Event()
    waits: list[float] = []

    def write() -> None:
        while not done.wait(0.005):
            waits.extend(timed(lambda path: fs.put(path, block), [("/block", None)]))

    with concurrent.futures.ThreadPoolExecutor() as threads:
        writing = threads.submit(write)
        try:
            until(lambda: len(waits) > 20)
            os.kill(leader.pid, fault)
            before = len(waits)
            until(lambda: len(waits) > before + 50 or writing.done())
        finally:
            done.set()
    writing.result()
    assert cluster.leader() is not leader
    assert fs.get("/block") == block
    return max(waits)


def takeover(fault: str, files: int) -> Iterator[Figure]:
    event, number, target = FAULTS[fault]
    with contextlib.ExitStack() as stack:
        directory = on_disk(stack)
        if files:
            shutil.copytree(journal_of(files), directory, dirs_exist_ok=True)
        cluster = stack.enter_context(ReplicatedCluster(0, 1, dir=directory, dead_time=3600))
        stall = longest_stall(cluster, lambda: cluster.add_namenode(dir=on_disk(stack)))
        if files:
            yield f"longest stall while a new standby loads {files:,} files", stall, "100 ms"
        cluster.add_datanode()
        wait = longest_wait(cluster, cluster.namenodes[0], number)
        assert cluster.status().files == files + 1
        cluster.namenodes[0].kill()
        yield f"longest wait when the leader {event}, with {files:,} files", f"{wait:.2f} s", target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, action="append")
    parser.add_argument("parts", nargs="*", default=["speed", *FAULTS])
    options = parser.parse_args()
    if unknown := set(options.parts) - {"speed", *FAULTS}:
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    CACHE.mkdir(parents=True, exist_ok=True)
    figures = list(speed()) if "speed" in options.parts else []
    for files in options.files or (0, 1_000_000):
        for fault in filter(FAULTS.__contains__, options.parts):
            figures += takeover(fault, files)
    print_table([("what", "measured", "target"), *figures])


if __name__ == "__main__":
    main()

"""Many small calls at once: crail.aio beside valkey-glide, and the NameNode beside the release's.

python -m benchmarks.aio [--rounds 5] [--only TEXT]
"""

import argparse
import asyncio
import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import glide
import uvloop

import crail.aio
from benchmarks import peers
from benchmarks.measure import Trial, duration, interleave, print_table, timed
from benchmarks.store import KIB, MIB, Row, values
from tests.cluster import Cluster
from tests.hosts import two_hosts
from tests.lab import release

TASKS, FILES, SIZE = 256, 2048, 4 * KIB
BULK = 128 * MIB
_LOOPS = {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}


def from_tasks(
    runner: asyncio.Runner,
    put: Callable[[str, bytes], Awaitable[Any]],
    get: Callable[[str], Awaitable[Any]],
    kind: str,
    put_count: int = 3 * FILES,
) -> Trial:
    """A round's one sample is its whole time, divided by its calls."""

    async def gets(share: list[tuple[str, bytes]]) -> None:
        for key, value in share:
            assert await get(key) == value

    async def puts(share: list[tuple[str, bytes]]) -> None:
        for key, value in share:
            await put(key, value)

    async def together(
        work: Callable[..., Awaitable[None]], items: list[tuple[str, bytes]]
    ) -> float:
        began = time.perf_counter()
        await asyncio.gather(*(work(items[task::TASKS]) for task in range(TASKS)))
        return (time.perf_counter() - began) / len(items)

    def run() -> list[float]:
        if kind == "gets":
            return [runner.run(together(gets, items * 4))]
        seconds = runner.run(together(puts, (items * 3)[:put_count]))
        runner.run(together(gets, items[:TASKS]))
        return [seconds]

    items = list(values("small", FILES, SIZE).items())
    if kind == "gets":
        runner.run(together(puts, items))
    return Trial(run)


def against_glide(
    task: str, loop: str, cluster: Cluster, address: tuple[str, int], tls: bool = False
) -> Iterator[Row]:
    """`task` begins with "gets" or "puts"."""
    advanced = glide.AdvancedGlideClientConfiguration(
        tls_config=glide.TlsAdvancedConfiguration(use_insecure_tls=tls)
    )
    options = glide.GlideClientConfiguration(
        [glide.NodeAddress(*address)], tls, request_timeout=30_000, advanced_config=advanced
    )
    with asyncio.Runner(loop_factory=_LOOPS[loop]) as runner:
        fs = runner.run(crail.aio.connect(cluster.url, cluster.token))
        valkey = runner.run(glide.GlideClient.create(options))
        ours = from_tasks(runner, fs.put, fs.get, kind := task[:4])
        # Valkey's synced rounds would take most of the benchmark's time, were they as long.
        count = FILES // 2 if "synced" in task else 3 * FILES
        theirs = from_tasks(runner, valkey.set, valkey.get, kind, count)
        target = {"gets": 3, "puts": 2}[kind]
        yield Row(f"4 KiB {task}, {loop}", ours, "valkey-glide", theirs, target, SIZE)
        runner.run(valkey.close())
        runner.run(fs.close())


def on_loopback() -> Iterator[Row]:
    for sync, task in ("interval", "puts"), ("always", "puts, synced"):
        with (
            tempfile.TemporaryDirectory(dir=peers.CACHE) as disk,
            Cluster(0, sync=sync, dir=Path(disk, "namenode")) as cluster,
            peers.valkey(disk, sync) as valkey,
        ):
            for loop in _LOOPS:
                if sync == "always":
                    yield from against_glide("gets", loop, cluster, valkey.address)
                yield from against_glide(task, loop, cluster, valkey.address)


def between_hosts() -> Iterator[Row]:
    with two_hosts() as (server, client), client.entered(), contextlib.ExitStack() as stack:
        disk = stack.enter_context(tempfile.TemporaryDirectory(dir=peers.CACHE))
        with server.entered():
            cluster = stack.enter_context(Cluster(0, host=server.ip, dir=Path(disk, "namenode")))
        valkey = stack.enter_context(peers.valkey_over_tls(server, disk, journal=True))
        for task in "gets, encrypted", "puts, synced, encrypted":
            yield from against_glide(task, "uvloop", cluster, valkey.address, tls=True)


@contextlib.contextmanager
def busy_namenode(tree: Path, size: int) -> Iterator[Callable[[str], Trial]]:
    def run(form: str) -> list[float]:
        print(form, file=load.stdin, flush=True)
        return [float(load.stdout.readline())]

    command = [sys.executable, "-P", Path(__file__).with_name("pipelined.py"), str(size)]
    environment = os.environ | {"PYTHONPATH": str(tree / "runtime")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as load:
        yield lambda form: Trial(functools.partial(run, form))


def against_the_release() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as old:
        release.unpack(old)
        with (
            busy_namenode(Path(__file__).parents[1], SIZE) as ours,
            busy_namenode(Path(old), SIZE) as theirs,
        ):
            task, one_each = "4 KiB gets at a NameNode", "the release, a message each"
            yield Row(
                f"{task}, a message each", ours("single"), one_each, theirs("single"), 4, SIZE
            )
            yield Row(f"{task}, joined", ours("joined"), one_each, theirs("single"), 4, SIZE)
            get_many = "the release's get_many"
            yield Row(f"{task}, joined", ours("joined"), get_many, theirs("joined"), None, SIZE)


def bulk(transport: str, cluster: Cluster) -> Iterator[tuple[str, ...]]:
    """Speed beside the blocking client's, and the longest that another task has to wait."""

    async def watched(work: Callable[[Any], Awaitable[Any]]) -> None:
        working, last = asyncio.ensure_future(work(fs)), time.perf_counter()
        while not working.done():
            await asyncio.sleep(0.001)
            stalls.append(time.perf_counter() - last)
            last = time.perf_counter()
        await working

    def trial(run: Callable[[], object]) -> Trial:
        return Trial(lambda: timed(lambda _: run(), [(None, None)]))

    blocking, data, buffer = cluster.connect(transport=transport), os.urandom(BULK), bytearray(BULK)
    with asyncio.Runner() as runner:
        fs = runner.run(crail.aio.connect(cluster.url, cluster.token, transport))
        for name, work in (
            ("put", lambda client: client.put("/bulk", data)),
            ("get_into", lambda client: client.get_into("/bulk", buffer)),
        ):
            stalls: list[float] = []
            ours = trial(lambda work=work: runner.run(watched(work)))
            theirs = trial(functools.partial(work, blocking))
            interleave([theirs, ours], 5)
            rate, ratio = f"{BULK / ours.median / 1e9:.2f} GB/s", ours.speed_against(theirs)
            yield f"{name}, {transport}", rate, f"{ratio:.2f}", duration(max(stalls))
    assert buffer == data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="rows whose task holds this text")
    options = parser.parse_args()
    peers.install_and_isolate()
    print_table([("Task", "Ours", "Peer", "Its rate", "Ratio", "Target")])
    for rows in on_loopback, between_hosts, against_the_release:
        for row in rows():
            if options.only in row.task:
                interleave([row.ours, row.peer], options.rounds)
                figures = row.figure(row.ours), row.peer_name, row.figure(row.peer)
                print("|", " | ".join((row.task, *figures, *row.outcome())), "|", flush=True)
    if options.only in "bulk":
        header = "128 MiB", "Ours", "Against the blocking client", "Longest stall of the loop"
        with Cluster(1, "512Mi", sync="interval") as cluster:
            print()
            print_table([header, *bulk("tcp", cluster), *bulk("shm", cluster)])


if __name__ == "__main__":
    main()

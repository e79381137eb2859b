"""How the NameNode bears many files, clients and members, and a client a large file.

python -m benchmarks.growth [--files 1000000]
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import random
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import crail
from benchmarks.measure import Trial, interleave, print_table, timed
from benchmarks.peers import CACHE
from benchmarks.stalls import PARTS, Figure, compact, longest_stall
from crail.namenode.log.journal import Journal
from crail.namenode.log.replay import replay
from crail.namenode.log.writer import JournalWriter
from crail.namenode.state import writers
from crail.namenode.state.core import State, StoreSettings
from crail.namenode.state.membership import Membership
from crail.net import sockets
from crail.rpc.channel import SocketChannel, shake_hands
from crail.wire.cluster import Registration
from crail.wire.framing import decode_reply, encode
from crail.wire.records import AllocationRequest, Contact, Policy
from tests.cluster import Cluster
from tests.waiting import until

REQUEST = AllocationRequest(20_000, 0, False, None, ())

STREAM = """
import crail, resource, sys
fs, buffer = crail.connect(transport=sys.argv[1]), bytearray(b"x" * (1 << 20))
with fs.open("/large", "wb") as file:
    for _ in range(4096):
        file.write(buffer)
with fs.open("/large") as file:
    assert sum(chunk == buffer for chunk in iter(lambda: file.read(1 << 20), b"")) == 4096
fs.remove("/large")
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def enrol(state: State, members: int) -> None:
    """Members that exist in the NameNode's state alone."""
    membership = Membership(state)
    for n in range(members):
        me = Registration(f"m{n}", "", f"host{n}", f"r{n % 5}", 0, 1 << 40, 1, Contact("", "", ""))
        member = membership.join(me, rebooted=False)
        membership.heartbeat(member.session, 0)
        member.commands(state.clock.index)
        membership.heartbeat(member.session, 1)


def name(number: int) -> str:
    return f"/files/part-{number:07}"


def write_journal(directory: Path, files: int) -> None:
    """One-block files in one directory, made by the NameNode's own code but without their bytes."""
    with contextlib.closing(Journal(directory)) as journal:
        state = replay(journal, StoreSettings())
        writer = JournalWriter.take_lead(state, journal, time.time())
        enrol(state, 1)
        lease = writers.open_lease(state)
        for number in range(files):
            writers.allocate(state, lease, name(number), None, REQUEST)
            written = ((next(iter(state.pool.leases[lease].blocks)), random.getrandbits(64)),)
            writers.publish(state, lease, name(number), written, None, None, time.time())
            writer.write()


def resident(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def restart_seconds(cluster: Cluster) -> float:
    return statistics.median(timed(lambda _: cluster.namenode.restart(), [(None, None)] * 3))


def many_files(counts: tuple[int, int]) -> Iterator[Figure]:
    def remove() -> None:
        fs.remove("/files", recursive=True)
        until(lambda: cluster.status().files == 0)

    with contextlib.ExitStack() as stack:
        with Cluster(0) as empty:
            base, startup = resident(empty.namenode.pid), restart_seconds(empty)
        clusters, restarts, trials = [], [], []
        for files in counts:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=CACHE)))
            filler = multiprocessing.Process(target=write_journal, args=(directory, files))
            filler.start()
            filler.join()
            cluster = stack.enter_context(Cluster(0, dir=directory, dead_time=3600))
            fs = cluster.connect()
            compacting = longest_stall(cluster, functools.partial(compact, cluster, fs))
            restarts.append(restart_seconds(cluster) - startup)
            each = (resident(cluster.namenode.pid) - base) / files
            yield f"memory for each of {files:,} files", f"{each:.0f} bytes", "600"
            yield f"longest stall in a compaction of {files:,}", compacting, "100 ms"
            cases = [(name(random.randrange(files)), None) for _ in range(3000)]
            trials.append(Trial(functools.partial(timed, fs.stat, cases)))
            clusters.append(cluster)
        interleave(trials, 9)
        growth = trials[0].speed_against(trials[1])
        yield f"time of `stat` at {counts[1]:,} over {counts[0]:,}", f"{growth:.2f}", "1.3"
        ratio = f"{restarts[1]:.1f} s / {restarts[0]:.1f} s = {restarts[1] / restarts[0]:.1f}"
        yield "restart time beyond an empty one's, likewise", ratio, str(counts[1] // counts[0])
        listing = longest_stall(cluster, lambda: fs.listdir("/files"))
        yield f"longest stall while {counts[1]:,} are listed", listing, "100 ms"
        yield "longest stall while they are removed", longest_stall(cluster, remove), "100 ms"


def many_clients() -> Iterator[Figure]:
    def calls(clients: int, seconds: int = 1) -> list[int]:
        """Each connection has one call in flight. One process drives them all, to spare a core."""
        poll, channels, counts = select.epoll(), {}, {}
        for _ in range(clients):
            channel = SocketChannel(sockets.connect(cluster.namenode.address, 30))
            shake_hands(channel, cluster.token)
            channels[channel.stream.fileno()], counts[channel.stream.fileno()] = channel, 0
            poll.register(channel.stream, select.EPOLLIN)
            channel.send(request)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for descriptor, _ in poll.poll():
                assert decode_reply(channels[descriptor].receive()) == value
                channels[descriptor].send(request)
                counts[descriptor] += 1
        for channel in channels.values():
            channel.close()
        return [count // seconds for count in counts.values()]

    value, request = os.urandom(4096), encode(("get", ("/value",)))
    with Cluster(0) as cluster:
        cluster.connect().put("/value", value)
        rounds = [(calls(4), calls(256)) for _ in range(15)]
    few, many = (statistics.median(map(sum, column)) for column in zip(*rounds, strict=True))
    paired = statistics.median(sum(later) / sum(first) for first, later in rounds)
    ratio = f"{many:,.0f} against {few:,.0f}: {paired:.2f}"
    yield "4 KiB gets a second, 256 connections over 4", ratio, "1 or more"
    share = min(min(counts) / statistics.mean(counts) for _, counts in rounds)
    yield "the slowest of the 256, against their mean", f"{share:.2f}", "none starves"


def many_members() -> Iterator[Figure]:
    def allocations(members: int) -> Trial:
        def allocate(_: object) -> None:
            writers.allocate(state, lease, "/f", Policy(replication=2), REQUEST)
            state.unwritten.clear()

        state = State(StoreSettings())
        enrol(state, members)
        lease = writers.open_lease(state)
        return Trial(lambda: timed(allocate, [(None, None)] * 2000))

    interleave(trials := [allocations(5), allocations(500)], 5)
    yield "time to allocate, 500 members over 5", f"{trials[0].speed_against(trials[1]):.2f}", "2"


def large_file() -> Iterator[Figure]:
    with crail.LocalCluster(1, "4200Mi", objectservers=0) as cluster:
        environment = os.environ | {"CRAIL_URL": cluster.url, "CRAIL_TOKEN": cluster.token}
        for transport in "tcp", "shm":
            peak = subprocess.check_output(
                [sys.executable, "-c", STREAM, transport], env=environment
            )
            task = f"a client's peak memory, streaming 4 GiB in and out by {transport}"
            yield task, f"{int(peak) / 1024:.0f} MiB", "150 MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1_000_000)
    files = parser.parse_args().files
    CACHE.mkdir(parents=True, exist_ok=True)
    stalls = (part(files) for part in PARTS.values())
    parts = many_files((files // 10, files)), *stalls, many_clients(), many_members(), large_file()
    print_table([("what", "measured", "limit"), *(figure for part in parts for figure in part)])


if __name__ == "__main__":
    main()

"""The longest that the NameNode keeps a client waiting, while it deals with the worst legal inputs.

python -m benchmarks.stalls [--count 1000000] [blocks] [expiry] [paths] [bucket]

`growth` includes these figures. No bytes are written: this process stands in for the members
and the backing server itself.
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import threading
from collections.abc import Callable, Iterator
from typing import Any

import crail
from benchmarks.measure import duration, print_table, timed
from crail.client.internal import session_of
from crail.wire import backing, limits
from crail.wire import cluster as cluster_calls
from crail.wire import namenode as calls
from crail.wire.arena import PAGE
from crail.wire.blocks import PlacedBlock, pack_placed, unpack_block
from crail.wire.cluster import Registration
from crail.wire.records import AllocationRequest, Condition, Contact
from tests.cluster import Cluster
from tests.waiting import until

Figure = tuple[str, str, str]
Ask = Callable[..., Any]

_WAIT_SECONDS = 600


def longest_stall(cluster: Cluster, work: Callable[[], object]) -> str:
    """The slowest call of another process while `work` goes on."""

    def probe() -> None:
        fs, longest = cluster.connect(), 0.0
        theirs.send(None)
        while not theirs.poll(0.002):
            longest = max(longest, *timed(fs.stat, [("/", None)]))
        theirs.send(longest)

    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=probe, daemon=True).start()
    ours.recv()
    work()
    ours.send(None)
    return duration(ours.recv())


def figures(cluster: Cluster, tasks: dict[str, Callable[[], object]]) -> Iterator[Figure]:
    for what, work in tasks.items():
        yield f"longest stall while {what}", longest_stall(cluster, work), "100 ms"


def compact(cluster: Cluster, fs: crail.Client) -> None:
    """Fills the journal until the NameNode has made a new snapshot."""
    snapshots = set(cluster.namenode.directory.glob("snapshot-????????"))
    while set(cluster.namenode.directory.glob("snapshot-????????")) <= snapshots:
        fs.put_many(dict.fromkeys([f"/churn/{n}" for n in range(16)], bytes(16_000)))
    fs.remove("/churn", recursive=True)


@contextlib.contextmanager
def as_member(ask: Ask) -> Iterator[None]:
    """Joins as a DataNode of 1 TiB that stores nothing, so that blocks can be granted."""

    def beat() -> None:
        for sequence in itertools.count():
            ask(cluster_calls.heartbeat, session, sequence, False, True)
            if done.is_set():
                return

    me = Registration("m", "m", "host", "", 0, 1 << 40, 1, Contact("", "", ""))
    (session, _), done = ask(cluster_calls.join, me, False, False), threading.Event()
    (thread := threading.Thread(target=beat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def many_blocks(count: int) -> Iterator[Figure]:
    def allocate(blocks: int) -> None:
        nonlocal lease
        lease = ask(calls.open_lease, 0)[0]
        keys.clear()
        while (missing := blocks - len(keys)) > 0:
            request = AllocationRequest(PAGE, min(missing, 256) - 1, False, None, ())
            granted = ask(calls.allocate, lease, "/f", None, request).page.blocks
            keys.extend(unpack_block(packed).key for packed in granted)

    def publish(stride: int, condition: Condition) -> None:
        placed = (PlacedBlock(n * stride * PAGE, PAGE, key, 0) for n, key in enumerate(keys))
        draft, size = 0, len(keys) * stride * PAGE
        while page := pack_placed(itertools.islice(placed, limits.PAGE_OF_BLOCKS)):
            draft = ask(calls.stage, lease, "/f", draft, page, condition.replaces or 0)
        ask(calls.publish_draft, lease, "/f", draft, size, None, condition)

    def rewrite() -> None:
        allocate(count // 20)
        publish(20, Condition(replaces=fs.stat("/f").id))

    def until_empty(*_: object) -> None:
        until(lambda: cluster.used() == 0, _WAIT_SECONDS)

    lease, keys = 0, list[int]()
    with Cluster(0, lease_time=10, sync="interval") as cluster:
        fs = cluster.connect()
        ask: Ask = functools.partial(session_of(fs).ask, "/f")
        with as_member(ask):
            until(lambda: fs.usage().free)
            tasks: dict[str, Callable[[], object]] = {
                f"{count:,} blocks are granted": lambda: allocate(count),
                "they are published": lambda: publish(1, Condition()),
                "the file is snapshotted": lambda: compact(cluster, fs),
                "it is reconfigured": lambda: (fs.configure("/f", replication=1), fs.usage()),
                "it is located": lambda: ask(cluster_calls.locality, "/f"),
                "every 20th block is rewritten": rewrite,
                "it is replaced": lambda: until_empty(fs.put("/f", b"")),
                f"a lease of {count // 4:,} lapses": lambda: until_empty(allocate(count // 4)),
            }
            yield from figures(cluster, tasks)


def mass_expiry(count: int) -> Iterator[Figure]:
    def fill() -> None:
        for start in range(0, count, 10_000):
            fs.put_many({f"/d/{n:x}": b"" for n in range(start, min(count, start + 10_000))})

    def expire() -> None:
        fs.configure("/e/d", ttl=0.1)
        until(lambda: cluster.status().files == 0, _WAIT_SECONDS)

    with Cluster(0, sync="interval") as cluster:
        fs = cluster.connect()
        tasks: dict[str, Callable[[], object]] = {
            f"a directory grows to {count:,}": fill,
            "it is located": lambda: session_of(fs).ask("/d", cluster_calls.locality, "/d"),
            "it is added up and renamed": lambda: (fs.usage(), fs.rename("/d", "/e/d")),
            "its files all expire": expire,
        }
        yield from figures(cluster, tasks)


def deep_paths(_: int) -> Iterator[Figure]:
    def look_up() -> None:
        fs.stat_many(paths * 4)
        fs.get_many(paths * 4)
        fs.configure("/t", replication=None, recursive=True)

    def expire() -> None:
        fs.put_many(dict.fromkeys(paths, b""), ttl=0.1)
        until(lambda: cluster.status().files == 0, _WAIT_SECONDS)

    paths = [f"/t/{n}" + "/a" * (limits.PATH_DEPTH - 2) for n in range(256)]
    with Cluster(0, sync="interval") as cluster:
        fs = cluster.connect()
        fs.mkdir("/t", ttl=3600)
        tasks: dict[str, Callable[[], object]] = {
            "a batch of the deepest paths is made": lambda: fs.put_many(dict.fromkeys(paths, b"")),
            "they are looked up and reconfigured": look_up,
            "they expire": expire,
        }
        yield from figures(cluster, tasks)


def many_objects(count: int) -> Iterator[Figure]:
    def list_bucket(objects: int) -> None:
        session = ask(backing.attach, "/b", backing.BackingOptions("s3://b", refresh=0.1), "s", 0)
        polls = (ask(backing.take_jobs, session, n, (), None) for n in itertools.count())
        (job,) = next(jobs.listings for jobs in polls if jobs.listings)
        for number, start in enumerate([*range(0, objects, 1000), objects]):
            keys = (f"train/{n:09}.jpg" for n in range(start, min(objects, start + 1000)))
            page = tuple((key, 100_000, "e" * 32, 1.7e9) for key in keys)
            while not ask(backing.merge_listing, session, job.id, number, page, (), not page):
                pass

    with Cluster(0, sync="interval") as cluster:
        fs = cluster.connect()
        ask: Ask = functools.partial(session_of(fs).ask, "/b")
        tasks: dict[str, Callable[[], object]] = {
            f"a bucket of {count:,} objects is listed": lambda: list_bucket(count),
            "it is listed again": lambda: list_bucket(count),
            "its objects all go": lambda: list_bucket(0),
        }
        yield from figures(cluster, tasks)


PARTS = {"blocks": many_blocks, "expiry": mass_expiry, "paths": deep_paths, "bucket": many_objects}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1_000_000)
    parser.add_argument("parts", nargs="*", choices=[[], *PARTS])
    options = parser.parse_args()
    found = (figure for name in options.parts or PARTS for figure in PARTS[name](options.count))
    print_table([("what", "measured", "limit"), *found])


if __name__ == "__main__":
    main()

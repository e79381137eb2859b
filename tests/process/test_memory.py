"""What the NameNode counts against --memory is what its process really takes."""

import multiprocessing
import subprocess
import sys
from pathlib import Path

from benchmarks.growth import enrol
from crail.namenode.state import files, writers
from crail.namenode.state.core import State, StoreSettings
from crail.wire.records import AllocationRequest, Condition, Policy

MEMORY = 3 << 20


def put(state, path, value=b"", ttl=None, attrs=()):
    return files.put(
        state, path, value, Policy(ttl=ttl), Condition(attrs=attrs), state.new_id() / 1e6
    )


def grant(state, blocks, lease=None):
    lease = lease or writers.open_lease(state)
    writers.allocate(
        state, lease, "/f", None, AllocationRequest(1 << 20, blocks - 1, False, None, ())
    )
    return lease


def publish(state, path, blocks):
    lease = grant(state, blocks, next(iter(state.pool.leases), None))
    written = tuple((key, key << 10) for key in state.pool.leases[lease].blocks)
    writers.publish(state, lease, path, written, None, None, state.new_id() / 1e6)


def remember(state, number):
    state.retries.remember(state.new_id(), number, None, state.new_id())
    state.measure_working_memory()
    files.require_memory(state, "/")


MIXES = {
    "plain": lambda s, n: put(s, f"/d/part-{n}"),
    "one ttl": lambda s, n: put(s, f"/d/part-{n}", ttl=9999.0),
    "many ttls": lambda s, n: put(s, f"/d/part-{n}", ttl=9999.0 + n),
    "wide names": lambda s, n: put(s, f"/d/📁{'n' * 200}{n}"),
    "values": lambda s, n: put(s, f"/d/{n}", bytes(100 + n % 2)) or put(s, f"/d/{n}"),
    "attrs": lambda s, n: put(s, f"/d/{n}", attrs=(("mode", bytes(n % 300)),)),
    "directories": lambda s, n: put(s, f"/d/{n}/f", ttl=9999.0 if n % 2 else None),
    "deep": lambda s, n: files.mkdir(s, f"/{n}" + "/abc" * 250, None, n + 0.5),
    "one block": lambda s, n: publish(s, f"/d/part-{n}", 1),
    "many blocks": lambda s, n: publish(s, f"/d/part-{n}", 200),
    "leases": lambda s, n: grant(s, 1),
    "long uploads": lambda s, n: grant(s, 200),
    "outcomes": remember,
}


def resident():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon"))


def fill(mix):
    """The memory that this process gains until the state refuses more, over what is counted."""
    state = State(StoreSettings(memory=MEMORY))
    state.take_lead(1.8e9)
    enrol(state, 2)
    # The caches of policies have a fixed size, which would weigh too much in so little memory.
    warm = State(StoreSettings())
    for number in range(1100):
        put(warm, "/f", ttl=1.0 + number)
        warm.unwritten.clear()
    before = resident()
    for number in range(MEMORY // 100):
        try:
            MIXES[mix](state, number)
        except OSError as error:
            if "memory for names is full" in str(error):
                return (resident() - before) / MEMORY
            raise
        state.names.settle()
        state.unwritten.clear()
    raise AssertionError(f"{mix}: the memory never filled up")


def test_it_is_true_to_within_a_quarter_for_any_mix():
    command = [sys.executable, "-m", __name__]
    lines = subprocess.check_output(
        command, cwd=Path(__file__).parents[2], text=True, timeout=120
    ).splitlines()
    ratios = dict(zip(MIXES, map(float, lines), strict=True))
    assert all(0.75 <= ratio <= 1.25 for ratio in ratios.values()), ratios


if __name__ == "__main__":
    # Each mix gets a process whose allocator has no freed memory to hand out again.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(*pool.map(fill, MIXES, chunksize=1), sep="\n")

"""1 MiB reads and writes over RDMA, beside perftest in the same run.

Without RDMA_TEST_ADDRESS it runs itself on Soft-RoCE in a guest, where only the ratios mean much.
"""

import functools
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy

from tests.rdma.rig import ADDRESS, rdma_cluster

MIB = 1 << 20
BLOCKS = 64
ROUNDS = 5
# As many blocks as a client keeps in flight.
DEPTH = 16


def perftest(program):
    """Bytes a second, by its own report."""
    command = [program, "-R", "-F", "-s", str(MIB), "-t", str(DEPTH), "-n", str(2 * BLOCKS)]
    for _ in range(5):
        report = run_both_ends(command)
        for row in map(str.split, report.splitlines()):
            # On a busy machine it can fail to time the CPU's clock, and then reports 0.
            if row[:1] == [str(MIB)] and float(row[3]):
                return float(row[3]) * MIB
    raise SystemExit(f"{program} failed:\n{report}")


def run_both_ends(command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            # Its client does not wait for its server to listen.
            for _ in range(10):
                run = subprocess.run([*command, ADDRESS], capture_output=True, text=True)
                if run.returncode == 0:
                    break
                time.sleep(0.5)
        finally:
            server.kill()
    return run.stdout + run.stderr


def rate(work):
    began = time.perf_counter()
    work()
    return BLOCKS * MIB / (time.perf_counter() - began)


def read_into(fs, buffer):
    with fs.open("/file") as file:
        file.readinto(buffer)


def read_stream(fs, buffer):
    with fs.open("/file") as file:
        while file.readinto(buffer):
            pass


def write_stream(fs, data):
    with fs.open("/file", "wb") as file:
        for start in range(0, len(data), MIB):
            file.write(memoryview(data)[start : start + MIB])


def measure(fs):
    data = os.urandom(BLOCKS * MIB)
    array, target = numpy.frombuffer(data, "u1").copy(), numpy.ones(len(data), "u1")
    cases = {
        "ib_write_bw": {
            "put, from an array": lambda: fs.put("/file", array),
            "put, from bytes": lambda: fs.put("/file", data),
            "stream of 1 MiB writes": lambda: write_stream(fs, data),
        },
        "ib_read_bw": {
            "readinto an array": lambda: read_into(fs, target),
            "get, as new bytes": lambda: fs.get("/file"),
            "stream of 1 MiB reads": functools.partial(read_stream, fs, bytearray(MIB)),
        },
    }
    fs.put("/file", data)
    for peer, works in cases.items():
        rounds = [[perftest(peer), *map(rate, works.values())] for _ in range(ROUNDS)]
        for column, name in enumerate([peer, *works]):
            speed = statistics.median(row[column] for row in rounds)
            ratios = [row[column] / row[0] for row in rounds]
            spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"  {name:24} {speed / 1e6:8.0f} MB/s  {spread if column else ''}", flush=True)
    moved = fs.counters()
    if target.tobytes() != data or moved["tcp"] or moved["shm"]:
        raise SystemExit("the bytes came back changed, or not over RDMA")


def main():
    if not ADDRESS:
        guest = Path(__file__).parents[1] / "tests/lab/rdma-guest"
        if status := subprocess.run([guest, "-m", "benchmarks.rdma"]).returncode:
            sys.exit(status)
        return
    if not shutil.which("ib_read_bw"):
        raise SystemExit("ib_read_bw is missing: install the package perftest")
    print(f"RDMA: {BLOCKS} blocks of 1 MiB, checksums included; medians of {ROUNDS} rounds")
    with rdma_cluster(capacity=4 * BLOCKS * MIB) as cluster:
        measure(cluster.connect(transport="rdma"))


if __name__ == "__main__":
    main()

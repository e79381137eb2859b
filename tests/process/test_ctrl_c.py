"""Ctrl-C or SIGTERM ends a program at once, even while the servers do not answer."""

import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from crail import h5
from tests.cluster import Cluster
from tests.data import MIB
from tests.waiting import until

# Each would wait for far longer than the test does, if it waited for a server at all.
PROGRAM = """
import io, signal, sys, time
import crail
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
fs = crail.connect(timeout=600)

def wait():
    print(flush=True)
    time.sleep(600)

"""
PROGRAMS = {
    "writer": """
with fs.open("/out", "wb") as file:
    file.write(bytes(3 << 20))
    wait()
""",
    "wrapped writer": """
with io.TextIOWrapper(fs.open("/out", "wb")) as file:
    file.write("x" * (3 << 20))
    wait()
""",
    "put": """
print(flush=True)
while True:
    fs.put("/again", bytes(3 << 20))
""",
    "split": """
for split in fs.splits("job"):
    with split:
        wait()
""",
    "hdf5": """
from crail import h5
with h5.File(f"/{sys.argv[1]}.h5", "w", client=fs) as f, f.transaction():
    f["x"] = range(1 << 20)
    wait()
""",
    "hdf5 left open": """
from crail import h5
f = h5.File(f"/open-{sys.argv[1]}.h5", "w", client=fs)
f["x"] = 1
print(flush=True)
while True:
    f.attrs["step"] = 1
    f.flush()
""",
}


@pytest.fixture(scope="module")
def cluster():
    with Cluster(1, "128Mi", lease_time=2) as cluster:
        cluster.add_objectserver()
        yield cluster


@pytest.fixture
def start(cluster):
    started = []

    def start(program, *arguments):
        command = [sys.executable, "-c", PROGRAM + program, *map(str, arguments)]
        environment = os.environ | cluster.environment
        started.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def is_waiting(process):
    return Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2].startswith("S")


def test_no_clean_up_waits_for_a_stalled_namenode_and_the_space_returns_later(cluster, start):
    fs = cluster.connect()
    fs.put("/input", b"ab")
    fs.create_splits("job", "/input", size=1, lease=2)
    numbers = signal.SIGINT, signal.SIGTERM
    running = {(name, n): start(text, n) for name, text in PROGRAMS.items() for n in numbers}
    assert all(process.stdout.readline() for process in running.values())
    cluster.namenode.pause()
    try:
        for (_, number), process in running.items():
            until(functools.partial(is_waiting, process))
            process.send_signal(number)
        for what, process in running.items():
            assert process.wait(25) in (-signal.SIGINT, 143), what
    finally:
        cluster.namenode.resume()
    assert not fs.exists("/out")
    until(lambda: cluster.used() == fs.usage().stored)
    assert sorted(split.read() for split in fs.splits("job")) == [b"a", b"b"]


def test_an_hdf5_file_still_commits_after_ctrl_c_while_the_servers_answer(cluster, start):
    program = """
from crail import h5
with h5.File("/kept.h5", "w", client=fs) as f:
    f["x"] = range(1 << 20)
    wait()
"""
    process = start(program)
    assert process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == -signal.SIGINT
    with h5.File("/kept.h5", client=cluster.connect()) as f:
        assert f["x"][-1] == MIB - 1

"""Times crail.h5 beside HSDS and h5py on tmpfs, and as a container grows.

    python -m benchmarks.hdf5 [--rounds 5] [--no-growth] [--json FILE]

Every step is timed from open to close, since two of the three buffer their writes, and what is
read is checked. HSDS is installed on first use, and runs on loopback with its data on tmpfs. It
does not sync, and neither do we: a `LocalCluster` without a directory has `sync: interval`.
"""

import argparse
import contextlib
import functools
import json
import os
import secrets
import signal
import socket
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import yaml

import crail
from benchmarks.peers import CACHE
from crail import h5

Opener = Callable[[str, str], Any]

HSDS_PACKAGES = ("hsds==1.0.3", "h5pyd==1.0.0")
TMPFS = "/dev/shm"
COUNT, FLUSHED, TYPES = 1000, 20, 100
SHAPE, CHUNKS, BAND, SLAB = (8192, 8192), (512, 512), 1024, 16
RECORD = np.dtype([("id", "<i8"), ("xyz", "<f4", (3,)), ("tag", "S8")])
HSDS_NODES, HSDS_FIRST_PORT = 2, 6101


def install_hsds() -> Path:
    """HSDS pins many packages, so it gets an environment of its own."""
    home = CACHE / f"hsds-{sys.implementation.cache_tag}"
    if not (home / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        subprocess.run([home / "bin" / "pip", "install", "--quiet", *HSDS_PACKAGES], check=True)
        (home / "installed").touch()
    sys.path.append(sysconfig.get_path("purelib", vars={"base": str(home)}))
    return home / "bin" / "python"


def free_port(port: int = 0) -> int:
    with socket.create_server(("127.0.0.1", port)) as probe:
        return int(probe.getsockname()[1])


def wait_until_ready(endpoint: str, server: "subprocess.Popen[bytes]") -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline and server.poll() is None:
        with contextlib.suppress(OSError), direct.open(f"{endpoint}/about", timeout=2) as reply:
            if json.load(reply)["state"] == "READY":
                return
        time.sleep(0.2)
    raise RuntimeError("HSDS did not become ready")


@contextlib.contextmanager
def hsds() -> Iterator[Opener]:
    python = install_hsds()
    import h5pyd

    for node in range(HSDS_NODES):
        # Check the ports first: HSDS's launcher needs them, and fails silently if one is taken.
        free_port(HSDS_FIRST_PORT + node)
    port, password = free_port(), secrets.token_hex(8)
    endpoint = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory(dir=TMPFS, prefix="hsds-") as home:
        # A bare environment and no IAM role keep HSDS away from cloud services.
        config = yaml.safe_load(files("admin.config").joinpath("config.yml").read_text())
        config |= {"aws_iam_role": None, "groups_file": ""}
        Path(home, "config.yml").write_text(yaml.safe_dump(config))
        options = {
            "host": "127.0.0.1",
            "port": port,
            "count": HSDS_NODES,
            "root_dir": home,
            "config_dir": home,
            "loglevel": "ERROR",
            "hs_username": "bench",
            "hs_password": password,
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        server = subprocess.Popen(
            [python, "-c", "from hsds.app import main; main()", *flags],
            cwd=home,
            env={"HOME": home, "PATH": str(python.parent), "AWS_EC2_METADATA_DISABLED": "true"},
            start_new_session=True,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            wait_until_ready(endpoint, server)
            yield lambda name, mode: h5pyd.File(
                f"/{name}", mode, endpoint=endpoint, username="bench", password=password
            )
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def workload(open_file: Opener, run: int, data: np.ndarray) -> dict[str, float]:
    seconds = {}

    @contextlib.contextmanager
    def step(label: str, name: str, mode: str) -> Iterator[Any]:
        path = f"{name}{run}.h5"
        if mode == "w":
            open_file(path, "w").close()
        start = time.perf_counter()
        with open_file(path, "r" if mode == "r" else "r+") as file:
            yield file
        seconds[label] = time.perf_counter() - start

    with step(f"create {COUNT} groups", "groups", "w") as f:
        for i in range(COUNT):
            f.create_group(f"g{i}")
    with step(f"open {COUNT} groups", "groups", "r") as f:
        assert all(len(f[f"g{i}"]) == 0 for i in range(COUNT))
    with step(f"create {FLUSHED} groups, flush each", "flushed", "w") as f:
        for i in range(FLUSHED):
            f.create_group(f"g{i}")
            f.flush()
    with step(f"set {COUNT} attributes", "attrs", "w") as f:
        for i in range(COUNT):
            f.attrs[f"a{i}"] = i
    with step(f"get {COUNT} attributes", "attrs", "r") as f:
        assert all(f.attrs[f"a{i}"] == i for i in range(COUNT))
    with step(f"commit {TYPES} datatypes", "types", "w") as f:
        for i in range(TYPES):
            f[f"t{i}"] = RECORD
    with step(f"open {TYPES} datatypes", "types", "r") as f:
        assert all(f[f"t{i}"].dtype == RECORD for i in range(TYPES))
    with step(f"commit {FLUSHED} datatypes, flush each", "flushed_types", "w") as f:
        for i in range(FLUSHED):
            f[f"t{i}"] = RECORD
            f.flush()
    # Bands of 32 MiB stay under the 100 MB that HSDS allows in one request.
    bands = [slice(row, row + BAND) for row in range(0, SHAPE[0], BAND)]
    with step("write 256 MiB", "array", "w") as f:
        array = f.create_dataset("x", SHAPE, "<f4", chunks=CHUNKS)
        for band in bands:
            array[band] = data[band]
    with step("read 256 MiB", "array", "r") as f:
        array = f["x"]
        parts = [array[band] for band in bands]
    assert all(np.array_equal(part, data[band]) for part, band in zip(parts, bands, strict=True))
    corners = np.random.default_rng(run).integers(0, SHAPE[0] - SLAB, (COUNT, 2)).tolist()
    boxes = [np.s_[y : y + SLAB, x : x + SLAB] for y, x in corners]
    del parts
    with step(f"{COUNT} random {SLAB} x {SLAB} reads", "array", "r") as f:
        array = f["x"]
        parts = [array[box] for box in boxes]
    assert all(np.array_equal(part, data[box]) for part, box in zip(parts, boxes, strict=True))
    open_file(f"array{run}.h5", "w").close()
    return seconds


def median_ms(work: Callable[[int], object], times: int) -> float:
    seconds = []
    for turn in range(times):
        start = time.perf_counter()
        work(turn)
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds)


def growth(open_file: Opener) -> dict[str, float]:
    def read_one(count: int, turn: int) -> None:
        with open_file(f"many{count}.h5", "r") as f:
            assert f[f"d{turn * 7919 % count}"][0] == turn * 7919 % count

    def commit(f: h5.File, turn: int) -> None:
        f.attrs["turn"] = turn
        f.flush()

    found = {}
    for count in 1000, 100_000:
        with open_file(f"many{count}.h5", "w") as f:
            for i in range(count):
                f[f"d{i}"] = np.array([i])
    for count in 1000, 100_000:
        label = f"open {count:,} objects and read one"
        found[label] = median_ms(functools.partial(read_one, count), 500)
    with open_file("versions.h5", "w") as f:
        found["commit, from the first version"] = median_ms(functools.partial(commit, f), 500)
        while f.version < 10_000:
            commit(f, f.version)
            if f.version % 10 == 0:
                f.snapshot(f"s{f.version}")
        label = "commit, after 10,000 versions and 950 snapshots"
        found[label] = median_ms(functools.partial(commit, f), 500)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-growth", action="store_true", help="only compare with the peers")
    parser.add_argument("--json", type=Path, help="write every timing to this file")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    data = np.random.default_rng(0).random(SHAPE, dtype=np.float32)
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with crail.LocalCluster(capacity="768Mi") as cluster:
        shm, tcp = (cluster.connect(transport=transport) for transport in ("shm", "tcp"))
        ours = functools.partial(h5.File, client=shm)
        with hsds() as remote, tempfile.TemporaryDirectory(dir=TMPFS) as folder:
            sides: dict[str, Opener] = {
                "shm": ours,
                "tcp": lambda name, mode: h5.File(f"/tcp/{name}", mode, client=tcp),
                "HSDS": remote,
                "h5py": lambda name, mode: h5py.File(Path(folder, name), mode),
            }
            for run in range(arguments.rounds):
                for side, open_file in sides.items():
                    for label, taken in workload(open_file, run, data).items():
                        seconds[label][side].append(taken)
        grown = {} if arguments.no_growth else growth(ours)

    heads = *sides, "HSDS/shm", "HSDS/tcp", "shm/h5py"
    print(f"{'median ms, open to close':48}" + "".join(f"{head:>12}" for head in heads))
    for label, by_side in seconds.items():
        own, over_tcp, peer, local = (1e3 * statistics.median(by_side[side]) for side in sides)
        row = own, over_tcp, peer, local, peer / own, peer / over_tcp, own / local
        print(f"{label:48}" + "".join(f"{figure:12.1f}" for figure in row))
    for label, milliseconds in grown.items():
        print(f"{label:48}{milliseconds:12.2f}")
    print(f"load average {os.getloadavg()[0]:.1f}")
    if arguments.json:
        arguments.json.write_text(json.dumps({"seconds": seconds, "growth_ms": grown}, indent=1))


if __name__ == "__main__":
    main()

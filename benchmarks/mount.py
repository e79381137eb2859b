"""`crail mount` beside SeaweedFS's `weed mount`, with both stores in memory. It needs root.

SeaweedFS does not sync before it answers, so Crail has `--sync interval` unless told otherwise.

python -m benchmarks.mount [--rounds 5] [--sync always]
"""

import argparse
import contextlib
import functools
import http.client
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import peers
from benchmarks.measure import Trial, duration, interleave, print_table
from tests.cluster import Cluster
from tests.lab.programs import installed
from tests.mount.mounts import Mounted, require_fuse
from tests.waiting import until

MIB = 1 << 20
CHUNK = os.urandom(MIB)
BULK, SMALL, FILES, READS = 256, 100_000, 500, 1000


def forget_pages(path: Path) -> None:
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def clock(samples: list[float]) -> Iterator[None]:
    began = time.perf_counter()
    yield
    samples.append(time.perf_counter() - began)


def write_large(top: Path, samples: list[float]) -> None:
    (top / "large").unlink(missing_ok=True)
    with clock(samples), open(top / "large", "wb", buffering=0) as file:
        for _ in range(BULK):
            file.write(CHUNK)


def read_large(top: Path, samples: list[float]) -> None:
    forget_pages(top / "large")
    buffer = bytearray(MIB)
    with clock(samples), open(top / "large", "rb", buffering=0) as file:
        size = sum(iter(functools.partial(file.readinto, buffer), 0))
    assert size == BULK * MIB
    assert buffer == CHUNK


def read_at_random(top: Path, samples: list[float]) -> None:
    forget_pages(top / "large")
    offsets = [4096 * page for page in random.sample(range(BULK * MIB // 4096), READS)]
    with clock(samples), open(top / "large", "rb", buffering=0) as file:
        pages = [os.pread(file.fileno(), 4096, offset) for offset in offsets]
    assert pages == [CHUNK[offset % MIB :][:4096] for offset in offsets]


def create_small(top: Path, samples: list[float]) -> None:
    shutil.rmtree(top / "small", ignore_errors=True)
    (top / "small").mkdir()
    with clock(samples):
        for number in range(FILES):
            (top / "small" / str(number)).write_bytes(CHUNK[number : number + SMALL])


def read_small(top: Path, samples: list[float]) -> None:
    paths = [top / "small" / str(number) for number in range(FILES)]
    for path in paths:
        forget_pages(path)
    with clock(samples):
        values = [path.read_bytes() for path in paths]
    assert values == [CHUNK[number : number + SMALL] for number in range(FILES)]


TASKS = {
    "Write 256 MiB": write_large,
    "Read it, with a cold page cache": read_large,
    "1,000 random 4 KiB reads": read_at_random,
    "Create 500 files of 100 KB": create_small,
    "Read them, with a cold page cache": read_small,
}


@contextlib.contextmanager
def seaweedfs(weed: Path) -> Iterator[Path]:
    """Its defaults, but for small volumes that fit in memory."""

    def takes_writes() -> bool:
        """For its first 15 seconds it makes no volumes, and writes that need one fail."""
        master = http.client.HTTPConnection("127.0.0.1", 9333, timeout=30)
        with contextlib.suppress(OSError), contextlib.closing(master):
            master.request("GET", "/vol/grow?count=7")
            return b'"count":7' in master.getresponse().read()
        return False

    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        (top := Path(scratch, "mount")).mkdir()
        server = [weed, "server", "-ip=127.0.0.1", f"-dir={scratch}", "-filer", "-volume.max=20"]
        server += ["-master.volumeSizeLimitMB=512", f"-filer.localSocket={scratch}/filer.sock"]
        mount = [weed, "mount", "-filer=127.0.0.1:8888", f"-dir={top}", f"-cacheDir={scratch}"]
        try:
            with peers.running(server):
                until(lambda: takes_writes() and peers.listens(18888), interval=0.5)
                with peers.running([*mount, f"-localSocket={scratch}/mount.sock"]):
                    until(top.is_mount)
                    yield top
        finally:
            subprocess.run(["umount", "--lazy", "--no-canonicalize", top], check=False)


def sampled(task: Callable[[Path, list[float]], None], top: Path) -> list[float]:
    task(top, samples := [])
    return samples


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--sync", choices=("interval", "always"), default="interval")
    options = parser.parse_args()
    if os.geteuid():
        sys.exit("this benchmark needs root")
    weed = installed("weed", "seaweedfs=4.18")
    require_fuse()
    peers.isolate()
    with (
        Cluster(1, capacity="1Gi", sync=options.sync) as cluster,
        Mounted(cluster) as mount,
        seaweedfs(weed) as peer,
    ):
        rows = [("", "Crail", "SeaweedFS", "Times as fast")]
        for name, task in TASKS.items():
            ours, theirs = (
                Trial(functools.partial(sampled, task, top)) for top in (mount.path, peer)
            )
            interleave((ours, theirs), options.rounds)
            ratio = f"{ours.speed_against(theirs):.1f}"
            rows.append((name, duration(ours.median), duration(theirs.median), ratio))
        print_table(rows)


if __name__ == "__main__":
    main()

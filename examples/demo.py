"""Stores Python's standard library in an embedded cluster, reads it back and checks every byte."""

import contextlib
import sysconfig
import time
from pathlib import Path

import crail

MAX_BYTES = 48 << 20


def standard_library():
    root, files, size = Path(sysconfig.get_path("stdlib")), {}, 0
    for file in sorted(root.rglob("*.py")):
        if file.is_file() and "site-packages" not in file.parts and size < MAX_BYTES:
            files[f"/stdlib/{file.relative_to(root)}"] = data = file.read_bytes()
            size += len(data)
    return files


@contextlib.contextmanager
def timed(what, size):
    began = time.perf_counter()
    yield
    seconds = time.perf_counter() - began
    print(f"  {what:<44}{seconds * 1000:7.1f} ms {size / seconds / 1e6:7.0f} MB/s")


def verify(found, expected):
    if found != expected:
        raise SystemExit("what was read differs from what was stored")


def main():
    files = standard_library()
    archive = b"".join(files.values())
    size = len(archive)
    print(f"Python's standard library: {len(files)} source files, {size / 1e6:.1f} MB")

    with crail.LocalCluster(datanodes=2, capacity="128Mi", replication=2) as cluster:
        print(f"A NameNode and two DataNodes run at {cluster.url}, with two copies of each block")
        fs = cluster.connect()
        with timed("store the files", size):
            fs.put_many(files)
        with timed("read them back", size):
            found = fs.get_many(files)
        verify(found, list(files.values()))

        with timed("store them as one file", size):
            fs.put("/stdlib.txt", archive)
        for transport in "shm", "tcp":
            reader = cluster.connect(transport=transport)
            with timed(f"read that over {transport}", size):
                found = reader.get("/stdlib.txt")
            verify(found, archive)

        blocks = fs.locations("/stdlib.txt")
        hosts = sorted({host for block in blocks for host in block.locations})
        print(f"Its {len(blocks)} blocks lie on {' and '.join(hosts)}")
    print(f"Verified {len(files)} files: every byte came back as it was stored")


if __name__ == "__main__":
    main()

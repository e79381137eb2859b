"""Stores a directory tree and an HDF5 container over RDMA, and reads every byte back.

With READ_WHILE set to a path, it makes that directory and reads again and again until someone
removes it. Kill a DataNode meanwhile: the reads wait for it, and go on.
"""

import itertools
import os
import sysconfig
from pathlib import Path

import numpy

import crail
from crail import h5

TREE = Path(sysconfig.get_path("stdlib"))
FIELD = numpy.random.default_rng(0).random((1024, 1024))


def store(fs, files):
    # A staged tree can be made again, so one copy will do. The container gets the cluster's two.
    fs.mkdir("/tree", replication=1)
    fs.put_many(files)
    with h5.File("/run.h5", "w", client=fs) as container:
        container.create_dataset("step/0", data=FIELD, chunks=(256, 256))


def verify(fs, files):
    for path, data in zip(files, fs.get_many(list(files)), strict=True):
        if data != files[path]:
            raise SystemExit(f"{path} came back changed")
    with h5.File("/run.h5", client=fs) as container:
        if not numpy.array_equal(container["step/0"][()], FIELD):
            raise SystemExit("the container came back changed")


def main():
    local = (path for path in TREE.rglob("*") if path.is_file())
    files = {f"/tree/{path.relative_to(TREE)}": path.read_bytes() for path in local}
    size, marker = sum(map(len, files.values())), os.environ.get("READ_WHILE")
    with crail.connect(transport="rdma", timeout=120) as fs:
        store(fs, files)
        print(f"user {os.getuid()} stored {len(files)} files of {size} bytes, and a container")
        if marker:
            fs.mkdir(marker)
        for number in itertools.count(1):
            again = marker and fs.exists(marker)
            verify(fs, files)
            print(f"read {number}: every byte is the same; blocks so far: {fs.counters()}")
            if not again:
                return


if __name__ == "__main__":
    main()

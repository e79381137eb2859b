"""Makes a small cluster's directories, which hold every stored format.

Run `python -m tests.compat.sample NAME` when a format gains a version. Older samples stay for good.
"""

import signal
import sys
import tarfile
from pathlib import Path

import numpy

from crail import h5
from tests.cluster import Cluster

SAMPLES = Path(__file__).with_name("samples")
PARTICLE = numpy.dtype([("x", "<f4"), ("id", ">i8")])
GRID = numpy.arange(12_000, dtype="<i2").reshape(100, 120) % 7


def pattern(size):
    return (b"0123456789" * size)[:size]


def store_one_of_each(cluster, fs, top):
    fs.mkdir(f"{top}/twice", replication=2, ttl=3e9)
    fs.put_many({f"{top}/small": b"value", f"{top}/empty": b"", f"{top}/removed": pattern(20_000)})
    fs.put(f"{top}/twice/é", pattern(70_000))
    fs.put(f"{top}/moved", b"head")
    with fs.open(f"{top}/moved", "ab") as file:
        file.write(pattern(20_000))
    fs.rename(f"{top}/moved", f"{top}/appended")
    fs.remove(f"{top}/removed")
    fs.create_splits(top, [f"{top}/small"], size=2, mode="queue")
    next(fs.splits(top)).done()
    with h5.File(f"{top}/run.h5", "w", client=fs) as f:
        f["particle"] = PARTICLE
        f.create_dataset(
            "group/particles", data=numpy.array([(1.5, 7)], PARTICLE), dtype=f["particle"]
        )
        f.create_dataset("grid", data=GRID)
        f.create_dataset("packed", data=GRID, chunks=(50, 60), compression="gzip")
        f["words"], f["soft"] = ["one", "två"], h5.SoftLink("/grid")
        f.attrs.update(title="sample", grid=f["grid"].ref)
        f.flush()
        f.snapshot("first")
        f["grid"][3, :5] = -1


def main(name):
    with Cluster(2, "2Mi", block_size="64Ki") as cluster:
        cluster.add_objectserver()
        store_one_of_each(cluster, cluster.connect(), "/in-snapshot")
        namenode = cluster.namenode
        with cluster.connect() as fs:
            while not list(namenode.directory.glob("snapshot-????????")):
                fs.put("/garbage", bytes(16_000))
            fs.remove("/garbage")
        namenode.restart()
        cluster.objectservers[0].restart()
        store_one_of_each(cluster, cluster.connect(), "/in-journal")
        for server in [*cluster.objectservers, *cluster.datanodes, namenode]:
            server.kill(signal.SIGTERM)
        SAMPLES.mkdir(exist_ok=True)
        with tarfile.open(SAMPLES / f"{name}.tar.xz", "w:xz") as archive:
            for server in namenode, *cluster.datanodes:
                archive.add(server.directory, server.name)


if __name__ == "__main__":
    main(*sys.argv[1:])

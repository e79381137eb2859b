"""Makes a small cluster's directories, which hold every stored format.

Run `python -m tests.compat.sample NAME` when a format gains a version, or the journal a kind of
record. A sample that has been released stays for good, so give the new one another name.
"""

import contextlib
import signal
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy

from crail import h5
from crail.namenode.log.entries import KINDS, unpack_entry
from crail.namenode.log.files import LogReader
from tests.cluster import Cluster
from tests.compat import additions
from tests.waiting import until

SAMPLES = Path(__file__).with_name("samples")
PARTICLE = numpy.dtype([("x", "<f4"), ("id", ">i8")])
GRID = numpy.arange(12_000, dtype="<i2").reshape(100, 120) % 7
_SHORT_WAITS = {"lease_time": 3, "dead_time": 3}


def pattern(size):
    return (b"0123456789" * size)[:size]


def store_one_of_each(fs, top):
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
    with tempfile.TemporaryDirectory() as folder:
        arbiter = Path(folder, "arbiter")
        with Cluster(2, "2Mi", block_size="64Ki", arbiter=arbiter, **_SHORT_WAITS) as cluster:
            _make_history(cluster)
            with tarfile.open(SAMPLES / f"{name}.tar.xz", "w:xz") as archive:
                archive.add(arbiter, arbiter.name)
                for server in cluster.namenode, *cluster.datanodes:
                    archive.add(server.directory, server.name, filter=_unless_spare)


def _make_history(cluster):
    fs, namenode = cluster.connect(), cluster.namenode
    cluster.add_objectserver()
    store_one_of_each(fs, "/in-snapshot")
    additions.store(cluster, fs, "/added-in-snapshot")
    additions.hold_across_a_restart(cluster, fs)
    while not list(namenode.directory.glob("snapshot-????????")):
        fs.put("/garbage", bytes(16_000))
    fs.remove("/garbage")
    namenode.restart()
    cluster.objectservers[0].restart()
    additions.release_and_hold_again(fs, "/in-snapshot/appended")
    store_one_of_each(fs, "/in-journal")
    additions.store(cluster, fs, "/added-in-journal")
    until(lambda: kinds_in(namenode.directory) == set(KINDS.values()))
    for server in [*cluster.objectservers, *cluster.datanodes, namenode]:
        server.kill(signal.SIGTERM)


def kinds_in(directory):
    """Those of the records in a NameNode's snapshot and journal."""
    kinds = set()
    for path in directory.glob("*-????????"):
        with contextlib.closing(LogReader(path)) as reader:
            for payload in filter(None, reader.entries()):
                kinds.update(map(type, unpack_entry(payload).changes))
    return kinds


def _unless_spare(member):
    return None if member.name.endswith("/spare") else member


if __name__ == "__main__":
    main(*sys.argv[1:])

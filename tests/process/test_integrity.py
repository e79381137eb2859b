"""No read gives a wrong byte, and damage is repaired whether or not anybody reads it."""

import errno
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests.data import KIB, MIB, noise, raises_errno
from tests.faults.proxy import Proxy
from tests.manual import examples
from tests.rot import byte_at, flip, place_of
from tests.waiting import until

BLOCK = 64 * KIB
DATA = noise(2 * BLOCK + 5000)
SPOILT = BLOCK + 9000


def copies(fs, path):
    return [len(block.locations) for block in fs.locations(path)]


def ways_to_read(fs, at):
    """Each reads a range of /f that covers the byte `at`, and returns its start and its bytes."""

    def pread(size, start):
        with fs.open("/f") as file:
            return start, file.pread(size, start)

    def after_a_seek():
        with fs.open("/f") as file:
            return file.seek(at - 10), file.read(20)

    def in_splits():
        fs.create_splits(name := str(random.random()), "/f", size=30_000)
        return 0, b"".join([split.read() for split in fs.splits(name, wait=False)])

    return [
        lambda: pread(1, at),
        lambda: pread(4 * KIB, at - at % (4 * KIB)),
        lambda: pread(9000, at - 4500),
        lambda: pread(BLOCK, at - BLOCK + 10),
        lambda: (0, fs.get("/f")),
        after_a_seek,
        in_splits,
    ]


@pytest.fixture(params=["tcp", "shm", "tcp from a disk", "shm from a disk"])
def reach(request, make_cluster, tmp_path):
    """Makes a cluster, and a client that reads from its first DataNode in one of four ways."""

    def make(**options):
        cluster = make_cluster(0, "4Mi", block_size="64Ki", **options)
        on_disk = {"dir": tmp_path / "data"} if "disk" in request.param else {}
        for datanode in cluster.add_datanode(False, **on_disk), cluster.add_datanode(False):
            datanode.wait()
        return cluster, cluster.connect(transport=request.param[:3], location="host0")

    return make


def test_a_flipped_bit_is_passed_over_by_every_read_and_repaired(reach):
    cluster, fs = reach()
    near = cluster.datanodes[0]
    for at in SPOILT, len(DATA) - 1:
        for read in ways_to_read(fs, at):
            fs.put("/f", DATA)
            flip(near, place_of(fs, near, "/f", at)[0])
            start, data = read()
            assert start <= at < start + len(data)
            assert data == DATA[start : start + len(data)]
    fs.put("/f", DATA)
    flip(near, place_of(fs, near, "/f", SPOILT)[0])
    before = fs.stat("/f").id
    assert ways_to_read(fs, SPOILT)[0]() == (SPOILT, DATA[SPOILT : SPOILT + 1])
    until(lambda: copies(fs, "/f") == [2] * 3 and is_mended(fs, near))
    cluster.datanodes[1].kill()
    assert (fs.get("/f"), fs.stat("/f").id) == (DATA, before)


def is_mended(fs, datanode):
    try:
        return byte_at(datanode, place_of(fs, datanode, "/f", SPOILT)[0]) == DATA[SPOILT]
    except ValueError:  # The bad copy has been dropped, and the new one is not there yet.
        return False


def test_with_one_copy_a_flipped_bit_is_an_error_and_the_other_pages_stay(reach):
    cluster, fs = reach(replication=1)
    fs.put("/f", DATA)
    position = place_of(fs, cluster.datanodes[0], "/f", SPOILT)[0]
    flip(cluster.datanodes[0], position)
    for read in ways_to_read(fs, SPOILT):
        with raises_errno(errno.EIO, "no good copy.*/f"):
            read()
    until(lambda: cluster.status().missing == 1)
    with fs.open("/f") as file:
        assert file.pread(8 * KIB, BLOCK) == DATA[BLOCK : BLOCK + 8 * KIB]
    (problem,) = json.loads(cluster.cli("fsck", "--json").stdout)["problems"]
    assert (problem["path"], problem["state"]) == ("/f", "damaged")
    flip(cluster.datanodes[0], position)  # The fault was a passing one.
    assert fs.get("/f") == DATA


def test_a_damaged_last_copy_is_remembered_and_a_drain_keeps_it(make_cluster):
    cluster = make_cluster(1, "4Mi", block_size="64Ki", replication=1)
    fs, (leaving,) = cluster.connect(), cluster.datanodes
    fs.put("/f", DATA)
    position = place_of(fs, leaving, "/f", SPOILT)[0]
    flip(leaving, position)
    with raises_errno(errno.EIO):
        fs.get("/f")
    until(lambda: cluster.status().missing == 1)
    cluster.namenode.restart()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | cluster.environment | {"PATH": path}
    command = ["sh", "-ec", examples("failures.md", "sh")[0]]
    shown = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (shown.returncode, "/f: damaged" in shown.stdout) == (1, True)
    cluster.add_datanode()
    drain = cluster.cli("drain", "--timeout", 1, leaving.id)
    assert (drain.returncode, "crail fsck" in drain.stderr) == (1, True)
    flip(leaving, position)
    until(lambda: leaving.status.state == "drained")
    cluster.namenode.restart()
    assert (fs.get("/f"), cluster.status().missing) == (DATA, 0)


def test_a_flipped_stamp_costs_no_byte_and_is_put_right(reach):
    cluster, fs = reach(replication=1)
    fs.put("/f", DATA)
    near, position = cluster.datanodes[0], place_of(fs, cluster.datanodes[0], "/f", SPOILT)[1]
    right = byte_at(near, position)
    flip(near, position)
    assert ways_to_read(fs, SPOILT)[0]() == (SPOILT, DATA[SPOILT : SPOILT + 1])
    until(lambda: byte_at(near, position) == right)


def test_a_late_reader_never_takes_the_next_owners_pages(reach):
    _, fs = reach(replication=1)
    fs.put("/f", noise(4 * MIB, 1))
    with fs.open("/f") as late:
        fs.remove("/f")
        fs.put("/g", noise(8 * MIB, 2))
        for size, offset in (1, 5), (4 * KIB, 8 * KIB), (BLOCK, 0):
            with raises_errno(errno.ESTALE):
                late.pread(size, offset)


def test_a_block_that_is_garbled_on_its_way_is_sent_again(make_cluster):
    cluster = make_cluster(1, "4Mi", each={"advertise": "127.0.0.2"})
    address = cluster.datanodes[0].address
    with Proxy(address, ("127.0.0.2", address.port)) as proxy:
        fs, proxy.blocks_to_garble = cluster.connect(transport="tcp"), 1
        fs.put("/f", DATA)
        assert (proxy.blocks_to_garble, fs.get("/f")) == (0, DATA)


def test_the_scrub_repairs_what_nobody_reads(make_cluster):
    cluster = make_cluster(2, "4Mi", block_size="64Ki", scrub_time=1)
    fs, near = cluster.connect(), cluster.datanodes[0]
    fs.put_many({"/e": DATA, "/f": DATA, "/g": DATA})
    flip(near, place_of(fs, near, "/f", SPOILT)[0])
    until(lambda: is_mended(fs, near))
    assert fs.counters()["shm"] == 2 * 3 * len(DATA), "the test itself read a block"
    cluster.datanodes[1].kill()
    assert fs.get("/f") == DATA


def test_a_copy_is_dropped_only_once_the_one_that_stays_is_found_good(make_cluster):
    cluster = make_cluster(2, "4Mi", block_size="64Ki")
    fs, (staying, leaving) = cluster.connect(), cluster.datanodes
    fs.put("/f", DATA)
    flip(staying, place_of(fs, staying, "/f", SPOILT)[0])
    assert cluster.cli("drain", leaving.id).returncode == 0
    leaving.kill()
    assert fs.get("/f") == DATA

"""An open file keeps its version. tests/unit/store/test_model.py has the random histories."""

import errno
import os
import signal
import subprocess
import sys

import pytest

from crail.client.internal import Reader, hold_version, revise, session_of
from crail.endpoints.blocking import run
from crail.wire.records import Condition
from tests.cluster import is_stopped
from tests.process.namenodes import ReplicatedCluster
from tests.waiting import until

BLOCK = 64 << 10


def read(fs, version):
    """It asks the NameNode for every block, as a reader of a long file would."""
    version._cache = [], {}
    return Reader(session_of(fs), version).read()


def patch(fs, path, offset, data):
    with fs.open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def lose_in_every_way(fs, other):
    """Returns held versions with their bytes, none of which has a name any more."""
    held = {}
    for path in "/replaced", "/removed", "/moved-over", "/tree/a/b", "/patched", "/cut", "/expired":
        fs.put(path, data := os.urandom(5 * BLOCK))
        held[hold_version(fs, path)] = data
    other.put("/replaced", b"new")
    other.remove("/removed")
    other.rename("/replaced", "/moved-over")
    other.remove("/tree", recursive=True)
    for block in 1, 3, 1:
        patch(other, "/patched", block * BLOCK + 5, os.urandom(9))
    with other.open("/cut", "r+b") as file:
        file.truncate(2 * BLOCK + 1)
    other.remove("/cut")
    other.configure("/expired", ttl=0.01)
    until(lambda: not other.exists("/expired"))
    return held


def test_versions_outlast_their_names_a_restart_and_a_drain(make_cluster):
    cluster = make_cluster(2, capacity="4Mi", block_size="64Ki", replication=1)
    fs, other = cluster.connect(), cluster.connect()
    held = lose_in_every_way(fs, other)
    assert all(read(fs, version) == data for version, data in held.items())

    fs.put("/late", data := os.urandom(BLOCK))
    held[hold_version(fs, "/late")] = data
    cluster.namenode.restart()
    other.remove("/late")
    assert cluster.cli("drain", cluster.datanodes[0].id).returncode == 0
    until(lambda: cluster.datanodes[0].status.state == "drained")
    cluster.datanodes[0].kill()
    assert all(read(fs, version) == data for version, data in held.items())

    for version in held:
        version.release()
    # Nearly all the room is needed, and the writer waits for the releases to arrive.
    other.put("/large", bytes(56 * BLOCK))
    assert cluster.used() == (56 + 5) * BLOCK


def test_an_edit_reads_its_version_after_the_file_has_gone(calm_cluster, home):
    with calm_cluster.connect() as fs:
        fs.put(path := f"{home}/f", data := os.urandom(3 * BLOCK))
        version = hold_version(fs, path)
        fs.rename(path, path := f"{home}/g")
        first, second = (revise(fs, path, version) for _ in range(2))
        unchanged = Condition(replaces=version.id)
        run(first.write(0, memoryview(b"first")))
        run(first.commit(path, unchanged))
        assert fs.get(path) == b"first" + data[5:]
        fs.remove(path)
        version._cache = [], {}
        run(second.read_into(0, memoryview(seen := bytearray(len(data)))))
        assert seen == data
        with pytest.raises(OSError, match="has been removed") as refused:
            run(second.commit(path, unchanged))
        assert refused.value.errno == errno.ESTALE


def test_many_holds_write_nothing_to_the_journal_and_outlast_a_failover():
    with ReplicatedCluster(1, block_size="64Ki") as cluster:
        cluster.wait_for_roles(a="leader", b="standby")
        fs, other = cluster.connect(), cluster.connect()
        held = lose_in_every_way(fs, other)
        fs.put("/many/f", data := os.urandom(BLOCK))
        before = journal_of(cluster.namenode)
        many = [hold_version(fs, "/many/f") for _ in range(2500)]
        assert journal_of(cluster.namenode) == before
        del many[:-1]
        held[many.pop()] = data

        cluster.namenode.kill()
        other.remove("/many", recursive=True)
        other.put("/closed", bytes(BLOCK))
        hold_version(fs, "/closed")
        used = cluster.used()
        other.remove("/closed")
        assert all(read(fs, version) == data for version, data in held.items())
        until(lambda: cluster.used() < used)
        held.clear()
        other.remove("/patched")
        until(lambda: cluster.used() == 0)


def journal_of(namenode):
    return [path.read_bytes() for path in sorted(namenode.directory.glob("journal-*"))]


_HOLDER = """
import crail, sys
from crail.client.internal import Reader, hold_version, session_of
fs = crail.connect(*sys.argv[1:])
version = hold_version(fs, "/f")
print(flush=True)
for line in sys.stdin:
    print(len(Reader(session_of(fs), version).read()), flush=True)
"""


def test_a_paused_holder_keeps_its_version_through_a_restart_and_a_dead_one_does_not(make_cluster):
    cluster = make_cluster(1, capacity="1Mi", block_size="64Ki", lease_time=1)
    fs = cluster.connect()
    fs.put("/f", bytes(10 * BLOCK))
    command = [sys.executable, "-c", _HOLDER, cluster.url, cluster.token]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        try:
            holder.stdout.readline()
            holder.send_signal(signal.SIGSTOP)
            until(lambda: is_stopped(holder.pid))
            cluster.namenode.restart()
            fs.remove("/f")
            cluster.wait_until_live()
            assert cluster.used() == 10 * BLOCK
            holder.send_signal(signal.SIGCONT)
            os.write(holder.stdin.fileno(), b"\n")
            assert int(holder.stdout.readline()) == 10 * BLOCK
        finally:
            holder.kill()
    # Whether or not it had reported by its death, it gives way.
    until(lambda: has_room(fs))


def has_room(fs):
    try:
        return fs.put("/g", bytes(10 * BLOCK))
    except OSError as error:
        if "still open" not in str(error):
            raise

"""Acknowledged is kept, and takes effect once."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from crail.datanode.arena import _read_header
from tests.cluster import Member
from tests.data import KIB, MIB, noise, raises_errno
from tests.faults.proxy import Proxy
from tests.waiting import until


@pytest.mark.parametrize("sync", ["interval", "always"])
def test_kill_9_of_every_server_loses_nothing(make_cluster, sync):
    cluster = make_cluster(2, sync=sync)
    fs = cluster.connect()
    files = {"/small": b"x", "/d/large": noise(5 * MIB + 1), "/d/empty": b""}
    fs.put_many(files | {"/gone": noise(MIB)})
    fs.remove("/gone")
    fs.mkdir("/policy", replication=2)
    stats, before = fs.stat_many(files), cluster.status()
    servers = [cluster.namenode, *cluster.datanodes]
    for server in servers:
        server.kill()
    for server in reversed(servers):
        server.start(wait=False)
    assert fs.get_many(files) == list(files.values())
    assert fs.stat_many(files) == stats
    cluster.wait_until_live()
    assert cluster.status() == before
    assert fs.put("/policy/f", noise(MIB)) > max(stat.id for stat in stats)
    assert fs.stat("/policy/f").replication == 2


def test_a_writer_rides_through_restarts_and_follows_the_namenode(make_cluster):
    cluster = make_cluster(1)
    with Proxy(cluster.namenode.address) as service:
        fs = cluster.connect(url=service.address.url, transport="tcp")
        with fs.open("/f", "wb") as file:
            file.write(noise(3 * MIB, 1))
            cluster.namenode.kill()
            cluster.namenode.address = "127.0.0.1:0"
            service.target = cluster.namenode.start().address
            cluster.datanodes[0].kill()
            cluster.datanodes[0].address = "127.0.0.1:0"
            cluster.datanodes[0].start(wait=False)
            file.write(noise(3 * MIB, 2))
        assert fs.get("/f") == noise(3 * MIB, 1) + noise(3 * MIB, 2)


def test_a_call_whose_reply_is_lost_takes_effect_once(make_cluster):
    def append():
        with fs.open("/log", "ab") as log:
            log.write(b"line\n")

    cluster = make_cluster(1)
    with Proxy(cluster.namenode.address) as proxy, ThreadPoolExecutor(1) as pool:
        fs = cluster.connect(url=proxy.address.url, timeout=120)
        for change in [
            append,
            lambda: fs.put("/once", noise(MIB), replaces=0),
            lambda: fs.rename("/once", "/moved"),
            lambda: fs.remove("/moved"),
        ]:
            proxy.replies_to_lose = 2
            change()
            assert proxy.replies_to_lose == 0
        proxy.replies_to_lose, proxy.closed_off = 1, True
        appending = pool.submit(append)
        until(lambda: proxy.replies_to_lose == 0)
        cluster.namenode.restart()
        proxy.closed_off = False
        appending.result()
        assert (fs.listdir("/"), fs.get("/log"), cluster.used()) == (["log"], b"line\n" * 2, 0)


def test_pipelined_calls_ride_through_lost_replies(make_cluster):
    cluster = make_cluster(0)
    with Proxy(cluster.namenode.address) as proxy:
        fs = cluster.connect(url=proxy.address.url)
        fs.put_many({f"/{size}": bytes(size) for size in range(7)})
        sizes = [number % 7 for number in range(5000)]
        for lost in 1, 3:
            proxy.replies_to_lose = lost
            assert [stat.size for stat in fs.stat_many(f"/{size}" for size in sizes)] == sizes


def test_a_request_that_arrives_after_its_repeat_changes_nothing(make_cluster):
    cluster = make_cluster(0)
    with Proxy(cluster.namenode.address) as proxy:
        fs = cluster.connect(url=proxy.address.url, timeout=8)
        proxy.hold()
        fs.put("/f", b"first")
        fs.put("/f", b"second")
        proxy.release()
        until(lambda: len(proxy._pairs) == 1)
        assert fs.get("/f") == b"second"


def test_a_stopped_namenode_is_a_time_out_and_costs_writers_no_lease(make_cluster):
    cluster = make_cluster(1, lease_time=2)
    with cluster.connect().open("/f", "wb") as file:
        file.write(noise(2 * MIB))
        hasty = cluster.connect(timeout=2.5)
        cluster.namenode.pause()
        with pytest.raises(TimeoutError, match=r"no answer for 2\.5 s.*/g"):
            hasty.get("/g")
        cluster.namenode.resume()
    assert hasty.get("/f") == noise(2 * MIB)


TICKING = """
import crail, signal, sys
fs = crail.connect(timeout=1)
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
print(flush=True), input()
fs.stat("/")
"""


def test_signals_do_not_put_a_time_out_off(make_cluster):
    cluster = make_cluster(0)
    command, environment = [sys.executable, "-c", TICKING], os.environ | cluster.environment
    with subprocess.Popen(command, env=environment, stdin=-1, stdout=-1, stderr=-1) as client:
        client.stdout.readline()
        cluster.namenode.pause()
        try:
            assert b"TimeoutError" in client.communicate(b"\n", timeout=60)[1]
        finally:
            client.kill()


def test_shm_rides_through_a_datanodes_restart(make_cluster):
    cluster = make_cluster(1, "256Mi")
    cluster.connect().put("/f", noise(MIB))
    for transport in "shm", "auto":
        fs = cluster.connect(transport=transport, timeout=120)
        cluster.datanodes[0].kill()
        cluster.datanodes[0].start(wait=False)
        assert (fs.get("/f"), fs.counters()["shm"]) == (noise(MIB), MIB)


def test_the_journal_is_compacted(make_cluster):
    cluster = make_cluster(0)
    fs, directory = cluster.connect(), cluster.namenode.directory
    for turn in range(20):
        fs.put_many({f"/{n}": noise(16 * KIB, turn) for n in range(200)})
    until(lambda: not (directory / "journal-00000001").exists())
    cluster.namenode.restart()
    assert fs.get_many([f"/{n}" for n in range(200)]) == [noise(16 * KIB, 19)] * 200


def test_a_damaged_journal_refuses_to_start_and_the_remedy_works(make_cluster):
    cluster = make_cluster(0)
    fs = cluster.connect()
    for name in "before", "damaged", "after":
        fs.put(f"/{name}", name.upper().encode())
    cluster.namenode.kill()
    journal = cluster.namenode.directory / "journal-00000001"
    journal.write_bytes(journal.read_bytes().replace(b"DAMAGED", b"DAMAGES"))
    with pytest.raises(OSError, match=r"damaged at byte (\d+).*cut the file to \1 bytes") as caught:
        cluster.namenode.start()
    with journal.open("r+b") as file:
        file.truncate(int(str(caught.value).split("cut the file to ")[1].split()[0]))
    cluster.namenode.start()
    assert fs.listdir("/") == ["before"]


def test_a_second_server_on_a_directory_is_refused(make_cluster):
    cluster = make_cluster(1)
    with pytest.raises(OSError, match="another server is using this directory"):
        cluster.add_datanode(dir=cluster.datanodes[0].directory)
    with pytest.raises(OSError, match="another server is using this directory"):
        Member(cluster, "namenode", "twin", {"dir": cluster.namenode.directory}).start()


def test_a_new_cluster_is_told_from_the_old_one(make_cluster):
    cluster = make_cluster(1)
    fs, namenode, (datanode,) = cluster.connect(), cluster.namenode, cluster.datanodes
    fs.put("/f", noise(MIB))
    namenode.options["cluster_id"] = cluster.status().cluster_id
    assert namenode.kill(signal.SIGTERM) == 0
    mislaid = namenode.directory.rename(cluster.directory / "mislaid")
    with pytest.raises(OSError, match="the journal is empty, but should be that of cluster"):
        namenode.start()
    del namenode.options["cluster_id"]
    namenode.start()
    assert namenode.log.read_text().count("a new, empty cluster begins") == 2
    with raises_errno(errno.ESTALE, "the cluster was replaced"):
        fs.get("/f")
    until(lambda: not datanode.running)
    with pytest.raises(OSError, match=r"holds blocks of cluster.*the NameNode's --dir"):
        datanode.start()
    namenode.directory = mislaid
    namenode.restart()
    datanode.start()
    assert cluster.connect().get("/f") == noise(MIB)


def test_a_members_id_belongs_to_its_arena(make_cluster):
    cluster = make_cluster(1)
    fs, (datanode,) = cluster.connect(transport="tcp", timeout=1), cluster.datanodes
    cluster.connect().put("/f", noise(MIB))
    first = datanode.id
    assert datanode.kill(signal.SIGTERM) == 0
    datanode.options["capacity"] = "32Mi"
    with pytest.raises(OSError, match="was made with --capacity 67108864"):
        datanode.start()
    shutil.rmtree(datanode.directory)
    assert datanode.start().id != first
    with pytest.raises(TimeoutError, match=f"now has the address of {first}"):
        fs.get("/f")


def test_after_a_reboot_every_block_is_checked(make_cluster):
    cluster = make_cluster(1, sync="interval")
    fs, (datanode,) = cluster.connect(), cluster.datanodes
    files = {f"/{n}": noise(20 * KIB, n) for n in range(100)}
    fs.put_many(files)
    late, unpublished = fs.open("/77"), fs.open("/unpublished", "wb")
    unpublished.write(bytearray(MIB))
    datanode.kill()
    arena = datanode.directory / "arena"
    with arena.open("r+b") as file:
        header = _read_header(arena, file.fileno(), 64 * MIB)
        lost = file.read().index(files["/77"])
        file.seek(lost)
        file.write(bytes(4 * KIB))
        file.seek(0)
        file.write(header._replace(boot="an earlier boot").pack())
    datanode.start()
    until(lambda: "every block has been checked" in datanode.log.read_text())
    assert cluster.status().missing == 1
    with raises_errno(errno.EIO, "no good copy"):
        late.pread(10, 0)
    with raises_errno(errno.ESTALE, "rebooted"):
        unpublished.close()
    del files["/77"]
    assert fs.get_many(files) == list(files.values())

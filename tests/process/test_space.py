"""Full is an error, and small is cheap."""

import errno
import os
import subprocess

import pytest

from tests.data import KIB, MIB, noise, raises_errno
from tests.lab.rigs import unavailable
from tests.waiting import until


def fill(fs, size, prefix="/f"):
    for count in range(100_000):
        try:
            fs.put(f"{prefix}/{count}", noise(size, count % 3))
        except OSError as error:
            return count, error
    raise AssertionError("it never filled up")


@pytest.fixture
def small_disk(tmp_path):
    if os.geteuid():
        pytest.skip("mounting a small file system takes root")
    mount = ["mount", "-t", "tmpfs", "-o", "size=6m", "small", tmp_path]
    if subprocess.run(mount).returncode:
        unavailable("this test mounts a small tmpfs, which takes CAP_SYS_ADMIN")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_every_byte_is_usable_and_freed_space_is_usable_at_once(make_cluster):
    fs = make_cluster(2, "4Mi", replication=1).connect()
    for turn in range(10):
        with fs.open("/whole", "wb") as file:
            for _ in range(8):
                file.write(noise(MIB, turn))
        with raises_errno(errno.ENOSPC, "the store is full.*/more"):
            fs.put("/more", noise(20 * KIB))
        assert fs.get("/whole") == noise(MIB, turn) * 8
        fs.remove("/whole")


def test_a_write_that_does_not_fit_gives_its_space_back(make_cluster):
    cluster = make_cluster(1, "4Mi")
    file = cluster.connect().open("/f", "wb")
    with raises_errno(errno.ENOSPC):
        file.write(noise(5 * MIB))
    with raises_errno(errno.EIO, "nothing was published"):
        file.close()
    assert (cluster.used(), cluster.status().files) == (0, 0)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_scattered_free_pages_hold_a_large_file(make_cluster, transport):
    fs = make_cluster(1, "4Mi").connect(transport=transport)
    count, _ = fill(fs, 20 * KIB)
    assert count == 4 * MIB // (20 * KIB)
    for number in range(0, count, 2):
        fs.remove(f"/f/{number}")
    data = noise(2 * MIB - 50 * KIB)
    fs.put("/large", data)
    with fs.open("/large") as file:
        assert file.pread(100_000, 30_001) == data[30_001:130_001]
        assert file.read() == data
    assert all(fs.get(f"/f/{n}") == noise(20 * KIB, n % 3) for n in range(1, count, 2))


def test_allocation_spills_to_the_next_tier_and_never_down(make_cluster):
    cluster = make_cluster(1, "2Mi", replication=1)
    cluster.add_datanode(tier=1, capacity="4Mi")
    fs = cluster.connect(location="host1")
    fs.put("/cold", noise(MIB), tier=1)
    fs.put("/spilt", noise(4 * MIB))
    assert [b.locations for b in fs.locations("/spilt")] == [["host0"]] * 2 + [["host1"]] * 2
    fs.remove("/spilt")
    with raises_errno(errno.ENOSPC, "tier 1"):
        fs.put("/colder", noise(4 * MIB), tier=1)


def test_small_values_take_no_block_until_their_budget_is_spent(make_cluster):
    cluster = make_cluster(1, memory="256Ki")
    fs = cluster.connect()
    fs.put_many({f"/small/{n}": noise(16 * KIB, n) for n in range(4)})
    assert cluster.used() == 0
    fs.put_many({"/a": noise(1), "/b": noise(4097), "/c": b""})
    assert cluster.used() == 12 * KIB
    assert fs.get_many(["/a", "/b", "/c"]) == [noise(1), noise(4097), b""]

    count, error = fill(fs, 0)
    assert (error.errno, "--memory" in error.strerror, count > 100) == (errno.ENOSPC, True, True)
    fs.remove("/f", recursive=True)
    fs.put("/again", b"x")


def test_a_full_journal_disk_refuses_writes_and_removal_mends_it(make_cluster, small_disk):
    cluster = make_cluster(0, dir=small_disk)
    fs = cluster.connect()
    for _ in range(1500):
        fs.put("/rewritten", noise(16 * KIB))
    count, error = fill(fs, 16 * KIB)
    assert (error.errno, "journal" in error.strerror, count > 50) == (errno.ENOSPC, True, True)
    cluster.namenode.restart()
    assert len(fs.listdir("/f")) == count
    for number in range(count):
        fs.remove(f"/f/{number}")
    assert fill(fs, 16 * KIB)[0] > count * 0.8


def test_an_arena_that_does_not_fit_is_refused_at_start(make_cluster, small_disk):
    cluster = make_cluster(0)
    with pytest.raises(OSError, match=r"cannot make an arena of 64.1Mi.*lower --capacity"):
        cluster.add_datanode(dir=small_disk)
    assert list(small_disk.iterdir()) == []


def test_a_datanode_touches_its_pages_at_start(make_cluster):
    datanode = make_cluster(1, "64Mi").datanodes[0]
    with open(f"/proc/{datanode.pid}/status") as status:
        shared = next(line for line in status if line.startswith("RssShmem"))
    assert int(shared.split()[1]) >= 64 * KIB


def test_a_huge_directory_gives_all_its_space_back(make_cluster):
    cluster = make_cluster(1, memory="8Mi")
    fs = cluster.connect()
    fs.put_many({f"/d/{n % 7}/{n}": b"" for n in range(8000)} | {"/d/z": noise(MIB)})
    fs.remove("/d", recursive=True)
    assert fs.listdir("/") == []
    until(lambda: (cluster.used(), cluster.status().files) == (0, 0))

"""A killed daemon, a full store, a failover and a server that hangs."""

import contextlib
import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.mount.mounts import Mounted, fails_with
from tests.process.namenodes import ReplicatedCluster
from tests.waiting import until

OLD, NEW = os.urandom(3 << 20), os.urandom(6 << 20)


def test_after_a_kill_every_file_is_as_of_its_last_close_or_fsync(store, place):
    _, _, fs, top = place
    fs.put_many({f"{top}/{name}": OLD for name in ("replaced", "edited", "appended")})
    with Mounted(store, "--path", top) as mount:
        (mount / "closed").write_bytes(OLD)
        opened = {
            "replaced": os.O_TRUNC,
            "edited": 0,
            "appended": os.O_APPEND,
            "synced": os.O_CREAT,
            "new": os.O_CREAT | os.O_EXCL,
        }
        files = {name: os.open(mount / name, os.O_RDWR | flags) for name, flags in opened.items()}
        os.write(files["synced"], OLD)
        os.fsync(files["synced"])
        for file in files.values():
            os.write(file, NEW)
        mount.kill()
        for file in files.values():
            with fails_with(errno.ENOTCONN):
                os.close(file)
        # The same command clears the dead mount away.
        with Mounted(store, "--path", top, path=mount.path):
            found = {path.name: path.read_bytes() == OLD for path in mount.path.iterdir()}
    assert found == dict.fromkeys(["appended", "closed", "edited", "replaced", "synced"], True)


def test_a_full_store_is_enospc_and_loses_nothing_that_was_closed(make_cluster):
    cluster = make_cluster(1, capacity="4Mi")
    with Mounted(cluster) as mount:
        (mount / "f").write_bytes(OLD)
        file = os.open(mount / "f", os.O_WRONLY | os.O_TRUNC)
        with fails_with(errno.ENOSPC):
            os.write(file, NEW)
            os.write(file, NEW)
        with fails_with(errno.ENOSPC):
            os.close(file)
        file = os.open(mount / "g", os.O_WRONLY | os.O_CREAT)
        assert os.write(file, bytes(1_500_000)) == 1_500_000
        with fails_with(errno.ENOSPC):
            os.close(file)
        assert (os.listdir(mount.path), (mount / "f").read_bytes()) == (["f"], OLD)
        (mount / "f").unlink()
        (mount / "g").write_bytes(OLD)
        assert cluster.connect().get("/g") == OLD
        assert "DataNode" in mount.log.read_text()


def test_a_failover_is_a_pause():
    with ReplicatedCluster(1) as cluster, Mounted(cluster) as mount:
        cluster.wait_for_roles(a="leader", b="standby")
        (mount / "removed").write_bytes(OLD)
        with open(mount / "removed", "rb") as reader, open(mount / "f", "wb") as writer:
            os.unlink(mount / "removed")
            writer.write(NEW)
            cluster.namenodes[0].kill()
            (mount / "d").mkdir()
            writer.write(NEW)
            os.posix_fadvise(reader.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            assert reader.read() == OLD
        fs = cluster.connect()
        assert (fs.listdir("/"), fs.get("/f")) == (["d", "f"], NEW * 2)


def test_calls_that_wait_for_a_server_hold_up_no_others(make_cluster):
    cluster = make_cluster(1)
    fs, (datanode,) = cluster.connect(), cluster.datanodes
    fs.put("/slow/f", OLD)
    with Mounted(cluster, environment={"CRAIL_TRANSPORT": "tcp"}) as mount:
        with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
            datanode.pause()
            stack.callback(datanode.resume)
            read = pool.submit((mount / "slow/f").read_bytes)
            written = pool.submit((mount / "slow/g").write_bytes, OLD)
            until(lambda: len(os.listdir(mount / "slow")) == 2)
            (mount / "quick").mkdir()
            (mount / "quick/f").write_bytes(b"small")
            os.rename(mount / "quick", mount / "moved")
            assert (fs.get("/moved/f"), read.done(), written.done()) == (b"small", False, False)
        assert (read.result(), written.result(), fs.get("/slow/g")) == (OLD, len(OLD), OLD)


@pytest.mark.parametrize("part", [1 << 20, 16 << 20])
def test_blocks_that_are_stuck_behind_a_write_hold_up_no_other_calls(make_cluster, part):
    cluster, content = make_cluster(1), os.urandom(16 << 20)
    fs, (datanode,) = cluster.connect(), cluster.datanodes

    def write(path):
        with open(path, "wb", buffering=0) as file:
            for start in range(0, len(content), part):
                file.write(content[start : start + part])

    with Mounted(cluster) as mount:
        with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
            datanode.pause()
            stack.callback(datanode.resume)
            written = pool.submit(write, mount / "large")
            until(cluster.used)
            (mount / "small").write_bytes(b"small")
            assert (fs.get("/small"), written.done()) == (b"small", False)
            assert (mount / "large").stat().st_size < len(content)
        written.result()
        assert fs.get("/large") == content


def test_a_call_gives_up_after_the_timeout_and_the_mount_goes_on(make_cluster):
    cluster = make_cluster(0)
    with Mounted(cluster, timeout=1) as mount:
        cluster.namenode.kill()
        with fails_with(errno.ETIMEDOUT):
            (mount / "d").mkdir()
        cluster.namenode.start()
        (mount / "d").mkdir()

"""Directories that a bucket backs, and caches. The bucket here is a local directory."""

import errno
import os

from tests.mount.mounts import Mounted, fails_with

MIB = 1 << 20


def test_a_bucket_that_is_larger_than_the_store_is_read_and_refuses_writes(make_cluster, tmp_path):
    (tmp_path / "large").write_bytes(data := os.urandom(12 * MIB))
    cluster = make_cluster(1, capacity="8Mi", block_size="64Ki")
    cluster.add_backing("/b", tmp_path.as_uri())
    with Mounted(cluster) as mount:
        assert os.listdir(mount / "b") == ["large"]
        assert (mount / "b/large").read_bytes() == data
        for name in "large", "new":
            with fails_with(errno.EROFS):
                os.open(mount / "b" / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        assert not os.access(mount / "b", os.W_OK)
        (mount / "beside").write_bytes(b"x")


def test_an_open_file_of_a_cache_outlasts_the_eviction_of_others(make_cluster):
    cluster, data = make_cluster(1, capacity="8Mi"), os.urandom(MIB)
    cluster.connect().mkdir("/cache", evictable=True)
    with Mounted(cluster, "--path=/cache") as mount:
        (mount / "first").write_bytes(data)
        with open(mount / "first", "rb") as first:
            for number in range(20):
                (mount / str(number)).write_bytes(data)
            os.posix_fadvise(first.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            assert first.read() == data
        assert "0" not in os.listdir(mount.path)
        assert (mount / "19").read_bytes() == data


def test_a_file_of_a_cache_is_not_evicted_between_fsync_and_the_next_write(make_cluster):
    cluster, data = make_cluster(1, capacity="8Mi", memory="1Mi"), os.urandom(MIB)
    (fs := cluster.connect()).mkdir("/cache", evictable=True)
    with Mounted(cluster, "--path=/cache") as mount:
        with open(mount / "log", "ab", buffering=0) as log:
            log.write(data)
            os.fsync(log.fileno())
            for number in range(20):
                (mount / str(number)).write_bytes(data)
            log.write(b"more")
        assert (mount / "log").read_bytes() == data + b"more"

        # A small one may go, and then must not begin again from its end.
        small = os.open(mount / "small", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.write(small, b"start")
        os.fsync(small)
        fs.put_many({f"/cache/value {number}": bytes(16_000) for number in range(40)})
        with fails_with(errno.ESTALE), open(small, "ab") as file:
            file.write(b"end")
        assert not fs.exists("/cache/small")


def test_changes_go_back_to_a_bucket(make_cluster, tmp_path):
    data = os.urandom(300_000)
    for name in "edited", "appended", "old":
        (tmp_path / name).write_bytes(data)
    cluster = make_cluster(1, block_size="64Ki")
    cluster.add_backing("/b", tmp_path.as_uri(), write_back=True)
    with Mounted(cluster, "--path=/b") as mount:
        for name, mode in ("edited", "r+b"), ("appended", "ab"), ("new", "xb"):
            with open(mount / name, mode) as file:
                file.write(b"mine")
        os.rename(mount / "old", mount / "moved")
    cluster.connect().persist("/b")
    found = {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    changed = {"edited": b"mine" + data[4:], "appended": data + b"mine"}
    assert found == changed | {"new": b"mine", "moved": data}

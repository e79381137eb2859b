"""The daemon's memory does not grow with a file, the open files or a directory."""

import os
import resource

import pytest

from crail.mount.nodes import MOST_FILES
from crail.wire.limits import SMALL_VALUE
from tests.cluster import Cluster
from tests.mount.mounts import Mounted

MIB = 1 << 20
BOUND = 256 * MIB


@pytest.fixture(scope="module")
def cluster():
    with Cluster(1, capacity="512Mi") as cluster:
        yield cluster


def test_a_file_of_10_gib_is_written_in_bounded_memory(cluster):
    """Most of it is holes, for the sake of the machine. What is written is more than the bound."""
    chunk, offsets = os.urandom(MIB), [*range(150), *range(10239, 150, -70)]
    with Mounted(cluster) as mount:
        with open(mount / "f", "wb") as file:
            for offset in offsets:
                os.pwrite(file.fileno(), chunk, offset * MIB)
        assert mount.peak_memory() < BOUND
    with cluster.connect() as fs, fs.open("/f") as reader:
        assert reader.size == 10 << 30
        assert all(reader.pread(MIB, offset * MIB) == chunk for offset in offsets)
        fs.remove("/f")


def test_10000_open_files_are_changed_in_bounded_memory(cluster):
    """The worst case: each is a small value, which comes whole with `open`, and is appended to."""
    limits, data = resource.getrlimit(resource.RLIMIT_NOFILE), os.urandom(40_000)
    resource.setrlimit(resource.RLIMIT_NOFILE, [max(limit, 11_000) for limit in limits])
    with Mounted(cluster) as mount, cluster.connect() as fs:
        fs.put_many({f"/{n}": data[n:][:SMALL_VALUE] for n in range(10_000)})
        files = [os.open(mount / f"{n}", os.O_RDWR | os.O_APPEND) for n in range(10_000)]
        fs.remove("/100")
        for number, file in enumerate(files):
            os.write(file, data[number:][SMALL_VALUE:20_000])
        (mount / "large").write_bytes(bytes(64 * MIB))
        peak = mount.peak_memory()
        assert os.pread(files[100], 30_000, 0) == data[100:][:20_000]
        for file in files[:100]:
            os.close(file)
        assert fs.get_many(f"/{n}" for n in range(100)) == [data[n:][:20_000] for n in range(100)]
        # Closing the rest one by one would only take time.
        mount.kill()
        for file in files[100:]:
            with pytest.raises(OSError, match="not connected"):
                os.close(file)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert peak < BOUND


def test_files_that_the_mount_has_forgotten_are_found_again(cluster):
    names = [str(number) for number in range(MOST_FILES + 1000)]
    cluster.connect().put_many({f"/many/{name}": name.encode() for name in names})
    with Mounted(cluster, "--path=/many") as mount, os.scandir(mount.path) as entries:
        assert all(entry.stat().st_size == len(entry.name) for entry in entries)
        assert [(mount / name).read_text() for name in names[:20]] == names[:20]
        assert mount.peak_memory() < BOUND

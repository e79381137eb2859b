"""A journal that is restored or cut forgets what it granted, and no earlier writer may profit."""

import errno
import shutil

import pytest

from tests.data import MIB, noise, raises_errno


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_writer_from_before_a_restore_touches_no_page(make_cluster, tmp_path, transport):
    cluster = make_cluster(1, "64Mi")
    old, namenode = cluster.connect(transport=transport), cluster.namenode
    stream = old.open("/stream", "wb")
    stream.write(bytearray(MIB))
    shutil.copytree(namenode.directory, tmp_path / "backup")
    for _ in range(19):  # By the end it holds spare blocks, which it fills without asking again.
        stream.write(bytearray(MIB))
    namenode.kill()
    shutil.rmtree(namenode.directory)
    shutil.copytree(tmp_path / "backup", namenode.directory)
    namenode.start()
    new = cluster.connect(transport=transport)
    new.put("/new", data := noise(40 * MIB))
    old.put("/progress", bytes(100_000))  # This gives it a fresh connection under the same lease.
    for _ in range(8):
        stream.write(bytearray(MIB))
    with raises_errno(errno.ESTALE, "nothing was published"):
        stream.close()
    assert new.get_many(["/new", "/stream"]) == [data, None]

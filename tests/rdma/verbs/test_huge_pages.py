"""An arena on hugetlbfs, by every transport. Only the guest's kernel is ours to configure."""

import subprocess
from pathlib import Path

import pytest

from tests.data import MIB, noise
from tests.rdma.rig import IN_GUEST
from tests.waiting import until


@pytest.mark.skipif(not IN_GUEST, reason="it rearranges the machine: guest only")
def test_an_arena_on_huge_pages(cluster, tmp_path):
    Path("/proc/sys/vm/nr_hugepages").write_text("12")
    subprocess.run(["mount", "-t", "hugetlbfs", "none", tmp_path], check=True)
    datanode = cluster.add_datanode(dir=tmp_path / "arena", capacity="16Mi", tier=1)
    clients = {name: cluster.connect(transport=name) for name in ("shm", "tcp", "rdma")}
    files = {f"/{name}": noise(2 * MIB + 5, seed=name) for name in clients}

    def read_all():
        for fs in clients.values():
            assert {path: fs.get(path) for path in files} == files

    for name, fs in clients.items():
        fs.put(f"/{name}", files[f"/{name}"], tier=1)
    assert datanode.status.used > 6 * MIB
    read_all()
    read_all()
    datanode.restart()
    read_all()

    # The other tests expect one DataNode.
    for path in files:
        clients["tcp"].remove(path)
    with cluster.admin() as admin:
        admin.drain(datanode.id)
    until(lambda: datanode.status.state == "drained")
    cluster.datanodes.pop().kill()

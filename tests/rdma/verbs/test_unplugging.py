import subprocess

import pytest

from tests.cluster import Cluster
from tests.rdma.rig import IN_GUEST


@pytest.mark.skipif(not IN_GUEST, reason="it rearranges the machine: guest only")
def test_a_server_that_loses_its_device_ends_and_says_why():
    for command in (
        "ip link add spare0 up type veth peer name spare1",
        "ip link set spare1 up",
        "ip address add 198.51.100.1/24 dev spare0",
        "rdma link add rxe1 type rxe netdev spare0",
    ):
        subprocess.run(command.split(), check=True)
    with Cluster(datanodes=0, rdma="198.51.100.1") as cluster:
        # This returns when the device's last user has let go of it.
        subprocess.run(["rdma", "link", "delete", "rxe1"], check=True, timeout=60)
        assert cluster.namenode.server.process.wait(60) == 1
        last_line = cluster.namenode.log.read_text().splitlines()[-1]
    assert last_line == "Error: the RDMA device rxe1 was removed or reset"

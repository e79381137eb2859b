"""What runs where there is an RDMA device: in the guest, or on a machine with a card."""

import os
import re
import sys
from pathlib import Path

from crail.net.rdma.discovery import Host
from crail.wire.errors import describe
from tests.cluster import Cluster

ADDRESS = os.environ.get("RDMA_TEST_ADDRESS", "")
IN_GUEST = "RDMA_VM_ADDR0" in os.environ
# The guest takes minutes over the longest tests, so there they are cut short unless this is set.
LONG = "RDMA_TEST_LONG" in os.environ or not IN_GUEST


def rdma_cluster(datanodes=1, capacity="128Mi", **options):
    """Its TCP listeners are on loopback."""
    options = {"replication": 1} | options
    return Cluster(datanodes, capacity, each={"rdma": ADDRESS}, rdma=ADDRESS, **options)


def loopback_bytes():
    """All that TCP has carried between this machine's processes, by the kernel's count."""
    return int(re.search(r"\blo:\s*(\d+)", Path("/proc/net/dev").read_text())[1])


if __name__ == "__main__":
    try:
        print(Host().listening_gid("auto").address)
    except OSError as error:
        sys.exit(f"Error: {describe(error)}\nRDMA_TEST_ADDRESS names the address to test on.")

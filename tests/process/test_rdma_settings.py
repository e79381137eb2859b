"""What a DataNode makes of RDMA's settings before it needs a device."""

import errno
import os
from pathlib import Path

import pytest

from crail.datanode.arena import Arena
from crail.datanode.rdma import ArenaServer
from crail.net.rdma.settings import RpcSettings
from tests.data import MIB, raises_errno


def test_affinity_binds_every_thread_that_serves(make_cluster):
    cluster, cpu = make_cluster(0), max(os.sched_getaffinity(0))
    datanode = cluster.add_datanode(environment={"CRAIL_RPC_AFFINITY": str(cpu)})
    cluster.connect().put("/file", bytes(MIB))
    threads = [int(task.name) for task in Path(f"/proc/{datanode.pid}/task").iterdir()]
    assert len(threads) >= 4
    assert [os.sched_getaffinity(thread) for thread in threads] == [{cpu}] * len(threads)


def test_a_bad_setting_is_refused_at_the_start(make_cluster):
    with pytest.raises(ChildProcessError, match="CRAIL_RPC_RECV_QUEUE='0'"):
        make_cluster(0).add_datanode(environment={"CRAIL_RPC_RECV_QUEUE": "0"})


def test_an_arena_on_a_disk_is_refused(tmp_path):
    if not os.major(tmp_path.stat().st_dev):
        pytest.skip("the temporary directory is not on a block device")
    with raises_errno(errno.ENOTSUP, "needs an arena in memory"):
        ArenaServer("127.0.0.1", 0, Arena(tmp_path, MIB), RpcSettings())

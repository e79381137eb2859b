import os

import pytest

from crail.net.rdma.settings import GroupSettings, RpcSettings


def group(**given):
    return GroupSettings.from_environment({f"CRAIL_RDMA_{k}": v for k, v in given.items()})


def rpc(**given):
    return RpcSettings.from_environment({f"CRAIL_RPC_{k}": v for k, v in given.items()})


def test_what_is_given_is_read():
    assert group(MODE="active", MAX_SGE="2", CONNECT_TIMEOUT="0.5", CQ_SIZE=" ") == GroupSettings(
        mode="active", max_sge=2, connect_timeout=0.5
    )
    cpus = os.sched_getaffinity(0)
    assert rpc(AFFINITY=",".join(map(str, cpus)), POLLING="true", MAX_INLINE="0") == RpcSettings(
        affinity=frozenset(cpus), polling=True
    )


def test_a_default_never_clashes_with_what_is_given():
    assert group(MAX_WR="500").cq_size == 500
    assert group(CQ_SIZE="32").max_wr == 32
    assert rpc(CLUSTER_SIZE="1", RECV_QUEUE="1", SEND_QUEUE="1").cluster_size == 1


@pytest.mark.parametrize(
    ("read", "given", "cause"),
    [
        (group, {"MODE": "both"}, "CRAIL_RDMA_MODE='both': write passive or active"),
        (group, {"MAX_WR": "0"}, "CRAIL_RDMA_MAX_WR='0': write a whole number from 1"),
        (group, {"MAX_SGE": "-1"}, "CRAIL_RDMA_MAX_SGE"),
        (group, {"CONNECT_TIMEOUT": "nan"}, "number of seconds"),
        (group, {"CONNECT_TIMEOUT": "0"}, "number of seconds"),
        (group, {"MAX_WR": "9", "CQ_SIZE": "8"}, "CQ_SIZE=8 cannot hold .*MAX_WR=9"),
        (rpc, {"AFFINITY": "0-3"}, "as in 0,2"),
        (rpc, {"AFFINITY": "99999"}, "may not use CPU 99999; choose of"),
        (rpc, {"POLLING": "often"}, "true or false"),
        (rpc, {"MAX_INLINE": "8193"}, "from 0 to 8192"),
        (rpc, {"RECV_QUEUE": "1.5"}, "CRAIL_RPC_RECV_QUEUE"),
        (rpc, {"POLL_SIZE": "33", "CLUSTER_SIZE": "1"}, "POLL_SIZE=33 is more than the 16"),
    ],
)
def test_a_bad_setting_is_named(read, given, cause):
    with pytest.raises(ValueError, match=cause):
        read(**given)

"""Devices from a plugin, through the real kubelet. The lab's kernel has no RDMA behind them."""

import json

import pytest

from crail_operator.manifests.pods import RDMA_PYTHON
from tests.lab.device_plugin import device_plugin, sriov_variables
from tests.lab.objects import VF, datanode, namenode
from tests.waiting import until

FUNCTIONS = ["0000:3b:00.2", "0000:3b:00.3"]

# In place of the server: what it would find, and whether it could lock more than a pod's limit.
REPORT = """
import ctypes, json, os, resource, signal, pyverbs.device
resource.setrlimit(resource.RLIMIT_MEMLOCK, (1 << 16, 1 << 16))
buffer = ctypes.create_string_buffer(32 << 20)
locked = ctypes.CDLL(None).mlock(buffer, ctypes.c_size_t(len(buffer))) == 0
status = open(os.environ["CRAIL_RDMA_NETWORK_STATUS"]).read()
print(json.dumps({"uid": os.getuid(), "locked": locked, "status": status, **os.environ}))
signal.pause()
"""


@pytest.fixture
def plugins(lab, hosts):
    root = lab.lab / hosts[1]
    with (
        device_plugin(root, VF, FUNCTIONS, sriov_variables),
        device_plugin(root, "rdma/shared", [str(number) for number in range(100)]),
    ):
        yield


def test_members_get_different_devices_and_a_third_waits_for_one(kube, plugins):
    answer = '[{"name": "sriov-rdma", "interface": "net1", "ips": ["192.0.2.7"]}]'
    template = {
        "metadata": {"annotations": {"k8s.v1.cni.cncf.io/network-status": answer}},
        "spec": {
            "terminationGracePeriodSeconds": 1,
            "containers": [{"name": "crail", "command": [RDMA_PYTHON, "-c", REPORT]}],
        },
    }
    rdma = {"resourceName": VF, "network": "sriov-rdma"}
    kube.apply(
        namenode(),
        datanode("first", rdma=rdma, podTemplate=template, placement={"priority": 1}),
        datanode("second", rdma=rdma, podTemplate=template, replicas=2),
    )

    def report(name):
        kube.kubectl("wait", "--for=create", "--timeout=90s", f"pod/{name}")
        kube.kubectl(
            "wait", "--for=jsonpath={.status.phase}=Running", "--timeout=90s", f"pod/{name}"
        )
        return json.loads(until(lambda: kube.kubectl("logs", name), what=f"{name} to report"))

    first, second = report("first-datanode-0"), report("second-datanode-0")
    variable = "PCIDEVICE_NVIDIA_COM_RDMA_VF"
    assert sorted([first[variable], second[variable]]) == FUNCTIONS
    assert (first["uid"], first["locked"], first["status"]) == (10001, True, answer)
    kube.await_reason("datanode/second", "Unplaced", f"2 lack {VF}, 1 has 0 of the 1 {VF} needed")

    kube.kubectl("delete", "datanode/first")
    assert report("second-datanode-1")[variable] == first[variable]


def test_a_server_that_cannot_have_rdma_says_why_in_the_condition(kube, plugins, hosts):
    kube.apply(namenode(), datanode(rdma={"resourceName": "rdma/shared", "network": "macvlan"}))
    message = kube.await_reason("datanode/demo", "Failing", "RDMA")
    assert message.startswith("demo-datanode-0: ")
    assert kube.get("pod/demo-datanode-0")["spec"]["nodeName"] == hosts[1]
    assert kube.get("datanode/demo")["status"]["readyReplicas"] == 0

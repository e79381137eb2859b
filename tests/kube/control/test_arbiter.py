"""The Lease as an arbiter, with just the rights that a NameNode's pod has."""

import json
import sys

import pytest

from tests.kube.control.waits import rounds_pass
from tests.lab.kube import POLL, CommandError
from tests.lab.objects import namenode, node
from tests.waiting import until

PROGRAM = """
import sys
from crail.wire.leadership import NameNode, Record
from crail_operator.kube.arbiter import LeaseArbiter

def record(serial):
    return Record("c", serial, 1, "a", ("a",), (NameNode("a", "demo-namenode-1", ""),)).to_json()

first, second = LeaseArbiter(sys.argv[1]), LeaseArbiter(sys.argv[1])
text, version = first.read()
assert (text, version) == second.read() and text is None
later = first.swap(version, record(1))
assert second.swap(version, record(2)) is None
assert second.swap("", record(2)) is None
assert second.read() == (record(1), later)
second.announce("demo-namenode-1")
"""


def test_a_pod_may_swap_its_own_record_and_move_its_own_service(kube, operator, tmp_path):
    kube.apply(node("n0"), namenode(storage={}, replicas=2))
    until(lambda: kube.get("rolebinding/demo-namenode"), what="the rights", interval=POLL)
    config = json.loads(kube.kubectl("config", "view", "--raw", "-o=json"))
    config["users"][0]["user"] = {"token": kube.kubectl("create", "token", "demo-namenode").strip()}
    (tmp_path / "config").write_text(json.dumps(config))
    as_pod = "env", f"KUBECONFIG={tmp_path / 'config'}"
    kube.run(*as_pod, sys.executable, "-c", PROGRAM, f"{kube.namespace}/demo-namenode")
    assert kube.get("lease/demo-namenode")["spec"]["holderIdentity"] == "demo-namenode-1"
    rounds_pass(kube, operator)
    selector = kube.get("service/demo-namenode")["spec"]["selector"]
    assert selector["crail.dev/ordinal"] == "1"

    for other in "lease/other", "service/other", "secret/demo-client", "pod/demo-namenode-0":
        with pytest.raises(CommandError, match="Forbidden"):
            kube.run(*as_pod, "kubectl", "-n", kube.namespace, "get", other)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"replicas": 2}, "an ephemeral NameNode can have no standby"),
        ({"replicas": 0, "storage": {}}, "greater than or equal to 1"),
        ({"replicas": 4, "storage": {}}, "less than or equal to 3"),
    ],
)
def test_replicas_that_cannot_be_are_refused(cluster, spec, cause):
    with pytest.raises(CommandError, match=cause):
        cluster.apply(namenode(**spec), verb=("create", "--dry-run=server"))

"""A cluster of one DataNode, which has nowhere to drain to. The tests follow on from each other."""

import pytest

from crail_operator.api import names
from crail_operator.api.objects import condition, dig
from tests.kube.nodes.cluster import all_ready, homes, on
from tests.lab.kube import POLL
from tests.lab.objects import datanode, namenode
from tests.waiting import until


@pytest.fixture(scope="module")
def kube(cluster, hosts):
    with cluster.temporary_namespace("only-copies") as kube:
        kube.apply(namenode(placement=on(hosts[0])), datanode())
        yield kube


def uid(kube, pod="demo-datanode-0"):
    return dig(kube.get(f"pod/{pod}"), "metadata", "uid")


def columns(kube):
    header, row = (line.split() for line in kube.kubectl("get", "namenode/demo").splitlines())
    return dict(zip(header, row, strict=False))


def test_a_new_operators_change_waits_where_it_would_cost_data(kube, client):
    before = {name: uid(kube, name) for name in ("demo-namenode-0", "demo-datanode-0")}
    for name in before:
        kube.kubectl("annotate", "--overwrite", f"pod/{name}", f"{names.DIGEST}=an-earlier-build")
    # These changes are to no pod. Once their generations are seen, so are the annotations.
    for resource in ("namenode/demo", "datanode/demo"):
        kube.patch(resource, {"spec": {"placement": {"priority": 1}}})
    all_ready(kube)
    assert {name: uid(kube, name) for name in before} == before
    assert list(kube.pods()) == ["demo-datanode-0"]


def test_a_change_moves_the_blocks_through_an_extra_member(kube, client):
    before = uid(kube)
    kube.patch("datanode/demo", {"spec": {"capacity": "48Mi"}})
    all_ready(kube)
    assert list(kube.pods()) == ["demo-datanode-0"]
    assert uid(kube) != before
    assert not kube.events("NoRoom")
    client.verify()
    until(lambda: columns(kube)["FREE"] == "24.8Mi", what="the free space", interval=POLL)
    assert (columns(kube)["USED"], columns(kube)["DEGRADED"]) == ("23.2Mi", "False")
    assert not kube.events("Degraded")


def test_karpenters_taint_moves_the_member_with_its_blocks(kube, client):
    (doomed,) = homes(kube).values()
    kube.kubectl("taint", "node", doomed, "karpenter.sh/disrupted:NoSchedule")
    try:
        until(lambda: kube.items("pods", f"-l={names.EVICTABLE}"), what="its drain", interval=POLL)
        kube.kubectl("delete", "pod/demo-datanode-0")  # As Karpenter's eviction would, by now.
        all_ready(kube, "datanode/demo")
        assert homes(kube).keys() == {"demo-datanode-0"}
        assert doomed not in homes(kube).values()
    finally:
        kube.kubectl("taint", "node", doomed, "karpenter.sh/disrupted-")
    client.verify()


def test_a_deleted_pod_moves_its_only_copies_and_a_loss_is_reported(kube, client):
    kube.apply(datanode("spare"))
    all_ready(kube, "datanode/spare")
    kube.kubectl("delete", "pod/demo-datanode-0")
    assert client.status()["missing"] == 0
    client.verify()

    kube.kubectl("delete", "datanode/demo", "--cascade=foreground")
    kube.kubectl("delete", "pod/spare-datanode-0")
    kube.kubectl("wait", "--for=condition=Degraded", "namenode/demo")
    found, missing = kube.get("namenode/demo"), client.status()["missing"]
    assert found["status"]["missingBlocks"] == missing > 0
    assert f"blocks missing: {missing}" in condition(found, "Degraded")["message"]
    (event,) = kube.items("events", "--field-selector=reason=Degraded").values()
    assert event["type"] == "Warning"

    client.run("fs.remove('/data', recursive=True)")
    kube.kubectl("wait", "--for=condition=Degraded=False", "namenode/demo")
    # The NameNode's pod has been outdated since the first test, and stays though it is now empty.
    all_ready(kube, "namenode/demo")
    assert not [event for event in kube.events("Removed") if "namenode" in event]

"""Accounting and placement, checked against kubectl and the real scheduler."""

import re
import time
from collections import Counter

from crail.wire.quantities import parse_quantity
from crail_operator.api.objects import dig, format_time
from tests.kube.control.waits import crailnode, rounds_pass, scheduled, uids
from tests.lab.objects import (
    VF,
    container,
    datanode,
    namenode,
    node,
    node_status,
    objectserver,
    pod,
)
from tests.waiting import until


def test_used_equals_what_kubectl_describe_reports(kube, operator):
    kube.apply(
        node("n1", {VF: "8", "hugepages-2Mi": "1Gi", "ephemeral-storage": "100G"}, rack="r1"),
        {
            "apiVersion": "node.k8s.io/v1",
            "kind": "RuntimeClass",
            "metadata": {"name": "boxed"},
            "handler": "boxed",
            "overhead": {"podFixed": {"cpu": "250m", "memory": "120Mi"}},
        },
    )
    steps = [
        container("sidecar", {"cpu": "100m", "memory": "1e8"}, restartPolicy="Always"),
        container("migrate", {"cpu": "1.5", "memory": "64M"}),
        container("late-sidecar", {"cpu": "0.05", "memory": "10Mi"}, restartPolicy="Always"),
    ]
    kube.apply(
        pod("odd", "n1", {"cpu": "0.0005", "memory": "2.85Gi", "ephemeral-storage": "1G"}),
        pod("init", "n1", {"cpu": "200m", "memory": "1Gi"}, initContainers=steps),
        pod("boxed", "n1", {"cpu": "1"}, runtimeClassName="boxed"),
        pod("devices", "n1", {VF: "3", "hugepages-2Mi": "128Mi", "memory": "1Ki"}),
        pod("finished", "n1", {"cpu": "1", "memory": "4Gi"}),
        pod("stopping", "n1", {"cpu": "300m", "memory": "300Mi"}),
        namenode(),
    )
    kube.patch("pod/finished", {"status": {"phase": "Succeeded"}}, "--subresource=status")
    kube.kubectl("delete", "pod/stopping", "--wait=false")
    scheduled(kube, 1, "namenode")

    table = kube.kubectl("describe", "node/n1").partition("Allocated resources:")[2]
    rows = re.findall(r"^  (\S+) +(\d\S*) ", table.partition("Events:")[0], re.MULTILINE)
    described = {name: parse_quantity(amount) for name, amount in rows} | {"pods": 6}
    assert described.keys() >= {"cpu", "memory", VF, "hugepages-2Mi", "ephemeral-storage"}
    described = {name: amount for name, amount in described.items() if amount}

    def agrees(status):
        return {name: parse_quantity(n) for name, n in status["used"].items()} == described

    status = crailnode(kube, "n1", agrees)
    assert status["assignments"] == [
        {"slot": 0, "cluster": f"{kube.namespace}/demo", "pod": "demo-namenode-0"}
    ]
    header, row = (line.split() for line in kube.kubectl("get", "crailnodes").splitlines())
    assert header == [
        "NAME",
        "ALIVE",
        "RACK",
        "SLOTS",
        "CPU-FREE",
        "MEMORY-FREE",
        "RDMA-FREE",
        "AGE",
    ]
    assert row[:-1] == ["n1", "true", "r1", "1/16", "4.749", "27.4Gi", "5"]

    # kubectl 1.34 leaves pod-level requests out, so for those the scheduler is the judge.
    kube.apply(pod("whole", "n1", {"cpu": "100m"}, resources={"requests": {"cpu": "2"}}))
    crailnode(kube, "n1", lambda status: status["free"]["cpu"] == "2749m")
    kube.apply(pod("too-large", None, {"cpu": "2750m"}))
    kube.kubectl("wait", "--for=condition=PodScheduled=False", "pod/too-large")
    kube.apply(pod("exact", None, {"cpu": "2749m"}))
    kube.kubectl("wait", "--for=condition=PodScheduled", "pod/exact")


def test_members_spread_over_racks_pack_and_scale(kube, operator):
    kube.apply(*(node(f"a{i}", rack="a") for i in range(3)), node("b0", rack="b"))
    crailnode(kube, "b0")
    kube.kubectl(
        "label", "namespace", kube.namespace, "pod-security.kubernetes.io/enforce=restricted"
    )
    kube.apply(namenode(), datanode(replicas=2))
    assert sorted(name[0] for name in scheduled(kube, 2).values()) == ["a", "b"]

    kube.kubectl("scale", "datanode/demo", "--replicas=6")
    assert Counter(scheduled(kube, 6).values()) == {"a0": 1, "a1": 1, "a2": 1, "b0": 3}

    kube.apply(objectserver(replicas=2, placement={"strategy": "Pack"}))
    (home,) = scheduled(kube, 1, "namenode").values()
    assert set(scheduled(kube, 2, "objectserver").values()) == {home}


def test_an_unplaced_member_counts_the_reasons_and_takes_new_room(kube, operator):
    kube.apply(
        *(node(f"plain{i}") for i in range(3)),
        *(node(f"rdma{i}", {VF: "4", "memory": "8Gi"}) for i in range(2)),
    )
    kube.apply(*(pod(f"hog{i}", f"rdma{i}", {"memory": "6.5Gi"}) for i in range(2)))
    crailnode(kube, "rdma1", lambda status: status["free"]["memory"] == "1536Mi")
    rdma = {"resourceName": VF, "network": "sriov-rdma"}
    kube.apply(namenode(), datanode(capacity="4Gi", rdma=rdma))
    why = f"0/5 nodes fit: 3 lack {VF}, 2 have 1.5Gi of the 4.2Gi memory needed"
    kube.await_reason("datanode/demo", "Unplaced", why)
    until(lambda: any(why in event for event in kube.events("Unplaced")), what="its Event")
    assert 'crail_operator_unplaced_members{kind="DataNode"' in kube.fetch(operator.metrics)

    kube.kubectl("delete", "pod/hog1", "--force", "--grace-period=0")
    assert scheduled(kube, 1) == {"demo-datanode-0": "rdma1"}
    crailnode(kube, "rdma1", lambda status: status["free"][VF] == "3")


def test_a_refusal_by_the_scheduler_frees_the_slot(kube, operator):
    """The operator knows nothing of host ports, so only the scheduler can see this clash."""
    kube.apply(node("large", {"memory": "64Gi", "cpu": "16"}), node("small", labels={"x": "y"}))
    ports = [{"containerPort": 7000, "hostPort": 7000}]
    kube.apply(pod("squatter", "large", containers=[container("main", {}, ports=ports)]))
    crailnode(kube, "small")
    template = {"spec": {"containers": [{"name": "crail", "ports": ports}]}}
    kube.apply(namenode(placement={"nodeSelector": {"x": "y"}}), datanode(podTemplate=template))

    assert scheduled(kube, 1) == {"demo-datanode-0": "small"}
    (refusal,) = kube.get("datanode/demo")["status"]["refusals"]
    assert refusal["node"] == "large"
    assert "free ports" in refusal["message"]
    crailnode(kube, "large", lambda status: not status["assignments"])


def test_a_dead_node_stays_listed_until_its_last_member_goes(kube, operator):
    kube.apply(node("home", labels={"x": "y"}), node("n1"), node("n2"))
    crailnode(kube, "home")
    kube.patch("crailnode/home", {"spec": {"slots": 1}})
    crailnode(kube, "home", lambda status: status["summary"]["slots"] == "0/1")
    kube.apply(namenode(placement={"nodeSelector": {"x": "y"}}), datanode(replicas=2))
    victim = scheduled(kube, 2)["demo-datanode-0"]
    (survivor,) = {"n1", "n2"} - {victim}

    def dead_since(name, when):
        kube.patch(f"node/{name}", {"status": node_status(False, when)}, "--subresource=status")

    dead_since(victim, format_time(time.time()))
    status = crailnode(kube, victim, lambda status: not status["alive"])
    assert [entry["pod"] for entry in status["assignments"]] == ["demo-datanode-0"]
    assert set(status["free"].values()) == {"0"}
    kube.kubectl("scale", "datanode/demo", "--replicas=3")
    assert scheduled(kube, 3)["demo-datanode-2"] == survivor

    namenode_uid = uids(kube)["demo-namenode-0"]
    for name in (victim, "home"):
        dead_since(name, format_time(time.time() - 61))
    until(lambda: kube.get(f"crailnode/{victim}") is None, what="the CrailNode to go")
    assert set(scheduled(kube, 3).values()) == {survivor}
    kube.await_reason("namenode/demo", "NodeDead", "on home")
    rounds_pass(kube, operator)
    stayed = kube.get("pod/demo-namenode-0")["metadata"]
    assert (stayed["uid"], stayed.get("deletionTimestamp")) == (namenode_uid, None)

    kube.kubectl("delete", f"node/{survivor}")
    assert len(crailnode(kube, survivor, lambda status: not status["alive"])["assignments"]) == 3


def test_a_bound_claim_fixes_the_node(kube, operator):
    kube.apply(node("large", {"memory": "64Gi", "cpu": "16"}), node("small"))
    on_small = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["small"]}
    volume = {
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": kube.namespace,
        "local": {"path": "/data"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_small]}]}},
    }
    metadata = {"name": kube.namespace}
    kube.apply(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": volume}
    )
    crailnode(kube, "large")
    kube.apply(namenode(), datanode(medium="Disk", storage={"storageClassName": kube.namespace}))
    assert scheduled(kube, 1) == {"demo-datanode-0": "small"}

    kube.kubectl("cordon", "small")
    until(lambda: dig(kube.get("pod/demo-datanode-0"), "metadata", "deletionTimestamp"), what="it")
    kube.kubectl("delete", "pod/demo-datanode-0", "--force", "--grace-period=0")
    why = "1 is cordoned, 1 is out of reach of its volume"
    kube.await_reason("datanode/demo", "Unplaced", why)


def test_huge_pages_and_a_network_policy_pass_the_api_server(kube, operator):
    kube.apply(node("huge", {"hugepages-2Mi": "128Mi"}), node("plain"))
    kube.apply(namenode(networkPolicy={}), datanode(medium="HugePages", replicas=2))
    kube.await_reason("datanode/demo", "Unplaced", "1 has 62Mi of the 66Mi hugepages-2Mi needed")
    assert scheduled(kube, 1) == {"demo-datanode-0": "huge"}

    def last_peer():
        return kube.get("networkpolicy/demo-namenode")["spec"]["ingress"][0]["from"][-1]

    assert last_peer() == {"podSelector": {}}
    for peer in ({"podSelector": {}, "namespaceSelector": {}}, {"podSelector": {}}):
        kube.patch("namenode/demo", {"spec": {"networkPolicy": {"clients": [peer]}}})
        until(lambda peer=peer: last_peer() == peer, what=f"the policy to admit {peer}")
    kube.patch("namenode/demo", {"spec": {"networkPolicy": None}})
    until(lambda: kube.get("networkpolicy/demo-namenode") is None, what="the policy to go")

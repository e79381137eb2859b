"""No pod goes before its replacement can run, and autoscalers are heard and asked."""

from crail_operator.api import names
from crail_operator.api.objects import condition, dig, is_deleting
from tests.kube.control.waits import crailnode, scheduled, uids
from tests.lab.kube import POLL
from tests.lab.objects import datanode, namenode, node
from tests.waiting import until


def placeholders(kube):
    return kube.items("pods", f"-l={names.PLACEHOLDER}")


def pending_placeholder(kube):
    def found():
        pods = placeholders(kube).values()
        return [p for p in pods if condition(p, "PodScheduled").get("reason") == "Unschedulable"]

    (pod,) = until(found, what="an unschedulable placeholder", interval=POLL)
    return pod


def confirm_deletion(kube, name):
    """Waits for the operator to delete the pod, and then does the kubelet's part."""
    until(lambda: is_deleting(kube.get(f"pod/{name}")), what=f"{name} to go", interval=POLL)
    kube.kubectl("delete", f"pod/{name}", "--force", "--grace-period=0", "--wait=false")


def test_a_pod_stays_until_its_replacement_is_admitted_and_fits(kube, operator):
    def change(memory, **spec):
        kube.patch("namenode/demo", {"spec": {"resources": {"limits": {"memory": memory}}} | spec})

    kube.kubectl("create", "quota", "team", "--hard=limits.memory=3Gi")
    kube.apply(node("n1", {"memory": "1Gi"}), namenode(resources={"limits": {"memory": "600Mi"}}))
    scheduled(kube, 1, "namenode")
    before = uids(kube)["demo-namenode-0"]

    change("600Mi", podTemplate={"spec": {"hostNetwrok": True}})
    kube.await_reason("namenode/demo", "NotAdmitted", "hostNetwrok")
    kube.kubectl("create", "configmap", "tuning", "--from-literal=level=debug")
    for source, cause in [
        ({"secretKeyRef": {"name": "tuning", "key": "level"}}, "Secret tuning, which does not"),
        ({"configMapKeyRef": {"name": "tuning", "key": "levle"}}, "the key levle of ConfigMap"),
    ]:
        containers = [{"name": "crail", "env": [{"name": "LEVEL", "valueFrom": source}]}]
        change("600Mi", podTemplate={"spec": {"hostNetwrok": None, "containers": containers}})
        kube.await_reason("namenode/demo", "NotAdmitted", cause)
    change("4Gi", podTemplate=None)
    kube.await_reason("namenode/demo", "NotAdmitted", "needs 4Gi of limits.memory, and 3Gi is left")
    change("2Gi")
    kube.await_reason("namenode/demo", "Unplaced", "1 has 1Gi of the 2Gi memory needed")
    asked = pending_placeholder(kube)["spec"]["containers"][0]["resources"]
    assert asked["requests"]["memory"] == "2Gi"
    stayed = kube.get("pod/demo-namenode-0")
    assert (stayed["metadata"]["uid"], is_deleting(stayed)) == (before, False)

    # Neither the quota nor the node has room for both pods, but each has for the new one alone.
    kube.patch("quota/team", {"spec": {"hard": {"limits.memory": "1Gi"}}})
    change("1Gi")
    confirm_deletion(kube, "demo-namenode-0")
    scheduled(kube, 1, "namenode")
    assert uids(kube)["demo-namenode-0"] != before
    assert not placeholders(kube)


def test_a_node_that_is_being_removed_is_left_and_a_new_one_is_asked_for(kube, operator):
    def taint(key):
        return {"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}}

    placement = {"nodeSelector": {"pool": "data"}}
    kube.apply(node("home"), node("n0", labels={"pool": "data"}))
    kube.apply(namenode(), datanode(placement=placement))
    signs = [
        taint("karpenter.sh/disrupted"),
        taint("ToBeDeletedByClusterAutoscaler"),
        {"metadata": {"finalizers": ["example.com/termination"]}},
    ]
    try:
        for number, sign in enumerate(signs):
            assert scheduled(kube, 1) == {"demo-datanode-0": f"n{number}"}
            kube.patch(f"node/n{number}", sign)
            if "metadata" in sign:
                kube.kubectl("delete", f"node/n{number}", "--wait=false")
            confirm_deletion(kube, "demo-datanode-0")
            spec = pending_placeholder(kube)["spec"]
            assert spec["nodeSelector"] == {"pool": "data"}
            # Karpenter needs that there be none. But only affinity keeps it off an untainted node.
            assert bool(dig(spec, "affinity", "nodeAffinity")) == ("metadata" in sign)
            kube.apply(node(f"n{number + 1}", labels={"pool": "data"}))
        assert scheduled(kube, 1) == {"demo-datanode-0": "n3"}
        assert not placeholders(kube)
    finally:
        if kube.get("node/n2"):
            kube.patch("node/n2", {"metadata": {"finalizers": None}})


def test_a_node_is_asked_for_where_only_max_per_node_keeps_a_member_out(kube, operator):
    kube.apply(node("n1"))
    crailnode(kube, "n1")
    kube.apply(namenode(), datanode(replicas=2, placement={"maxPerNode": 1}))
    pending_placeholder(kube)
    kube.kubectl("scale", "datanode/demo", "--replicas=1")
    until(lambda: not placeholders(kube), what="the placeholder to go", interval=POLL)

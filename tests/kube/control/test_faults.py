"""Faults that users of other operators have met."""

import base64
import signal

import pytest

from crail_operator.api.objects import dig
from tests.kube.control.waits import crailnode, rounds_pass, scheduled, uids
from tests.lab.kube import POLL, ROOT, SYSTEM, CommandError, Operator
from tests.lab.objects import datanode, namenode, node, objectserver, pod
from tests.waiting import until


@pytest.fixture
def placed(kube, operator):
    """A NameNode and two DataNodes, scheduled on two nodes. Their pods' uids."""
    kube.apply(node("n1"), node("n2"))
    crailnode(kube, "n2")
    kube.apply(namenode(), datanode(replicas=2, resources={"requests": {"cpu": "1"}}))
    scheduled(kube, 2)
    return uids(kube)


def replaced(kube, name, uid):
    until(
        lambda: uids(kube).get(name) not in (None, uid),
        timeout=60,
        what=f"a new {name}",
        interval=POLL,
    )


def test_a_namespace_is_deleted_with_the_operator_gone(kube, operator):
    doomed = kube.within("doomed")
    kube.kubectl("create", "namespace", "doomed")
    doomed.apply(namenode(), datanode())
    doomed.await_reason("datanode/demo", "Unplaced")
    operator.stop(signal.SIGTERM)
    kube.kubectl("delete", "namespace", "doomed", "--timeout=60s")
    assert kube.get("namespace/doomed") is None


def test_killed_at_every_step_it_converges_to_exactly_n_in_stable_slots(kube, operator):
    kube.apply(node("n1"))
    crailnode(kube, "n1")
    operator.stop()
    kube.apply(namenode(), datanode(replicas=3))
    kills = operator.kill_at_every_step(lambda: len(kube.pods()) == 3, timeout=60)
    assert kills >= 2
    before = crailnode(kube, "n1", lambda status: len(status["assignments"]) == 4)["assignments"]
    assert [entry["slot"] for entry in before] == [0, 1, 2, 3]

    operator.stop()
    kube.kubectl("delete", "crailnode/n1")
    operator.start()
    assert crailnode(kube, "n1")["assignments"] == before
    assert sorted(scheduled(kube, 3)) == [f"demo-datanode-{i}" for i in range(3)]


def test_a_deleted_pod_comes_back_also_after_a_watch_gap(kube, operator, placed):
    kube.kubectl("delete", "pod/demo-datanode-0", "--force", "--grace-period=0", "--wait=false")
    replaced(kube, "demo-datanode-0", placed["demo-datanode-0"])

    # The pod goes while nobody watches, and the new API server has no event of it to replay.
    operator.process.send_signal(signal.SIGSTOP)
    try:
        kube.control("restart-api")
        kube.kubectl("delete", "pod/demo-datanode-1", "--force", "--grace-period=0")
        kube.control("restart-api")
    finally:
        operator.process.send_signal(signal.SIGCONT)
    replaced(kube, "demo-datanode-1", placed["demo-datanode-1"])


def test_a_quickly_recreated_resource_awaits_the_old_pods(kube, placed):
    kube.kubectl("delete", "datanode/demo")
    kube.apply(datanode(replicas=2))
    kube.await_reason("datanode/demo", "NameInUse", "waiting for Pod demo-datanode-0")
    assert uids(kube) == placed  # No kubelet has confirmed that they stopped.

    old = ["pod/demo-datanode-0", "pod/demo-datanode-1"]
    kube.kubectl("delete", *old, "--force", "--grace-period=0", "--wait=false")
    scheduled(kube, 2)
    owners = {pod["metadata"]["ownerReferences"][0]["uid"] for pod in kube.pods().values()}
    assert owners == {kube.get("datanode/demo")["metadata"]["uid"]}


def test_the_longest_names_work_in_any_order(kube, operator):
    cluster, member = "n" * 54, "1" + "d" * 62
    kube.apply(
        node("n1"), datanode(member, nameNode=cluster), objectserver(member, nameNode=cluster)
    )
    kube.await_reason(f"datanode/{member}", "NoNameNode", f"there is no NameNode {cluster}")
    kube.apply(namenode(cluster))
    for component in ("namenode", "datanode", "objectserver"):
        scheduled(kube, 1, component)
    url = base64.b64decode(kube.get(f"secret/{cluster}-client")["data"]["CRAIL_URL"]).decode()
    assert url == f"crail://{cluster}-namenode.{kube.namespace}.svc.cluster.local:9060"
    assert kube.get(f"service/{cluster}-namenode")


def test_respelling_restarts_nothing_and_a_quiet_cluster_gets_no_writes(kube, operator, placed):
    respelt = {"capacity": "0.0625Gi", "resources": {"requests": {"cpu": "1000m"}}}
    kube.patch("datanode/demo", {"spec": respelt})
    kube.await_reason("datanode/demo", "NameNodeNotReady")
    rounds_pass(kube, operator)
    assert uids(kube) == placed
    assert not any(dig(pod, "metadata", "deletionTimestamp") for pod in kube.pods().values())
    assert kube.get("datanode/demo")["metadata"]["generation"] == 2

    def requests_since(start):
        return {request for request in kube.requests()[start:] if request[1] != "leases"}

    start = len(kube.requests())
    rounds_pass(kube, operator, 3)
    assert {verb for verb, _ in requests_since(start)} <= {"get"}

    kube.apply(pod("stranger", "n1", {"memory": "2.85Gi"}))
    crailnode(kube, "n1", lambda status: status["used"]["memory"].endswith("m"))
    rounds_pass(kube, operator)
    assert {r for r in requests_since(start) if r[0] != "get"} == {("patch", "crailnodes")}


def test_broken_resources_say_why_and_stall_no_other(kube, operator):
    misspelt = {"spec": {"containers": [{"name": "crail", "imagePulPolicy": "Never"}]}}
    kube.apply(
        node("n1"),
        namenode(),
        namenode("secretless", tokenSecretRef={"name": "mine"}),
        datanode("tight", capacity="1Gi", resources={"limits": {"memory": "64Mi"}}),
        datanode("misspelt", podTemplate=misspelt),
        datanode("garbled", podTemplate={"spec": {"affinity": 7}}),
        datanode("sound", capacity="1Gi"),
        pod("absurd", None, {"cpu": "1e1002"}, nodeSelector={"no": "where"}),
    )
    kube.await_reason("datanode/tight", "InvalidSpec", "64Mi too low: the server needs 1.1Gi (1Gi")
    kube.await_reason("datanode/misspelt", "RequestFailed", "imagePulPolicy")
    kube.await_reason("datanode/garbled", "InvalidSpec", "podTemplate")
    kube.await_reason("namenode/secretless", "NoToken", "no Secret mine")
    assert list(scheduled(kube, 1)) == ["sound-datanode-0"]
    resources = kube.pods()["sound-datanode-0"]["spec"]["containers"][0]["resources"]
    assert resources["limits"]["memory"] == resources["requests"]["memory"] == "1227Mi"

    kube.patch("datanode/misspelt", {"spec": {"podTemplate": None}})
    scheduled(kube, 2)


def test_a_failed_pod_is_replaced_elsewhere_and_then_with_back_off(kube, placed):
    def reject(name):
        status = {"phase": "Failed", "reason": "TopologyAffinityError", "message": "no NUMA node"}
        before = kube.get(f"pod/{name}")
        kube.patch(f"pod/{name}", {"status": status}, "--subresource=status")
        return before["metadata"]["uid"], before["spec"]["nodeName"]

    uid, first = reject("demo-datanode-0")
    replaced(kube, "demo-datanode-0", uid)
    assert scheduled(kube, 2)["demo-datanode-0"] != first
    uid, _ = reject("demo-datanode-0")
    kube.await_reason("datanode/demo", "Unplaced", "2 have refused it (TopologyAffinityError")
    replaced(kube, "demo-datanode-0", uid)
    assert len(kube.events("Refused")) == 2


def test_one_replica_acts_and_the_other_takes_over(kube, operator, placed):
    def holder():
        return kube.within(SYSTEM).get("lease/crail-operator")["spec"].get("holderIdentity")

    def standing_by():
        try:
            return "standing by" in kube.fetch(second.health)
        except CommandError:
            return False

    with Operator(kube, "second") as second:
        until(standing_by, timeout=60, what="the second replica", interval=POLL)
        kube.kubectl("scale", "datanode/demo", "--replicas=3")
        scheduled(kube, 3)
        assert (holder(), second.steps()) == ("first", [])

        operator.stop()
        kube.kubectl("scale", "datanode/demo", "--replicas=4")
        scheduled(kube, 4)
        assert holder() == "second"
    assert holder() is None


def test_liveness_fails_when_rounds_stop(kube, operator):
    def probe():
        try:
            return kube.fetch(operator.health)
        except CommandError as error:
            return str(error)

    # kopf's open watches go on, but a new term of the Lease begins with lists, which now fail.
    account = f"clusterrole/crail-operator-{SYSTEM}-account"
    rules = kube.get(account)["rules"]
    until(lambda: "leading" in probe(), timeout=60, what="a live operator")
    try:
        kube.patch(account, {"rules": rules[1:]})
        for holder in ("other", "first"):
            kube.within(SYSTEM).patch("lease/crail-operator", {"spec": {"holderIdentity": holder}})
            leads = f"crail_operator_leader {float(holder == 'first')}"
            until(lambda leads=leads: leads in kube.fetch(operator.metrics), what=leads)
        until(lambda: "Error 500" in probe(), timeout=60, what="liveness to fail", interval=POLL)
    finally:
        kube.patch(account, {"rules": rules})
    until(lambda: "leading" in probe(), timeout=60, what="liveness to return")


def test_watch_namespaces_and_an_uninstall_leave_the_rest_alone(kube, operator, placed):
    operator.stop(signal.SIGTERM)
    other = kube.within("default")
    try:
        kube.helm("uninstall", "crail-operator")
        assert len(kube.items("crds")) == 5
        assert uids(kube) == placed

        kube.kubectl("apply", "-f", ROOT / "crds")
        kube.install("replicas=0", f"watchNamespaces={{{kube.namespace}}}")
        other.apply(namenode("unwatched"))
        with Operator(kube, "narrow", f"--watch-namespace={kube.namespace}") as narrow:
            kube.kubectl("scale", "datanode/demo", "--replicas=3")
            scheduled(kube, 3)
            assert "status" not in other.get("namenode/unwatched")
            assert "WARNING" not in narrow.log.read_text()
    finally:
        other.kubectl("delete", "namenodes", "--all")
        kube.install("replicas=0")
        operator.sign_in()

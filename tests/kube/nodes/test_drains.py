"""One copy of each block survives every planned change, with the operator killed at each step."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from crail_operator.api.objects import condition
from tests.kube.nodes.client import Client
from tests.kube.nodes.cluster import all_ready, on, stop_operator, uids
from tests.lab.kube import IMAGE, SYSTEM, CommandError, Operator
from tests.lab.objects import datanode, namenode


@pytest.fixture(scope="module")
def kube(lab, hosts):
    with lab.temporary_namespace("drains") as kube:
        kube.apply(namenode(storage={}, placement=on(hosts[1])), datanode(replicas=3))
        yield kube


@pytest.fixture(scope="module")
def mortal_operator(lab, client):
    """A process in place of the pod, since a kubelet would wait longer after each kill."""
    stop_operator(lab)
    with Operator(lab, "mortal") as operator:
        yield operator
    lab.within(SYSTEM).kubectl("scale", "deploy/crail-operator", "--replicas=1")


@pytest.fixture
def operator(mortal_operator, kube, client):
    """Every test ends with all bytes verified."""
    start = len(mortal_operator.log.read_text())
    yield mortal_operator
    print(mortal_operator.log.read_text()[start:], kube.kubectl("get", "crail,pods", "-o=wide"))
    client.verify()


def settle(kube, operator, reason="Ready", what="datanode/demo"):
    def settled():
        found = kube.get(what)
        ready = condition(found, "Ready")
        return (ready["reason"], ready["observedGeneration"]) == (
            reason,
            found["metadata"]["generation"],
        )

    return operator.kill_at_every_step(settled, timeout=90)


def assert_eviction_is_refused(kube, pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/{kube.namespace}/pods/{pod}/eviction"
    with pytest.raises(CommandError, match="disruption budget"):
        kube.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))


def test_scaling_down(kube, operator):
    kube.kubectl("scale", "datanode/demo", "--replicas=2")
    assert settle(kube, operator) >= 2
    assert sorted(kube.pods()) == ["demo-datanode-0", "demo-datanode-1"]


def test_a_new_capacity(kube, operator, client):
    before = uids(kube.pods())
    kube.patch("datanode/demo", {"spec": {"capacity": "48Mi"}})
    assert settle(kube, operator) >= 4
    assert not before & uids(kube.pods())
    live = [member for member in client.status()["datanodes"] if member["state"] == "live"]
    assert [member["capacity"] for member in live] == [48 << 20] * len(before)


def test_a_new_image_is_set_in_place_even_after_a_bad_one(kube, operator):
    before = uids(kube.pods())
    kube.patch("datanode/demo", {"spec": {"image": "localhost/missing:1"}})
    kube.await_reason("datanode/demo", "Failing", "localhost/missing:1")
    images = [pod["spec"]["containers"][0]["image"] for pod in kube.pods().values()]
    assert images.count("localhost/missing:1") == 1

    kube.control("tag", IMAGE, "localhost/crail-operator:next")
    kube.patch("datanode/demo", {"spec": {"image": "localhost/crail-operator:next"}})
    assert settle(kube, operator) >= 2
    assert uids(kube.pods()) == before
    for pod in kube.pods().values():
        assert pod["spec"]["containers"][0]["image"] == "localhost/crail-operator:next"
        assert pod["status"]["containerStatuses"][0]["restartCount"] == 1


def test_the_namenode_pod_being_deleted(kube, operator, client):
    cluster_id = kube.get("namenode/demo")["status"]["clusterId"]
    operator.stop()
    kube.kubectl("delete", "pod/demo-namenode-0")
    operator.kill_at_every_step(lambda: kube.get("pod/demo-namenode-0"), timeout=60)
    client.verify()
    arguments = kube.get("pod/demo-namenode-0")["spec"]["containers"][0]["args"]
    assert f"--cluster-id={cluster_id}" in arguments
    all_ready(kube)


def test_kubectl_drain_moves_the_data_and_is_held_by_a_local_journal(kube, operator, client, hosts):
    def beside_namenode():
        return [name for name, pod in kube.pods().items() if pod["spec"]["nodeName"] == hosts[1]]

    kube.kubectl("scale", "datanode/demo", "--replicas=3")
    all_ready(kube)
    (member,) = beside_namenode()
    assert_eviction_is_refused(kube, member)
    Client(kube, hosts[0]).store()  # So that the newest member has blocks too.

    with ThreadPoolExecutor(1) as admin:
        drain = admin.submit(
            kube.kubectl, "drain", hosts[1], "--delete-emptydir-data", "--timeout=2m"
        )
        try:
            assert operator.kill_at_every_step(lambda: not beside_namenode(), timeout=130) >= 2
            kube.await_reason("namenode/demo", "DrainHeld", "no other node can reach its volume")
            all_ready(kube, "datanode/demo")
            assert_eviction_is_refused(kube, "demo-namenode-0")
            client.verify()
            assert not drain.done()
            kube.kubectl("delete", "pod/demo-namenode-0")  # The admin accepts the outage.
            drain.result()
        finally:
            kube.kubectl("uncordon", hosts[1])
    kube.kubectl("wait", "--for=create", "pod/demo-namenode-0")
    all_ready(kube)


def test_scaling_to_zero_is_held_back_while_data_remains(kube, operator, client):
    client.run("fs.put('/twice', bytes(1 << 20), replication=2)")
    kube.kubectl("scale", "datanode/demo", "--replicas=0")
    assert settle(kube, operator, "NoRoom") >= 2
    kube.await_reason("datanode/demo", "NoRoom", "demo-datanode-1 must go (replicas is 0), but 1Mi")

    kube.kubectl("scale", "datanode/demo", "--replicas=2")
    settle(kube, operator)
    client.run("fs.put('/twice', bytes(1 << 20), replication=2); fs.remove('/twice')")

    kube.kubectl("scale", "datanode/demo", "--replicas=0")
    kube.await_reason(
        "datanode/demo", "NoRoom", "demo-datanode-0 must go (replicas is 0), but 23.2Mi"
    )
    assert list(kube.pods()) == ["demo-datanode-0"]
    client.run("fs.put('/more', bytes(1 << 20))")  # The last member still takes writes.

"""The order in which clusters get a new operator's image. The test reports for the kubelet."""

import json
import signal

import pytest

from crail_operator.api.names import Kind
from crail_operator.api.objects import condition, is_deleting
from crail_operator.plan.old_defaults import unchosen_defaults
from tests.kube.control.waits import rounds_pass, scheduled
from tests.lab.kube import IMAGE, POLL, ROOT, SYSTEM, CommandError, Operator
from tests.lab.objects import datanode, namenode, node
from tests.lab.workloads import Store
from tests.waiting import until

BROKEN, MENDED = "crail-operator:broken", "crail-operator:mended"


def test_one_cluster_at_a_time_until_one_fails_and_never_a_paused_one(kube, operator):
    def report(cluster, image, failure=None):
        state = {"running": {}}
        if failure:
            state = {"waiting": {"reason": "ErrImagePull", "message": failure}}
        container = {"name": "crail", "image": image, "imageID": "", "restartCount": 0}
        container |= {"containerID": f"test://{image}", "ready": not failure, "state": state}
        ready = {"type": "Ready", "status": str(not failure)}
        status = {"containerStatuses": [container], "conditions": [ready]}
        kube.patch(f"pod/{cluster}-namenode-0", {"status": status}, "--subresource=status")

    def images():
        return [pod["spec"]["containers"][0]["image"] for pod in kube.pods("namenode").values()]

    def reach(*wanted):
        def seen():
            found = kube.items("namenodes").values()
            reasons = (condition(each, "Upgraded").get("reason") for each in found)
            last[:] = zip(reasons, images(), strict=True)
            return tuple(last) == wanted

        last = []
        until(seen, timeout=60, what=[wanted, "but saw", last], interval=POLL)

    kube.apply(node("n1"), namenode("a", paused=True), namenode("b"), namenode("c"))
    scheduled(kube, 3, "namenode")
    for cluster in "abc":
        report(cluster, IMAGE)
    operator.stop(signal.SIGTERM)

    with Operator(kube, "broken", f"--image={BROKEN}") as broken:
        reach(("Paused", IMAGE), ("Upgrading", BROKEN), ("Waiting", IMAGE))
        report("b", BROKEN, "no such image")
        kube.apply(datanode(nameNode="a"))
        scheduled(kube, 1)
        rounds_pass(kube, broken)
        reach(("Paused", IMAGE), ("UpgradeFailed", BROKEN), ("Waiting", IMAGE))
        assert "no such image" in kube.events("UpgradeFailed")[0]
        # A new member of a cluster that is held back gets the image that its NameNode runs.
        assert kube.get("pod/demo-datanode-0")["spec"]["containers"][0]["image"] == IMAGE

    with Operator(kube, "mended", f"--image={MENDED}"):
        reach(("Paused", IMAGE), ("UpgradeFailed", MENDED), ("Waiting", IMAGE))
        report("b", MENDED)
        reach(("Paused", IMAGE), ("Upgraded", MENDED), ("Upgrading", MENDED))
        kube.patch("namenode/a", {"spec": {"paused": False}})
        reach(("Waiting", IMAGE), ("Upgraded", MENDED), ("Upgrading", MENDED))
        report("c", MENDED)
        reach(("Upgrading", MENDED), ("Upgraded", MENDED), ("Upgraded", MENDED))


def test_a_crd_that_was_not_upgraded_is_named(kube, operator):
    field = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/installed"
    removal = json.dumps([{"op": "remove", "path": field}])
    kube.kubectl("patch", "crd/namenodes.crail.dev", "--type=json", "-p", removal)
    try:
        kube.apply(namenode())
        kube.await_reason("namenode/demo", "RequestFailed", "kubectl apply -f crds/")
    finally:
        kube.kubectl("apply", "-f", ROOT / "crds/namenodes.yaml")
    kube.await_reason("namenode/demo", "Unplaced")


@pytest.fixture
def old_defaults(kube):
    """The API server fills in the defaults of 0.1.0, until this is called."""

    def fills_in(sync):
        probe = namenode("probe")
        made = kube.apply(probe, verb=("create", "--dry-run=server", "-o=json"))
        return json.loads(made)["spec"]["sync"] == sync

    def end():
        kube.kubectl("apply", "-f", ROOT / "crds/namenodes.yaml")
        until(lambda: fills_in("always"), what="today's defaults", interval=POLL)

    fields = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties"
    steps = [
        {"op": "add", "path": f"{fields}/{field}/default", "value": value}
        for field, value in (("sync", "interval"), ("replication", 1))
    ]
    kube.kubectl("patch", "crd/namenodes.crail.dev", "--type=json", "-p", json.dumps(steps))
    until(lambda: fills_in("interval"), what="the old defaults", interval=POLL)
    yield end
    end()


def test_an_old_default_is_told_from_a_choice(kube, old_defaults):
    def bare(name, **spec):
        return Kind.NameNode.manifest({"name": name}, spec=spec)

    kube.apply(bare("applied"), bare("chosen", sync="interval"), bare("patched", replication=2))
    kube.patch("namenode/patched", {"spec": {"replication": 1}})
    kube.apply(bare("server-side", replication=1), verb=("apply", "--server-side"))
    kube.apply(bare("created"), verb=("create",))
    found = kube.items("namenodes", "--show-managed-fields")
    assert {name: unchosen_defaults(each) for name, each in found.items()} == {
        "applied": ["sync", "replication"],
        "chosen": ["replication"],
        "patched": ["sync"],
        "server-side": ["sync"],
        "created": [],
    }


def test_the_operator_drops_old_defaults_and_may_change_nothing_else(kube, operator, old_defaults):
    volume = {"capacity": {"storage": "2Gi"}, "accessModes": ["ReadWriteOnce"]}
    volume |= {"storageClassName": "old", "hostPath": {"path": "/unused"}}
    kube.apply(node("n1"), Kind.PersistentVolume.manifest({"name": "old"}, spec=volume))
    with Store(kube, [], storage={"storageClassName": "old"}, replication=None, paused=True):
        old_defaults()
        assert kube.get("namenode/demo")["spec"]["replication"] == 1
        kube.patch("namenode/demo", {"spec": {"paused": False}})
        until(lambda: is_deleting(kube.get("pod/demo-namenode-0")), 60, "a new pod", POLL)
    spec = kube.get("namenode/demo")["spec"]
    assert (spec["sync"], spec.get("replication")) == ("always", None)
    assert len(kube.events("NewDefaults")) == 1

    account = f"--as=system:serviceaccount:{SYSTEM}:crail-operator"
    for change in ({"sync": "interval"}, {"tls": False}, {"resources": None}):
        with pytest.raises(CommandError, match="the operator may only"):
            kube.patch("namenode/demo", {"spec": change}, account)

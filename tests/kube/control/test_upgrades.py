"""The order in which clusters get a new operator's image. The test reports for the kubelet."""

import json
import signal

from crail_operator.api.objects import condition
from tests.kube.control.waits import rounds_pass, scheduled
from tests.lab.kube import IMAGE, POLL, ROOT, Operator
from tests.lab.objects import datanode, namenode, node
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

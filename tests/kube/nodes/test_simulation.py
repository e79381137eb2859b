"""The example simulation, as Jobs."""

import json

from tests.kube.nodes.cluster import all_ready
from tests.kube.nodes.examples import EXAMPLES, example_text
from tests.lab.kube import POLL, CommandError
from tests.lab.objects import datanode, namenode, objectserver
from tests.waiting import until


def test_four_ranks_and_a_reader_outlast_an_objectserver(kube):
    kube.apply(namenode(), datanode(capacity="128Mi"), objectserver(replicas=2))
    all_ready(kube, "namenode/demo", "datanode/demo", "objectserver/demo")
    kube.kubectl("create", "configmap", "simulation", f"--from-file={EXAMPLES}/simulation.py")
    kube.kubectl("apply", "-f", "-", stdin=example_text("simulation-jobs.yaml"))

    def reader_says():
        try:
            return kube.kubectl("logs", "job/simulation-reader")
        except CommandError:
            return ""

    until(lambda: "version" in reader_says(), timeout=120, what="the first steps", interval=POLL)
    # Clients prefer one of the two, so both must go.
    kube.kubectl("delete", "pods", "--wait=false", *kube.pods("objectserver"))
    jobs = "job/simulation-ranks", "job/simulation-reader"
    kube.kubectl("wait", "--for=condition=Complete", *jobs, "--timeout=150s")
    assert "Followed 300 steps: every version that was read was whole" in reader_says()

    log = "crail", "h5", "log", "--json", "/simulation/plate.h5"
    newest = json.loads(kube.kubectl("exec", "demo-datanode-0", "--", *log))[0]
    assert (newest["version"], newest["snapshots"]) == (301, ["after-300"])

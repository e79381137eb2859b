"""The example simulation, as Jobs."""

import json

from tests.kube.nodes.client import all_ready
from tests.lab.kube import IMAGE, POLL, ROOT, CommandError
from tests.lab.objects import datanode, namenode, objectserver
from tests.waiting import until


def test_four_ranks_and_a_reader_outlast_an_objectserver(kube):
    kube.apply(namenode(), datanode(capacity="128Mi"), objectserver(replicas=2))
    all_ready(kube, "namenode/demo", "datanode/demo", "objectserver/demo")
    examples = ROOT / "examples"
    kube.kubectl("create", "configmap", "simulation", f"--from-file={examples}/simulation.py")
    manifest = (examples / "simulation-jobs.yaml").read_text()
    kube.kubectl("apply", "-f", "-", stdin=manifest.replace("crail-operator:0.2.0", IMAGE))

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

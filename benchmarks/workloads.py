"""Users' pods near their data: how soon their gates are lifted, and how much they read locally.

python -m benchmarks.workloads [gates] [locality]
"""

import argparse
import json
import random
import subprocess
import time
from collections import Counter

from benchmarks.measure import print_table
from benchmarks.placement import machines
from crail_operator.api.names import PREFERRED_NODE
from crail_operator.api.objects import annotation, dig
from tests.kube.nodes.cluster import all_ready, install_operator, on
from tests.kube.nodes.examples import EXAMPLES, example
from tests.lab.kube import IMAGE, ROOT, Operator, running_lab, why_no_lab
from tests.lab.objects import datanode, namenode
from tests.lab.workloads import Store, gated
from tests.waiting import until

# The example's worker, which ends by printing the block bytes that it moved by each transport.
_COUNTING_WORKER = """
import json, sys
sys.path.append("/job")
import crail, shuffle
fs = crail.connect()
shuffle.map_sales(fs, shuffle.load_regions(fs))
shuffle.reduce_sales(fs)
print(json.dumps(fs.counters()))
"""


def gates(pods=500, nodes=200, holders=8):
    """From the creation of the first pod until a watch has seen the last without its gate."""
    with running_lab(nodes=0) as kube:
        kube.install("replicas=0")
        kube.apply(*machines(nodes, random.Random(0)), verb=["create"])
        with Operator(kube, "benchmark"):
            hosts = [f"n{number * 11}" for number in range(holders)]
            with Store(kube, hosts) as store:
                store.write(*((f"/data/{host}", host, 1 << 20) for host in hosts))
                until(lambda: _are_settled(kube, nodes), 180, interval=1)
                # The holders have room for most of the pods, so both ways of choosing are used.
                requests = {"cpu": "1", "memory": "1Gi"}
                waiting = [gated(f"p{number}", requests=requests) for number in range(pods)]
                created, lifted = _create_and_watch(kube, waiting)
        found = until(lambda: _bound_pods(kube), what="the scheduler", interval=1)
    chosen = Counter(annotation(pod, PREFERRED_NODE) for pod in found)
    if "" in chosen:
        raise SystemExit(f"{chosen['']} pods were let through with no preference")
    followed = sum(pod["spec"]["nodeName"] == annotation(pod, PREFERRED_NODE) for pod in found)
    yield f"{pods} gated pods on {nodes} Nodes are let through", f"{lifted:.1f} s", "15 s"
    yield "of which creating them takes", f"{created:.1f} s", ""
    yield "sent to a node that holds data", sum(chosen[host] for host in hosts), ""
    yield "bound to one", sum(pod["spec"]["nodeName"] in hosts for pod in found), ""
    yield "bound to the very node that was chosen", followed, ""


def _are_settled(kube, count):
    """Whether every Node has lost its first taint, and has its CrailNode."""
    accounted = sum("status" in each for each in kube.items("crailnodes").values())
    tainted = any(dig(each, "spec", "taints") for each in kube.items("nodes").values())
    return accounted == count and not tainted


def _bound_pods(kube):
    pods = kube.items("pods", "-l=!crail.dev/cluster").values()
    return all("nodeName" in pod["spec"] for pod in pods) and pods


def _create_and_watch(kube, pods):
    path = f"/api/v1/namespaces/{kube.namespace}/pods?watch=1&timeoutSeconds=60"
    command = kube.command("kubectl", "get", "--raw", path)
    waiting, began = {pod["metadata"]["name"] for pod in pods}, time.monotonic()
    kube.apply(*pods, verb=["create", "--validate=false"])
    created = time.monotonic() - began
    with subprocess.Popen(command, env=kube.env, stdout=subprocess.PIPE) as watch:
        for line in watch.stdout:
            pod = json.loads(line)["object"]
            if "schedulingGates" not in pod["spec"]:
                waiting.discard(pod["metadata"]["name"])
            if not waiting:
                watch.kill()
                return created, time.monotonic() - began
    raise SystemExit(f"{len(waiting)} pods still have their gate")


def locality():
    """Runs the shuffle with its input on each of three nodes in turn, with and without the gate."""
    with running_lab(nodes=3) as kube:
        kube.control("base-image")
        kube.control("build", ROOT, IMAGE)
        hosts = sorted(kube.items("nodes"))
        install_operator(kube, hosts[0])
        kube.apply(namenode(), datanode(replicas=3, localAccess=True), example("shell-pod.yaml"))
        kube.kubectl("create", "configmap", "shuffle", "--from-file", EXAMPLES / "shuffle.py")
        all_ready(kube)
        kube.kubectl("wait", "--for=condition=Ready", "pod/shell", "--timeout=90s")
        shares = {True: [], False: []}
        for host in hosts:
            writer = example("shuffle-input-job.yaml")
            writer["spec"]["template"]["spec"] |= on(host)
            _run(kube, writer)
            for near, found in shares.items():
                moved = sum(map(Counter, map(json.loads, _run(kube, _workers(near)))), Counter())
                found.append(f"{moved['shm'] / moved.total():.0%}")
                _in_shell(kube, "[fs.remove_splits(name) for name in ('shops', 'map', 'reduce')]")
            _in_shell(kube, "fs.remove('/sales', recursive=True)")
    yield "bytes that the shuffle reads locally, with the gate", ", ".join(shares[True]), "90 %"
    yield "without it", ", ".join(shares[False]), ""


def _workers(near):
    """Shared memory reaches only the DataNode on a pod's own node, so it counts the local bytes."""
    job = example("shuffle-job.yaml")
    spec = job["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    container["command"] = ["python3", "-c", _COUNTING_WORKER]
    container["env"][-1] = {"name": "PAUSE", "value": "0.3"}
    container["volumeMounts"].append({"name": "crail", "mountPath": "/run/crail"})
    spec["volumes"].append({"name": "crail", "hostPath": {"path": "/run/crail"}})
    if not near:
        del spec["schedulingGates"]
    return job


def _run(kube, job):
    """Runs a Job to its end, and deletes it. Returns the last line of each pod that wrote any."""
    name = job["metadata"]["name"]
    kube.apply(job)
    kube.kubectl("wait", "--for=condition=Complete", f"job/{name}", "--timeout=120s")
    logs = [kube.kubectl("logs", pod) for pod in kube.items("pods", f"-l=job-name={name}")]
    kube.kubectl("delete", "job", name, "--cascade=foreground")
    return [log.splitlines()[-1] for log in logs if log]


def _in_shell(kube, code):
    program = f"import crail; fs = crail.connect(); {code}"
    kube.kubectl("exec", "shell", "--", "python3", "-c", program)


# Each with the number of real nodes that it needs.
PARTS = {"gates": (gates, 0), "locality": (locality, 3)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[[], *PARTS])
    for name in parser.parse_args().parts or PARTS:
        part, real_nodes = PARTS[name]
        if reason := why_no_lab(real_nodes):
            print(f"{name} was not run: {reason}")
        else:
            print_table([("what", "measured", "target"), *part()])

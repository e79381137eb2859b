"""Users' gated pods, and a real store for them on a control plane that has no kubelets."""

import json
import sys

from crail.local.processes import ProcessGroup
from crail_operator.api.names import GATE, NEAR, Kind
from crail_operator.api.objects import dig
from crail_operator.manifests.supporting import secret_text
from tests.lab.kube import HUB, POLL
from tests.lab.objects import container, namenode
from tests.waiting import until

PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_WRITE = """
import crail, json, sys
for path, host, size in json.load(sys.stdin):
    with crail.connect(location=host) as fs:
        fs.put(path, bytes(size), replication=1)
"""


def gated(name, near="demo:/data", requests=None, **spec):
    gates = [{"name": GATE}, *spec.pop("schedulingGates", ())]
    return Kind.Pod.manifest(
        {"name": name, "annotations": {} if near is None else {NEAR: near}},
        spec={"containers": [container("main", requests or {})], "schedulingGates": gates} | spec,
    )


def gated_job(name, pods, near="demo:/data", requests=None):
    pod = gated(name, near, requests, restartPolicy="Never")
    template = {"metadata": {"annotations": {NEAR: near}}, "spec": pod["spec"]}
    spec = {"parallelism": pods, "template": template}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def preferences(pod):
    """Each preferred term's weight and values."""
    terms = dig(pod, "spec", "affinity", "nodeAffinity", PREFERRED) or ()
    return [(t["weight"], next(iter(t["preference"].values()))[0]["values"]) for t in terms]


class Store:
    """The cluster `demo`. Its servers run beside the lab, and the NameNode's pod leads to them."""

    def __init__(self, kube, hosts):
        self._kube, self._hosts = kube, hosts
        self._directory = kube.lab / f"store-{kube.namespace}"
        self._directory.mkdir()
        self._group = ProcessGroup(self._directory)

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self._group.close()
            raise
        return self

    def __exit__(self, *_):
        self._group.close()

    def write(self, *files):
        """Each file is a path, the host that gets its one copy, and a size."""
        variables = (f"{name}={value}" for name, value in self._environment.items())
        self._kube.run("env", *variables, sys.executable, "-c", _WRITE, stdin=json.dumps(files))

    def _start(self):
        kube, pod = self._kube, "pod/demo-namenode-0"
        kube.apply(namenode())
        until(lambda: dig(kube.get(pod), "spec", "nodeName"), 120, "the NameNode's pod", POLL)
        token = secret_text(kube.get("secret/demo-client"), "CRAIL_TOKEN")
        self._environment = {"CRAIL_URL": f"crail://{HUB}:9060", "CRAIL_TOKEN": token}
        self.namenode = self._serve("namenode", "namenode", f"--listen={HUB}:9060")
        self.namenode.wait_until_ready()
        options = "--listen=127.0.0.1:0", "--capacity=32Mi"
        started = [self._serve("datanode", h, f"--location={h}", *options) for h in self._hosts]
        for server in started:
            server.wait_until_ready()
        running = {"name": kube.get(pod)["spec"]["containers"][0]["name"], "state": {"running": {}}}
        status = {
            "phase": "Running",
            "podIP": HUB,
            "podIPs": [{"ip": HUB}],
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [running | {"ready": True}],
        }
        kube.patch(pod, {"status": status}, "--subresource=status")
        until(lambda: dig(kube.get("namenode/demo"), "status", "clusterId"), 60, "an answer", POLL)

    def _serve(self, role, name, *options):
        arguments = [role, f"--dir={self._directory / name}", *options]
        log = self._kube.lab / f"log/{self._kube.namespace}-{name}.log"
        environment = self._kube.env | self._environment
        return self._group.start(arguments, environment, log, self._kube.command())

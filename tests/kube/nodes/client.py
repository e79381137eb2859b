"""A pod that uses a cluster as a job would, but with no location, so that its writes spread."""

import json
import textwrap

from tests.lab.kube import CHART, IMAGE, POLL, SYSTEM
from tests.lab.objects import pod
from tests.waiting import until

_FILES = """
import crail, json, random
fs = crail.connect()
sizes = [0, 100, 20_000, 300_000, *[3_000_000] * 8]
files = {f"/data/{n}": random.Random(n).randbytes(size) for n, size in enumerate(sizes)}
"""


class Client:
    def __init__(self, kube, host, local_access=False, image=IMAGE, token_file=False):
        self._kube = kube
        self._name = f"client-{host}"
        container = {
            "name": "main",
            "image": image,
            "command": ["sleep", "infinity"],
            "envFrom": [{"secretRef": {"name": "demo-client"}}],
        }
        spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
        if local_access:
            container["volumeMounts"] = [{"name": "crail", "mountPath": "/run/crail"}]
            spec["volumes"] = [{"name": "crail", "hostPath": {"path": "/run/crail"}}]
        if token_file:
            container["env"] = [{"name": "CRAIL_TOKEN_FILE", "value": "/etc/crail/CRAIL_TOKEN"}]
            container["volumeMounts"] = [{"name": "token", "mountPath": "/etc/crail"}]
            spec["volumes"] = [{"name": "token", "secret": {"secretName": "demo-client"}}]
        kube.apply(pod(self._name, host, **spec))
        kube.kubectl("wait", "--for=condition=Ready", f"pod/{self._name}", "--timeout=90s")

    def run(self, code):
        """Runs Python with `fs` and `files` at hand."""
        program = _FILES + textwrap.dedent(code)
        return self._kube.kubectl("exec", self._name, "--", "python3", "-c", program)

    def store(self):
        self.run("fs.put_many(files)")

    def verify(self):
        """Checks every byte. The block bytes that each transport moved."""
        check = """
            for path, data in files.items():
                assert fs.get(path) == data, path
            print(json.dumps(fs.counters()))
        """
        return json.loads(self.run(check))

    def status(self):
        return json.loads(self._kube.kubectl("exec", self._name, "--", "crail", "status", "--json"))


def on(host):
    return {"nodeSelector": {"kubernetes.io/hostname": host}}


def install_operator(kube, host, image=IMAGE, chart=CHART, settings=()):
    """Installs or upgrades the chart, and waits: for one pod on `host`, or else for the default."""
    pinned = ["replicas=1", rf"nodeSelector.kubernetes\.io/hostname={host}"] if host else []
    repository, _, tag = image.rpartition(":")
    kube.install(
        f"image.repository={repository}",
        f"image.tag={tag}",
        "deadNodeGraceSeconds=2",
        *pinned,
        *settings,
        chart=chart,
    )
    kube.within(SYSTEM).kubectl("rollout", "status", "deploy/crail-operator", "--timeout=3m")


def stop_operator(kube):
    """Stops the operator's pod while it has the rights to release its Lease for the next one."""
    system = kube.within(SYSTEM)
    system.kubectl("scale", "deploy/crail-operator", "--replicas=0")
    until(lambda: not system.items("pods"), what="the operator to stop", interval=POLL)


def all_ready(kube, *resources):
    for resource in resources or ("namenode/demo", "datanode/demo"):
        kube.await_reason(resource, "Ready", timeout=150)

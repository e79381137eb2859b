"""A pod that uses a cluster as a job would, but with no location, so that its writes spread."""

import json
import textwrap

from tests.lab.kube import IMAGE
from tests.lab.objects import pod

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

    def crail(self, *arguments):
        return self._kube.kubectl("exec", self._name, "--", "crail", *arguments)

    def status(self):
        return json.loads(self.crail("status", "--json"))

    def delete(self):
        self._kube.kubectl("delete", "pod", self._name)

"""The servers, started as the kubelet would start the operator's pods for `spec.rdma`."""

import contextlib
import json
import os
import re
import shutil
import struct
import subprocess
import sysconfig
import urllib.error
import urllib.request
from pathlib import Path

import pytest

import crail
from crail_operator.manifests.pods import RDMA_PYTHON, main_container
from tests.data import KIB, MIB, noise
from tests.lab.objects import VF, datanode, namenode
from tests.rdma.tools import first_copy, memory
from tests.unit.operator.views import template
from tests.waiting import until

POD_ADDRESS = os.environ.get("RDMA_VM_ADDR1")
SECRET = {"CRAIL_URL": "crail://127.0.0.1:9060", "CRAIL_TOKEN": "a-token-from-the-secret"}
RDMA = {"resourceName": VF, "network": "sriov-rdma"}
PCI = "0000:3b:00.2"
FROM_THE_DEVICE_PLUGIN = {
    "PCIDEVICE_NVIDIA_COM_RDMA_VF": PCI,
    "PCIDEVICE_NVIDIA_COM_RDMA_VF_INFO": json.dumps({PCI: {"rdma": {"rdma_dev": "rxe0"}}}),
}
FROM_MULTUS = [
    {"name": "cilium", "interface": "eth0", "ips": ["10.244.1.7"], "default": True},
    {"name": "default/sriov-rdma", "interface": "roce0", "ips": [POD_ADDRESS]},
]

pytestmark = pytest.mark.skipif(not POD_ADDRESS, reason="it rearranges the machine: guest only")


def install_image():
    """As the Dockerfile does, but with this checkout and its virtualenv for packages."""
    python = Path(RDMA_PYTHON)
    packages = python.parents[1] / "lib/python3.11/site-packages"
    python.parent.mkdir(parents=True)
    packages.mkdir(parents=True)
    (python.parents[1] / "pyvenv.cfg").write_text("home = /usr/bin\n")
    folders = Path(sysconfig.get_path("platlib")), Path(crail.__file__).parents[1]
    (packages / "crail.pth").write_text("\n".join(map(str, folders)))
    for parent in {parent for folder in folders for parent in folder.parents}:
        if not parent.stat().st_mode & 0o001:
            parent.chmod(parent.stat().st_mode | 0o001)
    shutil.copy("/usr/bin/python3", python)
    cap_ipc_lock_ep = struct.pack("<5I", 0x02000001, 1 << 14, 0, 0, 0)
    os.setxattr(python, "security.capability", cap_ipc_lock_ep)


class Pod:
    def __init__(self, manifest, directory):
        pod = template(manifest).member(0, "node1", 0)
        self.container, self.files = main_container(pod), []
        self.fields = {"metadata.name": pod["metadata"]["name"], "spec.nodeName": "node1"}
        self.environment = dict(FROM_THE_DEVICE_PLUGIN)
        for variable in self.container["env"]:
            self.environment[variable["name"]] = self._value(variable)
        own, shared = self.container["securityContext"], pod["spec"]["securityContext"]
        assert (own["allowPrivilegeEscalation"], own["capabilities"]["drop"]) == (False, ["ALL"])
        added = "".join(f",+{name.lower()}" for name in own["capabilities"]["add"])
        self.user = shared["runAsUser"]
        runtime = ["unshare", "--mount", "sh", "-ec", self._mounts(pod, directory), "-"]
        runtime += ["prlimit", f"--memlock={64 * KIB}", "setpriv", "--no-new-privs"]
        runtime += [f"--reuid={self.user}", f"--regid={shared['runAsGroup']}", "--clear-groups"]
        runtime += [f"--bounding-set=-all{added}"]
        command = map(self._expand, self.container["command"] + self.container["args"])
        environment = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", **self.environment}
        self.process = subprocess.Popen([*runtime, *command], env=environment, cwd="/")

    def readiness(self):
        assert self.process.poll() is None, "the container has ended"
        probe = self.container["readinessProbe"]["httpGet"]
        (port,) = (
            p["containerPort"] for p in self.container["ports"] if p["name"] == probe["port"]
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return opener.open(f"http://127.0.0.1:{port}{probe['path']}").read().decode().strip()
        except urllib.error.HTTPError as refusal:
            return refusal.read().decode().strip()
        except urllib.error.URLError:
            return None

    def close(self):
        self.process.kill()
        self.process.wait()

    def _mounts(self, pod, directory):
        script, volumes = [], {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        # The checkout may lie under /tmp, which therefore stays as it is.
        for mount in (m for m in self.container["volumeMounts"] if m["mountPath"] != "/tmp"):
            source = directory / self.fields["metadata.name"] / mount["name"]
            source.mkdir(parents=True)
            source.chmod(0o777)
            for item in volumes[mount["name"]].get("downwardAPI", {}).get("items", ()):
                assert "k8s.v1.cni.cncf.io/network-status" in item["fieldRef"]["fieldPath"]
                self.files.append(source / item["path"])
                self.files[-1].touch()
            if "secret" in volumes[mount["name"]]:
                (source / "tokens").write_text(SECRET["CRAIL_TOKEN"])
            Path(mount["mountPath"]).mkdir(parents=True, exist_ok=True)
            script.append(f"mount --bind {source} {mount['mountPath']}")
        return "; ".join([*script, 'exec "$@"'])

    def _value(self, variable):
        match variable:
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                return self.fields[path]
            case {"valueFrom": {"secretKeyRef": {"key": key}}}:
                return SECRET[key]
        return self._expand(variable["value"])

    def _expand(self, text):
        return re.sub(r"\$\((\w+)\)", lambda name: self.environment[name[1]], text)


def test_the_operators_pods_serve_rdma():
    install_image()
    manifests = namenode(rdma=RDMA, rpc={"affinity": [1], "maxInline": 64}), datanode(rdma=RDMA)
    with contextlib.ExitStack() as stack:
        pods = [
            stack.enter_context(contextlib.closing(Pod(manifest, Path("/dev/shm/pods"))))
            for manifest in manifests
        ]
        # Multus answers only after the containers have started.
        until(lambda: "RDMA" in (pods[1].readiness() or ""), timeout=120, interval=0.5)
        for pod in pods:
            for file in pod.files:
                file.write_text(json.dumps(FROM_MULTUS))
        until(lambda: all(pod.readiness() == "ready" for pod in pods), timeout=120, interval=0.5)

        with crail.connect(SECRET["CRAIL_URL"], SECRET["CRAIL_TOKEN"], "rdma") as fs:
            fs.put("/file", data := noise(2 * MIB))
            assert fs.get("/file") == data
            assert fs.counters()["rdma"] == 4 * MIB
            assert fs._session.namenode.greeting.rdma == f"{POD_ADDRESS}:9060"
            assert first_copy(fs, "/file")[1].contact.rdma == f"{POD_ADDRESS}:9061"
        assert os.sched_getaffinity(pods[0].process.pid) == {1}
        assert memory("VmPin", pods[1].process.pid) > 64 * MIB
        for pod in pods:
            assert f"Uid:\t{pod.user}\t" in Path(f"/proc/{pod.process.pid}/status").read_text()
            pod.process.terminate()
        assert [pod.process.wait(60) for pod in pods] == [0, 0]

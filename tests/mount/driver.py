"""The CSI plugin as a real process, and pods of real cgroups, with the test as their kubelet."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import grpc

from crail_csi import DRIVER, fuse, protocol
from tests.waiting import until

NODE = "host0"
_SYSTEM = [
    part for path in ("/usr", "/bin", "/lib", "/lib64") for part in ("--ro-bind-try", path, path)
]


def own_cgroup():
    """The one that holds this process's memory, and whether it is of cgroup v1."""
    paths = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    if "memory" in paths:
        return Path(f"/sys/fs/cgroup/memory{paths['memory']}"), True
    return Path(f"/sys/fs/cgroup{paths['']}"), False


def members(cgroup):
    with contextlib.suppress(FileNotFoundError):
        return [int(pid) for pid in (cgroup / "cgroup.procs").read_text().split()]
    return []


def remove_cgroup(cgroup):
    def removed(directory):
        for pid in members(directory):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            directory.rmdir()
        return not directory.exists()

    for directory, _, _ in os.walk(cgroup, topdown=False):
        until(lambda directory=directory: removed(Path(directory)))


class Driver:
    def __init__(self):
        self.root = Path(tempfile.mkdtemp(prefix="crail-csi-"))
        subprocess.run(["mount", "-t", "tmpfs", "--make-shared", "node", self.root], check=True)
        self.sockets, self.state, self.log = (self.root / n for n in ("run", "state", "log"))
        self.sockets.mkdir(mode=0o755)
        parent, self.is_v1 = own_cgroup()
        self.cgroup = self._cgroups = parent / self.root.name
        self.cgroup.mkdir()
        if self.is_v1:
            self._cgroups = self.root / "cgroups"
            self._cgroups.mkdir()
            (self._cgroups / "memory").symlink_to(self.cgroup)
        self.start()

    def start(self):
        options = {
            "node": NODE,
            "registry": self.root,
            "state": self.state,
            "cgroups": self._cgroups,
            "socket-dir": self.sockets,
        }
        command = [sys.executable, "-m", "crail_csi", *(f"--{k}={v}" for k, v in options.items())]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, stderr=log)
        until(self._answers, what="the driver to listen")

    def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        return self.process.wait(30)

    def call(self, method, **fields):
        service = next(name for name, methods in protocol.SERVICES.items() if method in methods)
        request, response = (protocol.MESSAGES[name] for name in protocol.SERVICES[service][method])
        with grpc.insecure_channel(f"unix:{self.root}/{DRIVER}.sock") as channel:
            stub = channel.unary_unary(f"/{service}/{method}")
            return response.FromString(stub(request(**fields).SerializeToString(), timeout=60))

    def close(self):
        self.stop()
        remove_cgroup(self.cgroup)
        subprocess.run(["umount", "--lazy", self.root], check=True)
        self.root.rmdir()

    def _answers(self):
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(grpc.RpcError):
            return self.call("GetInfo").name == DRIVER
        return False


class Pod:
    """It has one volume. Unless it is `isolated`, its network is the test's."""

    def __init__(self, driver, secret, attributes=None, isolated=False, **request):
        self.driver, self._request, self._isolated = driver, request, isolated
        self.secret, self.attributes = dict(secret), attributes or {}
        uid = str(uuid.uuid4())
        self.cgroup = driver.cgroup / f"kubepods.slice/kubepods-pod{uid.replace('-', '_')}.slice"
        self.cgroup.mkdir(parents=True)
        self.target = driver.root / f"pods/{uid}/volumes/kubernetes.io~csi/store/mount"
        self.target.parent.mkdir(parents=True)
        self.containers = []

    def publish(self):
        """Returns the error that would become an Event, or None."""
        info = {"csi.storage.k8s.io/pod.namespace": "team", "csi.storage.k8s.io/pod.name": "job"}
        maps = {"secrets": self.secret, "volume_context": self.attributes | info}
        listed = {n: [{"key": k, "value": v} for k, v in m.items()] for n, m in maps.items()}
        try:
            self.driver.call(
                "NodePublishVolume", target_path=str(self.target), **listed, **self._request
            )
        except grpc.RpcError as error:
            return f"{error.code().name}: {error.details()}"
        return None

    def unpublish(self):
        self.driver.call("NodeUnpublishVolume", target_path=str(self.target))

    def start_sandbox(self):
        assert self.publish() is None
        self.sandbox = self._contain(*["--unshare-net"] * self._isolated)
        return self

    def start_container(self, user=1234, read_only=False):
        """As with HostToContainer, it sees later mounts too."""
        identity = f"--reuid={user}", f"--regid={user}", "--clear-groups"
        bind = "--ro-bind" if read_only else "--bind"
        self.main = self._contain(bind, self.target, "/store", "setpriv", *identity)
        return self

    def start(self):
        return self.start_sandbox().start_container()

    def await_problem(self):
        return until(self.publish, what="publishing to fail", interval=0.2)

    def daemons(self):
        return [pid for each in self.cgroup.glob("crail-*") for pid in members(each)]

    def daemon(self):
        return until(lambda: len(pids := self.daemons()) == 1 and pids[0], what="one process")

    def layers(self):
        return fuse.layers(str(self.target))

    def close(self):
        for container in self.containers:
            container.kill()
        self.unpublish()
        for container in self.containers:
            container.close()
        remove_cgroup(self.cgroup)
        shutil.rmtree(self.target.parents[3])

    def _contain(self, *arguments):
        cgroup = self.cgroup / f"container-{len(self.containers)}"
        self.containers.append(Container(cgroup, arguments))
        return self.containers[-1]


class Container:
    """A shell with a root of its own, which keeps its open files from one command to the next."""

    def __init__(self, cgroup, arguments):
        self._launcher = subprocess.Popen(
            ["bwrap", *_SYSTEM, "--dev", "/dev", "--chdir", "/", *arguments, "bash"],
            env={"PATH": "/usr/bin:/bin"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.pid = int(self.run("echo $$"))
        cgroup.mkdir()
        (cgroup / "cgroup.procs").write_text(str(self.pid))

    def send(self, line):
        print(line, file=self._launcher.stdin, flush=True)

    def read_line(self):
        return self._launcher.stdout.readline().strip()

    def run(self, command):
        """Returns its output and its errors."""
        self.send(f"{command}\necho; echo END")
        lines = []
        while (line := self._launcher.stdout.readline()) not in ("END\n", ""):
            lines.append(line)
        return "".join(lines).strip()

    def has_ended(self):
        return self._launcher.poll() is not None

    def kill(self):
        if not self.has_ended():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def close(self):
        self._launcher.wait(30)
        self._launcher.stdout.close()
        self._launcher.stdin.close()

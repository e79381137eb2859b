"""Driving a Kubernetes cluster, and an operator process, from tests and benchmarks."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from crail_operator.api.objects import condition
from tests.waiting import until

ROOT = Path(__file__).parents[2]
KUBE_LAB = str(ROOT / "tests/lab/kube-lab")
CHART = str(ROOT / "charts/crail-operator")
HUB = "10.77.0.1"  # The lab's own address, within its network namespace.
SYSTEM = "crail-system"
MEMBER_CLASS = f"crail-operator-{SYSTEM}-member"
IMAGE = os.environ.get("CRAIL_TEST_IMAGE", "crail-operator:test")
# Seconds between polls that run kubectl. Back to back, they would take a core from the cluster.
POLL = 0.3

_FETCH = "import sys, urllib.request as u; sys.stdout.buffer.write(u.urlopen(sys.argv[1]).read())"


class CommandError(Exception):
    pass


def why_no_lab(nodes):
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    if not (cache / "kube-lab/tools/bin/coredns").exists() and not shutil.which("micromamba"):
        return "the Kubernetes lab installs its tools with micromamba: put that on PATH"
    if nodes and not (
        os.geteuid() == 0
        and shutil.which("apt-get")
        and ":memory:" in Path("/proc/self/cgroup").read_text()
    ):
        return (
            "the lab's nodes need root, Debian 12 and cgroup v1: or set CRAIL_TEST_KUBECONFIG and"
            " CRAIL_TEST_IMAGE to use a throwaway cluster of three nodes, such as kind's"
        )
    if os.geteuid() and subprocess.run(["unshare", "-rnm", "true"], check=False).returncode:
        return "the Kubernetes lab needs root or user namespaces: allow `unshare -rnm`"
    return None


@dataclass(frozen=True)
class Kubernetes:
    env: dict
    lab: Path | None = None  # None for a cluster that the user named.
    namespace: str = "default"

    def within(self, namespace):
        return replace(self, namespace=namespace)

    def command(self, *args):
        """`args`, made to run where the cluster's API and pods answer."""
        return [*([KUBE_LAB, "exec"] if self.lab else []), *map(str, args)]

    def _run(self, command, stdin=None):
        done = subprocess.run(
            command, input=stdin, env=self.env, text=True, capture_output=True, check=False
        )
        if done.returncode:
            raise CommandError(f"{done.stdout[-3000:]}{done.stderr[-3000:]}")
        return done.stdout

    def control(self, *args):
        return self._run([KUBE_LAB, *map(str, args)])

    def run(self, *args, stdin=None):
        return self._run(self.command(*args), stdin)

    def kubectl(self, *args, stdin=None):
        return self.run("kubectl", "-n", self.namespace, *args, stdin=stdin)

    def helm(self, *args):
        return self.run("helm", "--namespace", SYSTEM, *args)

    def fetch(self, url):
        return self.run(sys.executable, "-c", _FETCH, url)

    def install(self, *settings, chart=CHART):
        values = [f"--set={setting}" for setting in settings]
        self.helm("upgrade", "--install", "crail-operator", chart, "--create-namespace", *values)

    def apply(self, *objects, verb=("apply",)):
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        return self.kubectl(*verb, "-f", "-", stdin=json.dumps(listed))

    def patch(self, what, changes, *options):
        self.kubectl("patch", what, "--type=merge", "-p", json.dumps(changes), *options)

    def get(self, what):
        return json.loads(self.kubectl("get", what, "-o=json", "--ignore-not-found") or "null")

    def items(self, kind, *options):
        found = json.loads(self.kubectl("get", kind, "-o=json", *options))["items"]
        return {item["metadata"]["name"]: item for item in found}

    def pods(self, component="datanode"):
        return self.items("pods", f"-l=app.kubernetes.io/component={component}")

    def events(self, reason):
        found = self.items("events", f"--field-selector=reason={reason}").values()
        return [event["message"] for event in found]

    def await_reason(self, what, reason, saying="", timeout=90):
        """Wait until the Ready condition, for the present spec, has this reason. Its message."""
        last = {}

        def reached():
            found = self.get(what)
            last.update(condition(found, "Ready"))
            current = last.get("observedGeneration") == found["metadata"]["generation"]
            return current and last["reason"] == reason and saying in last["message"]

        try:
            until(reached, timeout=timeout, what=f"{what} to be {reason} ({saying})", interval=POLL)
        except BaseException as error:
            error.add_note(f"its condition: {last}")
            raise
        return last["message"]

    @contextlib.contextmanager
    def temporary_namespace(self, name):
        self.kubectl("create", "namespace", f"crail-test-{name}")
        kube = self.within(f"crail-test-{name}")
        try:
            yield kube
        finally:
            print(kube.kubectl("get", "crail,pods,events", "-o=wide"))  # Shown if a test failed.
            kube.discard_namespace()

    def discard_namespace(self):
        """Deletes the namespace, and its pods without their grace periods."""
        self.kubectl("delete", "crail", "--all", "--wait=false")
        self.kubectl("delete", "pods", "--all", "--force", "--grace-period=0", "--wait=false")
        self.kubectl("delete", "namespace", self.namespace, "--wait=false", "--ignore-not-found")

    def requests(self):
        """What service accounts, and so the operator, have asked of the lab's API server."""
        lines = (self.lab / "log/audit.log").read_text().splitlines(keepends=True)
        entries = (json.loads(line) for line in lines if line.endswith("\n"))
        return [(e["verb"], e["objectRef"]["resource"]) for e in entries if "objectRef" in e]


@contextlib.contextmanager
def running_lab(nodes):
    with tempfile.TemporaryDirectory(prefix="kube-lab-") as directory:
        lab = Path(directory, "lab")
        kube = Kubernetes(os.environ | {"KUBE_LAB_DIR": str(lab)}, lab)
        kube.control("setup", "--nodes", nodes)
        try:
            kube.control("up", "--nodes", nodes)
            yield kube
        finally:
            kube.control("down")


class Operator:
    """The operator as a process beside the lab, with just the rights that the chart gives it."""

    _ports = itertools.count(18000, 2)

    def __init__(self, kube, identity, *options):
        port = next(self._ports)
        self.health = f"http://127.0.0.1:{port}/healthz"
        self.metrics = f"http://127.0.0.1:{port + 1}/metrics"
        self.log = kube.lab / f"log/operator-{identity}.log"
        self.log.touch()
        self._kube = kube
        self._kubeconfig = kube.lab / f"operator-{identity}.json"
        self.sign_in()
        self._command = kube.command(
            *("env", f"KUBECONFIG={self._kubeconfig}", f"POD_ID={identity}"),
            Path(sys.executable).with_name("crail-operator"),
            *(f"--health-port={port}", f"--metrics-port={port + 1}", f"--namespace={SYSTEM}"),
            *(f"--image={IMAGE}", f"--priority-class={MEMBER_CLASS}"),
            *("--log-level=debug", *options),
        )
        self.process = None

    def sign_in(self):
        config = json.loads(self._kube.kubectl("config", "view", "--raw", "-o=json"))
        token = self._kube.within(SYSTEM).kubectl("create", "token", "crail-operator")
        config["users"][0]["user"] = {"token": token.strip()}
        self._kubeconfig.write_text(json.dumps(config))

    def start(self):
        if self.process is None:
            with self.log.open("a") as log:
                self.process = subprocess.Popen(self._command, env=self._kube.env, stderr=log)
        return self

    def stop(self, how=signal.SIGKILL):
        if self.process:
            self.process.send_signal(how)
            self.process.wait(30)
            self.process = None

    def steps(self):
        """The actions that it has carried out, apart from reports."""
        done = (line.partition(" done: ")[2] for line in self.log.read_text().splitlines())
        return [step for step in done if step and "SetStatus" not in step]

    def kill_at_every_step(self, finished, timeout):
        """Start it, and kill it once it does anything, until `finished()`. How often it died."""
        kills = 0
        while not self._step_or_finish(finished, timeout):
            self.stop()
            kills += 1
        return kills

    def _step_or_finish(self, finished, timeout):
        before = len(self.steps())
        self.start()
        stepped = threading.Event()
        # `finished` is slow, so another thread polls it: the kill must come before the next step.
        with ThreadPoolExecutor(1) as poller:

            def poll_until_finished():
                while not finished() and not stepped.wait(POLL):
                    pass

            def happened():
                nonlocal log_size
                if (size := self.log.stat().st_size) != log_size:
                    log_size = size
                    if len(self.steps()) > before:
                        self.process.kill()
                        return "step"
                return polling.done() and "finish"

            log_size, polling = None, poller.submit(poll_until_finished)
            try:
                outcome = until(happened, timeout, "a step or the end", interval=0.005)
            finally:
                stepped.set()
        polling.result()
        return outcome == "finish"

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop(signal.SIGTERM)

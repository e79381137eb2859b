"""One pod's volume, and the thread that keeps it served.

The pod's network does not exist until the kubelet has its volumes. So the mount is made first, and
whoever touches it waits. Once the sandbox is there, a process starts in its network and is given
the mount. If that fails the mount is cut, and the kubelet cannot create containers with it until
an attempt succeeds. The kubelet publishes a volume again each time it syncs the pod. That brings
the Secret as it is now, and is the plugin's chance to fail with a cause, which becomes an Event.
"""

import logging
import os
import shutil
import threading
import time
from pathlib import Path

from crail.wire.errors import describe
from crail_csi import fuse, sandbox
from crail_csi.daemon import Daemon, StartError
from crail_csi.inspector import Inspector
from crail_csi.pods import Pod
from crail_csi.spec import VolumeSpec, pod_uid

log = logging.getLogger(__name__)

_SPEC = "spec.json"
_SANDBOX_SECONDS = 60
_FIRST_ANSWER_SECONDS = 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
# A process that waits for an answer from a mount cannot end, not even by SIGKILL. So the mount is
# cut when a pod's containers have been ending for this long. One that exits by itself may still be
# closing its files, and gets the time to outlast a failover.
_ENDING_SECONDS = {"killed": 5, "exiting": 60}
_STOP_SECONDS = 20


class Volume:
    """It keeps all that a later plugin needs in `directory`, which only root may enter."""

    def __init__(self, spec: VolumeSpec, node: sandbox.Node, directory: Path) -> None:
        self.spec = spec
        self._pod = Pod(node.cgroups, pod_uid(spec.target))
        self._directory, self._files = directory, directory / "files"
        self._files.mkdir(parents=True, exist_ok=True)
        self._files.chmod(0o755)
        self._save(spec)
        # The descriptor of a mount that no process serves yet.
        self._waiting = None if fuse.layers(spec.target) else fuse.mount(spec)
        self._daemon = Daemon(spec.label, node, self._pod, directory, self._report)
        self._inspector = Inspector(self._pod, self._files / sandbox.INSPECTOR)
        self._problem = ""
        self._pause = 0.0
        self._is_read_ahead_wide = False
        self._stopped, self._woken = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._supervise, name=spec.label, daemon=True)
        self._thread.start()

    @classmethod
    def adopt(cls, node: sandbox.Node, directory: Path) -> "Volume":
        """Takes over what an earlier plugin has published."""
        spec = VolumeSpec.model_validate_json((directory / _SPEC).read_bytes())
        token = (directory / "files" / sandbox.TOKEN).read_text()
        return cls(spec.model_copy(update={"token": token}), node, directory)

    def update(self, spec: VolumeSpec) -> None:
        """A running process reads the token's file again. The rest applies to the next one."""
        if spec != self.spec:
            log.info("%s: its Secret has changed", spec.label)
            self._save(spec)
            self.spec, self._problem = spec, ""
            self._woken.set()

    def take_problem(self) -> str:
        """Each is told once. While publishing fails, the kubelet may not make a new sandbox."""
        problem, self._problem = self._problem, ""
        return problem

    def stop(self) -> None:
        """Ends its process. The pod's network has gone by now, so nothing more could be stored."""
        self._stopped.set()
        self._woken.set()
        self._daemon.cgroup.remove()
        self._thread.join(_STOP_SECONDS)
        if self._thread.is_alive():
            raise TimeoutError(f"{self.spec.label} is still being stopped")

    def _save(self, spec: VolumeSpec) -> None:
        _replace(self._files / sandbox.TOKEN, spec.token)
        _replace(self._files / sandbox.RESOLVER, sandbox.resolver_settings(spec))
        _replace(self._directory / _SPEC, spec.model_dump_json())

    def _supervise(self) -> None:
        while not self._stopped.is_set():
            try:
                if self._daemon.runs_after(0) or self._start():
                    self._watch()
            except Exception as error:
                if not isinstance(error, StartError | OSError):
                    log.exception("%s: unexpected error", self.spec.label)
                self._report(describe(error))
                self._cut_waiting_mount()
            self._woken.wait(self._pause)
            self._woken.clear()
            self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        self._cut_waiting_mount()
        self._daemon.cgroup.remove()
        self._daemon.close()
        self._inspector.close()

    def _start(self) -> bool:
        if (network := self._await_sandbox()) is None:
            return False
        was_failing = self._waiting is None
        try:
            self._daemon.start(self.spec, self._files, network, self._take_mount, self._stopped)
        finally:
            os.close(network)
        if was_failing:
            self._problem = ""
        log.info("%s: mounted %s from %s", self.spec.label, self.spec.path, self.spec.url)
        # The process's first answer narrows the read-ahead again, so it is widened a second time.
        deadline = time.monotonic() + _FIRST_ANSWER_SECONDS
        while self._is_read_ahead_wide and time.monotonic() < deadline:
            if not self._daemon.runs_after(0.05) or fuse.widen_read_ahead(self.spec.target):
                break
        return True

    def _await_sandbox(self) -> int | None:
        deadline = time.monotonic() + _SANDBOX_SECONDS
        while (network := self._pod.open_network()) is None:
            if self._waiting is not None and time.monotonic() > deadline:
                self._report(
                    "the volume waits for the pod's sandbox, so see the pod's other Events; "
                    "if the runtime is CRI-O, set shareProcessNamespace in the pod's spec"
                )
                self._cut_waiting_mount()
            if self._stopped.wait(1 if self._waiting is None else 0.1):
                return None
        return network

    def _watch(self) -> None:
        """Returns when the process has ended, or has been ended because the pod is ending."""
        began = last_running = time.monotonic()
        network = self._daemon.cgroup.network()
        while self._daemon.runs_after(1) and not self._stopped.is_set():
            networks, ending = self._pod.observe()
            if (now := time.monotonic()) - began > _LONGEST_PAUSE:
                self._pause = 0
            if not ending:
                last_running = now
                if network not in networks:
                    log.info("%s: the pod's sandbox has ended", self.spec.label)
                    return self._daemon.cgroup.remove()
            elif now - last_running > _ENDING_SECONDS[ending]:
                log.warning("%s: cutting the mount so that its containers can end", self.spec.label)
                return self._daemon.cgroup.remove()
        if not self._stopped.is_set():
            self._report(f"{self._daemon.describe_end()}. The mount is made again")
            # From now on, programs wait for the next process rather than fail.
            self._waiting = fuse.mount(self.spec, self._pod.containers())
        return None

    def _take_mount(self) -> int:
        waiting, self._waiting = self._waiting, None
        device = fuse.mount(self.spec, self._pod.containers()) if waiting is None else waiting
        self._is_read_ahead_wide = fuse.widen_read_ahead(self.spec.target)
        return device

    def _cut_waiting_mount(self) -> None:
        if self._waiting is not None:
            os.close(self._waiting)
            self._waiting = None

    def _report(self, problem: str) -> None:
        if not self._stopped.is_set():
            log.warning("%s: %s", self.spec.label, problem)
            self._problem = problem


def discard(target: str, directory: Path) -> None:
    """Removes whatever is left of a volume that is not running."""
    fuse.unmount(target)
    if directory.exists():
        shutil.rmtree(directory)


def _replace(path: Path, text: str) -> None:
    new = path.with_suffix(".new")
    new.write_text(text)
    new.chmod(0o644)
    new.rename(path)

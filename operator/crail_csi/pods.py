"""A pod as its node sees it: a cgroup, with one beneath it for each container and each mount.

The kubelet makes the pod's cgroup at once, and the sandbox only when it has the pod's volumes.
"""

import contextlib
import os
import re
import signal
import time
from pathlib import Path

from crail_csi.processes import Ending, Process, unless_gone

_MOUNT_PREFIX = "crail-mount-"
# By the kubelet's drivers cgroupfs and systemd: pod<uid> and kubepods-burstable-pod<uid>.slice.
_POD_NAME = re.compile(r"(?:.*-)?pod([0-9a-f_-]{32,36})(?:\.slice)?")
_DEEPEST_POD = 6
_KILL_SECONDS = 5.0


class Pod:
    def __init__(self, cgroups: Path, uid: str) -> None:
        self._is_v2 = (cgroups / "cgroup.controllers").exists()
        self._cgroups = cgroups
        self._root = cgroups if self._is_v2 else cgroups / "memory"
        if not (found := _find(self._root, uid)):
            remedy = "if this lasts, turn on the kubelet's cgroupsPerQOS"
            raise LookupError(f"the pod has no cgroup yet; {remedy}")
        self.directory = found
        # The first process of each container, and those that are known to be inside theirs.
        self._firsts: dict[str, Process] = {}
        self._inside: set[Process] = set()

    def containers(self) -> list[Process]:
        """The first process of each that is running, beginning with the sandbox."""
        return [process for process in self._first_processes() if process in self._inside]

    def has_thread(self, thread: int) -> bool:
        with unless_gone():
            cgroups = Path(f"/proc/{thread}/cgroup").read_bytes()
            return os.fsencode(f"/{self.directory.name}/") in cgroups
        return False

    def open_network(self) -> int | None:
        """A descriptor of the sandbox's network namespace, if there is a sandbox."""
        containers = self.containers()
        return containers[0].open_network() if containers else None

    def observe(self) -> tuple[set[int | None], Ending | None]:
        """Its network namespaces, and whether all its containers but the sandbox are ending."""
        endings = {process: process.ending() for process in self._first_processes()}
        containers = [each for each in endings if endings[each] or each in self._inside]
        networks = {process.network() for process in containers}
        states = [endings[process] for process in containers]
        if not any(states) or not all(states[1:]):
            return networks, None
        return networks, "killed" if "killed" in states else "exiting"

    def limits(self) -> dict[Path, str]:
        """Its cgroups for memory and CPU, each with the path at which a container has its own."""
        if self._is_v2:
            return {self.directory: "/sys/fs/cgroup"}
        return {self._in(name): f"/sys/fs/cgroup/{name}" for name in ("memory", "cpu")}

    def other_hierarchies(self) -> list[Path]:
        """With cgroup v1, the pod's cgroups for everything but memory."""
        names = [] if self._is_v2 else [each.name for each in self._cgroups.iterdir()]
        return [self._in(name) for name in names if name != "memory" and self._in(name).is_dir()]

    def _in(self, hierarchy: str) -> Path:
        return self._cgroups / hierarchy / self.directory.relative_to(self._root)

    def _first_processes(self) -> list[Process]:
        """The oldest process of each container, and the sandbox's before the others."""
        firsts = {}
        with unless_gone():
            for entry in list(os.scandir(self.directory)):
                if entry.is_dir() and not entry.name.startswith(_MOUNT_PREFIX):
                    pids, known = _members(Path(entry)), self._firsts.get(entry.name)
                    if known and known.pid in pids:
                        firsts[entry.name] = known
                    elif found := min(filter(None, map(Process.find, pids)), default=None):
                        firsts[entry.name] = found
        self._firsts = firsts
        self._inside = {p for p in firsts.values() if p in self._inside or p.has_own_root()}
        return sorted(firsts.values())


class MountCgroup:
    """Holds the process of one mount, so that any later plugin can find it."""

    def __init__(self, pod: Pod, name: str) -> None:
        self._pod = pod
        self._directory = pod.directory / f"{_MOUNT_PREFIX}{name}"

    def add(self, pid: int) -> None:
        """Takes a process out of all the plugin's cgroups, whose members end with the plugin."""
        self._directory.mkdir(exist_ok=True)
        for directory in self._directory, *self._pod.other_hierarchies():
            (directory / "cgroup.procs").write_text(str(pid))

    def network(self) -> int | None:
        processes = filter(None, map(Process.find, _members(self._directory)))
        return next(filter(None, map(Process.network, processes)), None)

    def was_out_of_memory(self) -> bool:
        for name in "memory.events", "memory.oom_control":
            with unless_gone():
                return bool(re.search(r"oom_kill [1-9]", (self._directory / name).read_text()))
        return False

    def remove(self) -> None:
        """Kills what is in it. If that takes too long, the kubelet removes it with the pod's."""
        deadline = time.monotonic() + _KILL_SECONDS
        while self._directory.exists() and time.monotonic() < deadline:
            for pid in _members(self._directory):
                with unless_gone():
                    os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(OSError):
                return self._directory.rmdir()
            time.sleep(0.01)
        return None


def _members(directory: Path) -> set[int]:
    pids: set[int] = set()
    for each, _, _ in os.walk(directory):
        with unless_gone():
            pids.update(map(int, Path(each, "cgroup.procs").read_text().split()))
    return pids - {0}  # It stands for a process of another PID namespace.


def _find(root: Path, uid: str) -> Path | None:
    """It never looks inside another pod, whose containers may name cgroups as they like."""
    level = [root]
    for _ in range(_DEEPEST_POD):
        children: list[Path] = []
        for directory in level:
            with unless_gone():
                children += [Path(entry) for entry in os.scandir(directory) if entry.is_dir()]
        level = []
        for child in children:
            if not (match := _POD_NAME.fullmatch(child.name)):
                level.append(child)
            elif match[1].replace("_", "-") == uid:
                return child
    return None

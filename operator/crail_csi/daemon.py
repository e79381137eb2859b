"""The process that serves a mount, as the plugin sees it. An earlier plugin may have started it.

Its output is a named pipe that it also holds open for reading, and never waits for. So it goes on
while no plugin runs, and the end of that pipe tells any plugin that the process has ended.
"""

import contextlib
import logging
import os
import resource
import select
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from crail_csi import sandbox
from crail_csi.pods import MountCgroup, Pod
from crail_csi.serve import PROBLEM, READY
from crail_csi.spec import VolumeSpec

log = logging.getLogger(__name__)

# It starts under the pod's CPU limit. The kubelet waits two minutes for a container's creation.
_START_SECONDS = 90
_PIPE_BYTES = 64 << 10
# Its one file is on the node's disk, where the kubelet does not count it toward the pod.
_MOST_SPILL_BYTES = 1 << 30
_MOST_MESSAGE_BYTES = 900


class StartError(Exception):
    pass


class Daemon:
    def __init__(
        self,
        label: str,
        node: sandbox.Node,
        pod: Pod,
        directory: Path,
        report: Callable[[str], None],
    ) -> None:
        self._label, self._node, self._pod, self._report = label, node, pod, report
        self.cgroup = MountCgroup(pod, directory.name)
        self._pipe = directory / "output"
        with contextlib.suppress(FileExistsError):
            os.mkfifo(self._pipe, 0o600)
        self._output = os.open(self._pipe, os.O_RDONLY | os.O_NONBLOCK)
        self._last_line = ""

    def start(
        self,
        spec: VolumeSpec,
        files: Path,
        network: int,
        mount: Callable[[], int],
        cancelled: threading.Event,
    ) -> None:
        """Starts it, and calls `mount` for a descriptor once the store has answered."""
        self.cgroup.remove()
        self._last_line = ""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_STREAM)
        with ours:
            with theirs, open(os.open(self._pipe, os.O_RDWR | os.O_NONBLOCK), "wb") as output:
                launcher = subprocess.Popen(
                    sandbox.command(spec, self._node, self._pod, files, network),
                    env=sandbox.environment(spec, self._node),
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=output,
                    pass_fds=[network],
                    start_new_session=True,
                )
            try:
                self.cgroup.add(launcher.pid)
                # It must not inherit the plugin's protection from the OOM killer.
                Path(f"/proc/{launcher.pid}/oom_score_adj").write_text("0")
                resource.prlimit(launcher.pid, resource.RLIMIT_FSIZE, (_MOST_SPILL_BYTES,) * 2)
                ours.sendall(b"\n")
                self._await_ready(ours, cancelled)
                with (
                    tempfile.TemporaryFile(dir=Path(spec.target).parent) as spill_file,
                    open(mount(), "rb", buffering=0) as device,
                ):
                    socket.send_fds(ours, [READY], [device.fileno(), spill_file.fileno()])
            except BaseException:
                self.cgroup.remove()
                raise
            finally:
                # This is bubblewrap's outer half, which only waits, but as root.
                launcher.kill()
                launcher.wait()

    def runs_after(self, seconds: float) -> bool:
        """Waits that long at most for it to end, and logs what it has written."""
        hang_up = select.poll()
        hang_up.register(self._output, 0)
        has_ended = bool(hang_up.poll(seconds * 1000))
        try:
            written = os.read(self._output, _PIPE_BYTES)
        except BlockingIOError:
            return True
        for line in filter(None, written.decode(errors="replace").splitlines()):
            if line.startswith(PROBLEM):
                self._report(line.removeprefix(PROBLEM)[:_MOST_MESSAGE_BYTES])
            else:
                self._last_line = line[:_MOST_MESSAGE_BYTES]
                log.info("%s: %s", self._label, self._last_line)
        return bool(written) and not has_ended

    def describe_end(self) -> str:
        if self.cgroup.was_out_of_memory():
            remedy = "it counts toward the pod's memory limit, so raise that by 256Mi"
            return f"the mount's process ran out of memory; {remedy}"
        detail = f" after: {self._last_line}" if self._last_line else ""
        return f"the mount's process ended{detail}"

    def close(self) -> None:
        os.close(self._output)

    def _await_ready(self, connection: socket.socket, cancelled: threading.Event) -> None:
        connection.settimeout(0.2)
        deadline = time.monotonic() + _START_SECONDS
        while not cancelled.is_set() and time.monotonic() < deadline:
            try:
                answer = connection.recv(_MOST_MESSAGE_BYTES)
            except TimeoutError:
                continue
            except ConnectionResetError:
                answer = b""
            if answer == READY:
                return
            self.runs_after(0)
            raise StartError(answer.decode(errors="replace") or self.describe_end())
        remedy = "it counts toward the pod's CPU limit, so raise that"
        raise StartError(f"the mount's process did not start in {_START_SECONDS} s; {remedy}")

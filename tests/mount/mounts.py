"""Real mounts, in a mount namespace of the tests' own, so that none is ever left on the machine."""

import contextlib
import ctypes
import functools
import itertools
import os
import re
import select
import signal
import subprocess
from pathlib import Path

import pytest

from tests.lab.programs import require_package
from tests.lab.rigs import unavailable

_NEW_MOUNT_NAMESPACE = 0x20000
_numbers = itertools.count()


@contextlib.contextmanager
def fails_with(code):
    with pytest.raises(OSError, match=rf"^\[Errno {code}\]"):
        yield


@functools.cache
def require_fuse():
    if os.geteuid() or not os.path.exists("/dev/fuse"):
        unavailable("the mount's tests need root and /dev/fuse")
    require_package("fusermount3", "fuse3")
    if ctypes.CDLL(None).unshare(_NEW_MOUNT_NAMESPACE):
        unavailable("the mount's tests need the right to make a mount namespace")
    subprocess.run(["mount", "--make-rslave", "/"], check=True)
    # Another tier may have a disk mounted, which a copy here would keep alive through a power cut.
    for disk in re.findall(r" (\S*/crail-disk-\S+) ", Path("/proc/thread-self/mounts").read_text()):
        subprocess.run(["umount", "--lazy", disk], capture_output=True)


class Mounted:
    """A `crail mount`, which dies with its cluster. Its `path` is where it is mounted."""

    def __init__(self, cluster, *arguments, path=None, launcher=(), timeout=30, environment=None):
        require_fuse()
        self.cluster, name = cluster, f"mount{next(_numbers)}"
        # A cluster's directory is removed whole, which must not reach into a mount.
        self.path = Path(path or f"{cluster.directory}-{name}")
        if path is None:
            self.path.mkdir()
        self.log = cluster.directory / f"{name}.log"
        command = ["--timeout", str(timeout), "mount", *arguments, str(self.path)]
        environment = cluster.environment | (environment or {})
        self.process = cluster.group.start(command, environment, self.log, launcher).process
        is_ready = select.select([self.process.stdout], [], [], 120)[0]
        assert is_ready, "it was not mounted in time"
        assert self.process.stdout.readline().startswith(b"Mounted"), self.log.read_text()

    def __truediv__(self, name):
        return self.path / name

    def peak_memory(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) << 10

    def kill(self, number=signal.SIGKILL):
        self.process.send_signal(number)
        return self.process.wait(60)

    def close(self):
        self.kill()
        subprocess.run(["umount", "--lazy", "--no-canonicalize", self.path], capture_output=True)
        if self.path.exists():
            self.path.rmdir()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        assert "Traceback" not in self.log.read_text()

"""What /proc says of the node's processes, any of which may end while it is being read."""

import contextlib
import errno
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from crail.mount.mountinfo import mounts_of

# Positions in /proc/PID/stat, counted from the field after the name.
_FLAGS, _STARTED, _PENDING_SIGNALS, _EXIT_CODE = 6, 19, 28, 49
_PF_EXITING = 4

Ending = Literal["killed", "exiting"]


@contextlib.contextmanager
def unless_gone() -> Iterator[None]:
    """Ignores the errors of reading about a process or a cgroup that has ended."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESRCH, errno.ENODEV, errno.EINVAL):
            raise


class Process(NamedTuple):
    """Processes sort by age. The time also tells one from a later one with the same id."""

    started: int
    pid: int

    @classmethod
    def find(cls, pid: int) -> "Process | None":
        fields = _stat(Path(f"/proc/{pid}"))
        return cls(int(fields[_STARTED]), pid) if fields else None

    def has_own_root(self) -> bool:
        """Whether it is inside a container, unlike a runtime's helper in that container's cgroup.

        A runtime changes the root last, so such a process has its final network namespace.
        """
        with unless_gone():
            return _root_of(self.pid) != _root_of(1)
        return False

    def network(self) -> int | None:
        """The id of its network namespace."""
        with unless_gone():
            return os.stat(f"/proc/{self.pid}/ns/net").st_ino
        return None

    def open_network(self) -> int | None:
        with unless_gone():
            descriptor = os.open(f"/proc/{self.pid}/ns/net", os.O_RDONLY)
            if self.find(self.pid) == self:
                return descriptor
            os.close(descriptor)
        return None

    def ending(self) -> Ending | None:
        """Whether all its threads are on their way out, and why."""
        found: set[Ending] = set()
        with unless_gone():
            for fields in filter(None, map(_stat, Path(f"/proc/{self.pid}/task").iterdir())):
                if int(fields[_PENDING_SIGNALS]) & 1 << signal.SIGKILL - 1:
                    found.add("killed")
                elif int(fields[_FLAGS]) & _PF_EXITING:
                    found.add("killed" if os.WIFSIGNALED(int(fields[_EXIT_CODE])) else "exiting")
                else:
                    return None
        return "killed" if "killed" in found else "exiting"


def _stat(directory: Path) -> list[bytes]:
    with unless_gone():
        return (directory / "stat").read_bytes().rpartition(b") ")[2].split()
    return []


def _root_of(pid: int) -> tuple[str, str] | None:
    """What is mounted at `/`. A `stat` of the root could block on a hung mount."""
    return next(((each.device, each.root) for each in mounts_of(pid) if each.path == "/"), None)

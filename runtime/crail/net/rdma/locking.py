"""How much memory this process may lock, which is how much it may register.

The IPC_LOCK capability lifts the limit. A user other than root gets it only from a program file
that is marked for it. It cannot be switched on later instead: that changes one thread's
credentials, and the kernel then refuses that thread the RDMA descriptors that others opened.
"""

import os
import resource
from pathlib import Path

_IPC_LOCK = 1 << 14


def limit() -> int | None:
    """In bytes, or None if there is none."""
    soft, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    is_lifted = _status("CapEff") & _IPC_LOCK and not _in_user_namespace()
    return None if is_lifted or soft == resource.RLIM_INFINITY else soft


def advice() -> str:
    """Names the steps that are missing."""
    cause = f"this process may lock {limit()} bytes: raise `ulimit -l`"
    if _in_user_namespace():
        return f"{cause}, since IPC_LOCK does not count in a user namespace"
    steps = []
    if not _status("CapBnd") & _IPC_LOCK:
        steps.append("add IPC_LOCK to the container's securityContext.capabilities")
    if "security.capability" in os.listxattr("/proc/self/exe"):
        steps.append("make Python the container's command, since a shell can lose IPC_LOCK")
    elif os.geteuid() or not steps:
        steps.append(
            "start Python as the image's python3-rdma, or as another copy that has had "
            "`setcap cap_ipc_lock+ep`"
        )
    return f"{cause}, or {' and '.join(steps)}"


def _in_user_namespace() -> bool:
    """The host's own namespace maps every user id to itself. Without any, the file is absent."""
    ids = Path("/proc/self/uid_map")
    return ids.exists() and ids.read_text().split() != ["0", "0", "4294967295"]


def _status(field: str) -> int:
    status = Path("/proc/self/status").read_bytes()
    return int(status.partition(f"\n{field}:".encode())[2].split()[0], 16)

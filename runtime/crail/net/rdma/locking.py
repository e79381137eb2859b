"""How much memory this process may lock, which is how much it may register."""

import re
import resource
from pathlib import Path

_CAP_IPC_LOCK = 14


def limit() -> int | None:
    """In bytes, or None if there is none."""
    effective = re.search(r"^CapEff:\s*(\w+)", Path("/proc/self/status").read_text(), re.MULTILINE)
    if effective and int(effective[1], 16) >> _CAP_IPC_LOCK & 1:
        return None
    soft, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return None if soft == resource.RLIM_INFINITY else soft


def advice() -> str:
    return (
        f"this process may lock {limit()} bytes: raise `ulimit -l`, or give it the IPC_LOCK "
        "capability (a user other than root also needs `setcap cap_ipc_lock+ep` on the interpreter)"
    )

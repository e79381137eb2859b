"""The command that confines the process of a mount.

The process talks to whatever server the pod's author names, and that server names further
addresses and sockets. So it gets the pod's network, and of the node's files only the DataNodes'
sockets. Each program here replaces the one before it, except that bubblewrap forks.
"""

import re
import sys
from pathlib import Path
from typing import NamedTuple

import crail
import crail_csi
from crail_csi.fuse import NOBODY
from crail_csi.pods import Pod
from crail_csi.spec import VolumeSpec

PROGRAMS = {"nsenter": "util-linux", "setpriv": "util-linux", "bwrap": "bubblewrap"}
TOKEN = "token"
RESOLVER = "resolv.conf"
INSPECTOR = "inspector"

_FILES = "/etc/crail"
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/ld.so.cache")


class Node(NamedTuple):
    name: str
    cgroups: Path
    socket_dir: Path


def command(spec: VolumeSpec, node: Node, pod: Pod, files: Path, network: int) -> list[str]:
    """It waits for a line on its standard input, so that it can be put in its cgroup first."""
    packages = (Path(module.__path__[0]).parent for module in (crail, crail_csi))
    code = [*map(Path, (*_SYSTEM, sys.base_prefix, sys.prefix)), *packages]
    visible = {path: str(path) for path in (*code, node.socket_dir)} | pod.limits()
    visible |= {files: _FILES, files / RESOLVER: f"/etc/{RESOLVER}"}
    binds = []
    for source, place in visible.items():
        # Otherwise bubblewrap would make the directories above it for root alone.
        binds += ["--dir", str(Path(place).parent), "--ro-bind-try", str(source), place]
    return [
        *("sh", "-c", 'read -r _ && exec "$@"', "sh"),
        *("nsenter", f"--net=/proc/self/fd/{network}", "--"),
        *("bwrap", "--unshare-pid", "--as-pid-1", "--unshare-ipc", "--unshare-uts"),
        *(*binds, "--proc", "/proc", "--dev", "/dev", "--remount-ro", "/", "--chdir", "/", "--"),
        *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"),
        *("--inh-caps=-all", "--bounding-set=-all", "--no-new-privs", "--"),
        *(sys.executable, "-I", "-X", "utf8", "-m", "crail_csi.serve"),
        *(spec.path, f"{_FILES}/{INSPECTOR}"),
        *["--read-only"] * spec.read_only,
    ]


def environment(spec: VolumeSpec, node: Node) -> dict[str, str]:
    return {
        "PATH": "/usr/bin:/usr/sbin:/bin:/sbin",
        "CRAIL_URL": spec.url,
        "CRAIL_TOKEN_FILE": f"{_FILES}/{TOKEN}",
        "CRAIL_LOCATION": node.name,
    }


def resolver_settings(spec: VolumeSpec) -> str:
    """The plugin's own, which name the cluster's DNS, but with the pod's namespace searched."""
    own = Path("/etc", RESOLVER)
    text = own.read_text() if own.exists() else ""
    return re.sub(r"(?m)^search \S+?\.svc\.", f"search {spec.namespace}.svc.", text)

"""What a process holds open, as the kernel sees it."""

import contextlib
import os
from pathlib import Path


def open_sockets():
    """The inodes of this process's sockets."""
    links = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            links.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    return {link[len("socket:[") : -1] for link in links if link.startswith("socket:")}


def connections_to(member):
    """The inodes of this process's TCP connections to a server."""
    rows = (line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines()[1:])
    port = f":{member.address.port:04X}"
    return {row[9] for row in rows if row[2].endswith(port)} & open_sockets()


def has_mapped(pid, datanode):
    return f"{datanode.directory}/arena" in Path(f"/proc/{pid}/maps").read_text()

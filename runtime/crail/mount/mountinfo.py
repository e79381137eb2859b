"""The kernel's table of mounts, which answers even where a mount itself hangs."""

import os
import re
from pathlib import Path
from typing import NamedTuple

# A read of this much takes a whole block, which is quicker to check than its pages.
READ_AHEAD_KIB = 1024


class MountEntry(NamedTuple):
    device: str
    root: str
    path: str
    is_read_only: bool
    type: str

    @property
    def read_ahead_setting(self) -> Path:
        """It is in KiB, and only root may write it."""
        return Path("/sys/class/bdi", self.device, "read_ahead_kb")


def mounts_of(pid: int | None = None) -> list[MountEntry]:
    """Those of a process, by default this one, in the order in which they were made."""
    table = os.fsdecode(Path(f"/proc/{pid or 'self'}/mountinfo").read_bytes())
    return [_entry(line.split(" ")) for line in table.split("\n") if line]


def _entry(fields: list[str]) -> MountEntry:
    device, root, path, options = fields[2:6]
    type = fields[fields.index("-", 6) + 1]
    return MountEntry(device, _unescape(root), _unescape(path), options.startswith("ro"), type)


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)

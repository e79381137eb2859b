"""Tells the closes that end a write from those that do not.

The kernel reports the close of every descriptor, and only later, with no way to return an error,
that the last one has gone. Publishing at each close would show other clients an empty file as soon
as a shell has redirected to it, and half a file whenever its writer starts a child. Those two cases
are told apart here. In any doubt, as when the caller is in another PID namespace, a close counts.
"""

import contextlib
import os
from typing import Protocol

# A shell redirects to descriptors below 10, and puts others aside just above that.
SHELL_DESCRIPTORS = 16
MOST_DESCRIPTORS = 1024


class Processes(Protocol):
    """What is known of the programs that use a mount. Ids are of threads; in doubt, False."""

    def is_bystander(self, closer: int, writers: tuple[int, ...]) -> bool:
        """Whether all the threads that wrote belong to other processes, which have yet to close."""

    def has_open(self, thread: int, inode: int, descriptors: int) -> bool:
        """Whether one of its first `descriptors` has the file open for writing."""


class LocalProcesses:
    """Those of this PID namespace, as /proc shows them."""

    def __init__(self) -> None:
        self._is_proc_ours = False
        with contextlib.suppress(OSError):
            self._is_proc_ours = os.readlink("/proc/self") == str(os.getpid())

    def is_bystander(self, closer: int, writers: tuple[int, ...]) -> bool:
        return self._is_proc_ours and all(
            os.path.exists(f"/proc/{writer}")
            and not os.path.exists(f"/proc/{closer}/task/{writer}")
            for writer in writers
        )

    def has_open(self, thread: int, inode: int, descriptors: int) -> bool:
        if not self._is_proc_ours:
            return False
        directory, wanted = f"/proc/{thread}/fdinfo", b"\nino:\t%d\n" % inode
        with contextlib.suppress(OSError), os.scandir(directory) as entries:
            for _, entry in zip(range(descriptors), entries, strict=False):
                with contextlib.suppress(OSError), open(entry, "rb") as info:
                    text = info.read(256)
                    if wanted in text and int(text.split()[3], 8) & os.O_ACCMODE != os.O_RDONLY:
                        return True
        return False

"""Tells the closes that end a write from those that do not.

The kernel reports the close of every descriptor, and only later, with no way to return an error,
that the last one has gone. Publishing at each close would show other clients an empty file as soon
as a shell has redirected to it, and half a file whenever its writer starts a child. Those two cases
are told apart here. In any doubt, as when the caller is in another PID namespace, a close counts.
"""

import contextlib
import functools
import os

# A shell redirects to descriptors below 10, and puts others aside just above that.
_LOW_DESCRIPTORS = range(1, 16)


def is_bystander(closer: int, writers: tuple[int, ...]) -> bool:
    """Whether all the threads that wrote belong to other processes, which have yet to close."""
    if not closer or closer in writers or 0 in writers or not _is_proc_ours():
        return False
    return all(
        os.path.exists(f"/proc/{writer}") and not os.path.exists(f"/proc/{closer}/task/{writer}")
        for writer in writers
    )


def has_redirected(closer: int, inode: int) -> bool:
    """Whether it still has the file open, as a shell does between `dup2` and its command."""
    if not closer or not _is_proc_ours():
        return False
    wanted = b"\nino:\t%d\n" % inode
    for descriptor in _LOW_DESCRIPTORS:
        with (
            contextlib.suppress(OSError),
            open(f"/proc/{closer}/fdinfo/{descriptor}", "rb") as info,
        ):
            text = info.read(256)
            if wanted in text and int(text.split()[3], 8) & os.O_ACCMODE != os.O_RDONLY:
                return True
    return False


@functools.cache
def _is_proc_ours() -> bool:
    try:
        return os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False

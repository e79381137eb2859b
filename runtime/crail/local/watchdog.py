"""Kills a local cluster's servers and removes its files once the process that owns it has died.

An owner that is killed with SIGKILL cannot clean up after itself, so this separate process does it.
It is the leader of the servers' process group, and polls for a change of its own parent.

It runs as a script, with the owner's pid and any directories to remove. It imports only the
standard library, so that it starts at once.
"""

import contextlib
import os
import shutil
import signal
import sys
import time

_POLL_SECONDS = 0.1
_KILL_ATTEMPTS = 20


def main(owner: int, directories: list[str]) -> None:
    # When the owner dies while a server is stopped, the kernel sends SIGHUP to the whole group.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    while os.getppid() == owner:
        time.sleep(_POLL_SECONDS)
    # The leader cannot leave its group, so a child does. It survives the kill to remove the files.
    group = os.getpid()
    if os.fork():
        return
    os.setsid()
    with contextlib.suppress(ProcessLookupError):  # It is raised once the group is empty.
        for _ in range(_KILL_ATTEMPTS):
            os.killpg(group, signal.SIGKILL)
            time.sleep(_POLL_SECONDS / 4)
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])

"""Leads a local cluster's process group, and clears it away once its owner has died.

Run as a script, with the owner's pid and any directory to remove. It imports nothing of ours.
"""

import contextlib
import os
import shutil
import signal
import sys
import time

_LOOK_SECONDS = 0.1
_LOOKS_FOR_SURVIVORS = 20


def main(owner: int, directories: list[str]) -> None:
    # The kernel sends this to a group that has a stopped member when its parent dies.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    while os.getppid() == owner:
        time.sleep(_LOOK_SECONDS)
    group = os.getpid()
    if os.fork():
        return
    os.setsid()  # Out of the group, so as to outlive it.
    with contextlib.suppress(ProcessLookupError):
        for _ in range(_LOOKS_FOR_SURVIVORS):
            os.killpg(group, signal.SIGKILL)
            time.sleep(_LOOK_SECONDS / 4)
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])

"""Runs `crail` on a pseudo-terminal."""

import contextlib
import os
import pty
import subprocess
import sys


def on_terminal(cluster, *arguments):
    """All that the command sent to the terminal."""
    ours, theirs = pty.openpty()
    environment = os.environ | cluster.environment | {"TERM": "xterm", "COLUMNS": "100"}
    command = [sys.executable, "-m", "crail", *map(str, arguments)]
    shown = b""
    with subprocess.Popen(command, env=environment, stdout=theirs, stderr=theirs):
        os.close(theirs)
        with contextlib.suppress(OSError):  # How a terminal says that its other end has closed.
            while more := os.read(ours, 65536):
                shown += more
    os.close(ours)
    return shown.decode()

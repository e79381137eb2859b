"""Helpers for the tests of the command line."""

import contextlib
import os
import pty
import subprocess
import sys

from tests.waiting import until


def emptied(cluster):
    """A client of the cluster, which holds nothing any more."""
    fs = cluster.connect()
    for name in fs.listdir("/"):
        fs.remove(f"/{name}", recursive=True)
    until(lambda: cluster.used() == 0, interval=0.005)
    return fs


def start(cluster, *arguments, **options):
    command = [sys.executable, "-m", "crail", *map(str, arguments)]
    terminal = {"TERM": "xterm", "COLUMNS": "100"}
    return subprocess.Popen(command, env=os.environ | cluster.environment | terminal, **options)


def on_terminal(cluster, *arguments):
    """All that the command sent to a pseudo-terminal."""
    ours, theirs = pty.openpty()
    shown = b""
    with start(cluster, *arguments, stdout=theirs, stderr=theirs):
        os.close(theirs)
        with contextlib.suppress(OSError):  # How a terminal says that its other end has closed.
            while more := os.read(ours, 65536):
                shown += more
    os.close(ours)
    return shown.decode()

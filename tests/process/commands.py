"""Helpers for the tests of the command line."""

import contextlib
import os
import pty
import subprocess
import sys

from tests.waiting import until


def emptied(cluster):
    """Removes every file, waits until the space is free, and returns a client."""
    fs = cluster.connect()
    for name in fs.listdir("/"):
        fs.remove(f"/{name}", recursive=True)
    until(lambda: cluster.used() == 0, interval=0.005)
    return fs


@contextlib.contextmanager
def datanodes_paused(cluster):
    for datanode in cluster.datanodes:
        datanode.pause()
    try:
        yield
    finally:
        for datanode in cluster.datanodes:
            datanode.resume()


def start(cluster, *arguments, **options):
    command = [sys.executable, "-m", "crail", *map(str, arguments)]
    terminal = {"TERM": "xterm", "COLUMNS": "100"}
    return subprocess.Popen(command, env=os.environ | cluster.environment | terminal, **options)


def on_terminal(cluster, *arguments):
    """Runs a command on a pseudo-terminal, and returns all that it printed."""
    ours, theirs = pty.openpty()
    shown = b""
    with start(cluster, *arguments, stdout=theirs, stderr=theirs):
        os.close(theirs)
        with contextlib.suppress(OSError):  # A terminal raises EIO once its other end is closed.
            while more := os.read(ours, 65536):
                shown += more
    os.close(ours)
    return shown.decode()

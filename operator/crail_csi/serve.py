"""The program that serves one mount, without privilege. Its standard input leads to the plugin.

It checks the store first, and only then is given a mount's descriptor. So a wrong path or token
costs no mount, however often it is tried. It goes on checking while it serves, because a program
in the pod would see only an errno.
"""

import contextlib
import importlib
import os
import socket
import sys
import threading
import time
from pathlib import Path

import crail
from crail.cli import logs
from crail.cli.output import printable
from crail.mount.spill import SpillFile
from crail.wire.errors import describe
from crail_csi.inspector import InspectorClient

READY = b"\0"
# A line of its output that starts with this is for the pod's Events.
PROBLEM = "problem: "
_RECHECK_SECONDS = 60
# The creation of the pod's container waits for this check.
_CHECK_SECONDS = 10
# The client imports these on first use. By then the driver may have been upgraded, and the kubelet
# may have deleted the image that this program runs from.
LATE_IMPORTS = "crail.endpoints.rdma.endpoint", "crail.rpc.rdma_channel", "encodings.unicode_escape"


def current_token() -> str:
    return Path(os.environ["CRAIL_TOKEN_FILE"]).read_text()


def problem_with(path: str, token: str) -> str | None:
    url = os.environ["CRAIL_URL"]
    try:
        with crail.connect(token=token, timeout=_CHECK_SECONDS) as fs:
            is_directory = fs.stat(path).is_dir
    except FileNotFoundError:
        remedy = "make it with `crail mkdir`, or correct volumeAttributes.path"
        return f"{path!r} does not exist in {url}: {remedy}"
    except NotADirectoryError:
        is_directory = False
    except PermissionError as error:
        if "token" not in describe(error):
            return f"this pod may not connect to {url}: {describe(error)}"
        return f"{url} refuses the token: correct CRAIL_TOKEN in the volume's Secret"
    except OSError as error:
        return f"this pod cannot use {url}, the Secret's CRAIL_URL: {describe(error)}"
    if not is_directory:
        return f"{path!r} is not a directory in {url}: correct volumeAttributes.path"
    return None


def keep_checking(path: str, token: str) -> None:
    """A new token is checked at once, since the mount goes on with the old one for a while."""
    while True:
        due, checked = time.monotonic() + _RECHECK_SECONDS, token
        while time.monotonic() < due and (token := current_token()) == checked:
            time.sleep(1)
        if problem := problem_with(path, token):
            with contextlib.suppress(BlockingIOError):
                os.write(sys.stderr.fileno(), f"{PROBLEM}{printable(problem)}\n".encode())


def main(path: str, inspector: str, *options: str) -> None:
    # The plugin imports this module too, and has no use for libfuse.
    from crail.mount.session import Mount

    plugin = socket.socket(fileno=os.dup(sys.stdin.fileno()))
    if problem := problem_with(path, token := current_token()):
        plugin.sendall(problem.encode(errors="replace"))
        return
    for module in LATE_IMPORTS:
        importlib.import_module(module)
    plugin.sendall(READY)
    _, descriptors, _, _ = socket.recv_fds(plugin, 1, 2)
    if not descriptors:
        return
    device, spill_file = f"/dev/fd/{descriptors[0]}", SpillFile(descriptors[1])
    is_read_only, processes = "--read-only" in options, InspectorClient(inspector)
    logs.configure()
    threading.Thread(target=keep_checking, args=(path, token), daemon=True).start()
    try:
        with crail.connect() as fs:
            Mount(fs, path, device, is_read_only, processes, spill_file).serve(
                on_ready=lambda: None
            )
    except OSError as error:
        sys.exit(printable(describe(error)))


if __name__ == "__main__":
    main(*sys.argv[1:])

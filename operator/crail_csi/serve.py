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
from crail import cli
from crail.cli.output import printable
from crail.wire.errors import describe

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


def main(path: str, *options: str) -> None:
    plugin = socket.socket(fileno=os.dup(sys.stdin.fileno()))
    if problem := problem_with(path, token := current_token()):
        plugin.sendall(problem.encode(errors="replace"))
        return
    for module in LATE_IMPORTS:
        importlib.import_module(module)
    plugin.sendall(READY)
    _, descriptors, _, _ = socket.recv_fds(plugin, 1, 1)
    if descriptors:
        threading.Thread(target=keep_checking, args=(path, token), daemon=True).start()
        cli.main(["mount", f"--path={path}", *options, f"/dev/fd/{descriptors[0]}"], "crail")


if __name__ == "__main__":
    main(*sys.argv[1:])

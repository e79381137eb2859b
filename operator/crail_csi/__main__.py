"""`python -m crail_csi`, which the chart runs on every node."""

import os
import queue
import shutil
import signal
from pathlib import Path

import click

from crail.cli import logs
from crail.net.host import lock_directory
from crail.wire.errors import describe
from crail_csi import DRIVER

try:
    from crail_csi import sandbox
    from crail_csi.plugin import Plugin
except ModuleNotFoundError as missing:
    remedy = "install crail-operator with its extra `csi`"
    raise SystemExit(f"Error: the driver needs {missing.name}: {remedy}") from None

_DIRECTORY = click.Path(file_okay=False, path_type=Path)


@click.command(context_settings={"show_default": True})
@click.option("--node", required=True, help="This node's name, which is its DataNodes' location.")
@click.option("--registry", type=_DIRECTORY, required=True, help="The kubelet's plugins_registry.")
@click.option("--state", type=_DIRECTORY, required=True, help="It holds tokens: use a tmpfs.")
@click.option("--cgroups", type=_DIRECTORY, required=True, help="The node's /sys/fs/cgroup.")
@click.option("--socket-dir", type=_DIRECTORY, required=True, help="The DataNodes' sockets.")
def main(node: str, registry: Path, state: Path, cgroups: Path, socket_dir: Path) -> None:
    """Serve the kubelet's requests for volumes. The mounts go on after this has ended."""
    for program, package in sandbox.PROGRAMS.items():
        if not shutil.which(program):
            raise click.ClickException(f"the driver needs {program}: install {package}")
    exits: queue.SimpleQueue[str] = queue.SimpleQueue()
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda *_: exits.put(""))
    try:
        logs.configure()  # There is nothing to redact: no message quotes a token.
        lock_directory(state)
        state.chmod(0o700)
        server = Plugin(sandbox.Node(node, cgroups, socket_dir), state, exits).server()
        # The kubelet registers a plugin when its socket appears, and forgets it when that goes.
        path = registry / f"{DRIVER}.sock"
        path.unlink(missing_ok=True)
        umask = os.umask(0o077)
        server.add_insecure_port(f"unix:{path}")
        os.umask(umask)
    except (OSError, RuntimeError, ValueError) as error:
        raise click.ClickException(describe(error)) from None
    server.start()
    failure = exits.get()
    server.stop(grace=5).wait()
    path.unlink(missing_ok=True)
    if failure:
        raise click.ClickException(failure)


if __name__ == "__main__":
    main()

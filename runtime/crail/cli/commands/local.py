import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import click

import crail
from crail.cli.failures import CommandError
from crail.cli.options import LocalPath, Size
from crail.cli.output import printable
from crail.wire import limits
from crail.wire.quantities import format_size

_COMMAND_NOT_FOUND = 127  # The exit code that a shell gives for this.


@click.command(
    short_help="Run a cluster on this machine.",
    context_settings={"show_default": True, "allow_interspersed_args": False},
)
@click.option("--datanodes", type=click.IntRange(0, 64), default=2, help="How many.")
@click.option(
    "--namenodes",
    type=click.IntRange(1, limits.NAMENODES),
    default=1,
    help="How many. One leads, and the others stand by.",
)
@click.option("--capacity", type=Size(limits.MIN_CAPACITY), default="256Mi", help="Of each.")
@click.option(
    "--dir",
    "directory",
    type=LocalPath(),
    help="Keep the data here for the next run, rather than in memory.",
)
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def local(
    datanodes: int, namenodes: int, capacity: int, directory: Path | None, command: tuple[str, ...]
) -> None:
    """Run a cluster on this machine, until Ctrl-C or for as long as COMMAND runs.

    COMMAND gets CRAIL_URL and CRAIL_TOKEN. Without one, your other commands and programs find
    this cluster by themselves.
    """
    if command and shutil.which(command[0]) is None:
        raise CommandError(
            f"{command[0]}: no such command, or it may not be run", _COMMAND_NOT_FOUND
        )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM if command else 0))
    with crail.LocalCluster(
        datanodes, capacity, directory=directory, namenodes=namenodes
    ) as cluster:
        if command:
            variables = {"CRAIL_URL": cluster.url, "CRAIL_TOKEN": cluster.token}
            # A token's file is another cluster's, and would win.
            os.environ.pop("CRAIL_TOKEN_FILE", None)
            sys.exit(_run(command, variables))
        _serve(cluster, f"{datanodes} x {format_size(capacity)}")


def _run(command: tuple[str, ...], variables: dict[str, str]) -> int:
    with subprocess.Popen(command, env=os.environ | variables) as process:
        # The terminal sends Ctrl-C to the command too. Keep the cluster up until it has exited.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        status = process.wait()
    return status if status >= 0 else 128 - status


def _serve(cluster: "crail.LocalCluster", size: str) -> None:
    from crail.client.settings import advertise_local_cluster, variable

    with advertise_local_cluster(cluster.url, cluster.token) as is_default:
        if not is_default:
            raise click.ClickException(
                "another `crail local` is running; stop it, or give this one a COMMAND"
            )
        click.echo(f"A cluster of {size} runs at {cluster.url}. Ctrl-C stops it.")
        if other := variable("CRAIL_URL"):
            note = f"Note: CRAIL_URL is set here, so commands go to {other} until you unset it"
            click.echo(printable(note), err=True)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                signal.pause()

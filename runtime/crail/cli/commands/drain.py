import time

import click

from crail.cli import store
from crail.cli.options import Label, Seconds
from crail.wire.quantities import format_size

_POLL_SECONDS = 0.25
# Freed space takes a moment to show, so a lack of room is reported only after this long.
_NO_ROOM_SECONDS = 3.0


@click.command(short_help="Move a DataNode's blocks to the others.")
@click.argument("member", metavar="ID", type=Label())
@click.option("--cancel", is_flag=True, help="Let the member take blocks again.")
@click.option(
    "--timeout",
    type=Seconds(),
    default=120.0,
    show_default=True,
    help="Stop waiting after this many seconds without progress.",
)
def drain(member: str, cancel: bool, timeout: float) -> None:
    """Move a DataNode's blocks to the others, and wait until it holds none.

    Readers and writers carry on meanwhile. If this command ends early, the drain goes on.
    """
    with store.admin() as admin:
        if cancel:
            admin.undrain(member)
            click.echo(f"{member} takes blocks again")
            return
        admin.drain(member)
        left, moved_at, shown_at = -1, time.monotonic(), 0.0
        while True:
            status = admin.status()
            found = next((m for m in status.datanodes if m.id == member), None)
            if found is None or found.state == "drained":
                click.echo(f"{member} is drained")
                return
            now = time.monotonic()
            if found.used != left:
                left, moved_at = found.used, now
                if now - shown_at >= 1:
                    shown_at = now
                    click.echo(f"{member}: {format_size(left)} left to move", err=True)
            if found.lacking and now - moved_at > min(_NO_ROOM_SECONDS, timeout):
                raise click.ClickException(
                    f"no room: the other DataNodes lack {format_size(found.lacking)} for the "
                    f"blocks of {member}; the drain goes on once you add a DataNode or remove files"
                )
            if now - moved_at > timeout:
                why = "it is dead" if found.state == "dead" else "a writer may have a file open"
                if status.missing:
                    why += "; or its only copies are damaged, which `crail fsck` shows"
                raise click.ClickException(
                    f"{member} has held {format_size(left)} for {timeout:g} s ({why}); "
                    "the drain goes on"
                )
            time.sleep(_POLL_SECONDS)

import contextlib

import click

from crail.cli import store
from crail.cli.options import HostAndPort
from crail.wire.addresses import DEFAULT_PORT, Address


@click.command(short_help="Make a waiting NameNode lead, and give up what it lacks.")
@click.argument("address", type=HostAndPort(DEFAULT_PORT))
@click.option("--accept-loss", is_flag=True, help="Confirm that acknowledged changes may be lost.")
def promote(address: Address, accept_loss: bool) -> None:
    """Make the NameNode at ADDRESS lead, when no member may safely do so.

    Whatever it has not got is lost for good, and the others take on its journal when they return.
    Use it only if those that were in sync cannot be brought back, and are not running.
    """
    from crail.client.settings import resolve
    from crail.rpc.client import RpcClient
    from crail.wire import replication

    if not accept_loss:
        raise click.UsageError("this can lose acknowledged changes; confirm with --accept-loss")
    settings = resolve(address.url, None, "tcp", None, store.timeout())
    with contextlib.closing(
        RpcClient(address, settings.token, "NameNode", settings.timeout)
    ) as rpc:
        rpc.connect()
        rpc.call(replication.promote)
    click.echo(f"{address} leads")

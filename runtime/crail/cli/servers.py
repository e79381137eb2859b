"""The options and start-up that `crail namenode`, `datanode` and `objectserver` share."""

from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

import click

from crail.cli.options import F, Host, HostAndPort
from crail.wire.addresses import Address, ClusterAddress, parse_url

if TYPE_CHECKING:
    from crail.rpc.process import ServerProcess


def server_options(port: int) -> Callable[[F], F]:
    """Adds the options --listen, --rdma and --http to a command."""
    options = [
        click.option(
            "--listen",
            type=HostAndPort(port),
            default=f"127.0.0.1:{port}",
            show_default=True,
            help="Where to listen. With no host, on every address.",
        ),
        click.option("--rdma", metavar="IP|auto", help="Serve over RDMA too, at this address."),
        click.option("--http", type=HostAndPort(), help="Where to answer /readyz and /metrics."),
    ]

    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


advertise_option = click.option(
    "--advertise", type=Host(), help="How clients reach it, if not by --listen."
)


def token() -> str:
    from crail.client.settings import variable

    if not (found := variable("CRAIL_TOKEN")):
        raise click.ClickException("a server needs the cluster's token; set CRAIL_TOKEN")
    return found


def namenode_address() -> ClusterAddress:
    from crail.client.settings import variable

    if not (url := variable("CRAIL_URL")):
        raise click.ClickException("set CRAIL_URL to the NameNode's address, crail://HOST:PORT")
    return parse_url(url)


def run(main: Callable[["ServerProcess"], Coroutine[Any, Any, None]], http: Address | None) -> None:
    from crail.cli import logs
    from crail.rpc import process

    logs.configure(token())
    process.run(main, http)

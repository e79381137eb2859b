"""The options and start-up that the servers' commands share."""

import socket
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

import click

from crail.cli.options import F, Host, HostAndPort
from crail.wire.addresses import Address, ClusterAddress, is_loopback, parse_url

if TYPE_CHECKING:
    from crail.rpc.process import ServerProcess
    from crail.rpc.security import ServerSecurity


def server_options(port: int) -> Callable[[F], F]:
    """Adds the options --listen, --rdma, --http and --no-tls to a command."""
    options = [
        click.option(
            "--listen",
            type=HostAndPort(port),
            default=f"127.0.0.1:{port}",
            show_default=True,
            help="Where to listen. With no host, on every address.",
        ),
        click.option(
            "--rdma",
            type=lambda text: text.strip().lower(),
            metavar="IP|auto",
            help="Serve over RDMA too, at this address.",
        ),
        click.option("--http", type=HostAndPort(), help="Where to answer /readyz and /metrics."),
        click.option("--no-tls", is_flag=True, help="Do not encrypt, on a network that you trust."),
    ]

    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


advertise_option = click.option(
    "--advertise", type=Host(), help="How clients reach it, if not by --listen."
)


def security(listen: Address, rdma: str | None, no_tls: bool) -> "ServerSecurity":
    from crail.client.settings import token_from_environment
    from crail.rpc.security import ServerSecurity

    if not (token := token_from_environment()):
        raise click.ClickException("a server needs the cluster's token; set CRAIL_TOKEN")
    made = ServerSecurity(token, tls=not no_tls)
    if rdma is not None or not _is_on_loopback(listen):
        made.prepare_for_network()
    return made


def _is_on_loopback(listen: Address) -> bool:
    if listen.is_wildcard:
        return False
    try:
        places = socket.getaddrinfo(listen.host, None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        return False
    return all(is_loopback(str(place[0])) for *_, place in places)


def namenode_address() -> ClusterAddress:
    from crail.client.settings import variable

    if not (url := variable("CRAIL_URL")):
        raise click.ClickException("set CRAIL_URL to the NameNode's address, crail://HOST:PORT")
    return parse_url(url)


def run(
    main: Callable[["ServerProcess"], Coroutine[Any, Any, None]],
    security: "ServerSecurity",
    http: Address | None,
) -> None:
    from crail.cli import logs
    from crail.rpc import process

    logs.configure(lambda: security.known_tokens)
    process.run(main, http)

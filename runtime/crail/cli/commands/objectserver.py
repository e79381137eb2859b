import functools

import click

from crail.cli import servers
from crail.cli.options import Label
from crail.wire.addresses import DEFAULT_PORT, Address


@click.command(
    short_help="Run an ObjectServer, for HDF5 containers.", context_settings={"show_default": True}
)
@servers.server_options(DEFAULT_PORT + 2)
@click.option("--name", type=Label(), default="", help="A label for this replica.")
@servers.advertise_option
def objectserver(
    listen: Address,
    rdma: str | None,
    http: Address | None,
    no_tls: bool,
    name: str,
    advertise: str | None,
) -> None:
    """Run an ObjectServer, which commits HDF5 containers for the NameNode at CRAIL_URL."""
    from crail.hdf5.server import server

    security = servers.security(listen, rdma, no_tls)
    options = server.ObjectServerOptions(
        listen, servers.namenode_address(), security, name, advertise, rdma
    )
    servers.run(functools.partial(server.serve, options), security, http)

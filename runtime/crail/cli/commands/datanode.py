import functools
import socket
from pathlib import Path

import click

from crail.cli import servers
from crail.cli.options import Label, LocalPath, Size
from crail.wire import limits
from crail.wire.addresses import DEFAULT_PORT, Address


@click.command(
    short_help="Run a DataNode, which holds blocks.", context_settings={"show_default": True}
)
@servers.server_options(DEFAULT_PORT + 1)
@click.option(
    "--dir",
    "directory",
    type=LocalPath(),
    required=True,
    help="For the arena: on tmpfs, hugetlbfs or a disk.",
)
@click.option(
    "--capacity",
    type=Size(limits.MIN_CAPACITY),
    required=True,
    help="Bytes for blocks, such as 4Gi.",
)
@click.option(
    "--tier", type=click.IntRange(0, limits.TIER), default=0, help="Lower tiers fill first."
)
@click.option(
    "--location",
    type=Label(),
    envvar="CRAIL_LOCATION",
    help="The host's name.  [default: CRAIL_LOCATION, else from the system]",
)
@click.option(
    "--rack", type=Label(), default="", help="Copies go to different racks where they can."
)
@click.option("--name", type=Label(), default="", help="A label for `crail status`.")
@servers.advertise_option
@click.option(
    "--socket-dir",
    type=LocalPath(),
    help="Put the unix socket here, for shm clients in other containers.",
)
@click.option(
    "--repair-rate",
    type=Size(64 << 10),
    default="256Mi",
    help="Bytes a second that it may fetch for repairs and drains.",
)
def datanode(
    listen: Address,
    rdma: str | None,
    http: Address | None,
    no_tls: bool,
    directory: Path,
    capacity: int,
    tier: int,
    location: str | None,
    rack: str,
    name: str,
    advertise: str | None,
    socket_dir: Path | None,
    repair_rate: int,
) -> None:
    """Run a DataNode, which holds blocks for the NameNode at CRAIL_URL."""
    from crail.datanode import server

    options = server.Options(
        listen=listen,
        directory=directory,
        capacity=capacity,
        security=servers.security(listen, rdma, no_tls),
        namenode=servers.namenode_address(),
        name=name,
        location=location or socket.gethostname(),
        rack=rack,
        tier=tier,
        advertise=advertise,
        socket_directory=socket_dir,
        repair_rate=repair_rate,
        rdma=rdma,
    )
    servers.run(functools.partial(server.serve, options), options.security, http)

import functools
from pathlib import Path

import click

from crail.cli import servers
from crail.cli.options import Label, LocalPath, Seconds, Size, Word
from crail.wire import limits
from crail.wire.addresses import DEFAULT_PORT, Address
from crail.wire.arena import PAGE

_SECONDS = Seconds(0.2, 3600)


@click.command(context_settings={"show_default": True})
@servers.server_options(DEFAULT_PORT)
@click.option("--dir", "directory", type=LocalPath(), required=True, help="For the journal.")
@click.option(
    "--arbiter",
    type=LocalPath(),
    metavar="FILE",
    help="Run with standbys: every NameNode of the cluster names this same file.",
)
@click.option("--arbiter-plugin", metavar="MODULE:FACTORY", hidden=True)
@click.option("--name", type=Label(), help="For `crail status`.  [default: its address]")
@servers.advertise_option
@click.option(
    "--replication",
    type=click.IntRange(1, limits.REPLICATION),
    help="Copies of each block, unless a file or directory says otherwise.  "
    "[default: two where there are two hosts]",
)
@click.option(
    "--block-size",
    type=Size(limits.MIN_BLOCK_SIZE, limits.MAX_BLOCK_SIZE, multiple_of=PAGE),
    default="1Mi",
    help="For new files.",
)
@click.option(
    "--sync",
    type=Word("interval", "always"),
    default="always",
    help="A change is on disk before its reply or, with `interval`, within 100 ms.",
)
@click.option(
    "--memory",
    type=Size(64 << 10),
    default="1Gi",
    help="For names and block maps. Small values may take a quarter of it.",
)
@click.option(
    "--cluster-id", type=Label(), help="Refuse to start unless the journal is this cluster's."
)
@click.option(
    "--lease-time",
    type=_SECONDS,
    default=20.0,
    help="Seconds after which a writer that died or was cut off loses its unpublished blocks.",
)
@click.option(
    "--dead-time",
    type=_SECONDS,
    default=10.0,
    help="Seconds after which a silent DataNode's copies are made again.",
)
@click.option(
    "--scrub-time",
    type=Seconds(1, limits.TTL_SECONDS),
    default=7 * 86400,
    help="Seconds in which every copy is checked once, in the background.",
)
def namenode(
    listen: Address,
    rdma: str | None,
    http: Address | None,
    no_tls: bool,
    directory: Path,
    arbiter: Path | None,
    arbiter_plugin: str | None,
    name: str | None,
    advertise: str | None,
    replication: int | None,
    block_size: int,
    sync: str,
    memory: int,
    cluster_id: str | None,
    lease_time: float,
    dead_time: float,
    scrub_time: float,
) -> None:
    """Run a NameNode, which keeps the names and the block map."""
    from crail.namenode import server
    from crail.namenode.replication.arbiter import load_arbiter
    from crail.namenode.state.core import StoreSettings

    if arbiter is not None and listen.is_wildcard and not advertise:
        raise click.UsageError("the other NameNodes need this one's address; give --advertise")
    options = server.Options(
        listen=listen,
        directory=directory,
        security=servers.security(listen, rdma, no_tls),
        settings=StoreSettings(replication, block_size, memory, lease_time, dead_time, scrub_time),
        sync_always=sync == "always",
        cluster_id=cluster_id,
        rdma=rdma,
        arbiter=None if arbiter is None else load_arbiter(str(arbiter), arbiter_plugin),
        name=name,
        advertise=advertise,
    )
    servers.run(functools.partial(server.serve, options), options.security, http)

import functools
import os
import socket

import click

from crail.cli import servers, store
from crail.cli.options import HostAndPort, Label, Seconds
from crail.cli.output import counted, printable
from crail.integrations.urls import split_url
from crail.wire.addresses import Address
from crail.wire.paths import normalize


@click.command(short_help="Run a backing server, which shows a bucket as a directory.")
@click.option("--path", required=True, help="The directory in the store.")
@click.option("--url", metavar="URL", help="The bucket: s3://BUCKET/PREFIX, or any fsspec URL.")
@click.option("--write-back", is_flag=True, help="Let clients write, and send it to the bucket.")
@click.option(
    "--refresh",
    type=Seconds(minimum=0.1),
    default=60.0,
    show_default=True,
    help="How soon the bucket's changes show.",
)
@click.option("--preload", is_flag=True, help="Fetch all of it now, as far as it fits.")
@click.option("--name", type=Label(), default="", help="A label for this replica.")
@click.option("--http", type=HostAndPort(), help="Where to answer /readyz and /metrics.")
@click.option("--owner", type=Label(), default="", hidden=True)
@click.option("--detach", is_flag=True, help="Run no server, and end the directory's backing.")
def backing(
    path: str,
    url: str | None,
    write_back: bool,
    refresh: float,
    preload: bool,
    name: str,
    http: Address | None,
    owner: str,
    detach: bool,
) -> None:
    """Run a backing server, which shows a bucket's objects as files of the cluster at CRAIL_URL.

    The directory stays backed when its servers stop. --detach then removes its clean files, keeps
    those that the bucket lacks, and leaves the bucket as it is.
    """
    cluster, path = split_url(path.strip())
    if cluster is not None:
        raise click.UsageError("give --path as /dir, and the cluster as CRAIL_URL")
    path = normalize(path)
    if detach:
        _detach(path)
        return
    if url is None:
        raise click.UsageError("name the bucket, as in --url s3://BUCKET/PREFIX")

    from crail.backing import server
    from crail.client.settings import resolve
    from crail.rpc.security import ServerSecurity

    # As any client does, it finds a running `crail local` too.
    security = ServerSecurity(resolve(None, None, None, None, store.timeout()).token)
    name = name or f"{socket.gethostname()}-{os.getpid()}"
    options = server.BackingServerOptions(
        path, url, write_back, refresh, preload, owner, name, security
    )
    servers.run(functools.partial(server.serve, options), security, http)


def _detach(path: str) -> None:
    with store.admin() as admin:
        if not any(path == each.path for each in admin.status().backings):
            raise click.ClickException(printable(f"{path} is not a backed directory"))
        if kept := admin.detach(path, keep_dirty=True):
            click.echo(printable(f"kept {counted(kept, 'file')} in {path} that the bucket lacks"))

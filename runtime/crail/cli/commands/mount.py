import contextlib
import signal

import click

from crail.cli import logs, store
from crail.cli.output import printable


@click.command(short_help="Mount the store as a file system.")
@click.option(
    "--path", default="/", type=store.PATH, help="The store's directory to mount. By default, all."
)
@click.option("--read-only", is_flag=True, help="Refuse every change.")
@click.argument("directory", metavar="DIR", type=click.Path(readable=False))
def mount(path: str, read_only: bool, directory: str) -> None:
    """Mount the store on DIR, until Ctrl-C or until it is unmounted.

    Other clients see a file whole, as of its last close or fsync.
    """
    from crail.mount.session import Mount

    fs, path = store.locate(path)
    mounted = Mount(fs, path, directory, read_only)
    logs.configure()
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    ready = printable(f"Mounted {fs.url}{path} on {mounted.directory}. Ctrl-C unmounts it.")
    with contextlib.suppress(KeyboardInterrupt):
        mounted.serve(lambda: click.echo(ready))

import click

import crail
from crail.cli.options import store_path
from crail.cli.output import printable


@click.command()
@click.argument("path", default="/")
def ls(path: str) -> None:
    """List a directory."""
    path = store_path(path)
    with crail.connect() as fs:
        for name in fs.listdir(path) if fs.stat(path).is_dir else [path]:
            click.echo(printable(name))

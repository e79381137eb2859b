import click

import crail
from crail.cli.options import store_path


@click.command()
@click.option("-r", "--recursive", is_flag=True, help="Remove a directory with all that it holds.")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
def rm(recursive: bool, paths: tuple[str, ...]) -> None:
    """Remove files or directories."""
    with crail.connect() as fs:
        for path in paths:
            fs.remove(store_path(path), recursive=recursive)

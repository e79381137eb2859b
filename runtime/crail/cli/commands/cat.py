import shutil
import sys

import click

import crail
from crail.cli.options import store_path


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
def cat(paths: tuple[str, ...]) -> None:
    """Write files to standard output."""
    with crail.connect() as fs:
        for path in paths:
            with fs.open(store_path(path)) as file:
                shutil.copyfileobj(file, sys.stdout.buffer, 1 << 20)
    sys.stdout.buffer.flush()

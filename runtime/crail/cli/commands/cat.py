import shutil
import sys

import click

from crail.cli import store
from crail.cli.failures import Problems


@click.command()
@click.argument("arguments", metavar="PATH...", type=store.PATH, nargs=-1, required=True)
def cat(arguments: tuple[str, ...]) -> None:
    """Write files to standard output."""
    with Problems() as problems:
        for argument in arguments:
            fs, path = store.locate(argument)
            with problems.noted(), fs.open(path) as file:
                shutil.copyfileobj(file, sys.stdout.buffer, 1 << 20)

import shutil
import sys

import click

from crail.cli import store
from crail.cli.failures import PathErrors


@click.command()
@click.argument("arguments", metavar="PATH...", type=store.PATH, nargs=-1, required=True)
def cat(arguments: tuple[str, ...]) -> None:
    """Write files to standard output."""
    with PathErrors() as errors:
        for argument in arguments:
            fs, path = store.locate(argument)
            with errors.catch(), fs.open(path) as file:
                shutil.copyfileobj(file, sys.stdout.buffer, 1 << 20)

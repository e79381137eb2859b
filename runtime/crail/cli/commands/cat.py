import shutil
import sys

import click

from crail.cli import store
from crail.cli.failures import PathErrors
from crail.cli.matches import glob_option, locate_all


@click.command()
@click.argument("arguments", metavar="PATH...", type=store.PATH, nargs=-1, required=True)
@glob_option
def cat(arguments: tuple[str, ...], glob: bool) -> None:
    """Write files to standard output."""
    with PathErrors() as errors:
        for fs, path in locate_all(arguments, glob, errors):
            with errors.catch(), fs.open(path) as file:
                shutil.copyfileobj(file, sys.stdout.buffer, 1 << 20)

import click

from crail.cli import store
from crail.cli.failures import PathErrors
from crail.cli.matches import glob_option, locate_all


@click.command(short_help="Fetch backed files from their bucket now.")
@click.argument("arguments", metavar="PATH...", type=store.PATH, nargs=-1, required=True)
@click.option("--pin", is_flag=True, help="Keep it from eviction, until `crail free`.")
@glob_option
def load(arguments: tuple[str, ...], pin: bool, glob: bool) -> None:
    """Fetch all that is only in a bucket, at or below each PATH, and wait until it is here."""
    with PathErrors() as errors:
        for fs, path in locate_all(arguments, glob, errors):
            with errors.catch():
                fs.load(path, pin)

from typing import Literal

import click

from crail.cli import store
from crail.cli.failures import PathErrors
from crail.cli.matches import glob_option, locate_all
from crail.cli.options import Word


@click.command(short_help="Wait until the bucket has what was written.")
@click.argument("arguments", metavar="PATH...", type=store.PATH, nargs=-1, required=True)
@click.option(
    "--keep",
    type=Word("store", "bucket"),
    help="End conflicts: overwrite the bucket's object, or drop the store's change.",
)
@glob_option
def persist(
    arguments: tuple[str, ...], keep: Literal["store", "bucket"] | None, glob: bool
) -> None:
    """Wait until the bucket has every change that was made at or below each PATH.

    It fails if somebody else has changed one of those objects meanwhile. Nothing is overwritten
    then, and the conflict lasts until --keep says which side is to be kept.
    """
    with PathErrors() as errors:
        for fs, path in locate_all(arguments, glob, errors):
            with errors.catch():
                fs.persist(path, keep=keep)

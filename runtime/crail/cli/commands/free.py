import click

from crail.cli import store
from crail.cli.failures import PathErrors
from crail.cli.matches import glob_option, locate_all


@click.command(short_help="Evict backed files now, and end their pins.")
@click.argument("arguments", metavar="PATH...", type=store.PATH, nargs=-1, required=True)
@glob_option
def free(arguments: tuple[str, ...], glob: bool) -> None:
    """Evict the backed files at and below each PATH now, and end their pins.

    They keep their names, and are fetched again when they are read. A file that its bucket does not
    have yet stays, and so does every file outside backed directories.
    """
    with PathErrors() as errors:
        for fs, path in locate_all(arguments, glob, errors):
            with errors.catch():
                fs.free(path)

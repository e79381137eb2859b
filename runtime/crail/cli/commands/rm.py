import click

from crail.cli import store
from crail.cli.failures import PathErrors
from crail.cli.matches import glob_option, locate_all


@click.command()
@click.argument("arguments", metavar="PATH...", type=store.PATH, nargs=-1, required=True)
@click.option(
    "-r", "-R", "--recursive", is_flag=True, help="Remove a directory with all that it holds."
)
@click.option("-f", "--force", is_flag=True, help="A missing PATH is no error.")
@glob_option
def rm(arguments: tuple[str, ...], recursive: bool, force: bool, glob: bool) -> None:
    """Remove files or directories."""
    with PathErrors() as errors:
        located = locate_all(arguments, glob, errors, missing_ok=force)
        if glob:
            # Patterns may match a path twice, or a directory and its entries, which must go first.
            located = sorted(set(located), key=lambda each: each[1], reverse=True)
        for fs, path in located:
            with errors.catch():
                try:
                    fs.remove(path, recursive=recursive)
                except FileNotFoundError:
                    if not force:
                        raise

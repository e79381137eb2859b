import click

from crail.cli import store
from crail.cli.failures import PathErrors


@click.command()
@click.argument("arguments", metavar="PATH...", type=store.PATH, nargs=-1, required=True)
@click.option(
    "-r", "-R", "--recursive", is_flag=True, help="Remove a directory with all that it holds."
)
@click.option("-f", "--force", is_flag=True, help="A missing PATH is no error.")
def rm(arguments: tuple[str, ...], recursive: bool, force: bool) -> None:
    """Remove files or directories."""
    with PathErrors() as errors:
        for fs, path in list(map(store.locate, arguments)):
            with errors.catch():
                try:
                    fs.remove(path, recursive=recursive)
                except FileNotFoundError:
                    if not force:
                        raise

import click

from crail.cli import store
from crail.cli.failures import Problems


@click.command()
@click.argument("arguments", metavar="PATH...", type=store.PATH, nargs=-1, required=True)
@click.option(
    "-r", "-R", "--recursive", is_flag=True, help="Remove a directory with all that it holds."
)
@click.option("-f", "--force", is_flag=True, help="A missing PATH is no error.")
def rm(arguments: tuple[str, ...], recursive: bool, force: bool) -> None:
    """Remove files or directories."""
    with Problems() as problems:
        for fs, path in list(map(store.locate, arguments)):
            with problems.noted():
                try:
                    fs.remove(path, recursive=recursive)
                except FileNotFoundError:
                    if not force:
                        raise

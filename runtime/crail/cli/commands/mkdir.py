from typing import Any

import click

from crail.cli import store
from crail.cli.failures import PathErrors
from crail.cli.options import policy_options


@click.command()
@click.argument("arguments", metavar="PATH...", type=store.PATH, nargs=-1, required=True)
@click.option("-p", "--parents", is_flag=True, expose_value=False, hidden=True)
@click.option(
    "--evictable/--no-evictable",
    default=None,
    help="Make it a cache, whose entries go when a write needs their room, or end that.",
)
@policy_options
def mkdir(arguments: tuple[str, ...], **policy: Any) -> None:
    """Make directories, with their parents.

    A directory may exist already. --tier and --replication become the defaults of its new
    children, and --ttl applies to each of its entries as a whole.
    """
    with PathErrors() as errors:
        for argument in arguments:
            fs, path = store.locate(argument)
            with errors.catch():
                fs.mkdir(path, **policy)

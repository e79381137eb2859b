"""`--glob`, for the commands that take paths in the store."""

from collections.abc import Iterable

import click

import crail
from crail.cli import store
from crail.cli.failures import PathErrors

glob_option = click.option(
    "--glob", is_flag=True, help="Expand *, ?, [...] and **. Quote the pattern."
)


def locate_all(
    arguments: Iterable[str], glob: bool, errors: PathErrors, missing_ok: bool = False
) -> list[tuple["crail.Client", str]]:
    """Returns the client and path of each argument or, with `glob`, of each of its matches."""
    located = [(argument, *store.locate(argument)) for argument in arguments]
    if not glob:
        return [(fs, path) for _, fs, path in located]

    from crail.cli.copying.patterns import find_matches, is_pattern
    from crail.cli.copying.store import StoreBackend

    found = []
    for argument, fs, path in located:
        if not is_pattern(path):
            found.append((fs, path))
            continue
        with errors.catch():
            try:
                found += [(fs, each) for each, _ in find_matches(StoreBackend(fs), path, argument)]
            except FileNotFoundError:
                if not missing_ok:
                    raise
    return found

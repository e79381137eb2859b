import posixpath

import click

from crail.cli import store
from crail.cli.failures import PathErrors


@click.command(short_help="Move files or directories within the store.")
@click.argument("sources", metavar="SRC...", type=store.PATH, nargs=-1, required=True)
@click.argument("target", metavar="DST", type=store.PATH)
def mv(sources: tuple[str, ...], target: str) -> None:
    """Move files or directories within the store, each in one atomic step.

    SRC goes inside DST if that is a directory. So does a file, or each of several sources, if DST
    ends with a slash.
    """
    fs, top = store.locate(target)
    (found,) = fs.stat_many([top])
    inside = found is not None and found.is_dir
    if target.endswith("/") and not inside:
        # As with mv, `mv directory new/` renames the directory to `new`.
        inside = len(sources) > 1 or not _is_directory(sources[0])
    if len(sources) > 1 and not inside:
        raise click.UsageError(f"{target} is not a directory, which several sources need")
    moves: dict[str, str] = {}
    for source in sources:
        cluster, old = store.locate(source)
        if cluster is not fs:
            raise click.UsageError(f"{source} is in another cluster than {target}; use `crail cp`")
        new = posixpath.join(top, posixpath.basename(old)) if inside else top
        if moves.setdefault(new, old) != old:
            raise click.UsageError(f"{moves[new]} and {old} would both become {new}")
    with PathErrors() as errors:
        for new, old in moves.items():
            with errors.catch():
                fs.rename(old, new)


def _is_directory(argument: str) -> bool:
    fs, path = store.locate(argument)
    return fs.stat(path).is_dir

from types import EllipsisType
from typing import Any

import click

from crail.cli import store
from crail.cli.failures import PathErrors
from crail.cli.options import POLICY_OPTIONS


class _OrNone(click.ParamType):  # type: ignore[type-arg]
    """A value of another type, or `none`. That gives `...`, as None is an option left out."""

    def __init__(self, kind: Any) -> None:
        self.name, self._kind = kind.name, kind

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if str(value).strip().lower() == "none":
            return ...
        return self._kind.convert(value, param, ctx)


def _clearable_options(command: Any) -> Any:
    for name, kind, metavar, text in POLICY_OPTIONS:
        option = click.option(name, type=_OrNone(kind), metavar=f"{metavar}|none", help=text)
        command = option(command)
    return command


@click.command(short_help="Change the tier, copies or ttl of what exists.")
@click.argument("arguments", metavar="PATH...", type=store.PATH, nargs=-1, required=True)
@_clearable_options
@click.option("-r", "-R", "--recursive", is_flag=True, help="Also change all beneath a directory.")
def set(
    arguments: tuple[str, ...], recursive: bool, **options: float | EllipsisType | None
) -> None:
    """Change the tier, copies or ttl of files or directories, in place.

    Only what is named changes. `none` clears a ttl, and puts a tier or replication back to the
    default. Copies follow in the background. A directory's tier and replication are those of its
    new children, and its ttl applies to each of its entries as a whole. That goes for an entry
    whose own ttl is cleared, too; to keep one, move it out.
    """
    changes: dict[str, Any] = {
        name: None if value is ... else value
        for name, value in options.items()
        if value is not None
    }
    if not changes:
        raise click.UsageError("name what to change: --tier, --replication or --ttl")
    with PathErrors() as errors:
        for fs, path in list(map(store.locate, arguments)):
            with errors.catch():
                fs.configure(path, recursive=recursive, **changes)

import click

from crail.cli import store
from crail.cli.options import json_option
from crail.cli.output import on_terminal, print_json, print_lines, print_table

_KEYS = "total", "done", "leased", "failed"


@click.command()
@click.argument("name", required=False)
@json_option
def splits(name: str | None, as_json: bool) -> None:
    """Show how far each set of splits, or the one called NAME, has got.

    A line in a pipe has the splits in all, those done, leased and failed, and the name.
    """
    from crail.client.internal import all_splits

    fs = store.client()
    found = all_splits(fs) if name is None else {name: fs.splits_status(name)}
    rows = [(*(getattr(status, key) for key in _KEYS), each) for each, status in found.items()]
    if as_json:
        print_json([dict(zip((*_KEYS, "name"), row, strict=True)) for row in rows])
    elif not on_terminal():
        print_lines(rows)
    elif rows:
        print_table([[key.upper() for key in (*_KEYS, "name")], *rows])

import sys

import click

from crail.cli import store
from crail.cli.options import json_option
from crail.cli.output import print_json, printable


@click.command(short_help="Name the files that are damaged or short of copies.")
@click.argument("argument", metavar="[PATH]", type=store.PATH, default="/")
@click.option("--verify", is_flag=True, help="Read every copy, and have the bad ones replaced.")
@json_option
def fsck(argument: str, verify: bool, as_json: bool) -> None:
    """Name the files that are damaged or short of copies, and exit with 1 if there are any."""
    from crail.client.fsck import check

    files, problems = 0, []
    fs, path = store.locate(argument)
    for file in check(fs, path, verify):
        files += 1
        if file.state == "healthy":
            continue
        problems.append(file._asdict() | {"state": file.state})
        if not as_json:
            blocks = file.missing or file.short
            click.echo(f"{printable(file.path)}: {file.state} (blocks: {blocks})")
    if as_json:
        print_json({"files": files, "problems": problems})
    else:
        click.echo(f"files checked: {files}, with problems: {len(problems)}")
    sys.exit(1 if problems else 0)

from collections import Counter

import click

from crail.cli import store
from crail.cli.options import json_option
from crail.cli.output import counted, format_time, print_json, printable
from crail.wire.quantities import format_size


@click.command(short_help="Describe a file or directory.")
@click.argument("argument", metavar="PATH", type=store.PATH)
@json_option
def stat(argument: str, as_json: bool) -> None:
    """Describe a file or directory, and say where a file's blocks are."""
    fs, path = store.locate(argument)
    found = fs.stat(path)
    blocks = [] if found.is_dir else fs.locations(path)
    if as_json:
        listed = [block._asdict() | {"inline": block.inline} for block in blocks]
        print_json(store.describe_entry(path, found) | {"blocks": listed})
        return
    facts = {
        "path": path,
        "type": "directory" if found.is_dir else "file",
        "size": f"{found.size} ({format_size(found.size)})",
        "modified": format_time(found.mtime),
        "expires": "never" if found.expires is None else format_time(found.expires),
        "replication": found.replication,
        "id": found.id,
    }
    if hosts := Counter(host for block in blocks for host in block.locations):
        held = (f"{host} ({counted(count, 'block')})" for host, count in sorted(hosts.items()))
        facts["locations"] = ", ".join(held)
    for name, value in facts.items():
        click.echo(printable(f"{name + ':':<13}{value}"))

import click

from crail.cli.options import json_option
from crail.cli.output import print_json, print_table
from crail.wire.quantities import format_size


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the cluster's members and health."""
    from crail.client.admin import Admin

    with Admin() as admin:
        found = admin.status()
    if as_json:
        print_json(found._asdict() | {"datanodes": [m._asdict() for m in found.datanodes]})
        return
    click.echo(
        f"cluster {found.cluster_id}: {found.files} files, "
        f"{found.under_replicated} blocks short of copies, {found.missing} missing"
    )
    rows = [
        (m.id, m.name, m.state, m.location, m.tier, format_size(m.used), format_size(m.capacity))
        for m in found.datanodes
    ]
    print_table([("ID", "NAME", "STATE", "LOCATION", "TIER", "USED", "CAPACITY"), *rows])

import sys

import click

from crail.cli import store
from crail.cli.options import json_option
from crail.cli.output import print_json, printable


@click.command(short_help="Check this host and its way to the cluster.")
@json_option
def doctor(as_json: bool) -> None:
    """Check this host's RDMA, the token, and each DataNode by each transport.

    It gives a remedy for each failure, and exits with 1 if there is any.
    """
    from crail.client.doctor import examine

    findings = []
    for finding in examine(store.timeout()):
        findings.append(finding)
        if not as_json:
            click.echo(printable(f"{finding.state:6}  {finding.check:26}  {finding.detail}"))
    if as_json:
        print_json({"checks": [finding._asdict() for finding in findings]})
    sys.exit(1 if any(finding.state == "failed" for finding in findings) else 0)

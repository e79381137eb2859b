from typing import Any

import click

from crail.cli import store
from crail.cli.copying.options import copy_options
from crail.cli.failures import PathErrors, unwind_on_sigterm
from crail.cli.output import print_lines


@click.command(short_help="Make DST a copy of SRC, writing only what differs.")
@click.argument("source", metavar="SRC", type=store.PATH_OR_LOCAL)
@click.argument("target", metavar="DST", type=store.PATH_OR_LOCAL)
@click.option("--delete", is_flag=True, help="Remove from DST what SRC does not have.")
@click.option("-n", "--dry-run", is_flag=True, help="Print the changes, and make none.")
@copy_options
def sync(
    source: str,
    target: str,
    delete: bool,
    dry_run: bool,
    follow_links: bool,
    skip_links: bool,
    jobs: int,
    quiet: bool,
    **policy: Any,
) -> None:
    """Make DST a copy of SRC, writing only the files that differ.

    SRC and DST are written as for `crail cp`, but a directory never goes inside DST. Files of one
    size are compared by their bytes, and never by their times. --delete removes nothing after an
    error in listing SRC.
    """
    from crail.cli.copying.mirror import Mirror, list_source
    from crail.cli.copying.operands import check_sides, parse_operand
    from crail.cli.copying.transfer import Transfer
    from crail.cli.copying.walk import Links, Walker

    check_sides([source], target, policy)
    links = Links.from_options(follow_links, skip_links)
    unwind_on_sigterm()
    with PathErrors() as errors:
        destination = parse_operand(target, policy)
        walker = Walker(destination.backend, links, errors)
        tree = list_source(parse_operand(source), destination, walker)
        transfer = Transfer(destination.backend, jobs, errors)
        mirror = Mirror(tree, destination, delete, transfer, errors, quiet)
        if dry_run:
            print_lines(mirror.describe())
        else:
            mirror.apply()
        mirror.report_withheld()
        if not quiet:
            walker.report_links()

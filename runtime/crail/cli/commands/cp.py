from typing import Any

import click

from crail.cli import store
from crail.cli.copying.options import copy_options
from crail.cli.failures import PathErrors, unwind_on_sigterm
from crail.cli.matches import glob_option


@click.command()
@click.argument("sources", metavar="SRC...", type=store.PATH_OR_LOCAL, nargs=-1, required=True)
@click.argument("target", metavar="DST", type=store.PATH_OR_LOCAL)
@click.option(
    "-r", "-R", "--recursive", is_flag=True, help="Copy a directory with all that it holds."
)
@glob_option
@copy_options
def cp(
    sources: tuple[str, ...],
    target: str,
    recursive: bool,
    glob: bool,
    follow_links: bool,
    skip_links: bool,
    jobs: int,
    quiet: bool,
    **policy: Any,
) -> None:
    """Copy to, from or within the store.

    The store's side is written crail:///path. The other may be a local path, - for standard input
    or output, or any fsspec URL. As with cp, SRC goes inside DST if that is a directory, and SRC/.
    stands for what SRC holds.

    Each file appears whole or not at all, and the same command finishes a copy that did not.
    Symbolic links are followed if they stay inside SRC. Other links, special files and names that
    the store cannot hold are reported and left out, and the exit code is then 1.
    """
    from crail.cli.copying.operands import check_sides, parse_operand
    from crail.cli.copying.patterns import expand, is_pattern
    from crail.cli.copying.plan import CopyPlan
    from crail.cli.copying.transfer import Transfer
    from crail.cli.copying.walk import Links, Walker

    check_sides(sources, target, policy)
    links = Links.from_options(follow_links, skip_links)
    unwind_on_sigterm()
    with PathErrors() as errors:
        destination, origins = parse_operand(target, policy), list(map(parse_operand, sources))
        walker = Walker(destination.backend, links, errors)
        # Where a pattern's matches go must not depend on how many there happen to be.
        several = len(origins) > 1 or (glob and is_pattern(origins[0].path))
        if glob:
            origins = [match for each in origins for match in expand(each, walker, errors)]
        plan = CopyPlan(destination, policy, walker, errors)
        plan.add(origins, recursive, several)
        plan.carry_out(Transfer(destination.backend, jobs, errors), quiet)
        if not quiet:
            walker.report_links()

from typing import Any

import click

from crail.cli import store
from crail.cli.failures import PathErrors, unwind_on_sigterm
from crail.cli.options import policy_options
from crail.cli.output import counted
from crail.integrations.urls import is_url


@click.command()
@click.argument("sources", metavar="SRC...", type=store.PATH_OR_LOCAL, nargs=-1, required=True)
@click.argument("target", metavar="DST", type=store.PATH_OR_LOCAL)
@click.option(
    "-r", "-R", "--recursive", is_flag=True, help="Copy a directory with all that it holds."
)
@click.option(
    "--skip-links", is_flag=True, help="Leave out symbolic links, rather than follow them."
)
@click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1, 64),
    default=4,
    show_default=True,
    metavar="N",
    help="Copies under way at once.",
)
@click.option("-q", "--quiet", is_flag=True, help="Print errors only.")
@policy_options
def cp(
    sources: tuple[str, ...],
    target: str,
    recursive: bool,
    skip_links: bool,
    jobs: int,
    quiet: bool,
    **policy: Any,
) -> None:
    """Copy to, from or within the store.

    The store's side is written crail:///path. The other may be a local path, - for standard input
    or output, or any fsspec URL. As with cp, SRC goes inside DST if that is a directory, and SRC/.
    stands for what SRC holds.

    Each file appears whole or not at all. The store has no symbolic links, so they are followed.
    Special files, broken links, cycles and names that are not UTF-8 are reported and left out,
    and the exit code is then 1.
    """
    from crail.cli.copying.operands import parse_operand
    from crail.cli.copying.plan import Plan
    from crail.cli.copying.progress import show_progress
    from crail.cli.copying.transfer import transfer

    if not is_url(target):
        if not all(map(is_url, sources)):
            raise click.UsageError("SRC or DST must be in the store, written as crail:///path")
        if any(value is not None for value in policy.values()):
            raise click.UsageError("--tier, --replication and --ttl are for copies into the store")
    unwind_on_sigterm()
    with PathErrors() as errors:
        plan = Plan(parse_operand(target, policy), recursive, skip_links, errors)
        plan.add([parse_operand(source, {}) for source in sources])
        with show_progress(plan.size, len(plan.files), quiet) as progress:
            transfer(plan, jobs, progress, errors)
        if plan.links and not quiet:
            done = "left out" if skip_links else "followed"
            click.echo(f"Note: {done} {counted(plan.links, 'symbolic link')}", err=True)

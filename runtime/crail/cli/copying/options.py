"""The options that `cp` and `sync` share."""

import click

from crail.cli.options import F, policy_options


def copy_options(command: F) -> F:
    for option in (
        policy_options,
        click.option("-q", "--quiet", is_flag=True, help="Print errors only."),
        click.option(
            "-j",
            "--jobs",
            type=click.IntRange(1, 64),
            default=4,
            show_default=True,
            metavar="N",
            help="Copies under way at once.",
        ),
        click.option("--skip-links", is_flag=True, help="Leave out all symbolic links."),
        click.option(
            "-L",
            "--dereference",
            "follow_links",
            is_flag=True,
            help="Also follow symbolic links that lead out of SRC.",
        ),
    ):
        command = option(command)
    return command

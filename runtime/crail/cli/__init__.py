"""The `crail` command. Each module in `commands` is one subcommand, loaded when it is needed."""

import atexit
import gc
import importlib
import pkgutil
from typing import Any

import click

from crail.cli import commands
from crail.cli.failures import one_line_errors
from crail.cli.options import Seconds
from crail.cli.streams import prepare_streams


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = importlib.import_module(f"{commands.__name__}.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        prepare_streams()
        with one_line_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with one_line_errors():
            return super().invoke(ctx)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--timeout",
    type=Seconds(),
    default=30.0,
    show_default=True,
    help="Give up after this long without progress.",
)
@click.version_option(package_name="crail-operator")
def main(timeout: float) -> None:
    """A shared store at the speed of memory and RDMA.

    Commands find the cluster by CRAIL_URL and CRAIL_TOKEN, or use the running `crail local`.
    """
    # Skip the garbage collection at exit, which would take a tenth of a short command's time.
    atexit.register(gc.freeze)

"""The `crail` command. Each module in `commands` is one subcommand, loaded when it is needed."""

import importlib
import pkgutil
from typing import Any

import click

from crail.cli import commands
from crail.cli.output import printable


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = importlib.import_module(f"{commands.__name__}.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when the reader of a pipe has had enough.
        except (OSError, ValueError, ImportError, NotImplementedError) as error:
            from crail.wire.errors import describe

            raise click.ClickException(printable(describe(error))) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="crail-operator")
def main() -> None:
    """A shared store at the speed of memory and RDMA.

    Commands find the cluster by CRAIL_URL and CRAIL_TOKEN, or use the running `crail local`.
    """

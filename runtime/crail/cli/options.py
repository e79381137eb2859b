"""Kinds of argument that several commands take."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from crail.wire import limits
from crail.wire.addresses import Address, parse_address
from crail.wire.quantities import format_size, parse_size

F = TypeVar("F", bound=Callable[..., Any])


class Size(click.ParamType):  # type: ignore[type-arg]
    name = "size"

    def __init__(self, least: int, most: int = 1 << 50, multiple_of: int = 1) -> None:
        self._least, self._most, self._multiple_of = least, most, multiple_of

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            size = parse_size(value)
        except ValueError as error:
            self.fail(str(error))
        if not self._least <= size <= self._most:
            self.fail(
                f"{value!r} is not from {format_size(self._least)} to {format_size(self._most)}"
            )
        if size % self._multiple_of:
            self.fail(f"{value!r} is not a multiple of {format_size(self._multiple_of)}")
        return size


class HostAndPort(click.ParamType):  # type: ignore[type-arg]
    name = "host:port"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> Address:
        try:
            return value if isinstance(value, Address) else parse_address(value)
        except ValueError as error:
            self.fail(str(error))


def policy_options(command: F) -> F:
    """Adds `tier`, `replication` and `ttl`."""
    for name, kind, metavar, text in (
        ("--ttl", click.FloatRange(0, limits.TTL_SECONDS, True), "SECONDS", "How long files live."),
        ("--replication", click.IntRange(1, limits.REPLICATION), "N", "Copies of each block."),
        ("--tier", click.IntRange(0, limits.TIER), "N", "The first tier to try."),
    ):
        command = click.option(name, type=kind, metavar=metavar, help=text)(command)
    return command


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")

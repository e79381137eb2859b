"""Kinds of argument that several commands take."""

from typing import Any

import click

from crail.wire.addresses import SCHEME, Address, parse_address
from crail.wire.quantities import format_size, parse_size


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


def is_in_store(argument: str) -> bool:
    return argument.lower().startswith(SCHEME)


def store_path(argument: str) -> str:
    """The path in `crail:///path`, or in a bare `/path`."""
    if not is_in_store(argument):
        return argument
    path = argument[len(SCHEME) :]
    if path and not path.startswith("/"):
        raise ValueError(
            f"{argument!r} has two slashes, which makes {path.split('/')[0]!r} a host; write "
            f"crail:///{path} for a path, and name the cluster in CRAIL_URL"
        )
    return path or "/"


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")

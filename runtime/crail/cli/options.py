"""Parameter types and options that several commands share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from crail.wire import limits
from crail.wire.addresses import Address, parse_address
from crail.wire.paths import URL_START
from crail.wire.quantities import format_size, parse_size

F = TypeVar("F", bound=Callable[..., Any])

_NO_PORT = -1


class Size(click.ParamType):  # type: ignore[type-arg]
    name = "size"

    def __init__(
        self, minimum: int, maximum: int = limits.MAX_CAPACITY, multiple_of: int = 1
    ) -> None:
        self._minimum, self._maximum, self._multiple_of = minimum, maximum, multiple_of

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            size = parse_size(value)
        except ValueError as error:
            self.fail(str(error))
        parsed = f"{value!r} is {size:,} bytes, which"
        if not self._minimum <= size <= self._maximum:
            self.fail(
                f"{parsed} is not from {format_size(self._minimum)} to {format_size(self._maximum)}"
            )
        if size % self._multiple_of:
            self.fail(
                f"{parsed} is not a multiple of {format_size(self._multiple_of)}; try Ki or Mi"
            )
        return size


class Seconds(click.ParamType):  # type: ignore[type-arg]
    """A duration. Unlike click's FloatRange it refuses `nan`, which would make a wait endless."""

    name = "seconds"

    def __init__(self, minimum: float = 0.001, maximum: float = limits.TTL_SECONDS) -> None:
        self._minimum, self._maximum = minimum, maximum

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            seconds = float(value)
        except ValueError:
            self.fail(f"{value!r} is not a number of seconds, such as 30 or 0.5")
        if not self._minimum <= seconds <= self._maximum:
            self.fail(f"{value!r} is not from {self._minimum:,} to {self._maximum:,} seconds")
        return seconds


class Label(click.ParamType):  # type: ignore[type-arg]
    """A name, such as a server's or a rack's. It is compared exactly, so white space is cut."""

    name = "text"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        label = str(value).strip()
        if len(label) > limits.LABEL_LENGTH or not label.isprintable():
            self.fail(f"{label[:60]!r} is not up to {limits.LABEL_LENGTH} printable characters")
        return label


class LocalPath(click.Path):
    """Where a server keeps its data. A slip would start it on a new, empty directory."""

    def __init__(self) -> None:
        super().__init__(path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        text = os.fspath(value)
        if not os.path.exists(text):
            if not text:
                self.fail("the path is empty")
            if text != text.strip():
                self.fail(f"{text!r} begins or ends with white space")
            if URL_START.match(text):
                self.fail(f"{text!r} is a URL; give a path on this machine")
            if text.startswith("~"):
                self.fail(f"the shell did not expand the ~ in {text!r}; write $HOME")
        return super().convert(value, param, ctx)


class Word(click.Choice[str]):
    """One of a few words, in any case and with any white space around it."""

    def __init__(self, *words: str) -> None:
        super().__init__(words, case_sensitive=False)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return super().convert(value.strip(), param, ctx)


class Host(click.ParamType):  # type: ignore[type-arg]
    name = "host"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            host, port = parse_address(str(value).strip(), _NO_PORT)
        except ValueError:
            self.fail(f"{value!r} is not a host's name or address")
        if port != _NO_PORT:
            self.fail(f"{value!r} has a port; give the host alone, since the port is --listen's")
        return host


class HostAndPort(click.ParamType):  # type: ignore[type-arg]
    name = "host:port"

    def __init__(self, default_port: int | None = None) -> None:
        self._default_port = default_port

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> Address:
        try:
            address = parse_address(str(value).strip(), self._default_port or _NO_PORT)
        except ValueError as error:
            self.fail(str(error))
        if address.port == _NO_PORT:
            self.fail(f"{value!r} has no port; write HOST:PORT")
        return address


POLICY_OPTIONS = (
    ("--ttl", Seconds(), "SECONDS", "How long a file lives, or each entry of a directory."),
    ("--replication", click.IntRange(1, limits.REPLICATION), "N", "Copies of each block."),
    ("--tier", click.IntRange(0, limits.TIER), "N", "The first tier to try."),
)


def policy_options(command: F) -> F:
    """Adds the options --tier, --replication and --ttl to a command."""
    for name, kind, metavar, text in POLICY_OPTIONS:
        command = click.option(name, type=kind, metavar=metavar, help=text)(command)
    return command


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")

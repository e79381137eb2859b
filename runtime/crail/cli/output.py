"""Prints tables, lines and JSON, with the characters that a terminal would act on escaped."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime

import click

# Control characters, line separators, bidirectional marks, and the surrogates that stand for bytes
# that were not UTF-8.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """Escapes control characters, so that a file's name cannot send commands to the terminal."""
    return _UNPRINTABLE.sub(_escape, text)


def on_terminal() -> bool:
    return sys.stdout.isatty()


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_lines(rows: Iterable[Sequence[object]]) -> None:
    """Prints a line for each row, with tabs between its cells."""
    for row in rows:
        sys.stdout.write("\t".join(printable(str(cell)) for cell in row) + "\n")


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Prints columns under the headings in the first row. No cell is ever truncated."""
    measure: Callable[[str], int] = len
    if on_terminal():
        from rich.cells import cell_len

        measure = cell_len
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(measure, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        padded = (c + " " * (width - measure(c)) for c, width in zip(row, widths, strict=True))
        line = "  ".join(padded).rstrip()
        click.echo(line if number else click.style(line, bold=True))


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _escape(match: re.Match[str]) -> str:
    if "\udc80" <= match[0] <= "\udcff":
        return f"\\x{ord(match[0]) - 0xDC00:02x}"
    return match[0].encode("unicode_escape").decode()

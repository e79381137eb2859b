"""`crail h5`.

Each command imports HDF5 support when it runs, so `--help` works without the extra.
"""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from crail.cli import store
from crail.cli.failures import unwind_on_sigterm
from crail.cli.options import json_option
from crail.cli.output import counted, format_time, print_json, print_table, printable
from crail.wire.quantities import format_size

if TYPE_CHECKING:
    from crail.h5 import File
    from crail.hdf5.transfer.transfers import Progress

_REDRAW_SECONDS, _LOG_SECONDS = 0.1, 5.0

_version_option = click.option(
    "--version", metavar="NAME|NUMBER", help="A snapshot or a kept version.  [default: the newest]"
)


@click.group()
def h5() -> None:
    """Import, export and look into HDF5 containers."""


@h5.command("import")
@click.argument("file", type=click.Path(readable=False))
@click.argument("path", type=store.PATH)
def import_(file: str, path: str) -> None:
    """Make a container at PATH of the HDF5 file FILE."""
    from crail.hdf5.transfer.importing import import_file

    fs, target = store.locate(path)
    with _progress("imported") as progress:
        import_file(fs, file, target, progress)


@h5.command()
@click.argument("path", type=store.PATH)
@click.argument("file", type=click.Path(readable=False))
@_version_option
def export(path: str, file: str, version: str | None) -> None:
    """Write the container at PATH as the HDF5 file FILE."""
    from crail.hdf5.transfer.exporting import export_file

    with _opened(path, version) as source, _progress("exported") as progress:
        export_file(source, file, progress)


@h5.command()
@click.argument("path", type=store.PATH)
@_version_option
@json_option
def ls(path: str, version: str | None, as_json: bool) -> None:
    """List every object and link in a container."""
    from crail.hdf5.transfer.listing import members

    with _opened(path, version) as file:
        if as_json:
            print_json(list(members(file)))
            return
        for member in members(file):
            click.echo(printable(f"{member['kind']:9} {member['path']}{_details(member)}"))


@h5.command()
@click.argument("path", type=store.PATH)
@json_option
def log(path: str, as_json: bool) -> None:
    """List a container's latest versions and its snapshots, newest first."""
    from crail.hdf5.transfer.listing import versions

    found = versions(*store.locate(path))
    if as_json:
        print_json(found)
        return
    rows: list[tuple[object, ...]] = [("VERSION", "TIME", "STATE", "CHANGES", "BY", "SNAPSHOTS")]
    for entry in found:
        when = format_time(entry["time"])
        changes = "-" if entry["changes"] is None else entry["changes"]
        names = ", ".join(entry["snapshots"])
        rows.append((entry["version"], when, entry["state"], changes, entry["by"] or "-", names))
    print_table(rows)


def _opened(argument: str, version: str | None) -> "File":
    from crail.h5 import File

    wanted = int(version) if version and version.isdecimal() else version
    fs, path = store.locate(argument)
    return File(path, client=fs, version=wanted)


def _details(member: dict[str, Any]) -> str:
    if "target" in member:
        return f" -> {member['file'] + ':' if 'file' in member else ''}{member['target']}"
    shape = member.get("shape", False)
    size = "" if shape is False else f" {'null' if shape is None else tuple(shape)}"
    return f"{size} {member.get('dtype', '')}".rstrip()


@contextlib.contextmanager
def _progress(verb: str) -> Iterator["Progress"]:
    """Shows progress: on a terminal by redrawing one line, and otherwise by a line now and then."""
    from crail.hdf5.transfer.transfers import Progress

    on_terminal = sys.stderr.isatty()
    rewind, every = ("\r\x1b[K", _REDRAW_SECONDS) if on_terminal else ("", _LOG_SECONDS)
    shown_at = time.monotonic()

    def show(progress: Progress, done: bool = False) -> None:
        nonlocal shown_at
        if done or time.monotonic() - shown_at > every:
            shown_at = time.monotonic()
            objects, size = counted(progress.objects, "object"), format_size(progress.bytes)
            line = f"{verb} {objects}, {size}B of values"
            click.echo(rewind + line, nl=done or not on_terminal, err=True)

    unwind_on_sigterm()
    progress = Progress(show)
    try:
        yield progress
    finally:
        click.echo(rewind, nl=False, err=True)
    show(progress, done=True)

"""`crail h5`.

Each command imports HDF5 support when it runs, so `--help` works without the extra.
"""

from typing import TYPE_CHECKING, Any

import click

from crail.cli import store
from crail.cli.failures import PathErrors, unwind_on_sigterm
from crail.cli.matches import glob_option
from crail.cli.options import json_option
from crail.cli.output import format_time, print_json, print_table, printable

if TYPE_CHECKING:
    from crail.h5 import File

_quiet_option = click.option("-q", "--quiet", is_flag=True, help="Show no progress.")
_version_option = click.option(
    "--version", metavar="NAME|NUMBER", help="A snapshot or a kept version.  [default: the newest]"
)


@click.group()
def h5() -> None:
    """Import, export and look into HDF5 containers."""


@h5.command("import")
@click.argument("files", metavar="FILE...", type=store.PATH_OR_LOCAL, nargs=-1, required=True)
@click.argument("path", type=store.PATH)
@glob_option
@_quiet_option
def import_(files: tuple[str, ...], path: str, glob: bool, quiet: bool) -> None:
    """Make a container at PATH of the HDF5 file FILE.

    As for cp, FILE may be a local path, - for standard input, crail:///path or any fsspec URL. If
    PATH ends with a slash, each FILE goes inside it under its own name.
    """
    from crail.cli.copying.hdf5 import import_files

    unwind_on_sigterm()
    with PathErrors() as errors:
        import_files(files, path, glob, quiet, errors)


@h5.command()
@click.argument("path", type=store.PATH)
@click.argument("file", type=store.PATH_OR_LOCAL)
@_version_option
@_quiet_option
def export(path: str, file: str, version: str | None, quiet: bool) -> None:
    """Write the container at PATH as the HDF5 file FILE.

    As for cp, FILE may be a local path, - for standard output, crail:///path or any fsspec URL, and
    the file goes inside it if that is a directory.
    """
    from crail.cli.copying.hdf5 import export_container

    unwind_on_sigterm()
    with _opened(path, version) as source:
        export_container(source, path, file, quiet)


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

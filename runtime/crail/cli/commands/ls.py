from collections.abc import Iterator

import click

import crail
from crail.cli import store
from crail.cli.failures import PathErrors
from crail.cli.matches import glob_option, locate_all
from crail.cli.options import json_option
from crail.cli.output import format_time, on_terminal, print_json, print_lines, print_table
from crail.wire.quantities import format_size


@click.command()
@click.argument("arguments", metavar="[PATH]...", type=store.PATH, nargs=-1)
@click.option(
    "-l", "--long", is_flag=True, help="In a pipe too, give type, bytes, copies and time."
)
@click.option("-R", "--recursive", is_flag=True, help="List all that lies below.")
@click.option("-h", "--human-readable", "human", is_flag=True, help="In a pipe too, give units.")
@glob_option
@json_option
def ls(
    arguments: tuple[str, ...], long: bool, recursive: bool, human: bool, glob: bool, as_json: bool
) -> None:
    """List directories.

    One directory's entries are given by name; with -R, --glob or several PATHs, by whole paths.
    """
    with PathErrors() as errors:
        located = locate_all(arguments or ("/",), glob, errors)
        entries = _entries(located, recursive, glob or len(located) > 1, errors)
        if as_json:
            print_json([store.describe_entry(path, stat) for _, path, stat in entries])
        elif on_terminal():
            if rows := [_table_row(name, stat) for name, _, stat in entries]:
                print_table([("SIZE", "COPIES", "MODIFIED", "NAME"), *rows])
        else:
            print_lines(
                _long_row(name, stat, human) if long else [name] for name, _, stat in entries
            )


def _entries(
    located: list[tuple["crail.Client", str]],
    recursive: bool,
    whole_paths: bool,
    errors: PathErrors,
) -> Iterator[tuple[str, str, "crail.Stat"]]:
    """Yields the name to show, the full path and the `Stat` of each entry."""
    for fs, top in located:
        with errors.catch():
            if not (stat := fs.stat(top)).is_dir:
                yield top, top, stat
            elif recursive:
                yield from ((path, path, stat) for path, stat in fs.walk(top))
            else:
                for name, stat in fs.scandir(top):
                    path = f"{top.rstrip('/')}/{name}"
                    yield (path if whole_paths else name), path, stat


def _table_row(name: str, stat: "crail.Stat") -> tuple[object, ...]:
    size = "-" if stat.is_dir else format_size(stat.size)
    minute = format_time(stat.mtime)[:16].replace("T", " ")
    return size, stat.replication, minute, name + "/" * stat.is_dir


def _long_row(name: str, stat: "crail.Stat", human: bool) -> tuple[object, ...]:
    kind = "directory" if stat.is_dir else "file"
    size = format_size(stat.size) if human else stat.size
    return kind, size, stat.replication, format_time(stat.mtime), name

from dataclasses import asdict, dataclass

import click

import crail
from crail.cli import store
from crail.cli.failures import PathErrors
from crail.cli.matches import glob_option, locate_all
from crail.cli.options import json_option
from crail.cli.output import on_terminal, print_json, print_lines, print_table
from crail.wire.quantities import format_size


@dataclass
class _Usage:
    path: str
    size: int = 0
    size_with_copies: int = 0
    files: int = 0

    def add(self, file: "crail.Stat") -> None:
        self.size += file.size
        self.size_with_copies += file.size * file.replication
        self.files += 1


@click.command()
@click.argument("arguments", metavar="[PATH]...", type=store.PATH, nargs=-1)
@click.option(
    "-d",
    "--depth",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Also give each directory down to N levels below.",
)
@click.option("-h", "--human-readable", "human", is_flag=True, help="In a pipe too, give units.")
@glob_option
@json_option
def du(arguments: tuple[str, ...], depth: int, human: bool, glob: bool, as_json: bool) -> None:
    """Add up the files below each PATH.

    A line in a pipe has their bytes, their bytes with all copies, their number, and the path.
    """
    with PathErrors() as errors:
        found: list[_Usage] = []
        for fs, path in locate_all(arguments or ("/",), glob, errors):
            with errors.catch():
                found += _measure(fs, path, depth)
        if as_json:
            print_json([asdict(usage) for usage in found])
        elif not on_terminal():
            size = format_size if human else str
            print_lines((size(u.size), size(u.size_with_copies), u.files, u.path) for u in found)
        elif found:
            rows = [
                (format_size(u.size), format_size(u.size_with_copies), f"{u.files:,}", u.path)
                for u in found
            ]
            print_table([("SIZE", "WITH COPIES", "FILES", "PATH"), *rows])


def _measure(fs: "crail.Client", top: str, depth: int) -> list[_Usage]:
    """Adds up `top` and the directories down to `depth` in one walk.

    `fs.usage` cannot serve here: its `stored` counts whole pages, whereas `size_with_copies` is
    each file's size times its replication.
    """
    found = [_Usage(top)]
    if not (stat := fs.stat(top)).is_dir:
        found[0].add(stat)
        return found
    ancestors, top_level = found[:], top.rstrip("/").count("/")
    for path, stat in fs.walk(top):
        level = path.count("/") - top_level
        del ancestors[level:]
        if not stat.is_dir:
            for usage in ancestors:
                usage.add(stat)
        elif level <= depth:
            ancestors.append(_Usage(path))
            found.append(ancestors[-1])
    return found

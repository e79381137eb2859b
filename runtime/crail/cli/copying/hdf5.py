"""Gives `crail h5 import` the sources of `cp`, and `crail h5 export` its targets."""

import contextlib
import errno
import sys
import time
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import click

from crail import Client
from crail.cli import store
from crail.cli.copying.backend import Kind, Operand, join, last_name
from crail.cli.copying.disk import DiskBackend
from crail.cli.copying.operands import check_outside, check_sides, parse_operand
from crail.cli.copying.patterns import expand, is_pattern
from crail.cli.copying.progress import Progress as Bar
from crail.cli.copying.progress import show_progress
from crail.cli.copying.store import StoreBackend
from crail.cli.copying.walk import Links, Walker, find_source
from crail.cli.failures import PathErrors
from crail.cli.output import counted, printable
from crail.h5 import File
from crail.hdf5.api.values import filters
from crail.hdf5.transfer.exporting import export_file
from crail.hdf5.transfer.importing import import_file
from crail.hdf5.transfer.transfers import Progress
from crail.wire.errors import path_error
from crail.wire.quantities import format_size

_LOG_SECONDS = 5.0


def import_files(
    arguments: Sequence[str], target: str, glob: bool, quiet: bool, errors: PathErrors
) -> None:
    fs, path = store.locate(target)
    sources, inside = list(map(parse_operand, arguments)), target.endswith("/")
    if not inside and (len(sources) > 1 or (glob and is_pattern(sources[0].path))):
        raise click.UsageError(f"several files or a pattern go into a directory: write {target}/")
    if glob:
        walker = Walker(StoreBackend(fs), Links.INSIDE, errors)
        sources = [match for each in sources for match in expand(each, walker, errors)]
    for source in sources:
        with errors.catch():
            if inside and source.text == "-":
                raise ValueError(f"standard input has no name; name a container in {target}")
            _import(source, fs, join(path, source.name) if inside else path, quiet)


def _import(source: Operand, fs: Client, path: str, quiet: bool) -> None:
    try:
        entry = find_source(source, recursive=False)
    except IsADirectoryError:
        cause = "Is a directory; name the HDF5 files in it, or copy a container with `crail cp -r`"
        raise path_error(errno.EISDIR, source.text, cause) from None
    backend, stall = source.backend, store.timeout()
    if isinstance(backend, DiskBackend) and entry.kind is Kind.FILE:
        with _progress("imported", entry.size, quiet) as progress:
            import_file(fs, source.path, path, progress, stall)
        return

    @contextlib.contextmanager
    def fetch() -> Iterator[BinaryIO]:
        with contextlib.ExitStack() as stack:
            with show_progress("Fetched", [entry.size], quiet) as fetched:
                file = stack.enter_context(backend.read_seekable(source.path, fetched.advance))
            yield file

    with _progress("imported", entry.size, quiet) as progress:
        import_file(fs, source.text, path, progress, stall, fetch)


def export_container(source: File, argument: str, target: str, quiet: bool) -> None:
    check_sides(["crail:///"], target, {})
    fs, _ = store.locate(argument)
    destination = parse_operand(target)
    backend, path, name = destination.backend, destination.path, last_name(source.filename)
    inside = target.endswith("/") or backend.is_directory(path)
    path = join(path, name) if inside else path
    container = Operand(argument, StoreBackend(fs), source.filename, name, argument)
    check_outside(container, backend, path)
    if inside:
        backend.mkdir(destination.path)
        if backend.is_directory(path):
            raise path_error(errno.EISDIR, path)
    directory, _, name = path.rpartition("/")
    backend.remove_leftovers(directory, {name})
    with _progress("exported", None, quiet) as progress, backend.write_seekable(path) as file:
        missing = export_file(source, file, progress, store.timeout())
    for label in missing:
        warning = f"Warning: {label} is missing, so chunks are written without it; {filters.REMEDY}"
        click.echo(printable(warning), err=True)


@contextlib.contextmanager
def _progress(verb: str, size: int | None, quiet: bool) -> Iterator[Progress]:
    """Shows a bar on a terminal, and elsewhere a line now and then. A summary follows either."""
    shown_at = time.monotonic()
    bar: Bar | None = None

    def summarize() -> None:
        objects, values = counted(progress.objects, "object"), format_size(progress.bytes)
        click.echo(f"{verb} {objects}, {values}B of values", err=True)

    def show(progress: Progress) -> None:
        nonlocal bar, shown_at
        # The bar starts with the first report, because another is shown while a file is fetched.
        bar = bar or stack.enter_context(show_progress(verb.capitalize(), [size], quiet))
        bar.advance(progress.file_bytes - bar.size)
        if not (quiet or sys.stderr.isatty()) and time.monotonic() - shown_at > _LOG_SECONDS:
            shown_at = time.monotonic()
            summarize()

    progress = Progress(show)
    with contextlib.ExitStack() as stack:
        yield progress
    if not quiet:
        summarize()

"""Counts what is copied or compared. On a terminal it shows a bar, and a summary at the end."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator, Sequence

from crail.cli.output import counted
from crail.wire.quantities import format_size


class Progress:
    def __init__(self) -> None:
        self.size = self.files = 0
        self._lock = threading.Lock()

    def advance(self, size: int = 0, files: int = 0) -> None:
        with self._lock:
            self.size += size
            self.files += files


@contextlib.contextmanager
def show_progress(verb: str, sizes: Sequence[int | None], quiet: bool) -> Iterator[Progress]:
    """`sizes` has each file's, or None where it is not known."""
    progress, began = Progress(), time.monotonic()
    if quiet or not sizes or not sys.stderr.isatty():
        yield progress
        return

    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    size, files = None if None in sizes else sum(filter(None, sizes)), len(sizes)

    def amount() -> str:
        rate = format_size(int(progress.size / max(time.monotonic() - began, 1e-3)))
        return f"{format_size(progress.size)} at {rate}/s"

    def render() -> Table:
        row = Table.grid(padding=(0, 2))
        bar = ProgressBar(size, progress.size, width=30)
        row.add_row(verb, bar, f"{progress.files:,} of {counted(files, 'file')}", amount())
        return row

    # This console also prints errors above the bar, and must not read file names as markup.
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    with Live(console=console, get_renderable=render, transient=True, redirect_stdout=False):
        yield progress
    if progress.files:
        sys.stderr.write(f"{verb} {counted(progress.files, 'file')}, {amount()}\n")

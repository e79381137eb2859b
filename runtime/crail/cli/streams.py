"""Makes the standard streams safe to use, in whatever state the parent process left them.

A stream may be closed, unbuffered or non-blocking. In the last two cases Python can return from a
read or write that did only part of the work, and a copy would then lose bytes without an error.
"""

import io
import os
import select
import sys
from typing import Any


class BlockingFile(io.FileIO):
    """Blocks even if its descriptor is non-blocking.

    FileIO returns None there, which callers would mistake for the end of input or for success.
    """

    def __init__(self, number: int, mode: str) -> None:
        super().__init__(number, mode, closefd=False)

    def read(self, size: int | None = -1, /) -> bytes:
        while (data := super().read(size)) is None:
            select.select([self], [], [])
        return data

    def write(self, data: Any, /) -> int:
        while (written := super().write(data)) is None:
            select.select([], [self], [])
        return written


def prepare_streams() -> None:
    # Python sets a closed stream to None. Opening /dev/null in its place keeps a later file from
    # getting its number. For stdin and stdout the direction is wrong on purpose, so that using
    # them fails as it would on a closed descriptor.
    for name, mode, flags in (
        ("stdin", "r", os.O_WRONLY),
        ("stdout", "w", os.O_RDONLY),
        ("stderr", "w", os.O_WRONLY),
    ):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, flags), mode))
    if (given := sys.__stdout__) and given is sys.stdout:
        sys.stdout = io.TextIOWrapper(
            # BufferedWriter retries a short write. With PYTHONUNBUFFERED, Python leaves it out.
            io.BufferedWriter(BlockingFile(given.fileno(), "w")),
            given.encoding,
            errors="backslashreplace",
            line_buffering=given.isatty(),
        )

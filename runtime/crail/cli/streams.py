"""The standard streams, however a parent has left them: closed, unbuffered or non-blocking."""

import io
import os
import select
import sys
from typing import Any


class Descriptor(io.FileIO):
    """Waits where a non-blocking one would give None, which passes for the end or for success."""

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
    # Python has None for a closed stream. These fail as one should, and keep its number taken.
    for name, mode, flags in (
        ("stdin", "r", os.O_WRONLY),
        ("stdout", "w", os.O_RDONLY),
        ("stderr", "w", os.O_WRONLY),
    ):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, flags), mode))
    if (given := sys.__stdout__) and given is sys.stdout:
        sys.stdout = io.TextIOWrapper(
            # Under PYTHONUNBUFFERED there is no buffer, and nothing would finish a short write.
            io.BufferedWriter(Descriptor(given.fileno(), "w")),
            given.encoding,
            errors="backslashreplace",
            line_buffering=given.isatty(),
        )

"""The file `synced`, which says how far the journal reaches at least.

A journal that has lost its end looks just like a shorter one, so this is kept outside it. It is
written after each sync of the journal, and so is exact after a stop or a kill. To sync it as well
would double the cost of a commit. That is done a few times a second, so a power cut can leave it
a moment behind, but never ahead.
"""

import os
import struct
from pathlib import Path
from typing import NamedTuple

import xxhash

from crail.net.host import sync_directory

NAME = "synced"
# It lies within one sector, which a disk writes whole or not at all.
_FIELDS = struct.Struct("<QQ32s36s")


class Watermark(NamedTuple):
    segment: int
    offset: int
    cluster: str
    # The boot in which a NameNode had the journal open, or "" if it stopped in good order.
    boot: str

    def pack(self) -> bytes:
        fields = _FIELDS.pack(self.segment, self.offset, self.cluster.encode(), self.boot.encode())
        return fields + xxhash.xxh3_64_digest(fields)


def read_watermark(directory: Path) -> Watermark | None:
    """None if the file is missing or damaged."""
    try:
        with (directory / NAME).open("rb") as file:
            fields, checksum = file.read(_FIELDS.size), file.read(8)
    except OSError:
        return None
    if checksum != xxhash.xxh3_64_digest(fields):
        return None
    segment, offset, *texts = _FIELDS.unpack(fields)
    return Watermark(segment, offset, *(text.rstrip(b"\0").decode() for text in texts))


class WatermarkFile:
    """One thread may `write` while another syncs."""

    def __init__(self, directory: Path, mark: Watermark) -> None:
        self._descriptor = os.open(directory / NAME, os.O_WRONLY | os.O_CREAT, 0o600)
        self._synced: Watermark | None = None
        self.write(mark)
        self.sync()
        sync_directory(directory)

    @property
    def is_synced(self) -> bool:
        return self._synced == self.mark

    def write(self, mark: Watermark) -> None:
        os.pwrite(self._descriptor, mark.pack(), 0)
        self.mark = mark

    def sync(self) -> None:
        mark = self.mark
        os.fdatasync(self._descriptor)
        self._synced = mark

    def close(self) -> None:
        os.close(self._descriptor)

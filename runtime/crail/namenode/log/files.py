"""The format of journal segments and snapshots: a preamble, then checksummed entries.

An entry's checksum is seeded with the file's salt and the entry's offset, so that bytes which only
look like an entry, such as a stored copy of a journal, are never taken for one.
"""

import errno
import mmap
import os
import secrets
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from crail.net.host import sync_directory

# The files are laid out alike in every format. What differs is their entries' payloads.
FORMAT = 2

_MAGIC = b"CRAILLOG"
# magic, format, salt, cluster id, boot id; then a checksum of those
_PREAMBLE = struct.Struct("<8sIQ32s36s")
_CHECKSUM = struct.Struct("<Q")
_MARK = b"\xc7\x1e"
# mark, payload size, how far the file was synced when this was written, checksum
_ENTRY = struct.Struct("<2sIQQ")

FIRST_ENTRY = _PREAMBLE.size + _CHECKSUM.size


class Damaged(OSError):
    def __init__(self, path: Path, cause: str, remedy: str = "") -> None:
        remedy = remedy or "restore the directory from a backup, or empty it to start a new cluster"
        super().__init__(errno.EIO, f"{cause}; {remedy}", str(path))


class Preamble(NamedTuple):
    format: int
    salt: int
    cluster: str
    boot: str


class LogWriter:
    """Writes a file under a temporary name, until `install` gives it its own."""

    def __init__(self, path: Path, cluster: str, boot: str) -> None:
        self.path = path
        self.synced = 0
        self.end = FIRST_ENTRY
        self._salt = secrets.randbits(63)
        self._temporary = path.with_suffix(".tmp")
        self.descriptor = os.open(self._temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        fields = _PREAMBLE.pack(_MAGIC, FORMAT, self._salt, cluster.encode(), boot.encode())
        try:
            self._write(fields + _CHECKSUM.pack(xxhash.xxh3_64_intdigest(fields)), 0)
        except OSError:
            self.discard()
            raise

    def append(self, payload: bytes) -> None:
        end, synced = self.end, self.synced
        checksum = xxhash.xxh3_64_intdigest(payload, self._salt + end + (synced << 20))
        entry = _ENTRY.pack(_MARK, len(payload), synced, checksum) + payload
        self._write(entry, end)
        self.end = end + len(entry)

    def sync(self) -> None:
        end = self.end
        os.fdatasync(self.descriptor)
        self.synced = end

    def install(self) -> None:
        self.sync()
        self._temporary.rename(self.path)
        sync_directory(self.path.parent)

    def trim(self) -> None:
        """Gives back the space that was set aside beyond the last entry."""
        os.ftruncate(self.descriptor, self.end)

    def close(self) -> None:
        os.close(self.descriptor)

    def discard(self) -> None:
        self.close()
        self._temporary.unlink(missing_ok=True)

    def _write(self, data: bytes, offset: int) -> None:
        while (written := os.pwrite(self.descriptor, data, offset)) < len(data):
            data, offset = data[written:], offset + written


class LogReader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.end = FIRST_ENTRY
        with path.open("rb") as file:
            self.preamble = self._check_preamble(file.read(FIRST_ENTRY))
            self._bytes = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)

    def entries(self) -> Iterator[bytes]:
        """The payloads up to the first entry that is not whole, which begins at `end`."""
        while entry := self._entry_at(self.end):
            self.end += _ENTRY.size + len(entry[0])
            yield entry[0]

    def later_syncs(self) -> Iterator[int]:
        """For each whole entry beyond `end`: how far the file was synced when it was written."""
        # Python 3.11.2 reads one byte past the end of a search, so stop short of the mapping's end.
        offset, last = self.end, len(self._bytes) - 1
        while (offset := self._bytes.find(_MARK, offset + 1, last)) >= 0:
            if entry := self._entry_at(offset):
                yield entry[1]

    def is_read_whole(self) -> bool:
        return not self._bytes[self.end :].strip(b"\0")

    def close(self) -> None:
        self._bytes.close()

    def _entry_at(self, offset: int) -> tuple[bytes, int] | None:
        start = offset + _ENTRY.size
        if start > len(self._bytes):
            return None
        mark, size, synced, checksum = _ENTRY.unpack_from(self._bytes, offset)
        if mark != _MARK or start + size > len(self._bytes) or synced > offset:
            return None
        payload = self._bytes[start : start + size]
        seed = self.preamble.salt + offset + (synced << 20)
        return (payload, synced) if xxhash.xxh3_64_intdigest(payload, seed) == checksum else None

    def _check_preamble(self, data: bytes) -> Preamble:
        if len(data) < FIRST_ENTRY or not data.startswith(_MAGIC):
            raise Damaged(self.path, "the file does not begin as a journal does")
        _, version, salt, cluster, boot = _PREAMBLE.unpack_from(data)
        if version > FORMAT:
            cause = f"it has format {version}, and this NameNode knows formats up to {FORMAT}"
            raise Damaged(self.path, cause, "run the newer release that wrote it")
        if data[_PREAMBLE.size :] != _CHECKSUM.pack(
            xxhash.xxh3_64_intdigest(data[: _PREAMBLE.size])
        ):
            raise Damaged(self.path, "the file's first bytes are damaged")
        return Preamble(
            version,
            salt,
            cluster.rstrip(b"\0").decode(errors="replace"),
            boot.rstrip(b"\0").decode(errors="replace"),
        )

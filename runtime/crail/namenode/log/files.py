"""The format of journal segments and snapshots: a preamble, then checksummed entries.

An entry's checksum is seeded with the file's salt and the entry's offset, so that bytes which only
look like an entry, such as a stored copy of a journal, are never taken for one.
"""

import errno
import os
import re
import secrets
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import xxhash

from crail.net.host import sync_directory, write_at

# The files are laid out alike in every format. What differs is their entries' payloads.
FORMAT = 2

_MAGIC = b"CRAILLOG"
# magic, format, salt, cluster id, boot id; then a checksum of those
_PREAMBLE = struct.Struct("<8sIQ32s36s")
_CHECKSUM = struct.Struct("<Q")
_MARK = b"\xc7\x1e"
# mark, payload size, how far the file was synced when this was written, checksum
_ENTRY = struct.Struct("<2sIQQ")

_ZEROS = bytes(256 << 10)
_SECTOR = 512
_MOST_UNSYNCED = 2 << 20

FIRST_ENTRY = _PREAMBLE.size + _CHECKSUM.size
# The payload that ends a snapshot. In format 1 it also ended a segment that was closed in order.
END = b""


class Damaged(OSError):
    def __init__(self, path: Path, cause: str, remedy: str = "") -> None:
        remedy = remedy or "restore the directory from a backup, or empty it to start a new cluster"
        super().__init__(errno.EIO, f"{cause}; {remedy}", str(path))


class BadPreamble(Damaged):
    """The file's first bytes are damaged, so none of it can be read."""


class Preamble(NamedTuple):
    format: int
    salt: int
    cluster: str
    boot: str


class LogWriter:
    """Appends to a file. Entries wait in memory until they are written, so a group is one write.

    One thread may append while another writes, and either may sync.
    """

    def __init__(self, path: Path, descriptor: int, salt: int, end: int) -> None:
        self.path = path
        self.descriptor = descriptor
        self.end = self.written = self.synced = end
        self._salt = salt
        self._buffer: list[bytes] = []
        self._zeroed = end

    @classmethod
    def create(cls, path: Path, cluster: str, boot: str) -> Self:
        """A new file, which has a temporary name until `install` gives it its own."""
        descriptor = os.open(path.with_suffix(".tmp"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        writer = cls(path, descriptor, salt := secrets.randbits(63), FIRST_ENTRY)
        fields = _PREAMBLE.pack(_MAGIC, FORMAT, salt, cluster.encode(), boot.encode())
        writer.written = 0
        writer._buffer.append(fields + _CHECKSUM.pack(xxhash.xxh3_64_intdigest(fields)))
        return writer

    def append(self, payload: bytes) -> None:
        end, synced = self.end, self.synced
        checksum = xxhash.xxh3_64_intdigest(payload, self._salt + end + (synced << 20))
        self._buffer.append(_ENTRY.pack(_MARK, len(payload), synced, checksum) + payload)
        self.end = end + _ENTRY.size + len(payload)

    def write(self, zero_up_to: int = 0) -> None:
        """Hands the entries to the kernel, and may put zeros after them, within `zero_up_to`."""
        buffer = self._buffer
        if (count := len(buffer)) == 1:
            data = buffer.pop(0)
        else:
            data = b"".join(buffer[:count])
            del buffer[:count]
        write_at(self.descriptor, data, self.written)
        end = self.written = self.written + len(data)
        # The first write to a block changes the file's metadata, even if the block was allocated,
        # and that can double the time of a sync. Zeros ahead of small groups pay for it only once.
        if self._zeroed <= end < zero_up_to and len(data) < len(_ZEROS) // 4:
            self._zeroed = min(end + len(_ZEROS), zero_up_to)
            write_at(self.descriptor, _ZEROS[: self._zeroed - end], end)

    def write_steadily(self) -> None:
        """For a snapshot. The journal's syncs wait behind its own, so it has many small ones."""
        self.write()
        if self.written - self.synced >= _MOST_UNSYNCED:
            self.sync()

    def sync(self) -> None:
        written = self.written
        os.fdatasync(self.descriptor)
        self.synced = written

    def install(self) -> None:
        self.write()
        self.sync()
        self.path.with_suffix(".tmp").rename(self.path)
        sync_directory(self.path.parent)

    def trim(self) -> None:
        """Gives back the space that was set aside beyond the last entry."""
        os.ftruncate(self.descriptor, self.end)

    def close(self) -> None:
        os.close(self.descriptor)

    def discard(self) -> None:
        """Removes a new file that could not be installed."""
        self.close()
        for path in self.path.with_suffix(".tmp"), self.path:
            path.unlink(missing_ok=True)


class LogReader:
    """It does not map the file, since a bad sector would then kill the process with SIGBUS."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # The entry that was last read lies between these.
        self.start = self.end = FIRST_ENTRY
        self._file = path.open("rb", buffering=len(_ZEROS))
        try:
            self.size = os.fstat(self._file.fileno()).st_size
            self.preamble = self._check_preamble(self._file.read(FIRST_ENTRY))
        except OSError:
            self.close()
            raise

    def entries(self) -> Iterator[bytes]:
        """The payloads up to the first entry that is not whole, which begins at `end`."""
        while entry := self._entry_at(self.end):
            self.start, self.end = self.end, self.end + _ENTRY.size + len(entry[0])
            yield entry[0]

    def leftovers(self) -> bytes:
        """What follows the last whole entry, without the zeros of the space that was set aside."""
        last = self._file.seek(self.end)
        while chunk := self._file.read(len(_ZEROS)):
            if chunk != _ZEROS[: len(chunk)]:
                last = self._file.tell()
        return self.read(self.end, last).rstrip(b"\0")

    def is_cut_off(self, leftovers: bytes) -> bool:
        """Whether the entry at `end` lacks its end or a sector, as an interrupted write does.

        One that is all there, with other bytes, was damaged after it was written.
        """
        mark, size, *_ = _ENTRY.unpack_from(leftovers[: _ENTRY.size].ljust(_ENTRY.size, b"\0"))
        length = _ENTRY.size + (size if mark == _MARK else 0)
        sectors = range(-(self.end % _SECTOR), length, _SECTOR)
        parts = (leftovers[max(start, 0) : start + _SECTOR] for start in sectors)
        return len(leftovers) < length or not all(map(any, parts))

    def later_syncs(self, leftovers: bytes) -> Iterator[int]:
        """For each whole entry beyond `end`: how far the file was synced when it was written."""
        for mark in re.finditer(_MARK, leftovers):
            if entry := self._entry_at(self.end + mark.start()):
                yield entry[1]

    def read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)

    def close(self) -> None:
        self._file.close()

    def _entry_at(self, offset: int) -> tuple[bytes, int] | None:
        start = offset + _ENTRY.size
        if start > self.size:
            return None
        mark, size, synced, checksum = _ENTRY.unpack(self.read(offset, start))
        if mark != _MARK or start + size > self.size or synced > offset:
            return None
        payload = self._file.read(size)
        seed = self.preamble.salt + offset + (synced << 20)
        return (payload, synced) if xxhash.xxh3_64_intdigest(payload, seed) == checksum else None

    def _check_preamble(self, data: bytes) -> Preamble:
        if len(data) < FIRST_ENTRY or not data.startswith(_MAGIC):
            raise BadPreamble(self.path, "the file does not begin as a journal does")
        _, version, salt, cluster, boot = _PREAMBLE.unpack_from(data)
        if version > FORMAT:
            cause = f"it has format {version}, and this NameNode knows formats up to {FORMAT}"
            raise Damaged(self.path, cause, "run the newer release that wrote it")
        if data[_PREAMBLE.size :] != _CHECKSUM.pack(
            xxhash.xxh3_64_intdigest(data[: _PREAMBLE.size])
        ):
            raise BadPreamble(self.path, "the file's first bytes are damaged")
        return Preamble(
            version,
            salt,
            cluster.rstrip(b"\0").decode(errors="replace"),
            boot.rstrip(b"\0").decode(errors="replace"),
        )


def file_path(directory: Path, kind: str, number: int) -> Path:
    return directory / f"{kind}-{number:08}"


def file_numbers(directory: Path, kind: str) -> list[int]:
    matches = (re.fullmatch(rf"{kind}-([0-9]+)", name) for name in os.listdir(directory))
    return sorted(int(match[1]) for match in matches if match)


def drop_before(directory: Path, number: int) -> None:
    """Removes the files that `snapshot-<number>` has replaced."""
    for kind in "snapshot", "journal":
        for older in file_numbers(directory, kind):
            if older < number:
                file_path(directory, kind, older).unlink()

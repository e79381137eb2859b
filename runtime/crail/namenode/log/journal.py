"""The NameNode's directory: `snapshot-N` holds all that came before the segment `journal-N`.

A change is applied before it is journalled, and cannot be taken back. So disk space is allocated
ahead of the entries, and a call is refused beforehand if its entry might not fit. The last of that
space is a reserve, so that removals, which are the remedy for a full disk, still work.
"""

import contextlib
import errno
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from crail.namenode.log.files import FORMAT, Damaged, LogReader, LogWriter
from crail.net.host import boot_id, lock_directory

_GROWTH = 1 << 20
_RESERVE = 256 << 10
# `has_room` adds this margin, so callers need not work out the size of most entries. It covers a
# small value, a grant of blocks, or the directories of a deep path.
_LARGEST_PLAIN_ENTRY = 128 << 10

_COMPACT_FROM = 32 << 20
_COMPACT_SEGMENTS = 8
# The last entry of a snapshot, and of a segment whose NameNode stopped in good order.
_END = b""


class StoredEntry(NamedTuple):
    payload: bytes
    path: Path
    format: int
    in_snapshot: bool


class Journal:
    """Call `read` to its end, then `begin_segment`; only then `append`."""

    def __init__(self, directory: Path, expected_cluster: str | None = None) -> None:
        self.directory = directory
        self.cluster = ""
        # Whether changes that were acknowledged, but not yet synced, may be missing from it.
        self.lost_power = False
        self._expected_cluster = expected_cluster
        self._lock = lock_directory(directory)
        self._boot = boot_id()
        self._number = 0
        self._segment: LogWriter
        self._allocated = 0
        self._snapshot_size = 0
        # The sizes of the segments between the snapshot and the current one.
        self._closed_segments: list[int] = []
        self._has_older_format = False

    def read(self) -> Iterator[StoredEntry]:
        for leftover in self.directory.glob("*.tmp"):
            leftover.unlink()
        snapshots, segments = self._numbers("snapshot"), self._numbers("journal")
        if not snapshots and not segments:
            self._mint_cluster()
            return
        first = max(snapshots, default=1)
        self._number = max([first, *segments])
        if snapshots:
            yield from self._read_snapshot(self._path("snapshot", first))
        for number in range(first, self._number + 1):
            yield from self._read_segment(self._path("journal", number), number == self._number)
        self.drop_before(first)

    def begin_segment(self) -> None:
        """Goes on in a new file. If that fails, the current one stays in use."""
        old = self._segment if self._allocated else None
        if old:
            old.sync()
        new = LogWriter(self._path("journal", self._number + 1), self.cluster, self._boot)
        try:
            # A NameNode must start even on a full disk. It then serves only reads and removals.
            size = _set_aside(new, _RESERVE + _LARGEST_PLAIN_ENTRY, insist=old is not None)
            new.install()
        except OSError:
            new.discard()
            raise
        if old:
            old.trim()
            old.close()
            self._closed_segments.append(old.end)
        self._segment, self._allocated, self._number = new, size, self._number + 1

    def has_room(self, size: int, headroom: int) -> bool:
        """Whether an entry fits and leaves `headroom` on the disk, for the next snapshot."""
        needed = self._segment.end + size + _LARGEST_PLAIN_ENTRY + _RESERVE
        return needed <= self._allocated or self._grow(needed, headroom)

    def has_reserve(self, size: int = 1024) -> bool:
        needed = self._segment.end + size
        return needed <= self._allocated or self._grow(needed, 0)

    def append(self, payload: bytes) -> None:
        self._segment.append(payload)

    def sync(self) -> None:
        self._segment.sync()

    @property
    def size(self) -> int:
        """The bytes that a restart would read."""
        return self._snapshot_size + sum(self._closed_segments) + self._segment.end

    def wants_compaction(self, live: int) -> bool:
        """Whether it is time for a snapshot of about `live` bytes, and the disk could hold one."""
        many = len(self._closed_segments) > _COMPACT_SEGMENTS
        due = many or self._has_older_format or self.size > _COMPACT_FROM + 2 * live
        return due and live < self._free_disk()

    def begin_snapshot(self) -> LogWriter:
        """A file for the state as it was when the current segment began."""
        return LogWriter(self._path("snapshot", self._number), self.cluster, self._boot)

    def finish_snapshot(self, snapshot: LogWriter) -> None:
        snapshot.append(_END)
        snapshot.install()
        self._snapshot_size, self._closed_segments = snapshot.end, []
        self._has_older_format = False
        self.drop_before(self._number)

    def drop_before(self, number: int) -> None:
        for kind in "snapshot", "journal":
            for older in self._numbers(kind):
                if older < number:
                    self._path(kind, older).unlink()

    def close(self) -> None:
        if self._allocated:
            self._segment.sync()
            with contextlib.suppress(OSError):
                self._segment.append(_END)
            self._segment.trim()
            self._segment.sync()
            self._segment.close()
            self._allocated = 0
        os.close(self._lock)

    def _grow(self, needed: int, headroom: int) -> bool:
        spare = self._free_disk() - (headroom + _GROWTH if headroom else 0)
        for size in needed + _GROWTH, needed:
            if size - self._allocated <= spare:
                with contextlib.suppress(OSError):
                    growth = size - self._allocated
                    os.posix_fallocate(self._segment.descriptor, self._allocated, growth)
                    self._allocated = size
                    return True
        return False

    def _free_disk(self) -> int:
        disk = os.fstatvfs(self._segment.descriptor)
        return disk.f_bavail * disk.f_frsize

    def _mint_cluster(self) -> None:
        if self._expected_cluster:
            raise OSError(
                errno.ENOENT,
                f"the journal is empty, but should be that of cluster {self._expected_cluster}; "
                "attach the volume that holds it, or make a new cluster",
                str(self.directory),
            )
        self.cluster = secrets.token_hex(8)

    def _open(self, path: Path) -> contextlib.closing[LogReader]:
        if not path.exists():
            raise Damaged(path, "this part of the journal is missing")
        reader = LogReader(path)
        cluster, expected = reader.preamble.cluster, self.cluster or self._expected_cluster
        if expected and cluster != expected:
            reader.close()
            raise Damaged(path, f"it is of cluster {cluster}, not {expected}", "check the volume")
        self.cluster = cluster
        self._has_older_format |= reader.preamble.format < FORMAT
        return contextlib.closing(reader)

    def _read_snapshot(self, path: Path) -> Iterator[StoredEntry]:
        with self._open(path) as reader:
            for payload in reader.entries():
                if payload == _END:
                    self._snapshot_size = reader.end
                    return
                yield StoredEntry(payload, path, reader.preamble.format, in_snapshot=True)
            raise Damaged(path, f"the snapshot is damaged at byte {reader.end}")

    def _read_segment(self, path: Path, last: bool) -> Iterator[StoredEntry]:
        with self._open(path) as reader:
            payload = None
            for payload in reader.entries():
                if payload != _END:
                    yield StoredEntry(payload, path, reader.preamble.format, in_snapshot=False)
            cut_off = reader.preamble.boot != self._boot and payload != _END
            self.lost_power = cut_off or (self.lost_power and payload is None)
            if not (self._is_torn_tail(reader) if last else reader.is_read_whole()):
                later = "" if last else " and delete the later journal-* files"
                raise Damaged(
                    path,
                    f"the journal is damaged at byte {reader.end}, and changes follow",
                    "restore the directory from a backup or, to give up those changes, "
                    f"cut the file to {reader.end} bytes (truncate -s){later}",
                )
        with path.open("r+b") as file:
            file.truncate(reader.end)
            os.fsync(file.fileno())
        self._closed_segments.append(reader.end)

    def _is_torn_tail(self, reader: LogReader) -> bool:
        """A killed process tears only its last entry. Power loss can tear any that is unsynced."""
        rebooted = reader.preamble.boot != self._boot
        return all(rebooted and synced <= reader.end for synced in reader.later_syncs())

    def _numbers(self, kind: str) -> list[int]:
        matches = (re.fullmatch(rf"{kind}-([0-9]+)", name) for name in os.listdir(self.directory))
        return [int(match[1]) for match in matches if match]

    def _path(self, kind: str, number: int) -> Path:
        return self.directory / f"{kind}-{number:08}"


def _set_aside(segment: LogWriter, size: int, insist: bool) -> int:
    try:
        os.posix_fallocate(segment.descriptor, 0, size)
    except OSError:
        if insist:
            raise
        return segment.end
    return size

"""The NameNode's directory: `snapshot-N` holds all that came before the segment `journal-N`.

A change is applied before it is journalled, and cannot be taken back. So disk space is allocated
beforehand, where nobody else can take it: `room` at the end of the current segment, and `spare`,
in a file of that name, for the next snapshot. The compactor decides how much. A copy-on-write file
system cannot hold space in that way. There the same amounts are only left free.

Of the methods that change anything, only `append` is sure not to wait for the disk.
"""

import contextlib
import errno
import os
import secrets
import threading
from collections.abc import Iterator
from pathlib import Path

from crail.namenode.log import files
from crail.namenode.log.files import END, LogWriter
from crail.namenode.log.recovery import Recovery, StoredEntry
from crail.namenode.log.watermark import Watermark, WatermarkFile
from crail.net.host import boot_id, is_copy_on_write, lock_directory, sync_file_system

_MOST_GROWTH = 4 << 20
_COMPACT_FROM = 32 << 20


class Journal:
    """Call `read` to its end, then `open`; only then `append`."""

    def __init__(
        self, directory: Path, expected_cluster: str | None = None, may_be_empty: bool = False
    ) -> None:
        self.directory = directory
        self.cluster = ""
        self.spare = 0
        self._expected_cluster = expected_cluster
        self._may_be_empty = may_be_empty
        self._lock = lock_directory(directory)
        self._holds_space = not is_copy_on_write(self._lock)
        self._boot = boot_id()
        self.recovery = Recovery(directory, expected_cluster, self._boot)
        self.is_open = False
        self._number = 0
        self._segment: LogWriter
        self._allocated = 0
        self.watermark: WatermarkFile
        # The bytes of the snapshot and of the segments before the current one.
        self._closed_size = 0
        self._has_older_format = False
        # Held by the thread that allocates or frees space.
        self._allocating = threading.Lock()

    def read(self) -> Iterator[StoredEntry]:
        yield from self.recovery.entries()
        if self._expected_cluster and not (self.recovery.cluster or self._may_be_empty):
            raise OSError(
                errno.ENOENT,
                f"the journal is empty, but should be that of cluster {self._expected_cluster}; "
                "attach the volume that holds it, or make a new cluster",
                str(self.directory),
            )
        self.cluster = self.recovery.cluster or self._expected_cluster or secrets.token_hex(8)

    def open(self) -> None:
        """Goes on in the last segment if it can, since a full disk has no room for a new one."""
        found = self.recovery
        self._number, self._has_older_format = found.last_number, found.has_older_format
        self._closed_size = found.snapshot_size + sum(found.segment_sizes)
        if found.salt is None:
            self._segment, self._number = self._new_segment(0), self._number + 1
        else:
            path, end = self._path("journal", self._number), found.segment_sizes[-1]
            self._segment = LogWriter(path, os.open(path, os.O_WRONLY), found.salt, end)
            self._closed_size -= end
        self._allocated = max(self._segment.end, self._held(self._segment.path))
        self.spare = self._held(self._spare_path)
        mark = Watermark(self._number, self._segment.end, self.cluster, self._boot)
        self.watermark = WatermarkFile(self.directory, mark)
        self.is_open = True
        found.forget_refusals()

    def append(self, payload: bytes) -> None:
        """The entry stays in memory until the next `write`."""
        self._segment.append(payload)

    def write(self, for_sync: bool = False) -> None:
        """`for_sync` says that each write is synced at once, which it can then make cheaper."""
        self._segment.write(self._allocated if for_sync and self._holds_space else 0)

    def sync(self) -> None:
        """Syncs what has been written."""
        segment = self._segment
        # While a new segment is empty, only the watermark shows where the one before it ended.
        if segment.written > segment.synced:
            segment.sync()
            self.watermark.write(Watermark(self._number, segment.synced, self.cluster, self._boot))

    @property
    def size(self) -> int:
        """The bytes that a restart would read."""
        return self._closed_size + self._segment.end

    @property
    def room(self) -> int:
        return self._allocated - self._segment.end

    def allocate(self, room: int, spare: int) -> bool:
        """Gets at least this much of each, or returns False if the disk lacks it."""
        with self._allocating, contextlib.suppress(OSError):
            more_room, more_spare = max(room - self.room, 0), max(spare - self.spare, 0)
            # An attempt that fails may still take all that is left, so look first.
            if (left := self._free_disk() - more_room - more_spare) < 0:
                return False
            # Take more than is needed, so that this is seldom done, but leave most of what is free.
            extra = min(_MOST_GROWTH, left // 8)
            if more_room:
                self._allocated = self._hold(self._segment.path, self._allocated, more_room + extra)
            if more_spare:
                self.spare = self._hold(self._spare_path, self.spare, more_spare + extra)
            return True
        return False

    def wants_compaction(self, live: int) -> bool:
        """Whether it is time for a snapshot of about `live` bytes."""
        return self._has_older_format or self.size > _COMPACT_FROM + 2 * live

    def has_room_for_snapshot(self, size: int) -> bool:
        return self.spare + self.room + self._free_disk() >= size

    def begin_compaction(self, room: int, live: int) -> LogWriter:
        """Goes on in a new segment, and returns a file for the state as it is now.

        Every entry must have been synced, and none may be appended meanwhile. The old segment
        keeps its room until the new one has its own, so removals work even if this fails.
        """
        with self._allocating:
            if self.spare + self._free_disk() < max(room, room - self.room + live):
                raise OSError(errno.ENOSPC, "the disk has no room for a snapshot")
            self._spare_path.unlink(missing_ok=True)
            self.spare = 0
            old, new = self._segment, self._new_segment(room)
            self._segment, self._allocated, self._number = new, new.end + room, self._number + 1
            self._closed_size += old.end
            with contextlib.closing(old):
                old.trim()
            path = self._path("snapshot", self._number)
            snapshot = LogWriter.create(path, self.cluster, self._boot)
            if self._holds_space:
                # It is only an estimate, so the snapshot may fit although this fails.
                with contextlib.suppress(OSError):
                    os.posix_fallocate(snapshot.descriptor, 0, live)
            else:
                self.spare = live
            return snapshot

    def finish_compaction(self, snapshot: LogWriter) -> None:
        try:
            snapshot.append(END)
            snapshot.trim()
            snapshot.install()
        except OSError:
            snapshot.discard()
            raise
        snapshot.close()
        self._closed_size, self._has_older_format = snapshot.end, False
        files.drop_before(self.directory, self._number)
        if not self._holds_space:
            # Btrfs counts the old files' space as free only after its next commit.
            sync_file_system(self._lock)

    def close(self) -> None:
        """The space that is held stays so, or the disk might be full at the next start."""
        try:
            if self.is_open:
                self.is_open = False
                with contextlib.closing(self._segment), contextlib.closing(self.watermark):
                    self.write()
                    self.sync()
                    self.watermark.write(self.watermark.mark._replace(boot=""))
                    self.watermark.sync()
        finally:
            lock, self._lock = self._lock, -1
            if lock >= 0:
                os.close(lock)

    def _new_segment(self, room: int) -> LogWriter:
        new = LogWriter.create(self._path("journal", self._number + 1), self.cluster, self._boot)
        try:
            if self._holds_space:
                os.posix_fallocate(new.descriptor, 0, new.end + room)
            new.install()
        except OSError:
            new.discard()
            raise
        return new

    def _free_disk(self) -> int:
        """The bytes that are free beyond the room and the spare."""
        disk = os.statvfs(self.directory)
        return disk.f_bavail * disk.f_frsize - (0 if self._holds_space else self.room + self.spare)

    def _hold(self, path: Path, size: int, growth: int) -> int:
        if self._holds_space:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                os.posix_fallocate(descriptor, size, growth)
            finally:
                os.close(descriptor)
        return size + growth

    def _held(self, path: Path) -> int:
        """A file's size, or 0 if it has holes, as it may after it was restored from a backup."""
        with contextlib.suppress(FileNotFoundError):
            if self._holds_space and (status := path.stat()).st_blocks * 512 >= status.st_size:
                return status.st_size
        return 0

    @property
    def _spare_path(self) -> Path:
        return self.directory / "spare"

    def _path(self, kind: str, number: int) -> Path:
        return files.file_path(self.directory, kind, number)

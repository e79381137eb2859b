"""Reads the NameNode's directory at a start, and tells a torn tail from damage.

A tail is torn if a crash came before its sync. It is dropped, with a warning, and its bytes are
kept aside. Whatever is known to have been synced must be there, or the start is refused. That is
known from the watermark, from later entries, each of which says how far the file was synced, and
from later segments. A last entry that is all there but wrong was not torn, and is refused too.

The admin gives up a damaged end by cutting the file where the refusal says. To tell that cut from
more damage, the refusal leaves an empty file whose name has the place.
"""

import contextlib
import errno
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from crail.namenode.log import files, watermark
from crail.namenode.log.files import END, FIRST_ENTRY, FORMAT, BadPreamble, Damaged, LogReader
from crail.namenode.log.watermark import Watermark, WatermarkFile, read_watermark
from crail.net.host import sync_directory, write_at
from crail.wire.errors import describe

log = logging.getLogger(__name__)

_TAILS_KEPT = 10


class StoredEntry(NamedTuple):
    payload: bytes
    path: Path
    offset: int
    format: int
    in_snapshot: bool


class Recovery:
    """Its attributes describe the journal once `entries` has been read to its end."""

    def __init__(self, directory: Path, expected_cluster: str | None, boot: str) -> None:
        self.cluster = ""
        self.snapshot_size = 0
        self.segment_sizes: list[int] = []
        self.last_number = 0
        # The salt of the last segment, if entries of today's format may be appended to it.
        self.salt: int | None = None
        self.has_older_format = False
        self._directory = directory
        self._expected_cluster = expected_cluster
        self._boot = boot
        self._mark = read_watermark(directory)
        # What may have cost the journal its end. These two are known before it is read.
        self.lost_power = self._mark is None or self._mark.boot not in ("", boot)
        self.was_refused = any(directory.glob("refused-*-at-*"))

    def entries(self) -> Iterator[StoredEntry]:
        directory = self._directory
        for leftover in directory.glob("*.tmp"):
            leftover.unlink()
        if self._mark:
            self._check_cluster(directory / watermark.NAME, self._mark.cluster)
        was_cut = self._accept_cut()
        snapshots, segments = (files.file_numbers(directory, k) for k in ("snapshot", "journal"))
        if not (snapshots or segments or self._mark):
            return
        first = max(snapshots, default=1)
        self.last_number = max([first, *segments, self._mark.segment if self._mark else 0])
        if snapshots:
            yield from self._read_snapshot(files.file_path(directory, "snapshot", first))
        elif self.last_number > 1 and 1 not in segments:
            raise Damaged(directory, "the journal's snapshot, or its first segment, is missing")
        for number in range(first, self.last_number + 1):
            if was_cut and number == self.last_number and not self._path(number).stat().st_size:
                # All of it was given up, so a new segment takes its place.
                self.salt, self.last_number = None, number - 1
            else:
                yield from self._read_segment(number)
        # The last NameNode may have died before it had synced its snapshot's name.
        sync_directory(directory)
        files.drop_before(directory, first)

    def refusal(self, path: Path, offset: int, cause: str) -> Damaged:
        """The error for a segment that is good only up to `offset`."""
        number = int(path.name.rpartition("-")[2])
        try:
            # Cutting the file must change it, or a mere restart would be taken for the cut.
            if _size(path) == offset:
                os.truncate(path, offset + 1)
            self.forget_refusals()
            (self._directory / f"refused-{number}-at-{offset}").touch(0o600)
            sync_directory(self._directory)
        except OSError as error:
            cause += f", and the directory cannot be written to ({describe(error)})"
            return Damaged(path, cause, "copy it to a good disk, and start the NameNode there")
        remedy = f"cut the file to {offset} bytes (truncate -s {offset})"
        if max(files.file_numbers(self._directory, "journal"), default=0) > number:
            remedy += " and delete the later journal-* files"
        restore = "replace the whole directory with a backup"
        return Damaged(path, cause, f"{restore} or, to give up the changes from there on, {remedy}")

    def forget_refusals(self) -> None:
        for note in self._directory.glob("refused-*-at-*"):
            note.unlink()

    def _accept_cut(self) -> bool:
        """Lowers the watermark, if the admin has followed the last refusal's remedy."""
        number = max(files.file_numbers(self._directory, "journal"), default=0)
        path = self._path(number)
        if not (self._directory / f"refused-{number}-at-{(size := _size(path))}").exists():
            return False
        log.warning("%s was cut to %d bytes, and the changes from there on are lost", path, size)
        if self._mark:
            self._mark = Watermark(number, size or 0, self._mark.cluster, "")
            WatermarkFile(self._directory, self._mark).close()
        return True

    def _read_snapshot(self, path: Path) -> Iterator[StoredEntry]:
        try:
            with self._open(path) as reader:
                version = reader.preamble.format
                for payload in reader.entries():
                    if payload == END:
                        self.snapshot_size = reader.end
                        return
                    yield StoredEntry(payload, path, reader.start, version, in_snapshot=True)
        except OSError as error:
            if isinstance(error, Damaged) or error.errno != errno.EIO:
                raise
            raise Damaged(path, "the disk cannot read the snapshot") from None
        raise Damaged(path, f"the snapshot is damaged at byte {reader.end}")

    def _read_segment(self, number: int) -> Iterator[StoredEntry]:
        path, good, payload = self._path(number), 0, None
        try:
            with self._open(path) as reader:
                good, version = reader.end, reader.preamble.format
                for payload in reader.entries():
                    good = reader.end
                    if payload != END:
                        yield StoredEntry(payload, path, reader.start, version, in_snapshot=False)
                # Format 1 had no watermark, but its segments tell the same of their own boot.
                boot = "" if payload == END else reader.preamble.boot
                self._check_end(reader, number, self._mark.boot if self._mark else boot)
        except FileNotFoundError:
            raise self.refusal(path, 0, "this part of the journal is missing") from None
        except BadPreamble:
            raise self.refusal(path, 0, "the file's first bytes are damaged") from None
        except OSError as error:
            if isinstance(error, Damaged) or error.errno != errno.EIO:
                raise
            raise self.refusal(path, good, f"the disk fails after byte {good}") from None
        self.segment_sizes.append(good)
        self.salt = reader.preamble.salt if version == FORMAT else None

    def _check_end(self, reader: LogReader, number: int, open_in_boot: str) -> None:
        """Refuses a segment that lacks what was synced, and tidies the end of the last one."""
        mark, end, leftovers = self._mark, reader.end, reader.leftovers()
        is_last, lost_power = number == self.last_number, open_in_boot not in ("", self._boot)
        synced = mark.offset if mark and mark.segment == number else FIRST_ENTRY
        if end < synced:
            cause = f"the journal is damaged at byte {end}, and was synced up to byte {synced}"
            raise self.refusal(reader.path, end, cause)
        # A killed process tears only its last write. Power loss can tear any that is unsynced.
        is_torn = all(lost_power and later <= end for later in reader.later_syncs(leftovers))
        if leftovers and not (is_last and is_torn):
            cause = f"the journal is damaged at byte {end}, and changes follow"
            raise self.refusal(reader.path, end, cause)
        # The watermark may have been behind, so this entry may have been acknowledged.
        if leftovers and lost_power and not reader.is_cut_off(leftovers):
            cause = f"the journal is damaged at byte {end}, and not as a power cut would leave it"
            raise self.refusal(reader.path, end, cause)
        if not is_last:
            return
        if not mark and (open_in_boot or reader.preamble.format > 1):
            doubt = f"there is no good file `{watermark.NAME}` to show that nothing came after"
            log.warning("%s ends at byte %d; %s", reader.path, end, doubt)
        elif lost_power:
            log.warning("the host went down while in use; %s ends at byte %d", reader.path, end)
        if leftovers:
            kept = self._keep_aside(leftovers)
            what = f"{len(leftovers)} bytes after byte {end} of {reader.path}"
            log.warning("dropped %s, which are not known to have been synced; %s", what, kept)
        # After a failed sync, the kernel shows bytes that it will never write unless they are
        # written again. The leftovers become zeros, since cutting them off would free the reserve.
        start = synced if mark else end
        with reader.path.open("r+b", buffering=0) as file:
            write_at(file.fileno(), reader.read(start, end) + bytes(len(leftovers)), start)
            if reader.preamble.format < FORMAT:
                file.truncate(end)
            os.fdatasync(file.fileno())

    def _keep_aside(self, leftovers: bytes) -> str:
        for old in sorted(self._directory.glob("dropped-*"))[: 1 - _TAILS_KEPT]:
            old.unlink()
        path = self._directory / f"dropped-{time.time_ns()}"
        try:
            path.touch(0o600)
            with path.open("wb") as file:
                file.write(leftovers)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            # A NameNode must start even on a full disk.
            path.unlink(missing_ok=True)
            return f"they could not be kept: {error.strerror}"
        return f"they are kept in {path.name}"

    @contextlib.contextmanager
    def _open(self, path: Path) -> Iterator[LogReader]:
        with contextlib.closing(LogReader(path)) as reader:
            self._check_cluster(path, reader.preamble.cluster)
            self.has_older_format |= reader.preamble.format < FORMAT
            yield reader

    def _check_cluster(self, path: Path, cluster: str) -> None:
        expected = self.cluster or self._expected_cluster
        if expected and cluster != expected:
            raise Damaged(path, f"it is of cluster {cluster}, not {expected}", "check the volume")
        self.cluster = cluster

    def _path(self, number: int) -> Path:
        return files.file_path(self._directory, "journal", number)


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.exists() else None

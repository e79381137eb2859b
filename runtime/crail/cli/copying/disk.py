"""The backend for local files.

A copy must never write outside its target, and must never leave half a file. So a symbolic link
inside the target is not followed, and each file is written under no name, or a temporary one, and
then renamed into place. Its writer holds a lock on it, which tells it from a killed copy's.
"""

import contextlib
import errno
import fcntl
import io
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from crail.cli.copying.backend import (
    Backend,
    Entry,
    Kind,
    errors_name,
    join,
    leftovers,
    read_chunks,
    staging_name,
    temporary_name,
    write_all,
)
from crail.cli.streams import BlockingFile
from crail.wire.errors import path_error

_STREAMS = {"/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}
_DESCRIPTOR = re.compile(r"(?:/dev|/proc/self)/fd/([0-9]{1,9})")


class DiskBackend(Backend):
    """`operand` is the path that the user typed: the only symbolic link that is written through."""

    def __init__(self, operand: str) -> None:
        self._operand = operand
        self._temporaries: set[str] = set()

    def stat(self, path: str) -> Entry | None:
        try:
            return _entry(os.stat(path))
        except FileNotFoundError:
            return None

    def scandir(self, path: str) -> Iterable[tuple[str, Entry]]:
        with os.scandir(path) as entries:
            found = sorted(entries, key=lambda entry: entry.name)
        for entry in found:
            with contextlib.suppress(FileNotFoundError):  # Removed since it was listed.
                yield entry.name, _entry(entry.stat(follow_symlinks=False))

    def resolve(self, path: str) -> str:
        return os.path.realpath(path)

    def read(self, path: str) -> Iterator[bytes]:
        # A buffered read makes several system calls. If Ctrl-C arrives between two of them, it
        # goes on waiting for a pipe, so read without a buffer.
        with errors_name(path), open(path, "rb", buffering=0) as file:
            yield from read_chunks(file)

    def write(self, path: str, chunks: Iterable[bytes], size: int | None = None) -> None:
        if self._is_written_in_place(path):
            with errors_name(path):
                stream = _open_in_place(path)
            with stream:
                stream.writelines(chunks)
            return
        with self._replacing(path) as descriptor:
            for chunk in chunks:
                with errors_name(path):
                    write_all(descriptor, chunk)

    @contextlib.contextmanager
    def write_seekable(self, path: str) -> Iterator[BinaryIO]:
        if self._is_written_in_place(path):
            with super().write_seekable(path) as spool:
                yield spool
            return
        with self._replacing(path) as descriptor, io.FileIO(descriptor, "r+", False) as file:
            file.name = path
            yield file
            # Without this, a power cut after the rename could lose both the new file and the old.
            with errors_name(path):
                os.fsync(descriptor)

    def mkdir(self, path: str) -> None:
        if path != self._operand and os.path.islink(path):
            raise path_error(errno.ELOOP, path, "a symbolic link, which may lead out of the target")
        os.makedirs(path, exist_ok=True)

    def remove(self, entries: Mapping[str, Entry]) -> None:
        for path, entry in entries.items():
            with contextlib.suppress(FileNotFoundError):
                if entry.kind is Kind.DIRECTORY:
                    shutil.rmtree(path)
                else:
                    os.unlink(path)

    def remove_leftovers(self, directory: str, names: set[str]) -> None:
        with contextlib.suppress(OSError):  # A directory may be writable and not readable.
            for name in leftovers(os.listdir(directory or "."), names):
                _remove_unless_locked(join(directory, name))

    def abort_writes(self) -> None:
        for path in self._temporaries.copy():
            with contextlib.suppress(OSError):
                os.unlink(path)

    def mkdir_marked(self, path: str, marker: str, note: bytes) -> None:
        staging = Path(path).with_name(staging_name(Path(path).name))
        try:
            with errors_name(path):
                self.mkdir(str(staging))
                (staging / marker).write_bytes(note)
                staging.rename(Path(path))
        except OSError:
            shutil.rmtree(staging, ignore_errors=True)
            if not self.is_directory(path):  # Another copy may have made it meanwhile.
                raise

    def _is_written_in_place(self, path: str) -> bool:
        """Whether the user named a device, pipe or descriptor, which cannot be replaced."""
        if path != self._operand:
            return False
        if _descriptor_in(path):
            return True
        return (found := self.stat(path)) is not None and found.kind is Kind.SPECIAL

    @contextlib.contextmanager
    def _replacing(self, path: str) -> Iterator[int]:
        """Yields the descriptor of a new file, which takes the path unless anything raises."""
        if path == self._operand:
            path = os.path.realpath(path)
        directory, name = os.path.split(path)
        with contextlib.ExitStack() as stack:
            with errors_name(path):
                parent = os.open(directory or ".", os.O_PATH | os.O_DIRECTORY)
                stack.callback(os.close, parent)
                temporary = stack.enter_context(contextlib.closing(_TemporaryFile(parent, name)))
            self._temporaries.add(temporary_path := join(directory, temporary.name))
            stack.callback(self._temporaries.discard, temporary_path)
            yield temporary.descriptor
            with errors_name(path):
                temporary.publish(name)


def _descriptor_in(path: str) -> re.Match[str] | None:
    return _DESCRIPTOR.fullmatch(_STREAMS.get(path, path))


def _open_in_place(path: str) -> BinaryIO:
    """A descriptor is not opened anew, since it may be a file that others are writing as well."""
    if descriptor := _descriptor_in(path):
        return io.BufferedWriter(BlockingFile(int(descriptor[1]), "w"))
    return open(path, "wb")


class _TemporaryFile:
    """A file that is being written. With O_TMPFILE it has no name, so `kill -9` leaves nothing."""

    def __init__(self, directory: int, name: str) -> None:
        self._directory = directory
        self.name = temporary_name(name)
        self._is_named = not os.path.isdir("/proc/self/fd")
        if not self._is_named:
            try:
                self.descriptor = os.open(".", os.O_RDWR | os.O_TMPFILE, 0o666, dir_fd=directory)
            except OSError:
                self._is_named = True
        if self._is_named:
            flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
            self.descriptor = os.open(self.name, flags, 0o666, dir_fd=directory)
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def publish(self, name: str) -> None:
        directory = self._directory
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISREG((old := os.lstat(name, dir_fd=directory)).st_mode):
                os.fchmod(self.descriptor, old.st_mode & 0o777)
                with contextlib.suppress(OSError):  # Only root may give a file away.
                    os.fchown(self.descriptor, -1, old.st_gid)
                    os.fchown(self.descriptor, old.st_uid, -1)
        if not self._is_named:
            self._is_named = True
            os.link(f"/proc/self/fd/{self.descriptor}", self.name, dst_dir_fd=directory)
        # A network file system reports a failed write only when a descriptor is closed.
        os.close(os.dup(self.descriptor))
        os.replace(self.name, name, src_dir_fd=directory, dst_dir_fd=directory)
        self._is_named = False

    def close(self) -> None:
        if self._is_named:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.name, dir_fd=self._directory)
        os.close(self.descriptor)


def _remove_unless_locked(path: str) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        stack.callback(os.close, file)
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno == errno.EWOULDBLOCK:
                return
        os.unlink(path)


def _entry(found: os.stat_result) -> Entry:
    if stat.S_ISDIR(found.st_mode):
        return Entry(Kind.DIRECTORY, identity=(found.st_dev, found.st_ino))
    if stat.S_ISLNK(found.st_mode):
        return Entry(Kind.LINK)
    return Entry(Kind.FILE, found.st_size) if stat.S_ISREG(found.st_mode) else Entry(Kind.SPECIAL)

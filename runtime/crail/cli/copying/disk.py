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
    join,
    leftovers,
    read_chunks,
    staging_name,
    temporary_name,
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
        with _errors_name(path), open(path, "rb", buffering=0) as file:
            yield from read_chunks(file)

    def write(self, path: str, chunks: Iterable[bytes], size: int | None = None) -> None:
        if path == self._operand:
            with _errors_name(path):
                stream = self._open_in_place(path)
            if stream is not None:
                with stream:
                    stream.writelines(chunks)
                return
            path = os.path.realpath(path)
        directory, name = os.path.split(path)
        with contextlib.ExitStack() as stack:
            with _errors_name(path):
                parent = os.open(directory or ".", os.O_PATH | os.O_DIRECTORY)
                stack.callback(os.close, parent)
                temporary = stack.enter_context(contextlib.closing(_TemporaryFile(parent, name)))
            self._temporaries.add(temporary_path := join(directory, temporary.name))
            stack.callback(self._temporaries.discard, temporary_path)
            for chunk in chunks:
                with _errors_name(path):
                    temporary.write(chunk)
            with _errors_name(path):
                temporary.publish(name)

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
            with _errors_name(path):
                self.mkdir(str(staging))
                (staging / marker).write_bytes(note)
                staging.rename(Path(path))
        except OSError:
            shutil.rmtree(staging, ignore_errors=True)
            if not self.is_directory(path):  # Another copy may have made it meanwhile.
                raise

    def _open_in_place(self, path: str) -> BinaryIO | None:
        """Opens a device, pipe or descriptor, which cannot be replaced. Returns None for the rest.

        A descriptor is not opened anew, since it may be a file that others are writing as well.
        """
        if descriptor := _DESCRIPTOR.fullmatch(_STREAMS.get(path, path)):
            return io.BufferedWriter(BlockingFile(int(descriptor[1]), "w"))
        found = self.stat(path)
        return open(path, "wb") if found and found.kind is Kind.SPECIAL else None


class _TemporaryFile:
    """A file that is being written. With O_TMPFILE it has no name, so `kill -9` leaves nothing."""

    def __init__(self, directory: int, name: str) -> None:
        self._directory = directory
        self.name = temporary_name(name)
        self._is_named = not os.path.isdir("/proc/self/fd")
        if not self._is_named:
            try:
                self._file = os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o666, dir_fd=directory)
            except OSError:
                self._is_named = True
        if self._is_named:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            self._file = os.open(self.name, flags, 0o666, dir_fd=directory)
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._file, rest) :]

    def publish(self, name: str) -> None:
        directory = self._directory
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISREG((old := os.lstat(name, dir_fd=directory)).st_mode):
                os.fchmod(self._file, old.st_mode & 0o777)
                with contextlib.suppress(OSError):  # Only root may give a file away.
                    os.fchown(self._file, -1, old.st_gid)
                    os.fchown(self._file, old.st_uid, -1)
        if not self._is_named:
            self._is_named = True
            os.link(f"/proc/self/fd/{self._file}", self.name, dst_dir_fd=directory)
        # A network file system reports a failed write only when a descriptor is closed.
        os.close(os.dup(self._file))
        os.replace(self.name, name, src_dir_fd=directory, dst_dir_fd=directory)
        self._is_named = False

    def close(self) -> None:
        if self._is_named:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.name, dir_fd=self._directory)
        os.close(self._file)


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


@contextlib.contextmanager
def _errors_name(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.filename = path
        raise


def _entry(found: os.stat_result) -> Entry:
    if stat.S_ISDIR(found.st_mode):
        return Entry(Kind.DIRECTORY, identity=(found.st_dev, found.st_ino))
    if stat.S_ISLNK(found.st_mode):
        return Entry(Kind.LINK)
    return Entry(Kind.FILE, found.st_size) if stat.S_ISREG(found.st_mode) else Entry(Kind.SPECIAL)

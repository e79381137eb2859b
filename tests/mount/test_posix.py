"""What the side-by-side test leaves out: refusals, locks, holes, and long listings."""

import ctypes
import errno
import fcntl
import os
import random
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from crail.mount.metadata import Metadata
from crail.wire import limits
from crail.wire.records import Entry
from tests.mount.mounts import fails_with
from tests.waiting import until

_AT_CWD, _NOREPLACE, _EXCHANGE = -100, 1, 2


def rename_with(flag, old, new):
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.renameat2(_AT_CWD, bytes(old), _AT_CWD, bytes(new), flag):
        raise OSError(ctypes.get_errno(), "renameat2")


def test_what_the_store_cannot_keep_is_refused(place):
    here = place.here
    for name in "f", "g":
        (here / name).touch()
    for code, attempt in [
        (errno.EPERM, lambda: os.link(here / "f", here / "new")),
        (errno.EPERM, lambda: os.mknod(here / "new", stat.S_IFCHR, os.makedev(1, 3))),
        (errno.EINVAL, lambda: rename_with(_EXCHANGE, here / "f", here / "g")),
        (errno.EILSEQ, lambda: (here / os.fsdecode(b"\xff")).touch()),
        (errno.ENAMETOOLONG, lambda: (here / ("é" * 128)).touch()),
        (errno.EOPNOTSUPP, lambda: os.setxattr(here / "f", "trusted.k", b"")),
        (errno.EPERM, lambda: os.setxattr(here / "f", "user.posix.mode", b"0")),
        (errno.E2BIG, lambda: os.setxattr(here / "f", "user.k", bytes(limits.ATTRS_BYTES))),
        (errno.EFBIG, lambda: os.truncate(here / "f", limits.FILE_BYTES + 1)),
    ]:
        with fails_with(code):
            attempt()
    assert place.fs.listdir(place.top) == ["f", "g"]


def test_a_rename_can_refuse_to_replace(place):
    (place.here / "f").touch()
    rename_with(_NOREPLACE, place.here / "f", place.here / "g")
    assert place.fs.listdir(place.top) == ["g"]


def test_locks_hold_within_a_mount(place):
    attempt = "import fcntl, sys; fcntl.{}(open(sys.argv[1], 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    for kind in "flock", "lockf":
        command = [sys.executable, "-S", "-c", attempt.format(kind), place.here / "f"]
        with open(place.here / "f", "w") as file:
            getattr(fcntl, kind)(file, fcntl.LOCK_EX)
            assert b"BlockingIOError" in subprocess.run(command, capture_output=True).stderr
        subprocess.run(command, check=True)


def test_long_runs_of_writes_can_be_read_back_changed_and_cut(place):
    rng, expected = random.Random(1), bytearray()
    with open(place.here / "f", "w+b", buffering=0) as file:
        for _ in range(8):
            start = file.seek(rng.randrange(len(expected) + 1))
            for _ in range(10):
                data, at = rng.randbytes(rng.randrange(1, 600_000)), file.tell()
                expected[at : at + file.write(data)] = data
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            assert os.pread(file.fileno(), len(expected), start) == expected[start:]
            if rng.random() < 0.5:
                del expected[file.truncate(len(expected) - rng.randrange(200_000)) :]
    assert place.fs.get(f"{place.top}/f") == expected


def test_holes_take_no_room(place):
    with open(place.here / "f", "wb") as file:
        file.seek(1 << 40)
        file.write(b"end")
    os.truncate(place.here / "f", 2 << 40)
    with open(place.there / "f", "rb") as file:
        assert os.pread(file.fileno(), 7, (1 << 40) - 2) == b"\0\0end\0\0"
    usage = place.fs.usage(place.top)
    assert (usage.size, usage.stored) == (2 << 40, 4096)


def test_a_pipe_works_within_a_mount(place):
    os.mkfifo(place.here / "pipe")
    with open(place.here / "pipe", "r+b", buffering=0) as pipe:
        pipe.write(b"through")
        assert pipe.read(7) == b"through"


def test_a_long_listing_has_each_name_once_with_those_that_are_still_open(place):
    names = [f"{number:04}" for number in range(2 * limits.BATCH + 5)]
    unpublished = ["!", "0500x", "1023x", "2047x", "z"]
    place.fs.put_many({f"{place.top}/{name}": b"" for name in names})
    files = [os.open(place.here / name, os.O_WRONLY | os.O_CREAT) for name in unpublished]
    directory = os.open(place.here, os.O_RDONLY)
    try:
        assert os.listdir(directory) == os.listdir(directory) == sorted(names + unpublished)
    finally:
        for descriptor in *files, directory:
            os.close(descriptor)


def test_files_that_are_closed_while_their_directory_moves_go_with_it(place):
    (place.here / "0").mkdir()
    directory = os.open(place.here / "0", os.O_RDONLY)

    def write(number):
        file = os.open(str(number), os.O_WRONLY | os.O_CREAT, dir_fd=directory)
        os.write(file, bytes(100_000))
        os.close(file)

    with ThreadPoolExecutor(4) as pool:
        writes, moves = [pool.submit(write, number) for number in range(100)], 0
        while not all(each.done() for each in writes):
            os.rename(place.here / str(moves), place.here / str(moves := moves + 1))
    os.close(directory)
    assert [each.exception() for each in writes] == [None] * 100
    assert place.fs.listdir(place.top) == [str(moves)]
    assert place.fs.usage(place.top).size == 100 * 100_000


def test_the_room_of_a_removed_file_returns_when_it_is_closed(place):
    def free():
        status = os.statvfs(place.here)
        return status.f_bavail * status.f_frsize

    with open(place.here / "f", "w+b") as file:
        file.write(data := os.urandom(20 << 20))
        os.fsync(file.fileno())
        os.unlink(place.here / "f")
        file.write(data)
        file.flush()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert os.pread(file.fileno(), 40 << 20, 0) == data * 2
        until(lambda: free() < 480 << 20)
    until(lambda: free() > 500 << 20)


def test_a_file_whose_attrs_are_full_can_still_be_written(place):
    path, attrs = f"{place.top}/f", {"k": bytes(limits.ATTRS_BYTES - 1)}
    place.fs.put(path, b"old", attrs=attrs)
    (place.here / "f").write_bytes(b"new")
    assert (place.fs.get(path), place.fs.attrs(path)) == (b"new", attrs)


@pytest.mark.parametrize("is_dir", [False, True])
def test_no_attrs_make_a_device_or_a_wrong_kind_of_file(is_dir):
    rng, parts = random.Random(1), [b"0", b"1", b"2", b"4", b"7", b"9", b"644", b"-", b" ", b"\xff"]
    kinds = {stat.S_IFREG, stat.S_IFLNK, stat.S_IFIFO, stat.S_IFSOCK}
    for _ in range(5000):
        keys = ("posix.mode", "posix.times", "posix.uid", "posix.gid")
        attrs = {key: b"".join(rng.choices(parts, k=rng.randrange(12))) for key in keys}
        metadata = Metadata.of(Entry(1, 1, 0, is_dir, 1.0, attrs))
        assert stat.S_IFMT(metadata.mode) in ({stat.S_IFDIR} if is_dir else kinds)
        again = Entry(1, 1, 0, is_dir, 2.0, dict(metadata.changes_from(None)))
        assert Metadata.of(again) == metadata

"""Close to open: what other clients see of a mount's files, and what it sees of theirs."""

import contextlib
import ctypes
import errno
import mmap
import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.mount.mounts import fails_with
from tests.waiting import until

OLD, NEW = os.urandom(300_000), os.urandom(200_000)
MUNMAP_WAITS = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 16)


def test_others_see_a_file_as_of_its_last_close_or_fsync(place):
    here, there, fs, top = place
    with open(here / "f", "xb", buffering=0) as file:
        file.write(OLD)
        assert (os.listdir(here), os.listdir(there)) == (["f"], [])
        os.fsync(file.fileno())
        file.seek(10)
        file.write(NEW)
        assert (there / "f").read_bytes() == OLD
    assert (there / "f").read_bytes() == OLD[:10] + NEW + OLD[200_010:]
    with open(here / "f", "wb") as file:
        assert fs.stat(f"{top}/f").size == len(OLD)
    assert (there / "f").read_bytes() == b""


def test_an_open_sees_the_last_close_however_soon(place):
    here, _, fs, top = place
    for size in 5, 5, 70_000, 70_000, 3, 0, 200_000:
        fs.put(f"{top}/f", data := os.urandom(size))
        with open(here / "f", "rb") as file:
            assert (os.fstat(file.fileno()).st_size, file.read()) == (size, data)
    fs.remove(f"{top}/f")
    with pytest.raises(FileNotFoundError):
        (here / "f").read_bytes()


def test_a_file_that_is_replaced_all_the_time_is_always_read_whole(place):
    _, there, fs, top = place
    versions, done = [bytes([n]) * (70_000 + n) for n in range(7)], threading.Event()

    def replace():
        while not done.is_set():
            for version in versions:
                fs.put(f"{top}/f", version)

    fs.put(f"{top}/f", versions[0])
    with ThreadPoolExecutor() as pool:
        replacing = pool.submit(replace)
        try:
            assert all(pool.map(lambda _: (there / "f").read_bytes() in versions, range(300)))
        finally:
            done.set()
        replacing.result()


@pytest.mark.parametrize("size", [100, len(OLD)])
def test_an_open_file_keeps_its_version(place, size):
    here, _, fs, top = place
    fs.put(f"{top}/f", OLD[:size])
    with open(here / "f", "rb") as old, mmap.mmap(old.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        fs.put(f"{top}/f", NEW)
        with open(here / "f", "rb") as new:
            fs.remove(f"{top}/f")
            assert new.read() == NEW
        until(lambda: not (here / "f").exists())
        assert (os.fstat(old.fileno()).st_size, old.read(), mapped[:]) == (size, *[OLD[:size]] * 2)


def test_each_open_sees_the_latest_while_older_versions_are_open(place):
    with contextlib.ExitStack() as stack:
        files = []
        for version in b"1", b"2", b"3":
            place.fs.put(f"{place.top}/f", version)
            files.append(stack.enter_context(open(place.here / "f", "rb")))
        assert [file.read() for file in files] == [b"1", b"2", b"3"]
        assert Path(f"/proc/self/fd/{files[1].fileno()}").read_bytes() == b"2"


def test_a_change_in_place_never_overwrites_one_that_it_has_not_seen(place):
    here, _, fs, top = place
    fs.put(f"{top}/f", OLD)
    file = os.open(here / "f", os.O_RDWR)
    os.write(file, b"mine")
    fs.put(f"{top}/f", NEW)
    with fails_with(errno.ESTALE):
        os.close(file)
    assert (here / "f").read_bytes() == NEW


def test_of_two_exclusive_creators_the_second_to_close_fails(place):
    first, second = (os.open(top / "f", os.O_WRONLY | os.O_CREAT | os.O_EXCL) for top in place[:2])
    os.write(first, b"first")
    os.close(first)
    with pytest.raises(FileExistsError):
        os.close(second)
    assert (place.there / "f").read_bytes() == b"first"


def test_a_touch_that_loses_a_race_does_no_harm(place):
    file = os.open(place.here / "f", os.O_WRONLY | os.O_CREAT)
    (place.there / "f").write_bytes(NEW)
    os.close(file)
    assert (place.here / "f").read_bytes() == NEW


def test_appends_from_two_mounts_all_land(place):
    lines = [f"{n} {'x' * n * 7}\n".encode() for n in range(120)]
    with open(place.here / "log", "ab", 0) as first, open(place.there / "log", "a+b", 0) as second:
        for number, line in enumerate(lines):
            file = (first, second)[number % 2]
            file.write(line)
            os.fsync(file.fileno())
    assert (place.here / "log").read_bytes() == (place.there / "log").read_bytes()
    assert place.fs.get(f"{place.top}/log") == b"".join(lines)


@pytest.mark.parametrize("size", [100, len(OLD)])
def test_an_open_file_follows_what_others_append(place, size):
    place.fs.put(f"{place.top}/log", OLD[:size])
    with open(place.here / "log", "rb", buffering=0) as follower:
        assert follower.read() == OLD[:size]
        with open(place.there / "log", "ab") as file:
            file.write(b"more")
        assert until(follower.read) == b"more"


def test_an_append_leaves_the_old_blocks_where_they_are(place):
    here, _, fs, top = place
    fs.put(f"{top}/f", OLD)
    with fs.open(f"{top}/f") as reader:
        with open(here / "f", "r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(b"more")
        assert reader.read() == OLD
    assert fs.get(f"{top}/f") == OLD + b"more"


def test_a_file_that_is_renamed_before_its_close_replaces_the_target_then(place):
    here, _, fs, top = place
    fs.put(f"{top}/f", OLD)
    with open(here / "f.tmp", "wb", buffering=0) as file:
        file.write(NEW)
        os.rename(here / "f.tmp", here / "f")
        assert (fs.listdir(top), fs.get(f"{top}/f")) == (["f"], OLD)
    assert (fs.listdir(top), fs.get(f"{top}/f")) == (["f"], NEW)


def test_a_shells_redirection_does_not_publish_an_empty_file(place):
    here, _, fs, top = place
    fs.put(f"{top}/f", b"old")
    script = '{ echo ready >&2; read word; printf %s "$word"; } > f'
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", script], cwd=here, **pipes) as shell:
        assert shell.stderr.readline() == b"ready\n"
        assert fs.get(f"{top}/f") == b"old"
        shell.communicate(b"new\n")
    assert fs.get(f"{top}/f") == b"new"


def test_a_child_that_inherits_a_descriptor_does_not_publish_half_a_file(place):
    with open(place.here / "f", "wb", buffering=0) as file:
        file.write(b"half")
        subprocess.run(["true"], check=True)
        assert place.fs.listdir(place.top) == []
    assert place.fs.get(f"{place.top}/f") == b"half"


def test_metadata_reaches_other_clients(place):
    here, there, fs, top = place
    (here / "f").write_bytes(b"x")
    os.chmod(here / "f", 0o750)
    os.chown(here / "f", 1234, 5678)
    os.setxattr(here / "f", "user.k", b"v")
    os.utime(here / "f", ns=(-1, 1_500_000_000_123_456_789))
    os.symlink("../any where", here / "link")
    os.utime(here, ns=(1, 2))
    status = os.stat(there / "f")
    assert (status.st_mode, status.st_uid, status.st_gid) == (0o100750, 1234, 5678)
    assert (status.st_atime_ns, status.st_mtime_ns) == (-1, 1_500_000_000_123_456_789)
    assert os.readlink(there / "link") == "../any where"
    assert (os.stat(there).st_mtime_ns, fs.attrs(f"{top}/f")["k"]) == (2, b"v")
    with fs.open(f"{top}/f", "ab") as file:
        file.write(b"y")
    fs.put(f"{top}/new", b"")
    until(lambda: abs(os.stat(here / "f").st_mtime - fs.stat(f"{top}/f").mtime) < 1e-3)
    until(lambda: os.stat(here).st_mtime_ns != 2)
    assert os.stat(here / "f").st_mode == 0o100750


@pytest.mark.parametrize("is_synced", [False, True])
def test_a_rename_never_puts_a_files_earlier_bytes_in_the_targets_place(place, is_synced):
    here, _, fs, top = place
    fs.put_many({f"{top}/f": OLD, f"{top}/f.tmp": b"left by a writer that was killed"})
    with open(here / "f.tmp", "wb", buffering=0) as file:
        if is_synced:
            os.fsync(file.fileno())
        file.write(NEW)
        os.rename(here / "f.tmp", here / "f")
        assert fs.get(f"{top}/f") == NEW
        file.write(b"more")
    assert (fs.listdir(top), fs.get(f"{top}/f")) == (["f"], NEW + b"more")


@pytest.mark.parametrize("mode", ["xb", "ab"])
def test_a_renamed_file_replaces_one_that_appears_before_its_close(place, mode):
    here, _, fs, top = place
    with open(here / "f.tmp", mode, buffering=0) as file:
        file.write(NEW)
        os.rename(here / "f.tmp", here / "f")
        fs.put(f"{top}/f", b"theirs")
    assert fs.get(f"{top}/f") == NEW


def test_a_rename_that_may_not_replace_does_not_do_so_at_close(place):
    here, _, fs, top = place
    file = os.open(here / "f.tmp", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.write(file, NEW)
    subprocess.run(["mv", "--no-clobber", "f.tmp", "f"], cwd=here, check=True)
    fs.put(f"{top}/f", b"theirs")
    with pytest.raises(FileExistsError):
        os.close(file)
    assert fs.get(f"{top}/f") == b"theirs"


@pytest.mark.parametrize("size", [3, 8 << 20])
@pytest.mark.parametrize("mount", ["here", "there"])
def test_munmap_publishes_what_was_written_after_the_close(place, mount, size):
    path, stored, new = getattr(place, mount) / "f", f"{place.top}/f", os.urandom(size)
    place.fs.put(stored, bytes(size))
    # Python's own mappings keep a descriptor, whose close would publish.
    libc, length = ctypes.CDLL(None), ctypes.c_size_t(size)
    libc.mmap.restype = ctypes.c_void_p
    with open(path, "rb"):
        with open(path, "r+b") as file:
            how = mmap.PROT_WRITE, mmap.MAP_SHARED, file.fileno(), ctypes.c_long(0)
            address = ctypes.c_void_p(libc.mmap(None, length, *how))
        ctypes.memmove(address, new, size)
        libc.munmap(address, length)
        if not MUNMAP_WAITS:
            until(lambda: place.fs.get(stored) == new)
        assert place.fs.get(stored) == new


def test_a_mapping_that_keeps_a_descriptor_is_published_only_by_its_close(place):
    here, _, fs, top = place
    fs.put(f"{top}/f", b"old")
    with open(here / "f", "r+b") as file:
        mapped = mmap.mmap(file.fileno(), 0)
    with mapped, open(here / "f", "rb") as reader:
        mapped[:] = b"new"
        # The kernel writes the pages back and waits, as it may at any time.
        everything, write_and_wait = ctypes.c_long(0), 7
        sync = ctypes.CDLL(None).sync_file_range
        assert sync(reader.fileno(), everything, everything, write_and_wait) == 0
        assert fs.get(f"{top}/f") == b"old"
    assert fs.get(f"{top}/f") == b"new"


def test_a_file_goes_on_being_written_while_its_directory_is_renamed(place):
    here, _, fs, top = place
    (here / "a").mkdir()
    with open(here / "a/f", "wb", buffering=0) as file:
        file.write(OLD)
        os.rename(here / "a", here / "b")
        os.fsync(file.fileno())
        os.rename(here / "b", here / "c")
        file.write(NEW)
    assert (fs.listdir(top), fs.get(f"{top}/c/f")) == (["c"], OLD + NEW)


def test_o_trunc_with_o_append_replaces_the_file_and_then_appends(place):
    here, _, fs, top = place
    fs.put(f"{top}/f", OLD)
    file = os.open(here / "f", os.O_WRONLY | os.O_TRUNC | os.O_APPEND)
    os.write(file, b"1")
    os.fsync(file)
    os.write(file, b"3")
    with fs.open(f"{top}/f", "ab") as other:
        other.write(b"2")
    os.close(file)
    assert (here / "f").read_bytes() == b"123"

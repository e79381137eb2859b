import mmap
import os
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import pytest

from crail.net.mapping import MADV_POPULATE_WRITE, Mapping, address_of, prefer_huge_pages, unfilled
from tests.data import MIB

SIZE = 5 * MIB + 4096


@pytest.fixture
def file():
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        prefer_huge_pages(file.fileno(), SIZE)
        yield file


def test_mappings_are_aligned_for_huge_pages_and_share_the_files_bytes(file):
    writer, reader = Mapping(file.fileno(), writable=True), Mapping(file.fileno(), writable=False)
    assert [address_of(each.view) % (2 * MIB) for each in (writer, reader)] == [0, 0]
    assert reader.view == bytes(SIZE)
    writer.view[-3:] = b"end"
    reader.advise(mmap.MADV_DONTNEED, 4 * MIB, 100 * MIB)
    assert reader.view[-3:] == os.pread(file.fileno(), 9, SIZE - 3) == b"end"
    assert reader.view.readonly


def test_a_file_stays_mapped_until_its_last_view_goes(file):
    part = Mapping(file.fileno(), writable=False).view[MIB:]
    assert file.name in Path("/proc/self/maps").read_text()
    del part
    assert file.name not in Path("/proc/self/maps").read_text()


def test_a_file_gets_huge_pages_where_the_kernel_gives_any(file):
    mapping = Mapping(file.fileno(), writable=True)
    before = os.fstat(file.fileno()).st_blocks * 512
    try:
        mapping.advise(MADV_POPULATE_WRITE, 0, 1)
        mapping.advise(25, 0, 2 * MIB)  # MADV_COLLAPSE
    except OSError:
        pytest.skip("this kernel gives none")
    assert before >= 4 * MIB


def test_a_file_that_cannot_fit_takes_no_room():
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        room = os.fstatvfs(file.fileno())
        if not room.f_blocks:
            pytest.skip("/dev/shm has no limit")
        prefer_huge_pages(file.fileno(), (room.f_blocks + 1) * room.f_frsize)
        assert os.fstat(file.fileno()).st_blocks == 0


def test_a_file_larger_than_the_limit_on_private_memory_is_mapped(tmp_path):
    program = """
import resource, sys
from crail.net.mapping import Mapping
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
with open(sys.argv[1], "w+b") as file:
    file.truncate(2 << 30)
    print(len(Mapping(file.fileno(), writable=True).view))
"""
    assert int(subprocess.check_output([sys.executable, "-c", program, tmp_path / "f"])) == 2 << 30


@pytest.mark.parametrize("size", [0, 1, 2, 5 * MIB])
def test_unfilled_bytes_are_their_holders_own(size):
    holder, other = unfilled(size), unfilled(size)
    holder.getbuffer()[:], other.getbuffer()[:] = b"a" * size, b"b" * size
    assert (holder.getvalue(), other.getvalue()) == (b"a" * size, b"b" * size)


def test_unfilled_bytes_that_are_collected_with_a_view_print_nothing():
    """A cancelled read ends so. `-X dev` shows what Python 3.13 always does."""
    script = "from crail.net.mapping import unfilled as new; import gc\n"
    script += "cycle = [room := new(9), room.getbuffer()]; cycle.append(cycle)\n"
    script += "del room, cycle; gc.collect()"
    ended = subprocess.run([sys.executable, "-X", "dev", "-c", script], capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_unfilled_bytes_are_never_copied():
    """If this fails, CPython's BytesIO has changed, and `unfilled` no longer saves anything."""
    tracemalloc.start()
    try:
        holder = unfilled(MIB)
        filled_at = address_of(holder.getbuffer())
        result = holder.getvalue()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert address_of(memoryview(result)) == filled_at
    assert peak < 1.5 * MIB


def test_a_read_only_descriptor_cannot_be_mapped_for_writing(file):
    with open(file.name, "rb") as reading, pytest.raises(PermissionError):
        Mapping(reading.fileno(), writable=True)

import mmap
import os
import tempfile
from pathlib import Path

import pytest

from crail.net.mapping import Mapping, address_of, prefer_huge_pages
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
    writer.flush(4096)
    reader.advise(mmap.MADV_DONTNEED, 4 * MIB, 100 * MIB)
    assert reader.view[-3:] == os.pread(file.fileno(), 9, SIZE - 3) == b"end"
    assert reader.view.readonly


def test_a_file_stays_mapped_until_its_last_view_goes(file):
    part = Mapping(file.fileno(), writable=False).view[MIB:]
    assert file.name in Path("/proc/self/maps").read_text()
    del part
    assert file.name not in Path("/proc/self/maps").read_text()


def test_a_read_only_descriptor_cannot_be_mapped_for_writing(file):
    with open(file.name, "rb") as reading, pytest.raises(PermissionError):
        Mapping(reading.fileno(), writable=True)

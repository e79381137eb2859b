"""Short inputs that stand for huge amounts. As a program, it tries them under a cap on memory."""

import resource
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

from crail import h5
from crail.hdf5.iod import types
from crail.hdf5.transfer.importing import import_file
from crail.hdf5.transfer.transfers import Progress

HEADROOM = 768 << 20
HUGE = 1 << 40


def deep_type(f):
    dtype = np.dtype("u1")
    for depth in range(1, 1001):
        dtype = np.dtype([("inner", dtype)])
        if depth in (32, 100, 1000):
            with pytest.raises(ValueError, match="may nest 32 deep"):
                f["deep"] = dtype


def deep_description(f):
    with pytest.raises(ValueError, match="malformed datatype"):
        types.unpack(b"\x91" * 100_000)


def long_description(f):
    with pytest.raises(ValueError, match="description may have 1048576 bytes"):
        f["long"] = np.dtype([(f"{n:060000}", "u1") for n in range(20)])


def description_that_claims_long_lists(f):
    with pytest.raises(ValueError, match="malformed datatype"):
        types.unpack((b"\xdd" + (900_000).to_bytes(4)) * 1000 + bytes(900_000))


def element_that_is_all_padding(f):
    dtype = np.dtype({"names": ["a"], "formats": ["u1"], "itemsize": 32 << 20})
    assert f.create_dataset("padded", data=np.ones(1, dtype), compression=1)[0]["a"] == 1


def many_dimensions(f):
    with pytest.raises(ValueError, match="up to 32 sizes"):
        f.create_dataset("wide", (1,) * 33, "u1")


def long_range(f):
    with pytest.raises(IndexError, match="out of range"):
        f.create_dataset("short", (9,), "u1")[range(HUGE)]


def whole_of_a_huge_dataset(f):
    huge = f.create_dataset("huge", (HUGE,), "u1", chunks=(4,))
    assert next(huge.iter_chunks()) == np.s_[0:4:1,]
    with pytest.raises(MemoryError, match="Unable to allocate"):
        huge[:]


def region_of_many_blocks(f):
    with pytest.raises(ValueError, match="may have 1048576 blocks"):
        f.create_dataset("grid", (1 << 20, 1 << 20), "u1").regionref[::2, ::2]


def file_with_a_huge_chunk(f):
    with h5py.File("chunk.h5", "w") as local:
        made = local.create_dataset("x", (1 << 31,), "u1", chunks=(1 << 31,), compression=1)
        made.id.write_direct_chunk((0,), b"never read")
    with pytest.raises(OSError, match="'/x': out of memory"):
        import_file(f._session.directory.client, "chunk.h5", f"{f.filename}.new", Progress())


CASES = (
    deep_type,
    deep_description,
    long_description,
    description_that_claims_long_lists,
    element_that_is_all_padding,
    many_dimensions,
    long_range,
    whole_of_a_huge_dataset,
    region_of_many_blocks,
    file_with_a_huge_chunk,
)


def main(path):
    with h5.File(path, "w") as f:
        cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (cap + HEADROOM,) * 2)
        for case in CASES:
            began = time.process_time()
            case(f)
            assert time.process_time() - began < 10, f"{case.__name__} was slow"
        f["after"] = 1


if __name__ == "__main__":
    main(*sys.argv[1:])

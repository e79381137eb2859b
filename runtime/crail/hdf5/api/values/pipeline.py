"""Runs a dataset's filters on one chunk, to give or take the bytes that an HDF5 file would hold.

libhdf5 has no call for that, so the chunk goes through a file in memory. Its dataset cannot simply
be created with the filters: at creation each one turns the user's options into the settings that
are stored, and a second pass garbles those of bitshuffle or ZFP. So it is created with our own
filter in every place, and the real codes are then written into the file's image.

Our filter stays in the first place. There it checks the size of a decoded chunk, since libhdf5
would read on past the end of a short one.
"""

import ctypes
import functools
import secrets
import struct
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5f, h5p, h5s, h5t, h5z

from crail.hdf5.api.values import libhdf5
from crail.hdf5.api.values.filters import REMEDY, FilterClass, FilterFunction, is_available, label
from crail.hdf5.iod.records import Filter

# HDF5 leaves the codes from 32768 to private use.
_CODE, _NAME = 0xC4A1, b"crail\0\0\0"


def _check_size(_flags: int, _count: int, settings: Any, size: int, *_buffer: int) -> int:
    return size if size == settings[0] else 0


_SIZE_CHECK = FilterClass(1, _CODE, 1, 1, _NAME, None, None, FilterFunction(_check_size))


class FilterPipeline:
    """For chunks of `size` bytes. A bit in a mask says that the filter at its place was skipped."""

    def __init__(self, filters: Sequence[Filter], size: int) -> None:
        self._filters = tuple(filters)
        self._size = size

    def encode(self, plain: bytes) -> tuple[int, bytes]:
        if not self._filters:
            return 0, plain
        with self._open(0) as file:
            dataset = h5d.open(file.id, b"chunk")
            dataset.write(h5s.ALL, h5s.ALL, np.frombuffer(plain, np.uint8))
            mask, data = dataset.read_direct_chunk((0,))
        return mask >> 1, data

    def decode(self, mask: int, data: bytes) -> bytes:
        mask &= (1 << len(self._filters)) - 1
        if mask.bit_count() == len(self._filters):
            if len(data) != self._size:
                raise ValueError(f"an unfiltered chunk has {self._size} bytes, not {len(data)}")
            return data
        plain = np.empty(self._size, np.uint8)
        with self._open(mask) as file:
            try:
                h5d.open(file.id, b"chunk").write_direct_chunk((0,), data, mask << 1)
                # libhdf5 remembers a wrong mask for the chunk until the dataset is opened again.
                h5d.open(file.id, b"chunk").read(h5s.ALL, h5s.ALL, plain)
            except (OSError, ValueError):
                cause = f"the dataset's filters cannot decode these bytes to {self._size} bytes"
                raise ValueError(f"{cause}; check the chunk's shape, type and filters") from None
        return plain.tobytes()

    def _open(self, skipped: int) -> Any:
        for place, each in enumerate(self._filters):
            if not (skipped >> place & 1 or is_available(each.code)):
                raise NotImplementedError(f"the chunks need {label(each)}; {REMEDY}")
        access = h5p.create(h5p.FILE_ACCESS)
        access.set_fapl_core(backing_store=False)
        access.set_file_image(_image(self._filters, self._size))
        access.set_cache(0, 0, 0, 0)
        return h5py.File(h5f.open(secrets.token_hex(8).encode(), h5f.ACC_RDWR, access))


@functools.lru_cache(maxsize=64)
def _image(filters: tuple[Filter, ...], size: int) -> bytes:
    """Returns an HDF5 file with an empty dataset of one chunk, which has these filters."""
    libhdf5.call("H5Zregister", ctypes.byref(_SIZE_CHECK))
    plist = h5p.create(h5p.DATASET_CREATE)
    plist.set_chunk((size,))
    plist.set_filter(_CODE, h5z.FLAG_MANDATORY, (size,))
    for each in filters:
        plist.set_filter(_CODE, each.flags, tuple(each.settings))
    # In the earliest format, an object's header has no checksum.
    options = {"driver": "core", "backing_store": False, "libver": "earliest"}
    with h5py.File(secrets.token_hex(8), "w", **options) as file:
        h5d.create(file.id, b"chunk", h5t.STD_U8LE, h5s.create_simple((size,)), plist).close()
        file.flush()
        image = bytearray(file.id.get_file_image())
    # A filter's entry begins with four 16-bit numbers, of which the first is its code. Its name
    # comes next.
    at = image.index(_NAME)
    for each in filters:
        at = image.index(_NAME, at + 1)
        struct.pack_into("<H", image, at - 8, each.code)
    return bytes(image)

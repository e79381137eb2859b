"""Finds the plugins of filters, and keeps a filter's settings when a dataset is made anew.

When libhdf5 creates a dataset, each filter turns the user's options into the settings that are
stored. A container has only the result, and a second pass garbles that: bitshuffle would shift its
settings and stop compressing, and ZFP would refuse them. So an export creates its datasets while a
placeholder, which has no such step, is registered in each plugin's place.
"""

import contextlib
import ctypes
from collections.abc import Iterable
from typing import Any

from h5py import h5f, h5p, h5z

from crail.hdf5.api.values import libhdf5
from crail.hdf5.iod.records import Filter

_BUILT_IN = {
    h5z.FILTER_DEFLATE,
    h5z.FILTER_FLETCHER32,
    h5z.FILTER_LZF,
    h5z.FILTER_NBIT,
    h5z.FILTER_SCALEOFFSET,
    h5z.FILTER_SHUFFLE,
    h5z.FILTER_SZIP,
}
_BZIP2, _BLOSC, _LZ4, _BITSHUFFLE, _ZSTD = 307, 32001, 32004, 32008, 32015
_LOSSLESS = (_BUILT_IN - {h5z.FILTER_SCALEOFFSET}) | {_BZIP2, _BLOSC, _LZ4, _BITSHUFFLE, _ZSTD}

REMEDY = "pip install hdf5plugin, or set HDF5_PLUGIN_PATH to a folder with the filter's plugin"

# It takes flags, the count of settings, the settings, the bytes' count, and their buffer's size and
# address. It returns the new count, or 0 if it fails.
FilterFunction = ctypes.CFUNCTYPE(
    ctypes.c_size_t,
    ctypes.c_uint,
    ctypes.c_size_t,
    ctypes.POINTER(ctypes.c_uint),
    ctypes.c_size_t,
    ctypes.c_void_p,
    ctypes.c_void_p,
)
_fail = FilterFunction(lambda *_: 0)


class FilterClass(ctypes.Structure):
    """libhdf5's H5Z_class2_t."""

    _fields_ = (
        ("version", ctypes.c_int),
        ("code", ctypes.c_int),
        ("has_encoder", ctypes.c_uint),
        ("has_decoder", ctypes.c_uint),
        ("name", ctypes.c_char_p),
        ("can_apply", ctypes.c_void_p),
        ("set_local", ctypes.c_void_p),
        ("filter", FilterFunction),
    )


def is_available(code: int) -> bool:
    """Looks on libhdf5's plugin path, and then in hdf5plugin if that is installed."""
    if not h5z.filter_avail(code):
        _register_from_hdf5plugin(code, force=False)
    return bool(h5z.filter_avail(code))


def can_encode(code: int) -> bool:
    return is_available(code) and bool(h5z.get_filter_info(code) & h5z.FILTER_CONFIG_ENCODE_ENABLED)


def plugins_in(filters: Iterable[Filter]) -> list[Filter]:
    return [each for each in filters if each.code not in _BUILT_IN]


def may_lose(filters: Iterable[Filter]) -> bool:
    return any(each.code not in _LOSSLESS for each in filters)


def label(filter: Filter) -> str:
    name = filter.name.decode(errors="replace").partition(";")[0][:40]
    return f"filter {filter.code} ({name})" if name else f"filter {filter.code}"


class Placeholders:
    """Stand in for plugins until `remove`. The filters that cannot be applied are in `missing`."""

    def __init__(self) -> None:
        self.missing: dict[int, Filter] = {}
        self._classes: dict[int, FilterClass] = {}
        self._is_removed = False

    def add(self, filters: Iterable[Filter]) -> None:
        for each in filters:
            if each.code in self._classes:
                continue
            if not can_encode(each.code):
                if not each.flags & h5z.FLAG_OPTIONAL:
                    raise NotImplementedError(f"it needs {label(each)}, which is missing; {REMEDY}")
                self.missing[each.code] = each
            elif each.code not in _BUILT_IN and not self._is_removed:
                # The name goes into the file, and must take as much room as the plugin's does.
                made = FilterClass(1, each.code, 1, 1, _name_of(each.code), None, None, _fail)
                self._classes[each.code] = made
                libhdf5.call("H5Zregister", ctypes.byref(made))

    def remove(self, file: Any) -> None:
        """Brings the plugins back. No dataset that has one of these filters may be open."""
        self._is_removed = True
        h5f.flush(file)
        for code in self._classes:
            h5z.unregister_filter(code)
            # Loaded from the path, some of hdf5plugin's own plugins can only decode.
            _register_from_hdf5plugin(code, force=True)
            h5z.filter_avail(code)


def _register_from_hdf5plugin(code: int, force: bool) -> None:
    with contextlib.suppress(ImportError):
        import hdf5plugin

        if code in hdf5plugin.FILTERS.values():
            hdf5plugin.register(code, force=force)


def _name_of(code: int) -> bytes:
    plist = h5p.create(h5p.DATASET_CREATE)
    plist.set_filter(code, h5z.FLAG_OPTIONAL)
    name: bytes = plist.get_filter(0)[3]
    return name

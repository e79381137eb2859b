"""Calls the few functions of libhdf5 that h5py does not offer, in the copy that h5py has loaded.

They are needed to move values without conversion, and to describe and rebuild every datatype
exactly. This is the only module that relies on what h5py keeps private:

- `phil`, the lock that h5py holds around its own calls. libhdf5 is not thread-safe, and h5py
  releases the GIL while it reads and writes, so the GIL alone would not keep us out.
- That h5py's extension modules link to libhdf5 dynamically.

tests/unit/hdf5/test_libhdf5.py fails if either of these changes, or the layout of a C structure
that is read here.
"""

import ctypes
from typing import Any

import h5py
from h5py._objects import phil

# A symbol that is looked up in one of h5py's modules is also found in the libraries it links to.
_library = ctypes.PyDLL(h5py.h5t.__file__)

Id = ctypes.c_int64
DEFAULT = Id(0)
_BASIC_INFO = 1


class _ErrorRecord(ctypes.Structure):
    """libhdf5's H5E_error2_t."""

    _fields_ = (
        ("classes", Id * 3),
        ("line", ctypes.c_uint),
        ("function", ctypes.c_char_p),
        ("file", ctypes.c_char_p),
        ("cause", ctypes.c_char_p),
    )


_Visitor = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_uint, ctypes.POINTER(_ErrorRecord), ctypes.c_void_p
)


def call(name: str, *arguments: Any, returns: Any = ctypes.c_int) -> int:
    """Calls a function, and raises OSError if it fails. h5py's objects are passed as their ids."""
    function = _library[name]
    function.restype = returns
    with phil:
        result: int = function(*(Id(a.id) if hasattr(a, "id") else a for a in arguments))
        if result < 0:
            raise OSError(f"{name} failed: {_innermost_cause()}")
    return result


def name(function: str, plist: Any, index: int) -> bytes:
    """Returns a name from a property list. h5py's own calls fail on one that is not UTF-8."""
    arguments = function, plist, ctypes.c_size_t(index)
    size = call(*arguments, None, ctypes.c_size_t(0), returns=ctypes.c_ssize_t) + 1
    buffer = ctypes.create_string_buffer(size)
    call(*arguments, buffer, ctypes.c_size_t(size), returns=ctypes.c_ssize_t)
    return buffer.value


def _innermost_cause() -> str:
    causes: list[bytes] = []

    def note(_: int, record: Any, __: int) -> int:
        causes.append(record.contents.cause or b"")
        return 0

    _library.H5Ewalk2(DEFAULT, 0, _Visitor(note), None)
    return causes[0].decode(errors="replace") if causes else "no cause given"


def address(item: Any) -> int:
    """Returns an object's address in its file.

    h5py's `get_info` also measures the object's indexes, which is slow for a large one.
    """
    info = (ctypes.c_uint64 * 16)()
    call("H5Oget_info3", item, info, _BASIC_INFO)
    # H5O_info2_t begins with the file's number and a token, whose first bytes are the address.
    return int(info[1])

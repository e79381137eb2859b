"""The few functions of libhdf5 that h5py does not offer, from the copy that h5py has loaded."""

import ctypes
from typing import Any

import h5py
from h5py._objects import phil

# Looking in one of h5py's modules also looks in the libraries that it links to.
_library = ctypes.PyDLL(h5py.h5t.__file__)

Id = ctypes.c_int64
DEFAULT = Id(0)
_BASIC_INFO = 1


class _ErrorRecord(ctypes.Structure):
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
    """Calls a function, with h5py's objects for identifiers. A failure raises OSError."""
    function = _library[name]
    function.restype = returns
    with phil:
        result: int = function(*(Id(a.id) if hasattr(a, "id") else a for a in arguments))
        if result < 0:
            raise OSError(f"{name} failed: {_innermost_cause()}")
    return result


def _innermost_cause() -> str:
    causes: list[bytes] = []

    def note(_: int, record: Any, __: int) -> int:
        causes.append(record.contents.cause or b"")
        return 0

    _library.H5Ewalk2(DEFAULT, 0, _Visitor(note), None)
    return causes[0].decode(errors="replace") if causes else "no cause given"


def address(item: Any) -> int:
    """Where an object lies in its file. h5py's own call also measures the object's indexes."""
    info = (ctypes.c_uint64 * 16)()
    call("H5Oget_info3", item, info, _BASIC_INFO)
    return int(info[1])  # After the file's number comes a token, which begins with the address.

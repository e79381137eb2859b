"""libfuse's low-level interface, which knows files by number.

mfusepy finds the library and declares its structures, whose layouts differ between releases and
machines. Its `FUSE` class is not used, since that knows files by path. The kernel would then take
a file and the one that replaced it for the same inode, with one size and one page cache, and an
open file could not keep its version. pyfuse3 goes by number, but needs a compiler to install and
passes every request through an event loop.
"""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

# mfusepy would prefer libfuse 2, where both are installed.
os.environ.setdefault("FUSE_LIBRARY_NAME", "fuse3")
try:
    import mfusepy
except OSError:
    raise ImportError("the mount needs libfuse 3: install your system's package fuse3") from None

Stat, StatVfs, Buffer = mfusepy.c_stat, mfusepy.c_statvfs, mfusepy.fuse_buf
Capability = mfusepy.FuseCapability

# Which fields a `setattr` sets.
SET_MODE, SET_UID, SET_GID, SET_SIZE, SET_ATIME, SET_MTIME = (1 << bit for bit in range(6))


class Arguments(ctypes.Structure):
    _fields_ = [("count", c_int), ("values", POINTER(c_char_p)), ("is_allocated", c_int)]


class Caller(ctypes.Structure):
    """Who made a request. `pid` is a thread's id, or 0 for one outside our PID namespace."""

    _fields_ = [("uid", c_uint), ("gid", c_uint), ("pid", c_int)]


class EntryReply(ctypes.Structure):
    _fields_ = [
        ("number", c_uint64),
        ("generation", c_uint64),
        ("stat", Stat),
        ("stat_seconds", ctypes.c_double),
        ("name_seconds", ctypes.c_double),
    ]


_Request, _Node, _Name, _Offset = c_void_p, c_uint64, c_char_p, c_int64
_File = POINTER(mfusepy.fuse_file_info)

# `struct fuse_lowlevel_ops`, in order: what each handler takes after its request. None leaves a
# request to libfuse or the kernel, which then keeps locks by itself.
HANDLERS: dict[str, tuple[Any, ...] | None] = {
    "init": (POINTER(mfusepy.fuse_conn_info),),
    "destroy": None,
    "lookup": (_Node, _Name),
    "forget": (_Node, c_uint64),
    "getattr": (_Node, c_void_p),
    "setattr": (_Node, POINTER(Stat), c_int, c_void_p),
    "readlink": (_Node,),
    "mknod": (_Node, _Name, c_uint, c_uint64),
    "mkdir": (_Node, _Name, c_uint),
    "unlink": (_Node, _Name),
    "rmdir": (_Node, _Name),
    "symlink": (_Name, _Node, _Name),
    "rename": (_Node, _Name, _Node, _Name, c_uint),
    "link": (_Node, _Node, _Name),
    "open": (_Node, _File),
    "read": (_Node, c_size_t, _Offset, c_void_p),
    "write": (_Node, c_void_p, c_size_t, _Offset, _File),
    "flush": (_Node, _File),
    "release": (_Node, _File),
    "fsync": (_Node, c_int, c_void_p),
    "opendir": (_Node, _File),
    "readdir": (_Node, c_size_t, _Offset, _File),
    "releasedir": (_Node, _File),
    "fsyncdir": None,
    "statfs": (_Node,),
    "setxattr": (_Node, _Name, c_void_p, c_size_t, c_int),
    "getxattr": (_Node, _Name, c_size_t),
    "listxattr": (_Node, c_size_t),
    "removexattr": (_Node, _Name),
    "access": (_Node, c_int),
    "create": (_Node, _Name, c_uint, _File),
    **dict.fromkeys(("getlk", "setlk", "bmap", "ioctl", "poll", "write_buf", "retrieve_reply")),
    **dict.fromkeys(("forget_multi", "flock", "fallocate")),
    "readdirplus": (_Node, c_size_t, _Offset, _File),
}


def handler_table(handlers: dict[str, Any]) -> "tuple[ctypes.Array[c_void_p], list[Any]]":
    """The table for `session_new`, and the callbacks in it, which must be kept alive."""
    callbacks = [
        None if takes is None else ctypes.CFUNCTYPE(None, _Request, *takes)(handlers[name])
        for name, takes in HANDLERS.items()
    ]
    addresses = (ctypes.cast(callback or 0, c_void_p) for callback in callbacks)
    return (c_void_p * len(callbacks))(*addresses), callbacks


_path = mfusepy._libfuse._name
_library, _quick = ctypes.CDLL(_path), ctypes.PyDLL(_path)


def _bind(library: ctypes.CDLL, name: str, returns: Any, *takes: Any) -> Any:
    function = getattr(library, f"fuse_{name}")
    function.restype, function.argtypes = returns, takes
    return function


session_new = _bind(_library, "session_new", c_void_p, c_void_p, c_void_p, c_size_t, c_void_p)
session_mount = _bind(_library, "session_mount", c_int, c_void_p, c_char_p)
session_unmount = _bind(_library, "session_unmount", None, c_void_p)
session_fd = _bind(_library, "session_fd", c_int, c_void_p)
receive = _bind(_library, "session_receive_buf", c_int, c_void_p, c_void_p)
process = _bind(_library, "session_process_buf", None, c_void_p, c_void_p)
invalidate = _bind(_library, "lowlevel_notify_inval_inode", c_int, c_void_p, _Node, *[_Offset] * 2)

reply_error = _bind(_library, "reply_err", c_int, _Request, c_int)
reply_entry = _bind(_library, "reply_entry", c_int, _Request, c_void_p)
reply_create = _bind(_library, "reply_create", c_int, _Request, c_void_p, c_void_p)
reply_stat = _bind(_library, "reply_attr", c_int, _Request, c_void_p, ctypes.c_double)
reply_link = _bind(_library, "reply_readlink", c_int, _Request, c_char_p)
reply_open = _bind(_library, "reply_open", c_int, _Request, c_void_p)
reply_written = _bind(_library, "reply_write", c_int, _Request, c_size_t)
reply_bytes = _bind(_library, "reply_buf", c_int, _Request, c_void_p, c_size_t)
reply_statfs = _bind(_library, "reply_statfs", c_int, _Request, c_void_p)
reply_size = _bind(_library, "reply_xattr", c_int, _Request, c_size_t)

# These make no system call, so they keep the GIL.
reply_nothing = _bind(_quick, "reply_none", None, _Request)
caller_of = _bind(_quick, "req_ctx", POINTER(Caller), _Request)
_LISTED = _Request, c_void_p, c_size_t, _Name, c_void_p, _Offset
add_name = _bind(_quick, "add_direntry", c_size_t, *_LISTED)
add_entry = _bind(_quick, "add_direntry_plus", c_size_t, *_LISTED)

free = ctypes.CDLL(None).free
free.restype, free.argtypes = None, (c_void_p,)

_READ_ONLY = 0x100
_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_ssize_t, c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def view_of(address: int, size: int) -> memoryview:
    """A request's bytes, without a copy. They are valid only until it is answered."""
    view: memoryview = _from_memory(address, size, _READ_ONLY)
    return view

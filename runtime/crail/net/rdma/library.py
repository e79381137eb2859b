"""Loads pyverbs, and reaches what it hides. No other module relies on its private layout."""

import ctypes
import errno
import functools
import logging
import os
import sys
from types import SimpleNamespace
from typing import Any

_REMEDY = (
    "install the system's package (Debian: apt-get install python3-pyverbs) and make the "
    "virtualenv with --system-site-packages"
)
_POINTER = ctypes.sizeof(ctypes.c_void_p)


def unsupported(cause: str) -> OSError:
    """The error for RDMA that cannot be had here, however often one tries."""
    return OSError(errno.ENOTSUP, cause)


@functools.cache
def pyverbs() -> Any:
    """pyverbs' classes, in one namespace."""
    # Its import configures the root logger, unless that has a handler.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        from pyverbs import base, cmid, cq, device, mr, pd, pyverbs_error, qp, wr
    except ImportError as error:
        cause = f"RDMA needs pyverbs, which {sys.executable} cannot import ({error})"
        raise unsupported(f"{cause}; {_REMEDY}") from None
    finally:
        logging.root.removeHandler(placeholder)
    modules = base, cmid, cq, device, mr, pd, pyverbs_error, qp, wr
    classes = SimpleNamespace(
        **{name: it for m in modules for name, it in vars(m).items() if isinstance(it, type)}
    )
    # Each of these holds a method table and one pointer. If not, reading them is not safe.
    expected = classes.PyverbsObject.__basicsize__ + 2 * _POINTER
    if {classes.CMEvent.__basicsize__, classes.CMEventChannel.__basicsize__} != {expected}:
        raise _unknown_layout()
    return classes


def event_channel_descriptor(channel: Any) -> int:
    return _descriptor(c_struct(channel), "rdma_cm")


def completion_channel_descriptor(channel: Any) -> int:
    return _descriptor(c_struct(channel) + _POINTER, "infinibandevent")


def event_subject(event: Any) -> int:
    """The `c_struct` of the connection id that an event is about."""
    return _pointer_at(c_struct(event))


def bound_port(cmid: Any, channel: Any) -> int:
    """An rdma_cm_id has four pointers, of which the second is its channel, and then its address."""
    struct = c_struct(cmid)
    if _pointer_at(struct + _POINTER) != c_struct(channel):
        raise _unknown_layout()
    return int.from_bytes(ctypes.string_at(struct + 4 * _POINTER + 2, 2), "big")


def c_struct(wrapper: Any) -> int:
    """The address of the C struct behind a pyverbs object: its first field."""
    return _pointer_at(id(wrapper) + pyverbs().PyverbsObject.__basicsize__ + _POINTER)


def _descriptor(address: int, kind: str) -> int:
    descriptor = ctypes.c_int.from_address(address).value
    try:
        is_that_kind = kind in os.readlink(f"/proc/self/fd/{descriptor}")
    except FileNotFoundError:
        is_that_kind = False
    if not is_that_kind:
        raise _unknown_layout()
    # No call of pyverbs releases the GIL, so none may ever wait.
    os.set_blocking(descriptor, False)
    return descriptor


def _pointer_at(address: int) -> int:
    return ctypes.c_void_p.from_address(address).value or 0


def _unknown_layout() -> OSError:
    return unsupported("this release of pyverbs is laid out in an unknown way; use release 44")


def keep_forever(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))

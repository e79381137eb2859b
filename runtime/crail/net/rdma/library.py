"""Loads pyverbs, and reaches what it hides. No other module relies on its private layout.

pyverbs never releases the GIL, so we must wait on descriptors, and release 44 does not expose them.
They are read from its objects' memory instead. Each such read first checks that the layout is the
expected one, and otherwise refuses RDMA by name.
"""

import ctypes
import errno
import functools
import ipaddress
import logging
import os
import socket
import struct
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from crail.net import forks
from crail.wire.addresses import Address

# Registered bytes: their address, their length and the key.
Segment = tuple[int, int, int]
# A request: its id, operation, flags and local memory, then the remote key and address.
Work = tuple[int, int, int, Sequence[Segment], int, int]

_REMEDY = (
    "install the system's package (Debian: apt-get install python3-pyverbs) and make the "
    "virtualenv with --system-site-packages"
)
_POINTER = ctypes.sizeof(ctypes.c_void_p)
_FORK_DISABLED = 0  # Of ibv_fork_status.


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
        with forks.postponed():
            from pyverbs import base, cmid, cq, device, fork, mr, pd, pyverbs_error, qp, wr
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
    _make_fork_safe(fork, classes.PyverbsError)
    return classes


def _make_fork_safe(fork: Any, errors: type[Exception]) -> None:
    """Turns libibverbs' protection on, unless the kernel reports that it needs none.

    On an older kernel, the first write after a fork moves a process to a copy of a private page,
    while the card goes on using the original. A card's own queues are such pages. The protection
    leaves every pinned page out of the child, and must begin before the first is pinned.
    """
    if fork.is_fork_initialized() == _FORK_DISABLED:
        try:
            fork.fork_init()
        except errors:
            raise unsupported(
                "another library has begun to use RDMA, so on this kernel a fork could corrupt "
                "transfers; set RDMAV_FORK_SAFE=1"
            ) from None


def event_channel_descriptor(channel: Any) -> int:
    return _descriptor(c_struct(channel), "rdma_cm")


def completion_channel_descriptor(channel: Any) -> int:
    return _descriptor(c_struct(channel) + _POINTER, "infinibandevent")


def event_subject(event: Any) -> int:
    """The `c_struct` of the connection id that an event is about."""
    return _pointer_at(c_struct(event))


def addresses(cmid: Any, channel: Any) -> tuple[Address, Address]:
    """An id's own address and its peer's.

    An rdma_cm_id begins with four pointers, of which the second is its channel. Two socket
    addresses follow them, with 128 bytes for each.
    """
    fields = c_struct(cmid)
    if _pointer_at(fields + _POINTER) != c_struct(channel):
        raise _unknown_layout()
    own = fields + 4 * _POINTER
    return _socket_address(own), _socket_address(own + 128)


def _socket_address(start: int) -> Address:
    family, port, ipv4, ipv6 = struct.unpack("=H2s4s16s", ctypes.string_at(start, 24))
    host = ipaddress.ip_address(ipv6 if family == socket.AF_INET6 else ipv4)
    return Address(str(host), int.from_bytes(port, "big"))


def c_struct(wrapper: Any) -> int:
    """The address of the C struct to which a pyverbs object points."""
    return _pointer_at(_first_field(wrapper))


class SendRequest:
    """An ibv_send_wr with room for `segments` buffers, which is filled in anew for each post.

    Making a request costs twenty times as much as filling one in. pyverbs' own setters cannot
    unlink a request or change its list of buffers, so this writes the C structs, whose layout
    is part of libibverbs' binary interface.
    """

    # wr_id, next, sg_list, num_sge, opcode, send_flags, imm_data, remote_addr, rkey
    _FIELDS = struct.Struct("QPPiiIIQI")
    # An ibv_sge: addr, length, lkey
    _SEGMENT = struct.Struct("QII")

    def __init__(self, segments: int) -> None:
        mark = 0x0123456789ABCDEF
        with pyverbs().SGE(0, 0, 0) as blank:
            self.wrapper = pyverbs().SendWR(wr_id=mark, num_sge=segments, sg=[blank] * segments)
        self.address = _first_field(self.wrapper)
        self._fields = (ctypes.c_char * self._FIELDS.size).from_address(self.address)
        work_id, _, self._list, count, *_ = self._FIELDS.unpack(self._fields)
        if (work_id, count) != (mark, segments):
            raise _unknown_layout()
        self._segments = (ctypes.c_char * (segments * self._SEGMENT.size)).from_address(self._list)

    def fill(self, work: Work, following: int) -> None:
        """`following` is the `address` of the next request in the chain, or 0."""
        work_id, operation, flags, segments, key, remote = work
        end = 0
        for segment in segments:
            self._SEGMENT.pack_into(self._segments, end, *segment)
            end += self._SEGMENT.size
        count = len(segments)
        self._FIELDS.pack_into(
            self._fields, 0, work_id, following, self._list, count, operation, flags, 0, remote, key
        )

    def close(self) -> None:
        """Call it exactly once: before release 65, pyverbs leaks without it and aborts on two."""
        del self._segments
        self.wrapper.close()


def _first_field(wrapper: Any) -> int:
    """Where a pyverbs object's own fields begin: after its base class's, and a method table."""
    return int(id(wrapper) + pyverbs().PyverbsObject.__basicsize__ + _POINTER)


def _descriptor(address: int, kind: str) -> int:
    descriptor = ctypes.c_int.from_address(address).value
    try:
        is_that_kind = kind in os.readlink(f"/proc/self/fd/{descriptor}")
    except FileNotFoundError:
        is_that_kind = False
    if not is_that_kind:
        raise _unknown_layout()
    # A call of pyverbs that waited would stop every thread.
    os.set_blocking(descriptor, False)
    return descriptor


def _pointer_at(address: int) -> int:
    return ctypes.c_void_p.from_address(address).value or 0


def _unknown_layout() -> OSError:
    return unsupported("this release of pyverbs is laid out in an unknown way; use release 44")


def keep_forever(value: object) -> None:
    """Keeps it from being freed, even at exit, when Python clears every module's variables."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))

"""The system calls for namespaces, which `os` lacks before Python 3.12. They need root."""

import ctypes
import os

_CLONE_NEWNS, _CLONE_NEWNET = 0x20000, 0x40000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_libc = ctypes.CDLL(None, use_errno=True)


def new_network():
    """Moves this thread to a network namespace of its own."""
    _check(_libc.unshare(_CLONE_NEWNET))


def enter_network(descriptor):
    _check(_libc.setns(descriptor, _CLONE_NEWNET))


def keep_mounts_private():
    """What this process mounts from now on, no other sees, and it goes with the process."""
    _check(_libc.unshare(_CLONE_NEWNS))
    _check(_libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None))


def bind(source, target):
    _check(_libc.mount(source.encode(), target.encode(), None, ctypes.c_ulong(_MS_BIND), None))


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

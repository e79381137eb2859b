"""Memory for arenas and large results, on huge pages where the kernel gives them.

A huge page takes one fault and one TLB entry where small ones take 512. The `mmap` module can
neither align a mapping nor give its address, so this module calls libc and CPython's stable C API
through ctypes.
"""

import contextlib
import ctypes
import io
import mmap
import os

_HUGE_PAGE = 2 << 20
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
MADV_POPULATE_WRITE, _MADV_COLLAPSE = 23, 25

# Room for a Py_buffer, which takes 80 bytes and begins with the address.
_PyBuffer = ctypes.c_size_t * 16
_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, _PyBuffer, ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, _PyBuffer)(("PyBuffer_Release", ctypes.pythonapi))
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_mmap = ctypes.CFUNCTYPE(
    ctypes.c_size_t, *[ctypes.c_size_t] * 2, *[ctypes.c_int] * 3, ctypes.c_long, use_errno=True
)(("mmap", ctypes.CDLL(None)))
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


class Mapping:
    """A shared mapping of a whole file, as `view`. It is unmapped when the last view of it goes."""

    def __init__(self, descriptor: int, writable: bool) -> None:
        access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        status = os.fstat(descriptor)
        size, self._start = status.st_size, 0
        # Huge pages need an aligned address, which `mmap.mmap` cannot be given. So a larger range
        # is reserved, and libc maps the file over an aligned part of it. A file on hugetlbfs, which
        # shows by its block size, is aligned by the kernel.
        if status.st_blksize < _HUGE_PAGE and (room := _reserve(size + _HUGE_PAGE, access)):
            base = address_of(memoryview(room))
            self._pages, self._start = room, -base % _HUGE_PAGE
            address, flags = base + self._start, mmap.MAP_SHARED | _MAP_FIXED
            if _mmap(address, size, access, flags, descriptor, 0) != address:
                raise OSError(code := ctypes.get_errno(), os.strerror(code))
        else:
            self._pages = mmap.mmap(descriptor, size, prot=access)
        self.view = memoryview(self._pages)[self._start : self._start + size]

    def advise(self, advice: int, start: int = 0, size: int | None = None) -> None:
        left = len(self.view) - start
        self._pages.madvise(advice, self._start + start, left if size is None else min(size, left))

    def detach(self) -> None:
        """Lets go of the file now, whoever still has a view. Such a view then shows zeros."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED | _MAP_NORESERVE
        _mmap(address_of(self.view), len(self.view), mmap.PROT_READ, flags, -1, 0)


def prefer_huge_pages(descriptor: int, size: int) -> None:
    """Grows an empty file on tmpfs to `size`, and backs it with huge pages.

    The file is left with holes if Linux is older than 6.1, or short of huge pages.
    """
    room = os.fstatvfs(descriptor)
    if room.f_blocks and size > room.f_bavail * room.f_frsize:
        return  # The file cannot fit, and would fill the file system before that showed.
    with contextlib.suppress(OSError):
        os.ftruncate(descriptor, size)
        mapping = Mapping(descriptor, writable=True)
        for offset in range(0, size - _HUGE_PAGE + 1, _HUGE_PAGE):
            # MADV_COLLAPSE skips a range with no page at all, so one is faulted in first.
            mapping.advise(MADV_POPULATE_WRITE, offset, 1)
            with contextlib.suppress(BlockingIOError):
                mapping.advise(_MADV_COLLAPSE, offset, _HUGE_PAGE)


class _Room(io.BytesIO):
    def __del__(self) -> None:
        """BytesIO's own closes it, and Python 3.13 prints an error if a failed read left a view."""


def unfilled(size: int) -> io.BytesIO:
    """Room for a `bytes` result. It holds garbage, so the caller must write every byte of it.

    Python has no way to receive into new `bytes`, and a second pass over a large result, to zero or
    to copy it, costs about as much as the read. This relies on a detail of CPython, which the tests
    pin: a BytesIO that has the only reference to its bytes writes to them in place, and `getvalue`
    returns that same object. Without that, results would still be right, only slower.
    """
    holder = _Room(_new_bytes(None, size))
    if size >= 2 * _HUGE_PAGE:
        # Faulting small pages in would cost more than filling them. NumPy does the same.
        address = address_of(holder.getbuffer())
        skipped = -address % mmap.PAGESIZE
        _madvise(address + skipped, size - skipped, mmap.MADV_HUGEPAGE)
    return holder


def address_of(view: memoryview) -> int:
    """Where a contiguous view's bytes lie, for as long as the view is held."""
    buffer = _PyBuffer()
    _get_buffer(view, buffer, 0)
    address: int = buffer[0]
    _release_buffer(buffer)
    return address


def _reserve(size: int, access: int) -> mmap.mmap | None:
    """Reserves addresses without memory. None if a limit on private memory refuses even that."""
    try:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE, prot=access)
    except OSError:
        return None

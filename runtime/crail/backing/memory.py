"""Keeps the C library from holding on to memory that the server has freed.

glibc gives threads heaps of their own, and learns to put even buffers of many megabytes there. With
a hundred threads, what those heaps keep is several times what is in use.
"""

import ctypes

# The parameters of mallopt(3).
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def limit_heaps() -> None:
    """Call it before any thread starts."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        # Under the GIL, threads seldom allocate at the same time anyway.
        mallopt(_ARENA_MAX, 1)
        mallopt(_MMAP_THRESHOLD, 2 << 20)
        mallopt(_TRIM_THRESHOLD, 16 << 20)

"""What a process needs to know of the machine that it runs on."""

import contextlib
import ctypes
import errno
import fcntl
import functools
import math
import os
from pathlib import Path

# The magic numbers of Btrfs, ZFS and bcachefs.
_COPY_ON_WRITE = 0x9123683E, 0x2FC12FC1, 0xCA451A4E


def boot_id() -> str:
    """Changes when the host reboots, and with it whatever was only in the page cache."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@functools.cache
def cpu_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """How many CPUs' time this container may use, by cgroup v2 or v1."""
    for files in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / f).read_text() for f in files).split())
            return quota / period if quota > 0 else math.inf
    return math.inf


def memory_limit(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The bytes of memory that this container may use, by cgroup v2 or v1, or else the host's."""
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for file in "memory.max", "memory/memory.limit_in_bytes":
        with contextlib.suppress(OSError, ValueError):
            return min(int((cgroup / file).read_text()), host)
    return host


def usable_cpus() -> float:
    return min(cpu_quota(), len(os.sched_getaffinity(0)))


def has_spare_cpu() -> bool:
    """Whether a second thread could run beside this one."""
    return usable_cpus() >= 2


def is_copy_on_write(descriptor: int) -> bool:
    """Whether its file system needs new space for each write, even to what is allocated."""
    # Python has no `statfs`. Its record is shorter than this, and begins with the magic number.
    status = (ctypes.c_ulong * 64)()
    return ctypes.CDLL(None).fstatfs(descriptor, status) == 0 and status[0] in _COPY_ON_WRITE


def sync_file_system(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


def sync_directory(directory: Path) -> None:
    """Makes the names in a directory outlast a power cut. Syncing a file does not do that."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def lock_directory(directory: Path) -> int:
    """Makes a directory this process's alone, for as long as the returned descriptor is open."""
    missing = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    for path in missing:
        sync_directory(path.parent)
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        cause = "another server is using this directory; give each a --dir of its own"
        raise OSError(errno.EBUSY, cause, str(directory)) from None
    return descriptor


def write_at(descriptor: int, data: bytes | bytearray | memoryview, offset: int) -> None:
    """Writes all of `data`, where one `pwrite` may take only a part."""
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written

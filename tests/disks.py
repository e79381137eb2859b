"""A disk that can lose power: a file system on a loop device. It needs root.

The device's image holds only what the kernel has sent to the device. What was written but never
synced is still in the page cache above it, so a copy of the image is what a power cut would leave.
"""

import contextlib
import fcntl
import os
import shutil
import struct
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

from crail.wire.quantities import parse_size
from tests.lab.programs import require_package
from tests.lab.rigs import unavailable
from tests.waiting import until

AVAILABLE = not os.geteuid() and os.path.exists("/dev/loop-control") and shutil.which("mkfs.ext4")

# Lazy initialisation would write in the background. Root gets no room of its own.
_MKFS_OPTIONS = {"ext4": ["-qb4096", "-m0", "-Elazy_itable_init=0"], "btrfs": ["-q"]}
# Without these, ext4 would save a program that forgets to sync: it commits every five seconds, and
# flushes a file that is renamed over another.
_MOUNT_OPTIONS = {"ext4": "loop,commit=600,noauto_da_alloc", "btrfs": "loop"}
_WITH_BOOT_ID = 'mount --bind "$0" /proc/sys/kernel/random/boot_id && exec "$@"'
# From linux/loop.h.
_LOOP_SET_STATUS64, _LOOP_GET_STATUS64, _SIZE_LIMIT_AT = 0x4C04, 0x4C05, 32


class Disk:
    def __init__(self, size="64Mi", kind="ext4"):
        if not AVAILABLE:
            unavailable("a disk that loses power needs root, loop devices and mkfs.ext4")
        if kind == "btrfs":
            if "btrfs" not in Path("/proc/filesystems").read_text():
                pytest.skip("this kernel has not loaded Btrfs")
            require_package("mkfs.btrfs", "btrfs-progs")
        self._kind = kind
        self._home = Path(tempfile.mkdtemp(prefix="crail-disk-", dir="/dev/shm"))
        self._image = self._home / "image"
        self.path = self._home / "mount"
        # The words to put before a command, so that it runs in the host's present boot.
        self.launcher = []
        try:
            self.path.mkdir()
            _run("truncate", "--size", parse_size(size), self._image)
            _run(f"mkfs.{kind}", *_MKFS_OPTIONS[kind], self._image)
            self._mount()
        except BaseException:
            self.close()
            raise

    def sync(self):
        """Makes all that is on the disk as safe as if it had been written long ago."""
        _run("sync", "--file-system", self.path)

    def holds(self, data):
        """Whether these bytes have reached the device."""
        return data in self._image.read_bytes()

    @contextlib.contextmanager
    def failing(self):
        """Meanwhile every request to the device fails, because it has shrunk to nothing."""
        device = self._device().resolve().name
        with open(f"/dev/{device}", "rb") as node:
            status = bytearray(fcntl.ioctl(node, _LOOP_GET_STATUS64, bytes(232)))
            healthy = bytes(status)
            struct.pack_into("=Q", status, _SIZE_LIMIT_AT, 4096)
            fcntl.ioctl(node, _LOOP_SET_STATUS64, bytes(status))
            try:
                yield
            finally:
                fcntl.ioctl(node, _LOOP_SET_STATUS64, healthy)

    def cut_power(self):
        """Drops what has not reached the device, and begins a new boot. Kill its users first."""
        survivor = self._home / "survivor"
        until(lambda: self._copy_while_idle(survivor))
        self._unmount()
        # Unmounting flushed the page cache into the old image, which this throws away.
        survivor.replace(self._image)
        self._mount()
        boot = self._home / f"boot-{uuid.uuid4()}"
        boot.write_text(f"{uuid.uuid4()}\n")
        self.launcher = ["unshare", "--mount", "sh", "-c", _WITH_BOOT_ID, str(boot)]

    def close(self):
        self._unmount()
        shutil.rmtree(self._home)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _copy_while_idle(self, copy):
        """Whether the copy is of one instant, because the device did nothing meanwhile."""
        counters = self._device() / "stat"
        before = counters.read_text().split()
        _run("cp", "--sparse=always", self._image, copy)
        in_flight = int(before[8])
        return not in_flight and counters.read_text().split() == before

    def _device(self):
        number = self.path.stat().st_dev
        return Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}")

    def _mount(self):
        _run("mount", "-o", _MOUNT_OPTIONS[self._kind], self._image, self.path)

    def _unmount(self):
        # A client may still map an arena here. The loop device detaches itself once it lets go.
        if self.path.is_mount():
            _run("umount", "--lazy", self.path)


def _run(*command):
    subprocess.run(list(map(str, command)), check=True, timeout=60)

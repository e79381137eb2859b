"""The directory to mount on, and what this machine needs for that."""

import contextlib
import errno
import os
import re
import shutil
import stat
import subprocess

from crail.mount.mountinfo import READ_AHEAD_KIB, MountEntry, mounts_of
from crail.wire.errors import path_error

SUBTYPE = "crail"
_DEVICE = "/dev/fuse"
_DESCRIPTOR = re.compile(r"/dev/fd/([0-9]{1,9})")
_FUSE_DEVICE_NUMBER = os.makedev(10, 229)


def is_descriptor(directory: str) -> bool:
    """Whether it names a descriptor of /dev/fuse, which a privileged parent has mounted."""
    return _DESCRIPTOR.fullmatch(directory) is not None


def prepare(directory: str) -> str:
    """Returns the name to give libfuse, or raises an error that says what is missing."""
    if match := _DESCRIPTOR.fullmatch(directory):
        _check_descriptor(directory, int(match[1]))
        return directory
    if not directory:
        raise ValueError("the directory to mount on has an empty name")
    directory = os.path.realpath(directory)
    _check_machine()
    _clear_dead_mount(directory)
    try:
        is_directory = stat.S_ISDIR(os.stat(directory).st_mode)
    except FileNotFoundError:
        remedy = stray_space(directory) or "make it first"
        raise path_error(errno.ENOENT, directory, f"no such directory; {remedy}") from None
    if not is_directory:
        raise path_error(errno.ENOTDIR, directory)
    if os.geteuid() and not os.access(directory, os.W_OK):
        cause = "without root, you can mount only on a directory that you may write to"
        raise path_error(errno.EACCES, directory, cause)
    return directory


def stray_space(path: str) -> str:
    """A hint for a missing path, since a space at the end of a name cannot be seen in a message."""
    padded = next((name for name in path.split("/") if name != name.strip()), None)
    return f"is the space in {padded!r} meant?" if padded else ""


def read_further_ahead(directory: str) -> None:
    """Only root may. Others keep the kernel's 128 KiB."""
    if mounted := _mounted_at(directory):
        with contextlib.suppress(OSError):
            mounted.read_ahead_setting.write_text(str(READ_AHEAD_KIB))


def _check_descriptor(directory: str, descriptor: int) -> None:
    with contextlib.suppress(OSError):
        if os.fstat(descriptor).st_rdev == _FUSE_DEVICE_NUMBER:
            return
    raise path_error(errno.EBADF, directory, f"it is not an inherited descriptor of {_DEVICE}")


def _check_machine() -> None:
    if not os.path.exists(_DEVICE):
        remedy = "run `modprobe fuse`, or give the container this device"
        raise path_error(errno.ENOENT, _DEVICE, f"FUSE is not available here; {remedy}")
    if not os.access(_DEVICE, os.R_OK | os.W_OK):
        raise path_error(errno.EACCES, _DEVICE, "you may not use FUSE; ask for access to it")
    if os.geteuid() and not shutil.which("fusermount3"):
        cause = "mounting without root needs fusermount3: install your system's package fuse3"
        raise OSError(errno.ENOENT, cause)


def _clear_dead_mount(directory: str) -> None:
    """A mount whose process was killed stays, and would hide the directory from the new one."""
    mounted = _mounted_at(directory)
    if mounted is None or mounted.type != f"fuse.{SUBTYPE}":
        return
    try:
        os.statvfs(directory)
    except OSError as error:
        if error.errno == errno.ENOTCONN:
            command = ["fusermount3", "-uz"] if os.geteuid() else ["umount", "--lazy"]
            subprocess.run([*command, "--", directory], timeout=30, check=False)
            return
    raise path_error(errno.EBUSY, directory, "the store is mounted there already")


def _mounted_at(directory: str) -> MountEntry | None:
    """The uppermost mount."""
    with contextlib.suppress(OSError):
        return next((each for each in reversed(mounts_of()) if each.path == directory), None)
    return None

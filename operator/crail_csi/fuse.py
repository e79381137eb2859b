"""Mounts and unmounts FUSE. Nothing here looks inside a mount, so a hung one blocks nothing."""

import contextlib
import ctypes
import errno
import os
import queue
import threading
from collections.abc import Iterable
from pathlib import Path

from crail.mount.mountinfo import READ_AHEAD_KIB, MountEntry, mounts_of
from crail_csi.processes import Process, unless_gone
from crail_csi.spec import VolumeSpec

# The user and group of the processes that serve mounts.
NOBODY = 65534
# A running container sees a new mount only if that lies on top of its old one, so the old ones
# stay until the pod ends.
MOST_LAYERS = 100

_REMOUNT_SECONDS = 10
_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MS_NOEXEC, _MS_REMOUNT, _MS_BIND = 1, 2, 4, 8, 32, 4096
_MNT_FORCE, _MNT_DETACH, _UMOUNT_NOFOLLOW = 1, 2, 8
_CLONE_FS, _CLONE_NEWNS = 0x200, 0x20000

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mount.argtypes = (*[ctypes.c_char_p] * 3, ctypes.c_ulong, ctypes.c_char_p)


def mount(spec: VolumeSpec, containers: Iterable[Process] = ()) -> int:
    """Returns a descriptor. Programs wait in the mount until that is served or closed."""
    if layers(spec.target) >= MOST_LAYERS:
        raise OSError(errno.EMLINK, f"the volume was mounted {MOST_LAYERS} times: replace the pod")
    with contextlib.suppress(FileExistsError):
        os.mkdir(spec.target, 0o000)
    _unmount_subpaths(spec.target)
    try:
        device = os.open("/dev/fuse", os.O_RDWR)
    except OSError as error:
        remedy = "load the kernel module fuse on the node, and restart the driver's pod"
        raise OSError(error.errno, f"/dev/fuse: {error.strerror}; {remedy}") from None
    flags = _MS_NOSUID | _MS_NODEV | _MS_RDONLY * spec.read_only | _MS_NOEXEC * spec.no_exec
    options = f"fd={device},rootmode=40000,user_id={NOBODY},group_id={NOBODY},allow_other"
    try:
        target = os.fsencode(spec.target)
        _check(_libc.mount(b"crail", target, b"fuse.crail", flags, options.encode()), "mount")
        for container in () if spec.read_only else containers:
            with unless_gone():
                _keep_read_only(container.pid, _mounts_at(spec.target)[-1].device, flags)
    except BaseException:
        os.close(device)
        raise
    return device


def unmount(target: str) -> None:
    """Removes every layer and the directory. Whoever still waits in the mount gets an error."""
    flags = _MNT_FORCE | _MNT_DETACH | _UMOUNT_NOFOLLOW
    for _ in range(layers(target)):
        _check(_libc.umount2(os.fsencode(target), flags), "unmount")
    with contextlib.suppress(FileNotFoundError):
        os.rmdir(target)


def layers(target: str) -> int:
    """How many mounts there are at this path."""
    return len(_mounts_at(target))


def widen_read_ahead(target: str) -> bool:
    """Only root may. Returns whether it was narrower, as it is again once the mount is served."""
    with contextlib.suppress(OSError, IndexError):
        setting = _mounts_at(target)[-1].read_ahead_setting
        if int(setting.read_text()) < READ_AHEAD_KIB:
            return bool(setting.write_text(str(READ_AHEAD_KIB)))
    return False


def _mounts_at(target: str) -> list[MountEntry]:
    """The top one is last."""
    parent, name = os.path.split(target)
    path = os.path.join(os.path.realpath(parent), name)
    return [each for each in mounts_of() if each.path == path]


def _unmount_subpaths(target: str) -> None:
    """The kubelet mounts a `subPath` once, and starts no container with one that has died."""
    subpaths = Path(target).parents[3].resolve() / "volume-subpaths"
    dead = {each.device for each in _mounts_at(target)}
    for each in mounts_of():
        if each.device in dead and Path(each.path).is_relative_to(subpaths):
            with unless_gone():
                flags = _MNT_DETACH | _UMOUNT_NOFOLLOW
                _check(_libc.umount2(os.fsencode(each.path), flags), "unmount a subPath")


def _keep_read_only(pid: int, device: str, flags: int) -> None:
    """A new mount reaches a container as writable, even where its `volumeMounts` says readOnly."""
    mounts = mounts_of(pid)
    read_only = {each.path for each in mounts if each.is_read_only}
    for path in (each.path for each in mounts if each.device == device and each.path in read_only):
        outcome: queue.SimpleQueue[OSError | None] = queue.SimpleQueue()
        # A thread of its own enters the container's mounts, and ends there.
        threading.Thread(target=_remount, args=(pid, path, flags, outcome), daemon=True).start()
        try:
            if error := outcome.get(timeout=_REMOUNT_SECONDS):
                raise error
        except queue.Empty:
            raise TimeoutError(f"the container's {path!r} lies in a mount that hangs") from None


def _remount(pid: int, path: str, flags: int, outcome: "queue.SimpleQueue[OSError | None]") -> None:
    action, flags = "keep the mount read-only", flags | _MS_REMOUNT | _MS_BIND | _MS_RDONLY
    try:
        with open(f"/proc/{pid}/ns/mnt", "rb") as namespace:
            _check(_libc.unshare(_CLONE_FS), action)
            _check(_libc.setns(namespace.fileno(), _CLONE_NEWNS), action)
        _check(_libc.mount(None, os.fsencode(path), None, flags, None), action)
        outcome.put(None)
    except OSError as error:
        outcome.put(error)


def _check(result: int, action: str) -> None:
    if result:
        raise OSError(code := ctypes.get_errno(), f"cannot {action}: {os.strerror(code)}")

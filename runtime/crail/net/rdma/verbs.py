"""Devices, registered memory and completion queues, each of which lives until it is closed.

pyverbs frees a resource when its object is collected. That is unsafe here: a forked child would
free its parent's, and at exit the order would be wrong. So every open resource is held in one set,
which a child abandons and which is never collected.
"""

import contextlib
import errno
import mmap
import os
import re
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from crail.net.mapping import address_of
from crail.net.rdma import library, locking
from crail.net.rdma.library import pyverbs, unsupported

# Values of the C interface. The Python modules that name them differ between releases.
LOCAL_WRITE, REMOTE_WRITE, REMOTE_READ = 1, 2, 4

_open: set["Resource"] = set()
# The parent's process id, once for each fork that is under way.
_forking: list[int] = []
_shared: dict[str, "Device"] = {}
library.keep_forever(_open)


class Resource:
    """Lives until `close`. To a forked child it is closed from the start.

    The child shares the parent's queues and registrations, so it must neither use nor free them.
    """

    descriptor = -1

    @property
    def closed(self) -> bool:
        # Another at-fork hook may run in the child before ours, and close things.
        if _forking and _forking[0] != os.getpid():
            _abandon_in_child()
        return self not in _open

    def close(self) -> None:
        if not self.closed:
            _open.remove(self)
            try:
                self._free()
            except pyverbs().PyverbsError as error:
                # EIO means that the device has gone, and everything on it.
                library.keep_forever(self)
                if (refusal := failure("free an RDMA resource", error)).errno != errno.EIO:
                    raise refusal from None

    def _opened(self) -> None:
        _open.add(self)

    def _free(self) -> None:
        raise NotImplementedError


def _abandon_in_child() -> None:
    if not _forking:
        return
    _forking.clear()
    inherited = list(_open)
    library.keep_forever(inherited)
    _open.clear()
    _shared.clear()
    for resource in inherited:
        # Left open, it would keep the parent's connections up after the parent's death.
        if resource.descriptor >= 0:
            os.close(resource.descriptor)


os.register_at_fork(
    before=lambda: _forking.append(os.getpid()),
    after_in_parent=lambda: _forking and _forking.pop(),
    after_in_child=_abandon_in_child,
)


def failure(action: str, error: Exception) -> OSError:
    """A built-in error for one of pyverbs'."""
    match = re.search(r"Errno: (\d+)", str(error))
    code = int(match[1]) if match else 0
    return OSError(code or errno.EIO, f"cannot {action}: {os.strerror(code) if code else error}")


@contextlib.contextmanager
def trying_to(action: str) -> Iterator[None]:
    errors = pyverbs().PyverbsError
    try:
        yield
    except errors as error:
        raise failure(action, error) from None


@contextlib.contextmanager
def pinning_to(action: str) -> Iterator[None]:
    """As `trying_to`, for a step that locks memory. On a card, making a queue is one."""
    try:
        with trying_to(action):
            yield
    except OSError as error:
        if error.errno in (errno.ENOMEM, errno.EPERM) and locking.limit() is not None:
            raise OSError(errno.ENOMEM, f"{error.strerror}; {locking.advice()}") from None
        raise


def closed_error() -> OSError:
    return ConnectionAbortedError(errno.ECONNABORTED, "the RDMA connection is closed")


class RegistrationCache(Protocol):
    def shrink(self) -> None:
        """Gives up the registrations that are not in use."""


class Device(Resource):
    """An open device and one protection domain, whose keys work only on its own connections."""

    def __init__(self, name: str) -> None:
        try:
            with trying_to(f"open the RDMA device {name}"):
                self.context = pyverbs().Context(name=name)
                self.limits = self.context.query_device()
                self.domain = pyverbs().PD(self.context)
        except OSError as error:
            raise unsupported(f"{error.strerror}; `crail doctor` checks the set-up") from None
        self.name = name
        self.caches: weakref.WeakSet[RegistrationCache] = weakref.WeakSet()
        self._opened()

    @staticmethod
    def shared(name: str) -> "Device":
        """The one that this process's outgoing connections use. It is never closed."""
        if name not in _shared:
            device = Device(name)
            if _shared.setdefault(name, device) is not device:
                device.close()
        return _shared[name]

    def forget(self) -> None:
        """A device that was reset or removed answers EIO for good, and must be opened anew."""
        if _shared.get(self.name) is self:
            del _shared[self.name]

    def require(self, setting: str, needed: int, limit: str) -> None:
        """Refuses a setting that needs more than the device's attribute `limit`."""
        most = getattr(self.limits, limit)
        if needed > most:
            cause = f"{setting} needs {limit} of {needed}, and {self.name} has {most}"
            raise ValueError(f"{cause}; lower it")

    def _free(self) -> None:
        self.context.close()


class Region(Resource):
    """Memory that the device may use. It holds `view` open, unless `release_view` is called."""

    def __init__(self, device: Device, view: memoryview, access: int) -> None:
        if device.closed:
            raise closed_error()
        self.address, self.size = address_of(view), len(view)
        try:
            self._register(device, access)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            for cache in list(device.caches):
                cache.shrink()
            self._register(device, access)
        self.view = view
        self.key: int = self._region.lkey
        self.remote_key: int = self._region.rkey
        self._opened()

    @classmethod
    def allocate(cls, device: Device, size: int) -> "Region":
        # A shared mapping is never copied on write, so after a fork it still has the same pages.
        return cls(device, memoryview(mmap.mmap(-1, size)), LOCAL_WRITE)

    def release_view(self) -> None:
        self.view = memoryview(b"")

    def _register(self, device: Device, access: int) -> None:
        with pinning_to(f"register {self.size} bytes with {device.name}"):
            self._region = pyverbs().MR(device.domain, self.size, access, address=self.address)

    def _free(self) -> None:
        self._region.close()
        self.release_view()


def children_lack_pinned_pages(device: Device) -> bool:
    """Whether libibverbs' fork protection is on, which another library or a variable may have done.

    Before release 52 it does not tell, on a kernel that needs none. But it marks each page that is
    registered, and the kernel then lists that page as a mapping of its own.
    """
    pages = memoryview(mmap.mmap(-1, 3 * mmap.PAGESIZE))
    with contextlib.closing(Region(device, pages[mmap.PAGESIZE : -mmap.PAGESIZE], 0)) as middle:
        return b"\n%08x-" % middle.address in Path("/proc/self/maps").read_bytes()


class Completions(Resource):
    """A completion queue. After `arm`, its next completion makes `descriptor` readable."""

    def __init__(self, device: Device, size: int) -> None:
        self._errors = pyverbs().PyverbsError
        with pinning_to(f"make a completion queue of {size} entries on {device.name}"):
            self._channel = pyverbs().CompChannel(device.context)
            self.descriptor = library.completion_channel_descriptor(self._channel)
            self.queue = pyverbs().CQ(device.context, size, None, self._channel)
        self.armed = False
        self._opened()

    def poll(self, most: int) -> list[Any]:
        if self.closed:
            raise closed_error()
        try:
            completions: list[Any] = self.queue.poll(most)[1]
        except self._errors as error:
            raise failure("poll a completion queue", error) from None
        return completions

    def arm(self) -> None:
        """Poll once more after this, since a completion that came before it raises no event."""
        try:
            self.queue.req_notify()
        except self._errors as error:
            raise failure("arm a completion queue", error) from None
        self.armed = True

    def take_event(self) -> None:
        try:
            self._channel.get_cq_event(self.queue)
        except self._errors:
            return  # The connection that caused the event has been closed, which withdrew it.
        self.queue.ack_events(1)
        self.armed = False

    def _free(self) -> None:
        self.queue.close()
        self._channel.close()


_STATUSES = {
    1: "a message was longer than its buffer",
    4: "local memory was not registered",
    5: "the connection had failed",
    9: "the peer refused the request",
    10: "the peer refused access to its memory",
    11: "the peer could not carry out the request",
    12: "the peer does not answer",
    13: "the peer had no receive buffer",
}


def completion_error(status: int) -> OSError:
    cause = _STATUSES.get(status, "a request failed")
    return ConnectionResetError(errno.ECONNRESET, f"{cause} (RDMA completion status {status})")

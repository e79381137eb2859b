"""An endpoint group's registered memory: callers' own buffers, and a pool to copy through.

A card can only reach memory that has been registered, which is slow and counts against the lock
limit. Large transfers are worth it, since they save a copy. Small ones go through the pool.
"""

import io
import sys
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable

from crail.net.mapping import address_of
from crail.net.rdma import locking
from crail.net.rdma.verbs import LOCAL_WRITE, Device, Region, children_lack_pinned_pages

POOL_BUFFER = 256 << 10

_BUDGET = 256 << 20
_POOL_BYTES = 32 << 20
_LONGEST_REGISTRATION = 16 << 20
# Buffers on the heap, of which it does no harm to pin more than was asked for.
_PLAIN_BUFFERS = bytes, bytearray, type(io.BytesIO().getbuffer().obj)

# An owner's id, an address, a length and whether the memory may be written.
_Key = tuple[int, int, int, bool]


class RegisteredMemory:
    """Keeps no more than `budget` bytes registered. Safe across threads.

    A registration pins pages, not addresses: it goes stale, without a sign, when its memory is
    freed and the address used again. So one is kept after use only if the memory belongs to a
    NumPy array, which cannot move it while weakly referenced, and only while that array lives.

    Other buffers are registered for each transfer, and on a card that can take longer than moving
    a block. So when a transfer works its way through one, each registration covers twice as much
    as the one before, and serves all the blocks that lie in it.
    """

    def __init__(self, device: Device) -> None:
        limit = locking.limit()
        # Half of a lock limit is left for the connections' own buffers.
        self.budget = _BUDGET if limit is None else min(_BUDGET, limit // 2)
        self.registered = 0
        # A forked child needs the caller's memory, so that is pinned only if the child keeps it.
        self._in_place = not children_lack_pinned_pages(device)
        self._device = device
        # Reentrant, because the garbage collector may close a lane at any moment.
        self._lock = threading.RLock()
        self._cached: OrderedDict[_Key, tuple[Region, weakref.ref[object]]] = OrderedDict()
        # How many requests use each of the callers' regions, and each buffer's newest region.
        self._users: Counter[Region] = Counter()
        self._newest: dict[int, Region] = {}
        self._free_buffers: list[Region] = []
        self._pooled = 0
        self._closed = False
        device.caches.add(self)

    def register(self, view: memoryview, address: int) -> Region | None:
        """A region that covers `view`, which lies at `address`. None if it cannot be had now."""
        if not self._in_place:
            return None
        with self._lock:
            region = (
                self._take_cached(view, address) or self._share(view, address) or self._pin(view)
            )
            if region:
                self._users[region] += 1
                self._newest[id(view.obj)] = region
            return region

    def unregister(self, region: Region) -> None:
        if region.closed:
            return
        with self._lock:
            self._users[region] -= 1
            if self._users[region]:
                return
            del self._users[region]
            if self._newest.get(id(region.view.obj)) is region:
                del self._newest[id(region.view.obj)]
            owner = None if self._closed else _lasting_owner(region.view)
            key = None if owner is None else _key(owner, region.view, region.address)
            if key is None or key in self._cached:
                self._drop(region)
                return
            self._cached[key] = region, weakref.ref(owner, lambda _: self._forget(key))
            region.release_view()

    def borrow(self, count: int) -> list[Region]:
        """Up to `count` buffers of POOL_BUFFER bytes, until `give_back`."""
        with self._lock:
            buffers: list[Region] = []
            while len(buffers) < count and (buffer := self._take_buffer()):
                buffers.append(buffer)
            return buffers

    def give_back(self, buffer: Region) -> None:
        if not buffer.closed:
            self._free_buffers.append(buffer)
            if self._closed:
                self.shrink()

    def shrink(self) -> None:
        # Give up rather than deadlock: the lock's holder may be shrinking another group's cache.
        if self._device.closed or not self._lock.acquire(timeout=0.1):
            return
        try:
            while self._cached:
                self._evict()
            while self._free_buffers:
                self._pooled -= POOL_BUFFER
                self._drop(self._free_buffers.pop())
        finally:
            self._lock.release()

    def close(self) -> None:
        """Frees what is idle. What is in use is freed when it is given back."""
        self._closed = True
        if not self._device.closed:
            with self._lock:
                self.shrink()

    def _take_cached(self, view: memoryview, address: int) -> Region | None:
        if not self._cached or (owner := _lasting_owner(view)) is None:
            return None
        region, known = self._cached.pop(_key(owner, view, address), (None, None))
        if region and known and known() is owner:
            region.view = view
            return region
        if region:
            self._drop(region)
        return None

    def _share(self, view: memoryview, address: int) -> Region | None:
        """The buffer's newest region if it covers `view`, or a longer one if `view` follows it."""
        newest = self._newest.get(id(view.obj))
        if not (newest and type(view.obj) in _PLAIN_BUFFERS):
            return None
        start = address - newest.address
        if newest.view.readonly != view.readonly or not 0 <= start <= newest.size:
            return None
        if start + len(view) <= newest.size:
            return newest
        whole = memoryview(view.obj)
        whole = whole.toreadonly() if view.readonly else whole
        size = max(len(view), min(2 * newest.size, _LONGEST_REGISTRATION, self.budget // 8))
        return self._pin(whole[address - address_of(whole) :][:size])

    def _pin(self, view: memoryview) -> Region | None:
        access = 0 if view.readonly else LOCAL_WRITE
        return self._within_budget(len(view), lambda: Region(self._device, view, access))

    def _take_buffer(self) -> Region | None:
        if self._free_buffers:
            return self._free_buffers.pop()
        if self._pooled >= min(_POOL_BYTES, self.budget // 2):
            return None
        buffer = self._within_budget(
            POOL_BUFFER, lambda: Region.allocate(self._device, POOL_BUFFER)
        )
        if buffer:
            self._pooled += POOL_BUFFER
        return buffer

    def _within_budget(self, size: int, register: Callable[[], Region]) -> Region | None:
        while self.registered + size > self.budget:
            if not self._cached:
                return None
            self._evict()
        try:
            region = register()
        except OSError:
            return None  # Some memory cannot be pinned, such as a mapped file's.
        # Registering is slow, so an interrupt is likely to land in it. That must cost no budget.
        self.registered += size
        return region

    def _evict(self) -> None:
        self._drop(self._cached.popitem(last=False)[1][0])

    def _forget(self, key: _Key) -> None:
        """Runs in whichever thread frees the array, so it must not wait for the lock.

        An entry that it cannot drop is harmless, and is evicted later.
        """
        if not self._device.closed and self._lock.acquire(blocking=False):
            try:
                if entry := self._cached.pop(key, None):
                    self._drop(entry[0])
            finally:
                self._lock.release()

    def _drop(self, region: Region) -> None:
        self.registered -= region.size
        region.close()


def _key(owner: object, view: memoryview, address: int) -> _Key:
    return id(owner), address, len(view), view.readonly


def _lasting_owner(view: memoryview) -> object | None:
    numpy = sys.modules.get("numpy")
    array = view.obj
    while isinstance(array, getattr(numpy, "ndarray", ())):
        if array.flags.owndata:  # type: ignore[attr-defined]
            return array
        array = array.base  # type: ignore[attr-defined]
    return None

"""Lets a thread run the coroutines that decide on transfers, without an event loop.

The methods here are `async` only in form. Each blocks until it is done, so a coroutine that awaits
nothing else never suspends, and `run` takes it to its end in one step.
"""

from collections.abc import Coroutine
from typing import Any, TypeVar

from crail.endpoints.base import Endpoint, Lane
from crail.endpoints.copies import Miss
from crail.endpoints.group import EndpointGroup
from crail.wire.blocks import Copy
from crail.wire.records import Peer

T = TypeVar("T")


def run(operation: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never suspends, and returns its result."""
    try:
        operation.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    operation.close()
    raise RuntimeError(f"{operation!r} awaited something that needs an event loop")


class BlockingDataNodes:
    """`DataNodes`, on the endpoints of a group."""

    def __init__(self, group: EndpointGroup) -> None:
        self.group = group

    async def read(
        self, peer: Peer, copy: Copy, offset: int, into: memoryview, checksum: int | None
    ) -> Miss | None:
        return self.read_now(peer, copy, offset, into, checksum)

    def read_now(
        self, peer: Peer, copy: Copy, offset: int, into: memoryview, checksum: int | None
    ) -> Miss | None:
        group, endpoint = self.group, None
        try:
            endpoint = group.endpoint(peer)
            if not endpoint.read(copy, offset, into, checksum):
                return Miss(copy, peer, None)
        except OSError as error:
            group.failed(peer, endpoint)
            return Miss(copy, peer, error)
        group.moved[endpoint.transport] += len(into)
        return None

    def read_mapped(
        self, peer: Peer, copy: Copy, offset: int, size: int, checksum: int | None
    ) -> bytes | None:
        endpoint = self.group.mapped.get(peer.id)
        if endpoint and (data := endpoint.read_bytes(copy, offset, size, checksum)):
            self.group.moved["shm"] += size
            return data
        return None

    def is_mapped(self, peer: Peer) -> bool:
        return peer.id in self.group.mapped

    async def open_read_lane(self, peer: Peer) -> "_BlockingLane | None":
        endpoint = self.group.endpoint(peer)
        return None if self.is_mapped(peer) else self._open_lane(peer, endpoint, 0)

    async def open_write_lane(self, peer: Peer, lease: int) -> "_BlockingLane":
        return self._open_lane(peer, self.group.endpoint(peer), lease)

    def failed(self, peer: Peer) -> None:
        self.group.failed(peer, None)

    def failed_lately(self, peer: Peer) -> bool:
        return self.group.failed_lately(peer)

    def _open_lane(self, peer: Peer, endpoint: Endpoint, lease: int) -> "_BlockingLane":
        try:
            return _BlockingLane(self.group, peer, endpoint, endpoint.lane(lease))
        except OSError:
            self.group.failed(peer, endpoint)
            raise


class _BlockingLane:
    def __init__(self, group: EndpointGroup, peer: Peer, endpoint: Endpoint, lane: Lane) -> None:
        self._group, self._peer, self._endpoint, self._lane = group, peer, endpoint, lane
        self.ticket = lane.ticket
        self.is_released = False

    async def begin_read(
        self, copy: Copy, offset: int, size: int, into: memoryview | None, checksum: int | None
    ) -> None:
        self._lane.begin_read(copy, offset, size, into, checksum)

    async def finish_read(self, into: memoryview) -> bool:
        if is_good := self._lane.finish_read(into):
            self._group.moved[self._endpoint.transport] += len(into)
        return is_good

    async def begin_write(self, copy: Copy, data: memoryview, hashes: bytes) -> None:
        self._lane.begin_write(copy, data, hashes)

    async def finish_write(self, size: int) -> None:
        self._lane.finish_write()
        self._group.moved[self._endpoint.transport] += size

    async def flush(self) -> None:
        self._lane.flush()

    def release(self) -> None:
        if not self.is_released:
            self.is_released = True
            self._lane.release()

    def fail(self) -> None:
        self.release()
        self._group.failed(self._peer, self._endpoint)

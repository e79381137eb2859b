"""Lets a thread run the coroutines that decide on transfers, without an event loop.

The methods here are `async` only in form. Each blocks until it is done, so a coroutine that awaits
nothing else never suspends, and `run` takes it to its end in one step.
"""

from collections.abc import Coroutine
from typing import Any, TypeVar

from crail.endpoints.copies import Miss
from crail.endpoints.group import EndpointGroup
from crail.endpoints.held import HeldLane
from crail.wire.blocks import Copy
from crail.wire.records import Peer
from crail.wire.signals import raise_if_from_handler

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
            raise_if_from_handler(error)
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

    async def open_read_lane(self, peer: Peer) -> HeldLane | None:
        self.group.endpoint(peer)
        return None if self.is_mapped(peer) else HeldLane(self.group, peer, 0)

    async def open_write_lane(self, peer: Peer, lease: int) -> HeldLane:
        return HeldLane(self.group, peer, lease)

    def failed(self, peer: Peer) -> None:
        self.group.failed(peer, None)

    def failed_lately(self, peer: Peer) -> bool:
        return self.group.failed_lately(peer)

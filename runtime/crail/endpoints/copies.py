"""Reads part of a block from the first of its copies that passes its check.

Clients and repairing DataNodes both read this way. The module does no I/O of its own: it awaits
`DataNodes`, which may block or be asynchronous, so that every kind of caller can share it.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from crail.wire.blocks import Block, Copy
from crail.wire.records import Peer
from crail.wire.stamps import BlockData

# How long an open file that is not used may keep its lanes.
IDLE_READ_SECONDS, IDLE_WRITE_SECONDS = 10, 2


class LocatedBlock(NamedTuple):
    """A block, and its copies with their members, in the order in which to try them."""

    block: Block
    routes: list[tuple[Copy, Peer]]


class Miss(NamedTuple):
    """A copy that did not serve: it could not be read or, without an `error`, it was wrong."""

    copy: Copy
    peer: Peer
    error: OSError | None


class OpenLane(Protocol):
    """A `Lane` whose waits are awaited. It counts the bytes of each transfer that succeeds."""

    ticket: int
    """Names the connection that its unfinished writes are on, or is 0. It can change."""

    is_released: bool

    async def begin_read(
        self, copy: Copy, offset: int, size: int, into: memoryview | None, checksum: int | None
    ) -> None: ...

    async def finish_read(self, into: memoryview) -> bool: ...

    async def begin_write(self, copy: Copy, data: BlockData) -> None: ...

    async def finish_write(self, size: int) -> None: ...

    async def flush(self) -> None: ...

    def release(self) -> None:
        """Finalizers call this, so it is not awaited. A second call does nothing."""

    def fail(self) -> None:
        """Releases the lane after an OSError, and counts that against its member if it should."""


class DataNodes(Protocol):
    """One client's transfers to and from all the DataNodes of its cluster."""

    async def read(
        self, peer: Peer, copy: Copy, offset: int, into: memoryview, checksum: int | None
    ) -> Miss | None:
        """One read on its own. None if it succeeded. An OSError counts against the member."""

    def read_mapped(
        self, peer: Peer, copy: Copy, offset: int, size: int, checksum: int | None
    ) -> bytes | None:
        """The bytes, if the member's arena is already mapped and they are good. It never waits."""

    def is_mapped(self, peer: Peer) -> bool: ...

    async def open_read_lane(self, peer: Peer) -> OpenLane | None:
        """None if the member's arena is mapped, since there is then no request to send ahead."""

    async def open_write_lane(self, peer: Peer, lease: int) -> OpenLane: ...

    def failed(self, peer: Peer) -> None:
        """Has other members preferred to this one for a while."""

    def failed_lately(self, peer: Peer) -> bool: ...


def locate(block: Block, peers: Mapping[int, Peer], location: str | None) -> LocatedBlock:
    """Puts the copies on live members first, and among them those at `location`."""
    routes = [(copy, peers[copy.member]) for copy in block.copies]
    if len(routes) > 1:
        # The checksum breaks ties differently for each block, which spreads the load.
        turn = block.checksum % len(routes)
        routes = routes[turn:] + routes[:turn]
        routes.sort(key=lambda route: (not route[1].online, route[1].location != location))
    return LocatedBlock(block, routes)


def preferred_routes(datanodes: DataNodes, located: LocatedBlock) -> list[tuple[Copy, Peer]]:
    """The block's routes, with members that have failed lately at the end."""
    routes = located.routes
    if len(routes) > 1 and datanodes.failed_lately(routes[0][1]):
        return sorted(routes, key=lambda route: datanodes.failed_lately(route[1]))
    return routes


async def read_any_copy(
    datanodes: DataNodes, located: LocatedBlock, offset: int, into: memoryview, misses: list[Miss]
) -> bool:
    """Fills `into` from `offset` in the block, and adds the copies that did not serve to `misses`.

    It tries each copy once, except those that are in `misses` already. If it returns False,
    `into` holds garbage.
    """
    checksum = located.block.checksum_for(len(into))
    for copy, peer in preferred_routes(datanodes, located):
        if misses and any(miss.copy == copy for miss in misses):
            continue
        if (miss := await datanodes.read(peer, copy, offset, into, checksum)) is None:
            return True
        misses.append(miss)
    return checksum is None and await _read_by_checksum(
        datanodes, located.block, offset, into, misses
    )


async def _read_by_checksum(
    datanodes: DataNodes, block: Block, offset: int, into: memoryview, misses: list[Miss]
) -> bool:
    """Takes a part out of the whole block, from a copy of which only the stamps may be wrong."""
    for copy, peer, error in misses:
        if error is None:
            whole = memoryview(bytearray(block.size))
            if await datanodes.read(peer, copy, 0, whole, block.checksum) is None:
                into[:] = whole[offset : offset + len(into)]
                return True
    return False

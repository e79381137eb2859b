"""Reads part of a block from the first of its copies that passes the stamp and checksum checks."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from crail.endpoints.group import EndpointGroup
from crail.endpoints.shm import MappedEndpoint
from crail.wire.blocks import Block, Copy
from crail.wire.records import Peer


class Located(NamedTuple):
    """A block, and its copies with their members in the order in which to try them."""

    block: Block
    routes: list[tuple[Copy, Peer]]


class Miss(NamedTuple):
    """A copy that did not serve: it could not be read or, without an `error`, it was wrong."""

    copy: Copy
    peer: Peer
    error: OSError | None


def locate(block: Block, peers: Mapping[int, Peer], location: str | None) -> Located:
    routes = [(copy, peers[copy.member]) for copy in block.copies]
    if len(routes) > 1:
        # The checksum breaks ties differently for each block, which spreads the load.
        turn = block.checksum % len(routes)
        routes = routes[turn:] + routes[:turn]
        routes.sort(key=lambda route: (not route[1].online, route[1].location != location))
    return Located(block, routes)


def in_order(group: EndpointGroup, located: Located) -> list[tuple[Copy, Peer]]:
    routes = located.routes
    if len(routes) > 1 and group.failed_lately(routes[0][1]):
        return sorted(routes, key=lambda route: group.failed_lately(route[1]))
    return routes


def mapped(group: EndpointGroup, located: Located) -> MappedEndpoint | None:
    """The endpoint of the first copy, if that lies in an arena that is mapped."""
    return group.mapped.get(located.routes[0][1].id) if located.routes else None


def fetch_mapped(group: EndpointGroup, located: Located, offset: int, size: int) -> bytes | None:
    """A shortcut for when the first copy is mapped, and good. Else it gives None."""
    if endpoint := mapped(group, located):
        checksum = located.block.checksum_for(size)
        if data := endpoint.read_bytes(located.routes[0][0], offset, size, checksum):
            group.moved["shm"] += size
            return data
    return None


def fetch(
    group: EndpointGroup,
    located: Located,
    offset: int,
    into: memoryview,
    on_miss: Callable[[Miss], None],
) -> bool:
    """Fills `into` from `offset` in the block. If no copy serves, what it holds is garbage."""
    checksum = located.block.checksum_for(len(into))
    for copy, peer in in_order(group, located):
        endpoint = None
        try:
            endpoint = group.endpoint(peer)
            if endpoint.read(copy, offset, into, checksum):
                group.moved[endpoint.transport] += len(into)
                return True
        except OSError as error:
            group.failed(peer, endpoint)
            on_miss(Miss(copy, peer, error))
        else:
            on_miss(Miss(copy, peer, None))
    return False

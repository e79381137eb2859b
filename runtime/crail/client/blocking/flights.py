"""Keeps several reads in flight, across DataNodes."""

import functools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from crail.client.blocking.session import ClientSession
from crail.client.blocking.source import Source
from crail.endpoints.base import Endpoint, Lane
from crail.endpoints.fetch import Located, fetch_mapped, in_order
from crail.net.mapping import unfilled
from crail.wire.records import Peer

_READS = 64
_BYTES = 16 << 20
_PLAIN_COPY_BELOW = 32 << 10
_ZEROS = memoryview(bytes(64 << 10))


class Piece(NamedTuple):
    """Bytes of a file that lie in one block."""

    source: Source
    located: Located
    offset: int
    size: int


class _Route(NamedTuple):
    peer: Peer
    endpoint: Endpoint
    lane: Lane


class Flights:
    """Reads finish in the order in which they began. One that fails is made again on its own."""

    def __init__(self, link: ClientSession) -> None:
        self.group = link.group
        self.queue: deque[tuple[Piece, _Route | None]] = deque()
        self._routes: dict[str, _Route | None] = {}
        self._bytes = 0
        self.progress_at = time.monotonic()

    @property
    def has_room(self) -> bool:
        count = len(self.queue)
        return count < 2 or (count < _READS and self._bytes < _BYTES)

    @property
    def holds_lanes(self) -> bool:
        return any(self._routes.values())

    def begin(self, piece: Piece, into: memoryview | None) -> None:
        route = None
        for copy, peer in in_order(self.group, piece.located)[:1]:
            if route := self._route(peer):
                block = piece.located.block
                offset, checksum = piece.offset - block.start, block.checksum_for(piece.size)
                try:
                    route.lane.begin_read(copy, offset, piece.size, into, checksum)
                except OSError:
                    self._break(route)
        self.queue.append((piece, route))
        self._bytes += piece.size

    def finish(self, into: memoryview) -> None:
        piece, route = self.queue.popleft()
        self._bytes -= piece.size
        if len(self._routes) > 1:
            self._flush()
        if route is not None and self._routes.get(route.peer.id) is route:
            try:
                if route.lane.finish_read(into):
                    self.group.moved[route.endpoint.transport] += piece.size
                    self.progress_at = time.monotonic()
                    return
            except OSError:
                self._break(route)
        piece.source.read(piece.source.at(piece.offset), piece.offset, into, self.progress_at)
        self.progress_at = time.monotonic()

    def close(self) -> None:
        """Gives up what is in flight. It can be used again afterwards."""
        routes, self._routes = self._routes, {}
        self.queue.clear()
        self._bytes = 0
        for route in filter(None, routes.values()):
            route.lane.release()

    def _flush(self) -> None:
        """While one DataNode is waited for, the others should be at work."""
        for route in filter(None, list(self._routes.values())):
            try:
                route.lane.flush()
            except OSError:
                self._break(route)

    def _route(self, peer: Peer) -> _Route | None:
        if peer.id not in self._routes:
            self._routes[peer.id] = endpoint = None
            try:
                endpoint = self.group.endpoint(peer)
                # Nothing is in flight in memory: a mapped piece is read when it is finished.
                if peer.id not in self.group.mapped:
                    self._routes[peer.id] = _Route(peer, endpoint, endpoint.lane())
            except OSError:
                self.group.failed(peer, endpoint)
        return self._routes[peer.id]

    def _break(self, route: _Route) -> None:
        del self._routes[route.peer.id]
        route.lane.release()
        self.group.failed(route.peer, route.endpoint)


def pieces(source: Source, offset: int, into: memoryview) -> Iterator[tuple[Piece, memoryview]]:
    """Cuts a range of a file at its blocks. What lies in the head is filled in at once."""
    if head := source.head[offset : offset + len(into)]:
        into[: len(head)] = head
        offset, into = offset + len(head), into[len(head) :]
    while into:
        located = source.at(offset)
        size = min(len(into), located.block.start + located.block.size - offset)
        yield Piece(source, located, offset, size), into[:size]
        offset, into = offset + size, into[size:]


def read_pieces(link: ClientSession, wanted: Iterable[tuple[Piece, memoryview]]) -> None:
    flights, buffers = Flights(link), deque[memoryview]()
    try:
        for piece, into in wanted:
            while not flights.has_room:
                flights.finish(buffers[0])
                buffers.popleft()
            buffers.append(into)
            flights.begin(piece, into)
        while buffers:
            flights.finish(buffers[0])
            buffers.popleft()
    finally:
        flights.close()
        for unfinished in buffers:
            scrub(unfinished)


def read_range(source: Source, offset: int, into: memoryview) -> None:
    if offset >= len(source.head) and into:
        located = source.at(offset)
        if offset + len(into) <= located.block.start + located.block.size:
            source.read(located, offset, into)
            return
    if offset + len(into) <= len(source.head):
        into[:] = source.head[offset : offset + len(into)]
    elif into:
        read_pieces(source.link, pieces(source, offset, into))


def read_bytes(source: Source, offset: int, size: int) -> bytes:
    """As `read_range`, into new `bytes`."""
    if offset >= len(source.head) and size:
        located = source.at(offset)
        within = offset - located.block.start
        if within + size <= located.block.size:
            if data := fetch_mapped(source.link.group, located, within, size):
                return data
            if size < _PLAIN_COPY_BELOW:
                buffer = bytearray(size)
                source.read(located, offset, memoryview(buffer))
                return bytes(buffer)
    return filled_bytes(size, functools.partial(read_range, source, offset))


def scrub(buffer: memoryview) -> None:
    """A failed read may have brought another file's bytes, which the caller must not find."""
    for start in range(0, len(buffer), len(_ZEROS)):
        part = buffer[start : start + len(_ZEROS)]
        part[:] = _ZEROS[: len(part)]


def filled_bytes(size: int, fill: Callable[[memoryview], object]) -> bytes:
    """`fill` writes every byte, or raises."""
    holder = unfilled(size)
    fill(holder.getbuffer())
    return holder.getvalue()

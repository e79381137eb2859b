"""Keeps several reads in flight, across DataNodes.

There are no threads here, and no buffers. Requests are sent early, on one lane for each DataNode,
and the replies wait in the transport until they are received straight into the caller's memory.
"""

from collections import deque
from typing import NamedTuple

from crail.client.core.buffers import zero
from crail.client.core.driver import Driver
from crail.client.core.version import FileVersion
from crail.endpoints.copies import LocatedBlock, OpenLane, preferred_routes
from crail.wire.records import Peer
from crail.wire.signals import raise_if_from_handler

_MOST_READS = 64
_MOST_BYTES = 16 << 20


class BlockRead(NamedTuple):
    """Bytes of a file that lie in one block. `offset` counts from the start of the file."""

    file: FileVersion
    located: LocatedBlock
    offset: int
    size: int


class ReadPipeline:
    """Reads finish in the order in which they began. One that fails is made again on its own."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.datanodes = driver.datanodes
        self._queue: deque[tuple[BlockRead, OpenLane | None]] = deque()
        # By member. None stands for one that is mapped or could not be reached: nothing is sent
        # ahead to it, and its reads are made when they are finished.
        self._lanes: dict[str, OpenLane | None] = {}
        self._bytes = 0
        self.progress_at = driver.now()

    @property
    def has_room(self) -> bool:
        count = len(self._queue)
        return count < 2 or (count < _MOST_READS and self._bytes < _MOST_BYTES)

    @property
    def holds_lanes(self) -> bool:
        return any(lane and not lane.is_released for lane in self._lanes.values())

    @property
    def oldest(self) -> BlockRead | None:
        return self._queue[0][0] if self._queue else None

    async def begin(self, read: BlockRead, into: memoryview | None) -> None:
        """`into` is the buffer that `finish` will get, or None if that is not known yet."""
        lane = None
        for copy, peer in preferred_routes(self.datanodes, read.located)[:1]:
            lane = self._lanes.get(peer.id)
            if peer.id not in self._lanes or (lane and lane.is_released):
                lane = self._lanes[peer.id] = await self._open_lane(peer)
            if lane:
                block = read.located.block
                within, checksum = read.offset - block.start, block.checksum_for(read.size)
                try:
                    await lane.begin_read(copy, within, read.size, into, checksum)
                except OSError as error:
                    raise_if_from_handler(error)
                    lane.fail()
        self._queue.append((read, lane))
        self._bytes += read.size

    async def finish(self, into: memoryview) -> int:
        """Finishes the oldest read into the start of `into`, and returns its size."""
        (file, located, offset, size), lane = self._queue.popleft()
        self._bytes -= size
        if len(self._lanes) > 1:
            await self._flush()
        # An earlier read that failed may have learnt that this block has moved too.
        located = file.cached_block(offset) or located
        await file.read_block(located, offset, into[:size], self.progress_at, lane)
        self.progress_at = self._driver.now()
        return size

    def close(self) -> None:
        """Gives up what is in flight. The pipeline can be used again afterwards."""
        lanes, self._lanes = self._lanes, {}
        self._queue.clear()
        self._bytes = 0
        for lane in filter(None, lanes.values()):
            lane.release()

    async def _flush(self) -> None:
        """While one DataNode is waited for, the others should be at work."""
        for lane in self._lanes.values():
            if lane and not lane.is_released:
                try:
                    await lane.flush()
                except OSError as error:
                    raise_if_from_handler(error)
                    lane.fail()

    async def _open_lane(self, peer: Peer) -> OpenLane | None:
        try:
            asked_at = self._driver.now()
            lane = await self.datanodes.open_read_lane(peer)
        except OSError as error:
            raise_if_from_handler(error)
            self.datanodes.failed(peer)
            return None
        # Waiting for a turn behind other transfers is no lack of progress.
        self.progress_at += self._driver.now() - asked_at
        return lane


class ReadAhead:
    """Reads a file in order, and asks for the next blocks before they are wanted."""

    def __init__(self, file: FileVersion) -> None:
        self._file = file
        self._pipeline = ReadPipeline(file.driver)
        self._permits = file.driver.permits.read_ahead
        # Stands for this in `_permits`, which must not keep its connections alive.
        self._holder = object()
        self._requested_until = 0

    @property
    def is_inherited(self) -> bool:
        """Whether it was made before a fork, so that its connections are the parent's."""
        return self._pipeline.datanodes is not self._file.driver.datanodes

    @property
    def is_under_way(self) -> bool:
        """Whether skipping a block would throw away later ones that are on their way."""
        return self._pipeline.holds_lanes

    async def read(self, offset: int, into: memoryview, ahead: int) -> None:
        """Fills `into`, which ends where a block does, and asks for up to `ahead` bytes more."""
        pipeline, end = self._pipeline, offset + len(into)
        if (oldest := pipeline.oldest) is None or oldest.offset != offset:
            pipeline.close()
            self._requested_until = offset
        done, pipeline.progress_at = 0, self._file.driver.now()
        # The last block may have grown beyond the size that this reader knows.
        until = max(end, min(self._file.size, end + ahead))
        if until > end and not self._permits.take(self._holder, pipeline.progress_at):
            until = end
        try:
            while done < len(into):
                while self._requested_until < until and pipeline.has_room:
                    if self._requested_until >= end and self._file.may_lack(self._requested_until):
                        break  # The caller must not wait for a fetch that it may never need.
                    await self._request_next(into[self._requested_until - offset :])
                if (oldest := pipeline.oldest) and oldest.size > len(into) - done:
                    # The blocks had other edges when this was asked for.
                    pipeline.close()
                    self._requested_until = offset + done
                    continue
                done += await pipeline.finish(into[done:])
        except BaseException:
            self.close()
            zero(into[done:])
            raise
        if pipeline.oldest is None:
            self.close()

    def close(self) -> None:
        self._pipeline.close()
        self._permits.give_back(self._holder)

    async def _request_next(self, rest: memoryview) -> None:
        """`rest` is what is left of the caller's buffer. It is empty for a block beyond that."""
        offset = self._requested_until
        located = self._file.cached_block(offset) or await self._file.look_up(offset, len(rest))
        size = located.block.start + located.block.size - offset
        if rest:
            size = min(size, len(rest))  # The block may have grown since the caller saw its end.
        read = BlockRead(self._file, located, offset, size)
        await self._pipeline.begin(read, rest[:size] if rest else None)
        self._requested_until += size

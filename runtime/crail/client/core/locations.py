"""Tells a program where a file's blocks are."""

from typing import NamedTuple

from crail.client.core.driver import Driver
from crail.client.core.version import open_file


class BlockLocation(NamedTuple):
    """Where a block's live copies are. One that is `inline` has none, and needs none."""

    offset: int
    size: int
    locations: list[str]

    @property
    def inline(self) -> bool:
        """Whether it is a hole, or bytes that the NameNode keeps."""
        return isinstance(self, _InlineLocation)


class _InlineLocation(BlockLocation):
    """A type and not a field, because programs unpack a location into three names."""


async def block_locations(driver: Driver, path: str) -> list[BlockLocation]:
    file = await open_file(driver, path)
    found: list[BlockLocation] = [_InlineLocation(0, len(file.head), [])] if file.head else []
    for block, routes in await file.all_blocks():
        places = [peer.location for _, peer in routes if peer.online]
        kind = BlockLocation if block.inline is None else _InlineLocation
        found.append(kind(block.start, min(block.size, file.size - block.start), places))
    return found

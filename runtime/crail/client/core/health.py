"""Counts the good copies of a file's blocks."""

import errno

from crail.client.core.failures import describe_failure, timed_out
from crail.client.core.requests import ask
from crail.client.core.version import FileVersion
from crail.endpoints.base import Unavailable
from crail.endpoints.copies import LocatedBlock, Miss, read_any_copy
from crail.wire import cluster as cluster_calls
from crail.wire import namenode as calls
from crail.wire.errors import path_error


async def count_good_copies(file: FileVersion, wanted: int, verify: bool) -> list[int]:
    """For each block. Without `verify`, a copy on a live DataNode is good until found bad."""
    counts, offset = [], len(file.head)
    has_blocks = offset < file.size
    damaged = (
        await ask(file.driver, file.path, cluster_calls.damaged_blocks, file.inode)
        if has_blocks
        else ()
    )
    while offset < file.size:
        located = await _once_members_are_known(
            file, file.cached_block(offset) or await file.describe(offset)
        )
        if not located.block.is_stored:
            pass  # It needs no copies.
        elif verify:
            counts.append(await _verified_copies(file, located, wanted))
        elif offset in damaged:
            counts.append(0)
        else:
            counts.append(sum(peer.online for _, peer in located.routes))
        offset = located.block.start + located.block.size
    return counts


async def _once_members_are_known(file: FileVersion, located: LocatedBlock) -> LocatedBlock:
    """After a NameNode's restart, this waits until each holder has joined or counts as dead."""
    driver, backoff = file.driver, None
    while expected := [peer.id for _, peer in located.routes if peer.expected]:
        backoff = backoff or driver.backoff(driver.timeout)
        if not await driver.pause(backoff):
            cause = f"DataNode {expected[0]} has not joined since the NameNode's restart"
            raise timed_out(file.path, driver.timeout, cause)
        located = await file.describe(located.block.start)
    return located


async def _verified_copies(file: FileVersion, located: LocatedBlock, wanted: int) -> int:
    """It raises rather than count a copy as bad that is live but out of this client's reach."""
    driver = file.driver
    backoff = driver.backoff(driver.timeout)
    while True:
        good, misses = await _read_every_copy(file, located)
        if good >= wanted:
            return good
        # Meanwhile its DataNode may have gone, or repair or a drain may have moved the block.
        tried = set(located.block.copies)
        located = await _once_members_are_known(file, await file.describe(located.block.start))
        if not located.block.is_stored:
            return wanted  # It has been evicted meanwhile.
        online = {copy for copy, peer in located.routes if peer.online}
        unread = next((miss for miss in misses if miss.error and miss.copy in online), None)
        if unread is None and online <= tried:
            return good
        if unread and isinstance(unread.error, Unavailable):
            raise path_error(errno.ENOTSUP, file.path, unread.error.strerror)
        if unread and not await driver.pause(backoff):
            raise timed_out(file.path, driver.timeout, describe_failure(unread.peer, unread.error))


async def _read_every_copy(file: FileVersion, located: LocatedBlock) -> tuple[int, list[Miss]]:
    block, driver = located.block, file.driver
    data, good, misses = memoryview(bytearray(block.size)), 0, list[Miss]()
    for copy, peer in located.routes:
        if peer.online:
            alone = LocatedBlock(block, [(copy, peer)])
            good += await read_any_copy(driver.datanodes, alone, 0, data, misses)
    for copy, _, error in misses:
        if error is None:
            await ask(driver, file.path, calls.suspect, file.inode, block.start, copy.generation)
    return good, misses

"""One version of a stored file: where its blocks are, and reading them through any failure.

`FileVersion.read_block` is the one route by which a file's block is read. Only a first attempt may
be made elsewhere: ahead of time by a pipeline, or at once by a caller that wants to avoid entering
a coroutine. Whatever goes wrong with such an attempt is left to `read_block`.

A backed file may have absent blocks. Those are never cached, and `look_up` has them fetched, so no
reader meets one.
"""

import bisect
import errno
import itertools
from collections.abc import Iterable

from crail.client.core.buffers import zero
from crail.client.core.driver import Driver
from crail.client.core.failures import describe_failure, timed_out
from crail.client.core.fetching import ReadPattern, fetch
from crail.client.core.requests import ask
from crail.endpoints.base import Unavailable
from crail.endpoints.copies import (
    LocatedBlock,
    Miss,
    OpenLane,
    locate,
    preferred_routes,
    read_any_copy,
)
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.backing import Waiting
from crail.wire.blocks import Copy, unpack_block
from crail.wire.errors import ProtocolError, path_error
from crail.wire.records import BlockPage, Opened, Peer
from crail.wire.signals import ignoring, raise_if_from_handler

_MOST_CACHED_BLOCKS = 16384
# Stands among the ids of DataNodes for the backing servers.
BUCKET = ""


class FileVersion:
    """The file's first bytes, `head`, came from the NameNode. Safe across threads."""

    is_backed = False
    _pattern: ReadPattern | None = None

    def __init__(self, driver: Driver, path: str, opened: Opened) -> None:
        self.driver = driver
        self.path = path
        self.id = opened.id
        self.inode = opened.inode
        self.size = opened.size
        self.head = opened.head
        # The ids of the DataNodes for which a read has waited until its time was up.
        self.unreachable: tuple[str, ...] = ()
        # The sorted offsets of the known blocks, and the blocks by offset. The pair is replaced
        # whole and never changed, so that readers need no lock.
        self._cache: tuple[list[int], dict[int, LocatedBlock]] = [], {}
        self._remember(opened.page)

    def cached_block(self, offset: int) -> LocatedBlock | None:
        """The block that holds `offset`, if it is known without asking the NameNode."""
        starts, blocks = self._cache
        if index := bisect.bisect_right(starts, offset):
            located = blocks[starts[index - 1]]
            if offset < located.block.start + located.block.size:
                return located
        return None

    def may_lack(self, offset: int) -> bool:
        """Whether a look for this byte may have to wait for a fetch."""
        return self.is_backed and offset >= len(self.head) and not self.cached_block(offset)

    async def block_at(self, offset: int) -> LocatedBlock:
        """Code that runs for every block of a stream inlines this, to avoid a coroutine."""
        return self.cached_block(offset) or await self.look_up(offset)

    async def look_up(
        self, offset: int, size: int = 1, later: Iterable["RangeToRead"] = ()
    ) -> LocatedBlock:
        """Asks where the block at `offset` is now. The reply brings the blocks after it too.

        If it is absent, it is fetched with the rest of `size`, and with the ranges read `later`.
        """
        if not self.is_backed and not (located := await self.describe(offset)).block.is_absent:
            return located
        pattern = self._pattern = self._pattern or ReadPattern()
        next_few = itertools.islice(later, limits.SHORT_BATCH - 1)
        others = [(f, at, len(into)) for f, at, into in next_few if into and f.may_lack(at)]
        wanted = (self.inode, offset, size), *((file.inode, at, n) for file, at, n in others)
        pages = await fetch(self.driver, self.path, wanted, pattern.ahead_of(offset))
        if isinstance(pages, Waiting):
            self.unreachable = (BUCKET,)
            raise timed_out(self.path, self.driver.timeout, pages.cause)
        for (file, _, _), page in zip(others, pages[1:], strict=False):
            file._remember(page)
        found = self._remember(pages[0])
        located = self._first_of(found, offset)
        *_, last = itertools.takewhile(lambda each: not each.block.is_absent, found)
        pattern.note_known(last.block.start + last.block.size)
        return located

    async def describe(self, offset: int) -> LocatedBlock:
        """As `look_up`, for a caller that will not read the block, which may so be absent."""
        page = await ask(self.driver, self.path, calls.blocks, self.path, self.inode, offset)
        return self._first_of(self._remember(page), offset)

    async def all_blocks(self) -> list[LocatedBlock]:
        blocks, offset = list[LocatedBlock](), len(self.head)
        while offset < self.size:
            block = (located := self.cached_block(offset) or await self.describe(offset)).block
            while blocks and blocks[-1].block.start >= block.start:
                blocks.pop()  # It has just been merged into this one.
            blocks.append(located)
            offset = block.start + block.size
        return blocks

    def first_attempt(self, offset: int, size: int) -> tuple[Peer, Copy, int, int | None] | None:
        """Where to try first for a range: a member, its copy, the offset there and the checksum.

        None unless the range lies in one block that is known without asking the NameNode.
        """
        # `cached_block` is inlined here, which makes a small mapped read 5% faster.
        starts, blocks = self._cache
        if not (index := bisect.bisect_right(starts, offset)):
            return None
        located = blocks[starts[index - 1]]
        block, routes = located.block, located.routes
        within = offset - block.start
        if not routes or not 0 < size <= block.size - within:
            return None
        if len(routes) > 1:
            routes = preferred_routes(self.driver.datanodes, located)
        copy, peer = routes[0]
        return peer, copy, within, block.checksum_for(size)

    async def read_block(
        self,
        located: LocatedBlock,
        offset: int,
        into: memoryview,
        since: float | None = None,
        requested_on: OpenLane | None = None,
        missed: Miss | None = None,
    ) -> None:
        """Fills `into` from the file's `offset`, within one block.

        The time-out runs from `since`. If the read has already been begun on a lane, and is the
        next to finish there, that lane is `requested_on`. If a first attempt has failed, `missed`
        says how.
        """
        driver = self.driver
        since = since or driver.now()
        if requested_on is not None and not requested_on.is_released:
            try:
                if await requested_on.finish_read(into):
                    return
            except OSError as error:
                raise_if_from_handler(error)
                requested_on.fail()
        backoff, misses = None, [missed] if missed else []
        if offset + len(into) > located.block.start + located.block.size:
            # Another thread has put a block from before a merge back into the cache.
            located = await self._look_up_whole(offset, len(into))
        while True:
            within = offset - located.block.start
            if (size := located.block.size - within) < len(into):
                # It has been evicted, and fetched again with other edges.
                await self.read_block(located, offset, into[:size])
                offset, into, misses = offset + size, into[size:], []
                located = await self.look_up(offset, len(into))
                continue
            if (inline := located.block.inline) is not None:
                if inline:
                    into[:] = memoryview(inline)[within : within + len(into)]
                else:
                    zero(into)
                return
            is_read = await read_any_copy(driver.datanodes, located, within, into, misses)
            if misses:
                await self._report_wrong_copies(offset, misses)
            if is_read:
                return
            # No copy served. The block may have moved, or its DataNode may be restarting.
            tried, located = located, await self._look_up_whole(offset, len(into))
            if self.is_backed and located.block != tried.block:
                # It has been fetched again, and the time that took was progress.
                since, backoff, misses = driver.now(), None, []
                continue
            self._raise_if_hopeless(located, misses)
            backoff = backoff or driver.backoff(driver.timeout, since)
            if not await driver.pause(backoff):
                self.unreachable = tuple(miss.peer.id for miss in misses if miss.error)
                raise timed_out(self.path, driver.timeout, _describe_all(misses))
            misses = []

    async def _look_up_whole(self, offset: int, size: int) -> LocatedBlock:
        """Unless they are evicted, blocks only grow or merge, so a range stays within one."""
        located = await self.look_up(offset, size)
        if offset + size > located.block.start + located.block.size and not self.is_backed:
            cause = "the NameNode has gone back to an earlier state of the file"
            raise path_error(errno.ESTALE, self.path, cause)
        return located

    def _raise_if_hopeless(self, located: LocatedBlock, misses: list[Miss]) -> None:
        """Raises unless a copy has not been tried, or its DataNode may still come back."""
        errors = {miss.copy: miss.error for miss in misses}
        unavailable = None
        for copy, peer in located.routes:
            if copy not in errors:
                return
            if isinstance(errors[copy], Unavailable):
                unavailable = errors[copy]
            elif errors[copy] is not None and not peer.lost:
                return
        if unavailable is not None:
            raise path_error(errno.ENOTSUP, self.path, unavailable.strerror)
        cause = f"no good copy is left of the block at byte {located.block.start}"
        details = f" ({_describe_all(misses)})" if misses else ""
        raise path_error(errno.EIO, self.path, f"{cause}{details}; see `crail fsck`")

    async def _report_wrong_copies(self, offset: int, misses: list[Miss]) -> None:
        for miss in misses:
            if miss.error is None:
                with ignoring(OSError):
                    await self.driver.call(calls.suspect, self.inode, offset, miss.copy.generation)

    def _first_of(self, found: list[LocatedBlock], offset: int) -> LocatedBlock:
        if not found or not 0 <= offset - found[0].block.start < found[0].block.size:
            raise ProtocolError(f"the NameNode knows no block of {self.path} at byte {offset}")
        return found[0]

    def _remember(self, page: BlockPage) -> list[LocatedBlock]:
        peers = {peer.number: peer for peer in page.peers}
        location = self.driver.location
        found = [locate(unpack_block(packed), peers, location) for packed in page.blocks]
        starts, known = self._cache
        blocks = dict(known) if len(known) < _MOST_CACHED_BLOCKS else {}
        if found:
            # Blocks that have since been merged must not show through the one that replaced them.
            first, last = found[0].block, found[-1].block
            low = bisect.bisect_left(starts, first.start)
            for start in starts[low : bisect.bisect_left(starts, last.start + last.size)]:
                blocks.pop(start, None)
        blocks.update({it.block.start: it for it in found if it.routes or not it.block.is_absent})
        if page.is_backed:
            self.is_backed = True
        self._cache = sorted(blocks), blocks
        return found


# A file, an offset in it, and the view to fill from there.
RangeToRead = tuple[FileVersion, int, memoryview]


async def open_file(driver: Driver, path: str) -> FileVersion:
    return FileVersion(driver, path, await ask(driver, path, calls.open_file, path))


def _describe_all(misses: list[Miss]) -> str:
    return "; ".join(describe_failure(miss.peer, miss.error) for miss in misses)

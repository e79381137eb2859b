"""The changes to a file between two publications, for a caller that keeps the file open.

A mount publishes at each `close` and `fsync`, and then goes on. By then the file may have another
name, and thousands of other files may be waiting with changes of their own. So a revision learns
its path and condition only at the end, and can be told to empty its memory at any time.
"""

from collections.abc import Awaitable

from crail.client.core.appending import merge_if_due
from crail.client.core.driver import Driver
from crail.client.core.editing import EditedFile, _Extent
from crail.client.core.requests import Publisher, ask
from crail.client.core.upload import Upload
from crail.client.core.version import FileVersion
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.blocks import pack_placed
from crail.wire.records import BlockPage, Condition, Opened

# After this many bytes in order, full blocks are sent at once, as none is likely to change again.
_STREAMED_AFTER = 2 << 20
_MOST_STREAMED = 4
# A last block of this size is not fetched back from its DataNode only to be made longer.
_LONG_ENOUGH = 64 << 10


class Revision(EditedFile):
    """Changes to `old`, or all of a new file. For one caller at a time, and one `commit`."""

    def __init__(self, driver: Driver, block_size: int, path: str, old: FileVersion | None) -> None:
        # As an append's do, the new blocks of an old file follow its own policy.
        upload = Upload(driver, block_size, path, None, Condition(append=old is not None))
        super().__init__(driver, upload, old)
        self._run_start = self._run_end = self.size
        # Full blocks that are on their way, in order. They keep their bytes until confirmed.
        self._streamed: list[_Extent] = []

    @property
    def memory(self) -> int:
        return sum([extent.size for extent in (*self._dirty.values(), *self._streamed)])

    @property
    def only_adds(self) -> bool:
        """Whether there is an old file, and all its bytes stay as they are."""
        if self._old is None or self.size < self._old.size:
            return False
        return not self._extents or self._extents.peekitem(0)[0] >= self._old.size

    @property
    def is_streaming(self) -> bool:
        return self._run_end - self._run_start >= _STREAMED_AFTER

    def move(self, path: str) -> None:
        """Names the path by whose policy the next blocks are placed."""
        self._upload.path = path

    async def write(self, offset: int, data: memoryview) -> None:
        if self._streamed and offset != self._run_end:
            await self._confirm()
        if offset == self.size and 0 < len(data) <= self._block_size and self._ends_at_an_edge:
            # The commonest write begins a new last block, and needs none of the general steps.
            content = bytearray(data)
            await self._hold(_Extent(offset, len(content), content), content)
        elif not self.buffer(offset, data):
            await super().write(offset, data)
        if offset != self._run_end:
            self._run_start = offset
        self._run_end = offset + len(data)

    async def stream(self) -> None:
        """Begins to send the blocks that a long run of writes has filled."""
        for extent in list(self._dirty.values()):
            is_filled = extent.size == self._block_size and extent.end <= self._run_end
            if is_filled and isinstance(extent.content, bytearray):
                self._streamed.append(self._dirty.pop(extent.start))
                await self._upload.add(memoryview(extent.content), most_in_flight=_MOST_STREAMED)
        for block in self._upload.take_confirmed():
            self._streamed.pop(0).content = block
        await self._upload.drop(self._superseded)
        self._superseded.clear()

    async def truncate(self, size: int) -> None:
        await self._confirm()
        self._run_start = self._run_end = 0
        await super().truncate(size)

    def drop_old_value(self) -> bool:
        """Lets go of an old small value whose place an extent has taken. False if it is needed."""
        old = self._old
        if old is None or old.size != len(old.head) or self.only_adds or 0 not in self._extents:
            return False
        unread = Opened(old.id, old.inode, old.size, b"", BlockPage((), ()))
        self._old = FileVersion(self._driver, old.path, unread)
        return True

    async def spill(self) -> None:
        """Sends all that is in memory to DataNodes. It stays unpublished."""
        await self._send(len(self._dirty))

    async def commit(self, path: str, condition: Condition, publish: Publisher = ask) -> int:
        """Publishes the changes, and returns the file's new id.

        With `condition.append`, what was added goes after the file that is at `path` by now.
        """
        self._upload.path, self._upload.condition = path, condition
        start = self._old.size if self._old and condition.append else 0
        rewrites = self._old.id if self._old and not condition.append else 0
        how = start, rewrites, publish
        if self.size - start <= limits.SMALL_VALUE and (id := await self._keep(*how)):
            await self.discard()
        else:
            await self.spill()
            id = await self._upload.commit(memoryview(b""), lambda _: self._place(*how))
        if start and self.size > limits.SMALL_VALUE:
            await merge_if_due(self._driver, path, self.size - start)
        return id

    @property
    def _ends_at_an_edge(self) -> bool:
        if not self._extents:
            return True
        last = self._extents.peekitem(-1)[1]
        return last.end == self.size and last.size == self._block_size

    async def _confirm(self) -> None:
        if self._streamed:
            for block in await self._upload.take_written():
                self._streamed.pop(0).content = block

    async def _send(self, count: int) -> None:
        await self._confirm()
        await super()._send(count)

    async def _keep(self, start: int, rewrites: int, publish: Publisher) -> int:
        """Has the NameNode keep the bytes from `start`. 0 if it has no room for them."""
        await self.read_into(start, value := memoryview(bytearray(self.size - start)))
        driver, path, condition = self._driver, self._upload.path, self._upload.condition
        assert condition is not None
        if rewrites:
            return await publish(
                driver, path, calls.rewrite_value, path, value.tobytes(), condition
            )
        return await publish(driver, path, calls.put, path, value.tobytes(), None, condition)

    def _place(self, start: int, rewrites: int, publish: Publisher) -> Awaitable[int]:
        driver, upload, path = self._driver, self._upload, self._upload.path
        extents = self._extents.values()
        blocks = (each.as_placed()._replace(start=each.start - start) for each in extents)
        if len(extents) > limits.PAGE_OF_BLOCKS:
            return upload.publish_in_pages(blocks, self.size - start, rewrites, publish)
        lease, placed, condition = upload.lease, pack_placed(blocks), upload.condition
        assert condition is not None
        if rewrites:
            return publish(driver, path, calls.rewrite, lease, path, placed, self.size, condition)
        return publish(driver, path, calls.publish_placed, lease, path, placed, None, condition)

    async def _fill_last_block(self, offset: int, end: int) -> None:
        """Leaves the old file's last block alone, so that an append costs only what it adds."""
        if self._extents:
            last = self._extents.peekitem(-1)[1]
            is_left_alone = isinstance(last.content, tuple) and last.size >= _LONG_ENOUGH
        else:
            is_left_alone = offset >= self.size
        if not is_left_alone:
            await super()._fill_last_block(offset, end)

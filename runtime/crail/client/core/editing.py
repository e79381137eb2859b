"""A file that is written at any offset, and is still published whole.

Blocks never change once they are sent. So the changes are kept as extents that lie over the old
file, and each takes the place of one whole block of it, or of part of a hole. The extents that were
written last are in memory. Older ones are sent to DataNodes under the upload's lease, and are read
back if they are needed again. So memory is bounded, and an untouched block is never moved.
"""

import errno
import itertools
from dataclasses import dataclass
from enum import Enum

from sortedcontainers import SortedDict

from crail.client.core.buffers import zero
from crail.client.core.driver import Driver
from crail.client.core.reading import read_range
from crail.client.core.requests import ask
from crail.client.core.upload import Upload
from crail.client.core.version import FileVersion
from crail.client.core.writing import put
from crail.endpoints.copies import LocatedBlock
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.blocks import PlacedBlock, WrittenBlock, pack_placed, unpack_block
from crail.wire.errors import path_error
from crail.wire.records import BlockPage, Condition, Opened

_MOST_DIRTY_BYTES = 32 << 20
_NOTHING = memoryview(b"")


class _Unwritten(Enum):
    HOLE = "zeros, which take no room"
    OLD = "a block of the old file"


@dataclass(slots=True)
class _Extent:
    start: int
    size: int
    content: bytearray | WrittenBlock | _Unwritten

    @property
    def end(self) -> int:
        return self.start + self.size

    def as_placed(self) -> PlacedBlock:
        """Once it has been sent, or if it is a hole."""
        key, checksum = self.content if isinstance(self.content, tuple) else (0, 0)
        return PlacedBlock(self.start, self.size, key, checksum)


class EditedFile:
    """For one caller at a time. After a change has failed, it is fit only to be abandoned."""

    def __init__(self, driver: Driver, upload: Upload, old: FileVersion | None = None) -> None:
        self.size = old.size if old else 0
        self._upload = upload
        self._old = old
        self._condition = upload.condition or Condition()
        self._driver = driver
        self._block_size = upload.block_size
        # By their starts. They never overlap, and where there is none the old file shows.
        self._extents: SortedDict[int, _Extent] = SortedDict()
        # Those that are in memory, by their starts, with the one that was written last at the end.
        self._dirty: dict[int, _Extent] = {}
        # The keys of blocks that were sent and have since been changed or cut off.
        self._superseded: list[int] = []

    @classmethod
    def continuing(
        cls, driver: Driver, upload: Upload, sent: list[WrittenBlock], rest: bytearray
    ) -> "EditedFile":
        """Takes over a new file that has so far been written in order."""
        file = cls(driver, upload)
        for block in sent:
            file._add(_Extent(file.size, upload.block_size, block))
        if rest:
            file._dirty[file.size] = last = _Extent(file.size, len(rest), rest)
            file._add(last)
        return file

    def buffer(self, offset: int, data: memoryview) -> bool:
        """Takes `data` if it fits the extent that was written last. Otherwise call `write`."""
        extent = next(reversed(self._dirty.values()), None)
        if extent is None or not isinstance(extent.content, bytearray):
            return False
        room = self._block_size if extent.end == self.size else extent.size
        within = offset - extent.start
        if not 0 <= within <= extent.size or within + len(data) > room:
            return False
        extent.content[within : within + len(data)] = data
        extent.size = len(extent.content)
        self.size = max(self.size, extent.end)
        return True

    async def write(self, offset: int, data: memoryview) -> None:
        if offset + len(data) > self.size:
            await self._fill_last_block(offset, offset + len(data))
            self._extend(offset + len(data))
        while data:
            extent = await self._extent_at(offset)
            if extent.content is _Unwritten.HOLE:
                extent = self._carve(extent, offset)
            size = min(len(data), extent.end - offset)
            if size == extent.size:
                await self._hold(extent, bytearray(data[:size]))
            else:
                within = offset - extent.start
                (await self._load(extent))[within : within + size] = data[:size]
            offset, data = offset + size, data[size:]

    async def truncate(self, size: int) -> None:
        if size >= self.size:
            self._extend(size)
            return
        if (last := await self._extent_at(size)).start < size:
            if last.content is not _Unwritten.HOLE:
                del (await self._load(last))[size - last.start :]
            last.size = size - last.start
            self._add(last)
        for start in list(self._extents.irange(size)):
            self._supersede(self._extents.pop(start))
            self._dirty.pop(start, None)
        self.size = size

    async def read_into(self, offset: int, into: memoryview) -> None:
        """Fills `into` from a range that lies within the file."""
        while into:
            extent = self._changed_or_gap(offset)
            size = min(len(into), extent.end - offset)
            await self._read(extent, offset, into[:size])
            offset, into = offset + size, into[size:]

    async def publish(self) -> None:
        needs_blocks = self._is_changed and self.size > limits.SMALL_VALUE
        if not needs_blocks and await self._publish_without_blocks():
            await self.discard()
            return
        await self._send(len(self._dirty))
        driver, upload, path = self._driver, self._upload, self._upload.path
        blocks = (extent.as_placed() for extent in self._extents.values())
        if len(self._extents) > limits.PAGE_OF_BLOCKS:
            size, rewrites = self.size, self._old.id if self._old else 0
            await upload.commit(_NOTHING, lambda _: upload.publish_in_pages(blocks, size, rewrites))
        elif self._old is None:
            new = upload.lease, path, pack_placed(blocks), upload.policy, upload.condition
            await upload.commit(_NOTHING, lambda _: ask(driver, path, calls.publish_placed, *new))
        else:
            changes = upload.lease, path, pack_placed(blocks), self.size, self._condition
            await upload.commit(_NOTHING, lambda _: ask(driver, path, calls.rewrite, *changes))
        self._extents.clear()

    async def discard(self, cause: BaseException | None = None) -> None:
        self._extents.clear()
        self._dirty.clear()
        await self._upload.abandon(cause)

    @property
    def _is_changed(self) -> bool:
        old = self._old
        return old is None or self.size != old.size or bool(self._extents or self._condition.attrs)

    async def _publish_without_blocks(self) -> bool:
        """Ends a file that is small or unchanged. False if its blocks must be sent after all."""
        driver, upload, path, old = self._driver, self._upload, self._upload.path, self._old
        if old is not None and not self._is_changed:
            (stat,) = await ask(driver, path, calls.stat_many, (path,))
            if stat is None or stat.id != old.id:
                raise path_error(errno.ESTALE, path, "the file has changed since it was opened")
            return True
        await self.read_into(0, value := memoryview(bytearray(self.size)))
        if old is None:
            await put(driver, path, value, upload.policy, upload.condition)
            return True
        changes = path, value.tobytes(), self._condition
        return bool(await ask(driver, path, calls.rewrite_value, *changes))

    def _add(self, extent: _Extent) -> None:
        self._extents[extent.start] = extent
        self.size = max(self.size, extent.end)

    def _changed_or_gap(self, offset: int) -> _Extent:
        """The extent that holds `offset`, or else the whole gap in which the old file shows."""
        extents, start = self._extents, 0
        if index := extents.bisect_right(offset):
            before = extents.peekitem(index - 1)[1]
            if offset < before.end:
                return before
            start = before.end
        end = extents.peekitem(index)[0] if index < len(extents) else self.size
        return _Extent(start, end - start, _Unwritten.OLD)

    async def _extent_at(self, offset: int) -> _Extent:
        """The extent that holds `offset`. That of an old block is listed only once it changes."""
        extent = self._changed_or_gap(offset)
        if extent.content is not _Unwritten.OLD or self._old is None:
            return extent
        if offset < len(self._old.head):
            return _Extent(0, len(self._old.head), _Unwritten.OLD)
        block = (await self._old.block_at(offset)).block
        # A block reaches beyond the gap if somebody has appended meanwhile. Closing then fails.
        start, end = max(block.start, extent.start), min(block.start + block.size, extent.end)
        return _Extent(start, end - start, _Unwritten.HOLE if block.is_hole else _Unwritten.OLD)

    async def _fill_last_block(self, offset: int, end: int) -> None:
        """Lets a short last block grow, if a write from `offset` to `end` begins within reach."""
        if not self.size:
            return
        last = await self._extent_at(self.size - 1)
        reach = last.start + self._block_size
        if last.content is not _Unwritten.HOLE and max(offset, self.size) < reach:
            content = await self._load(last)
            content += bytes(min(end, reach) - self.size)
            last.size = len(content)
            self._add(last)

    def _extend(self, size: int) -> None:
        if size > self.size:
            last = self._changed_or_gap(self.size - 1) if self.size else None
            start = last.start if last and last.content is _Unwritten.HOLE else self.size
            self._add(_Extent(start, size - start, _Unwritten.HOLE))

    def _carve(self, hole: _Extent, offset: int) -> _Extent:
        """Splits a hole, and returns the part of up to one block that holds `offset`."""
        aligned = offset - offset % self._block_size
        start, end = max(hole.start, aligned), min(hole.end, aligned + self._block_size)
        for left, right in itertools.pairwise((hole.start, start, end, hole.end)):
            if left < right:
                self._add(_Extent(left, right - left, _Unwritten.HOLE))
        return self._extents[start]

    async def _load(self, extent: _Extent) -> bytearray:
        """Brings an extent into memory, so that it can be changed."""
        if not isinstance(content := extent.content, bytearray):
            content = bytearray(extent.size)
            if extent.content is not _Unwritten.HOLE:
                await self._read(extent, extent.start, memoryview(content))
                # A transport may keep a view of its buffer, which then could not be resized.
                content = content.copy()
        await self._hold(extent, content)
        return content

    async def _hold(self, extent: _Extent, content: bytearray) -> None:
        if self._dirty.pop(extent.start, None) is None:
            held = sum(max(each.size, self._block_size) for each in self._dirty.values())
            if held >= _MOST_DIRTY_BYTES:
                # Sending many at once keeps the DataNodes busy side by side.
                await self._send((len(self._dirty) + 1) // 2)
        self._supersede(extent)
        extent.content = content
        self._dirty[extent.start] = extent
        self._add(extent)

    def _supersede(self, extent: _Extent) -> None:
        if isinstance(extent.content, tuple):
            self._superseded.append(extent.content[0])

    async def _send(self, count: int) -> None:
        """Sends the extents that were written longest ago."""
        await self._upload.drop(self._superseded)
        self._superseded.clear()
        oldest = list(itertools.islice(self._dirty.values(), count))
        contents = [memoryview(e.content) for e in oldest if isinstance(e.content, bytearray)]
        for extent, block in zip(oldest, await self._upload.send_blocks(contents), strict=True):
            extent.content = block
            del self._dirty[extent.start]

    async def _read(self, extent: _Extent, offset: int, into: memoryview) -> None:
        content, within = extent.content, offset - extent.start
        if isinstance(content, bytearray):
            into[:] = memoryview(content)[within : within + len(into)]
        elif isinstance(content, tuple):
            sent = _SentBlock(self._driver, self._upload, content, extent.size)
            await read_range(sent, within, into)
        elif content is _Unwritten.OLD and self._old is not None:
            await read_range(self._old, offset, into)
        else:
            zero(into)


class _SentBlock(FileVersion):
    """A block that is not yet published, read as a file of its own."""

    def __init__(self, driver: Driver, upload: Upload, block: WrittenBlock, size: int) -> None:
        super().__init__(driver, upload.path, Opened(0, 0, size, b"", BlockPage((), ())))
        self._lease = upload.lease
        self._key, self._checksum = block

    async def describe(self, offset: int) -> LocatedBlock:
        path = self.path
        page = await ask(self.driver, path, calls.leased_block, self._lease, path, self._key)
        block = unpack_block(page.blocks[0])._replace(checksum=self._checksum)
        return self._remember(page._replace(blocks=(block.pack(),)))[0]

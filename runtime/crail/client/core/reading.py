"""Reads ranges of files, by cutting them into reads of single blocks."""

import errno
import operator
from collections import deque
from collections.abc import Iterable
from typing import overload

from crail.client.core.buffers import filled_size, room_for, zero
from crail.client.core.driver import Driver
from crail.client.core.pipeline import BlockRead, ReadPipeline
from crail.client.core.requests import ask
from crail.client.core.version import FileVersion, RangeToRead
from crail.endpoints.copies import Miss
from crail.wire import namenode as calls
from crail.wire.records import Opened

# Below this size, copying a result costs less than `new_bytes` does.
COPY_BELOW = 32 << 10


async def get_into(driver: Driver, path: str, buffer: memoryview) -> int:
    value = await ask(driver, path, calls.get, path)
    return filled_size(path, await read_whole(driver, path, value, buffer), buffer)


@overload
async def read_whole(driver: Driver, path: str, value: bytes | Opened) -> bytes: ...


@overload
async def read_whole(
    driver: Driver, path: str, value: bytes | Opened, buffer: memoryview | None
) -> bytes | memoryview: ...


async def read_whole(
    driver: Driver, path: str, value: bytes | Opened, buffer: memoryview | None = None
) -> bytes | memoryview:
    """A file's bytes, given the reply to `get`. If it is replaced meanwhile, reads the new file.

    With a `buffer`, a file that lies on DataNodes is read into that, as by `read_version`.
    """
    backoff = None
    while isinstance(value, Opened):
        try:
            return await read_version(FileVersion(driver, path, value), buffer)
        except OSError as error:
            backoff = backoff or driver.backoff(driver.timeout)
            if error.errno != errno.ESTALE or backoff.left <= 0:
                raise
        value = await ask(driver, path, calls.get, path)
    return value


async def read_version(file: FileVersion, buffer: memoryview | None) -> bytes | memoryview:
    """All of the file: as new bytes, or as the part of `buffer` that it has been read into."""
    if buffer is None:
        return await read_bytes(file, 0, file.size)
    room = room_for(file.path, file.size, buffer)
    try:
        await read_range(file, 0, room)
    except BaseException:
        zero(room)
        raise
    return room


async def read_bytes(file: FileVersion, offset: int, size: int) -> bytes:
    """A range that lies within the file, as new `bytes`."""
    if attempt := file.first_attempt(offset, size):
        peer, copy, within, checksum = attempt
        if data := file.driver.datanodes.read_mapped(peer, copy, within, size, checksum):
            return data
    if size < COPY_BELOW:
        buffer = bytearray(size)
        await read_range(file, offset, memoryview(buffer))
        return bytes(buffer)
    result = file.driver.new_bytes(size)
    await read_range(file, offset, result.getbuffer())
    return result.getvalue()


async def read_after_miss(
    file: FileVersion, offset: int, into: memoryview, since: float, missed: Miss
) -> None:
    """Goes on with a read whose `first_attempt`, made at `since`, has failed."""
    await file.read_block(await file.block_at(offset), offset, into, since, missed=missed)


async def read_range(file: FileVersion, offset: int, into: memoryview) -> None:
    """Fills `into` from a range that lies within the file."""
    end = offset + len(into)
    if len(file.head) <= offset < end:
        located = file.cached_block(offset) or await file.look_up(offset, len(into))
        if end <= located.block.start + located.block.size:
            await file.read_block(located, offset, into)
            return
    if end <= len(file.head):
        into[:] = file.head[offset:end]
    elif into:
        await read_together(file.driver, [(file, offset, into)])


async def read_ranges(file: FileVersion, ranges: Iterable[tuple[int, memoryview]]) -> None:
    """Fills each view from its offset. It reads nothing unless all lie within the file."""
    wanted = [(file, operator.index(offset), into) for offset, into in ranges]
    for _, offset, into in wanted:
        if not 0 <= offset <= file.size - len(into):
            raise ValueError(f"{len(into)} bytes at {offset} lie outside {file.path}")
    if wanted:
        await read_together(file.driver, wanted)


async def read_together(driver: Driver, ranges: Iterable[RangeToRead]) -> None:
    """Fills each view from its offset in its file, with many reads in flight."""
    pipeline, unfinished = ReadPipeline(driver), deque[memoryview]()
    later = deque(ranges)
    try:
        while later:
            file, offset, into = later.popleft()
            if head := file.head[offset : offset + len(into)]:
                into[: len(head)] = head
                offset, into = offset + len(head), into[len(head) :]
            while into:
                if (located := file.cached_block(offset)) is None:
                    # What is here is read first, since a fetch may take long, and may evict it.
                    while unfinished and file.is_backed:
                        await pipeline.finish(unfinished[0])
                        unfinished.popleft()
                    located = await file.look_up(offset, len(into), later)
                    if not unfinished:
                        pipeline.progress_at = driver.now()
                size = min(len(into), located.block.start + located.block.size - offset)
                while not pipeline.has_room:
                    await pipeline.finish(unfinished[0])
                    unfinished.popleft()
                unfinished.append(part := into[:size])
                await pipeline.begin(BlockRead(file, located, offset, size), part)
                offset, into = offset + size, into[size:]
        while unfinished:
            await pipeline.finish(unfinished[0])
            unfinished.popleft()
    finally:
        pipeline.close()
        for part in unfinished:
            zero(part)

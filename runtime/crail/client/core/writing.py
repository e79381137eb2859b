"""Writes files: small ones into the NameNode, and all others through an `Upload`."""

from collections.abc import Iterable

from crail.client.core.appending import append, merge_if_due
from crail.client.core.driver import Driver
from crail.client.core.requests import ask
from crail.client.core.upload import Upload
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.blocks import WrittenBlock
from crail.wire.records import Condition, Policy


async def put(
    driver: Driver, path: str, data: memoryview, policy: Policy | None, condition: Condition | None
) -> int:
    """Writes a whole file, in the NameNode if that will have it, and returns its id."""
    if len(data) <= limits.SMALL_VALUE:
        id = await ask(driver, path, calls.put, path, data.tobytes(), policy, condition)
        if id:
            return id
    return await put_blocks(driver, path, data, policy, condition)


async def put_blocks(
    driver: Driver, path: str, data: memoryview, policy: Policy | None, condition: Condition | None
) -> int:
    """The rest of `put`, for a file that the NameNode will not keep itself."""
    return await Upload(driver, await driver.block_size(), path, policy, condition).publish(data)


async def put_parts(
    driver: Driver, path: str, parts: Iterable[memoryview], condition: Condition | None
) -> int:
    """Writes a file from parts that do not change until this returns, and returns its size."""
    file = PendingFile(driver, path, None, condition)
    try:
        for part in parts:
            if not file.buffer(part):
                await file.write(part, is_stable=True)
        await file.publish()
    except BaseException as error:
        await file.discard(error)
        raise
    return file.size


class PendingFile:
    """A file that is written in order. It gathers writes into blocks, for one caller at a time.

    After a write has failed, it is fit only to be discarded.
    """

    def __init__(
        self, driver: Driver, path: str, policy: Policy | None, condition: Condition | None
    ) -> None:
        self.size = 0
        self._driver = driver
        self._path = path
        self._policy = policy
        self._condition = condition
        self._upload: Upload | None = None
        self._buffer = bytearray()

    def buffer(self, data: memoryview) -> bool:
        """Takes `data` if it completes no block. If this declines, call `write`."""
        block_size = self._upload.block_size if self._upload else limits.MIN_BLOCK_SIZE
        if len(self._buffer) + len(data) >= block_size:
            return False
        try:
            self._buffer += data
        except MemoryError:
            return False  # `write` will fail too, and so mark the file as broken.
        self.size += len(data)
        return True

    async def publish(self) -> None:
        driver, path, upload, self._upload = self._driver, self._path, self._upload, None
        rest, self._buffer = memoryview(self._buffer), bytearray()
        appending = self._condition if self._condition and self._condition.append else None
        if upload is not None and self.size > len(rest):
            await upload.publish(rest)
            if appending:
                await merge_if_due(driver, path, self.size)
        elif appending:
            await append(driver, path, rest, self._policy, appending)
        else:
            await put(driver, path, rest, self._policy, self._condition)

    async def hand_over(self) -> tuple[Upload, list[WrittenBlock], bytearray]:
        """Its upload, the full blocks that it has sent, and the bytes after those."""
        upload = await self._started_upload()
        return upload, await upload.take_written(), self._buffer

    async def discard(self, cause: BaseException | None = None) -> None:
        upload, self._upload, self._buffer = self._upload, None, bytearray()
        if upload is not None:
            await upload.abandon(cause)

    async def write(self, data: memoryview, is_stable: bool = False) -> None:
        """With `is_stable`, the caller leaves `data` as it is until the file is published."""
        is_immutable, upload = is_stable or type(data.obj) is bytes, await self._started_upload()
        block_size = upload.block_size
        self.size += len(data)
        if self._buffer:
            room = block_size - len(self._buffer)
            self._buffer += data[:room]
            data = data[room:]
            if len(self._buffer) == block_size:
                full, self._buffer = self._buffer, bytearray()
                await upload.add(memoryview(full))
        if whole := len(data) // block_size * block_size:
            await upload.add(data[:whole])
            # Until a block is confirmed it may have to be sent again, from the caller's buffer.
            if not is_immutable:
                await upload.wait_until_confirmed()
        self._buffer += data[whole:]

    async def _started_upload(self) -> Upload:
        if self._upload is None:
            size = await self._driver.block_size()
            self._upload = Upload(self._driver, size, self._path, self._policy, self._condition)
        return self._upload

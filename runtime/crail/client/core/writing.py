"""Writes files: small ones into the NameNode, and all others through an `Upload`."""

import errno

from crail.client.core.driver import Driver
from crail.client.core.requests import ask
from crail.client.core.upload import Upload
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.errors import describe, path_error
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


class PendingFile:
    """A file that is being written. It gathers writes into blocks, for one caller at a time."""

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
        self._failure: str | None = None

    def buffer(self, data: memoryview) -> bool:
        """Takes `data` if it completes no block. If this declines, call `write`."""
        block_size = self._upload.block_size if self._upload else limits.MIN_BLOCK_SIZE
        if self._failure is not None or len(self._buffer) + len(data) >= block_size:
            return False
        try:
            self._buffer += data
        except MemoryError:
            return False  # `write` will fail too, and then remember that bytes are missing.
        self.size += len(data)
        return True

    async def write(self, data: memoryview) -> None:
        """After a failure, the file takes no more bytes and cannot be published."""
        self._raise_if_failed()
        try:
            await self._write(data)
        except BaseException as error:
            self._failure = describe(error)
            await self.discard(error)
            raise
        self.size += len(data)

    async def publish(self) -> None:
        self._raise_if_failed()
        upload, self._upload = self._upload, None
        rest, self._buffer = memoryview(self._buffer), bytearray()
        if upload is None:
            await put(self._driver, self._path, rest, self._policy, self._condition)
        else:
            await upload.publish(rest)

    async def discard(self, cause: BaseException | None = None) -> None:
        upload, self._upload, self._buffer = self._upload, None, bytearray()
        if upload is not None:
            await upload.abandon(cause)

    async def _write(self, data: memoryview) -> None:
        is_immutable = type(data.obj) is bytes
        if self._upload is None:
            size = await self._driver.block_size()
            self._upload = Upload(self._driver, size, self._path, self._policy, self._condition)
        upload, block_size = self._upload, self._upload.block_size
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

    def _raise_if_failed(self) -> None:
        if self._failure is not None:
            cause = f"nothing was published, because an earlier write failed ({self._failure})"
            raise path_error(errno.EIO, self._path, cause)

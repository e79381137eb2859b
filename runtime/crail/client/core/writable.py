"""A file that is open for writing, in any mode: its position, and what its end publishes."""

import errno
import io
from collections.abc import Awaitable, Callable

from crail.client.core.arguments import OpenMode
from crail.client.core.buffers import zero
from crail.client.core.driver import Driver
from crail.client.core.editing import EditedFile
from crail.client.core.requests import ask
from crail.client.core.upload import Upload
from crail.client.core.version import FileVersion, open_file
from crail.client.core.writing import PendingFile
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.errors import describe, path_error
from crail.wire.quantities import format_size
from crail.wire.records import AttrChanges, Condition, Policy

_READ_BUFFER = 32 << 10
_UNFINISHED = "it was interrupted, or a signal handler used the file in the middle of it"


async def open_writable(
    driver: Driver, path: str, mode: OpenMode, policy: Policy | None, attrs: AttrChanges
) -> "WritableFile":
    if mode.action == "r":
        return await edit(driver, path, await open_file(driver, path), attrs)
    condition = Condition(mode.action == "a", 0 if mode.action == "x" else None, attrs)
    if not condition.append:
        content = PendingFile(driver, path, policy, None if condition == Condition() else condition)
        return WritableFile(driver, path, content)
    (stat,) = await ask(driver, path, calls.stat_many, (path,))
    content = PendingFile(driver, path, policy, condition._replace(continues=stat is not None))
    return WritableFile(driver, path, content, appends_at=stat.size if stat else 0)


async def edit(driver: Driver, path: str, old: FileVersion, attrs: AttrChanges) -> "WritableFile":
    # As an append's do, the new blocks follow the file's own policy.
    unchanged = Condition(append=True, replaces=old.id, attrs=attrs)
    upload = Upload(driver, await driver.block_size(), path, None, unchanged)
    return WritableFile(driver, path, EditedFile(driver, upload, old))


class WritableFile:
    """For one caller at a time.

    Bytes that come in order stream out through a `PendingFile`, which copies the least. The first
    read, or change elsewhere than at the end, hands over to an `EditedFile`.
    """

    def __init__(
        self,
        driver: Driver,
        path: str,
        content: PendingFile | EditedFile,
        appends_at: int | None = None,
    ) -> None:
        self.position = appends_at or 0
        self.size = self.position + content.size
        self.path = path
        self._driver = driver
        self._content = content
        self._only_appends = appends_at is not None
        # Why the content cannot be trusted. It is set before each change, and cleared after it.
        self._failure: str | None = None
        # That the file exists is reported at the end, though it may be found out long before.
        self._refusal: FileExistsError | None = None
        self._buffer, self._buffer_at = b"", 0

    def seek(self, position: int) -> None:
        self._check_offset(position)
        self.position = position

    def buffer(self, data: memoryview) -> bool:
        """Takes `data` if that needs no call or transfer. If this declines, call `write`."""
        if self._failure is not None or self._refusal is not None:
            return False
        content, end = self._content, self.position + len(data)
        self._failure = _UNFINISHED
        if isinstance(content, PendingFile):
            is_taken = self.position == self.size and content.buffer(data)
        else:
            is_taken, self._buffer = content.buffer(self.position, data), b""
        if is_taken:
            self.position = end
            if end > self.size:
                self.size = end
        self._failure = None
        return is_taken

    async def write(self, data: memoryview) -> None:
        """After a failure, the file takes no more bytes and cannot be published."""
        await self._change(lambda: self._write(data))
        if data:
            self.position += len(data)
            self.size = max(self.size, self.position)
        self._failure = None

    async def truncate(self, size: int) -> None:
        if size < 0:
            raise ValueError(f"cannot cut {self.path} to {size} bytes")
        self._check_offset(size)
        await self._change(lambda: self._truncate(size))
        self.size, self._failure = size, None

    def clamp(self, size: int | None) -> int:
        """How many of `size` bytes the file still has. None or a negative size stands for all."""
        left = max(0, self.size - self.position)
        return left if size is None or size < 0 else min(size, left)

    async def read(self, size: int | None) -> bytes:
        result = self._driver.new_bytes(self.clamp(size))
        await self.read_into(result.getbuffer())
        return result.getvalue()

    async def read_into(self, into: memoryview) -> None:
        """Its length must already be limited by `clamp`."""
        if len(into) < _READ_BUFFER and len(buffered := await self.peek(len(into))) == len(into):
            into[:] = buffered
        else:
            await self._read(into)
        self.position += len(into)

    async def peek(self, most: int) -> bytes:
        """Up to `most` of the next bytes. It leaves the position alone."""
        self._raise_if_failed()
        if not self.clamp(most):
            return b""
        if not 0 <= self.position - self._buffer_at < len(self._buffer):
            await self._read(memoryview(buffer := bytearray(self.clamp(_READ_BUFFER))))
            self._buffer, self._buffer_at = bytes(buffer), self.position
        start = self.position - self._buffer_at
        return self._buffer[start : start + most]

    async def publish(self) -> None:
        await self._change(self._content.publish)
        if self._refusal is not None:
            raise self._refusal

    async def discard(self, cause: BaseException | None = None) -> None:
        self._buffer = b""
        # A change that is under way in an outer frame still uses the blocks. They are given back
        # when the content is dropped.
        if self._failure is not _UNFINISHED:
            await self._content.discard(cause)

    async def _write(self, data: memoryview) -> None:
        if self.position + len(data) > limits.FILE_BYTES:
            raise _too_large(self.path)
        if isinstance(self._content, PendingFile) and self.position == self.size:
            await self._content.write(data)
        elif data:
            await (await self._edited()).write(self.position, data)

    async def _truncate(self, size: int) -> None:
        if size != self.size:
            await (await self._edited()).truncate(size)

    async def _read(self, into: memoryview) -> None:
        if isinstance(self._content, PendingFile):
            await self._change(self._edited)
            self._failure = None
        self._raise_if_failed()
        if self._refusal is not None:
            raise self._refusal
        try:
            await (await self._edited()).read_into(self.position, into)
        except BaseException:
            zero(into)
            raise

    async def _edited(self) -> EditedFile:
        if isinstance(self._content, PendingFile):
            self._content = EditedFile.continuing(self._driver, *await self._content.hand_over())
        return self._content

    async def _change(self, step: Callable[[], Awaitable[object]]) -> None:
        """Leaves the file marked as unfinished. The caller clears that last of all."""
        self._raise_if_failed()
        self._failure, self._buffer = _UNFINISHED, b""
        try:
            if self._refusal is None:
                await step()
        except FileExistsError as error:
            self._refusal = error
            await self._content.discard(error)
        except BaseException as error:
            self._failure = describe(error)
            await self._content.discard(error)
            raise

    def _check_offset(self, offset: int) -> None:
        if offset > limits.FILE_BYTES:
            raise _too_large(self.path)
        if self._only_appends and offset != self.size:
            raise io.UnsupportedOperation(
                f"{self.path} is open to append, so it stays at its end; use the mode 'r+b'"
            )

    def _raise_if_failed(self) -> None:
        if self._failure is not None:
            cause = f"nothing was published, because an earlier write failed ({self._failure})"
            raise path_error(errno.EIO, self.path, cause)


def _too_large(path: str) -> OSError:
    most = format_size(limits.FILE_BYTES)
    return path_error(errno.EFBIG, path, f"a file may have {most}, holes included")

"""Reads the bytes of one split."""

import functools

from crail.client.core.driver import Driver
from crail.client.core.reading import read_bytes
from crail.client.core.requests import ask
from crail.client.core.splits.records import next_record, pread
from crail.client.core.version import FileVersion
from crail.wire import namenode as calls
from crail.wire.splits import SplitAssignment


class SplitInput:
    def __init__(self, driver: Driver, assignment: SplitAssignment) -> None:
        self._driver = driver
        self._assignment = assignment
        self._bounds: tuple[int, int] | None = None

    async def bounds(self) -> tuple[int, int]:
        """Its start and end. With a delimiter, both are moved forward to where a record begins."""
        if self._bounds is None:
            assignment = self._assignment
            start, end = assignment.offset, assignment.offset + assignment.size
            if (delimiter := assignment.delimiter) and assignment.size != assignment.file_size:
                file = await self._open(start)
                read = functools.partial(pread, file)
                # Inside a long record the split is empty, and need not look for the record's end.
                start = min(await next_record(read, end, delimiter, start), end)
                if start < end:
                    end = await next_record(read, file.size, delimiter, end)
            self._bounds = start, end
        return self._bounds

    async def read(self) -> bytes:
        file = await self._open(self._assignment.offset)
        start, end = await self.bounds()
        return await read_bytes(file, start, end - start)

    async def header(self) -> bytes:
        if size := self._assignment.header_size:
            return await read_bytes(await self._open(0), 0, size)
        return b""

    async def _open(self, offset: int) -> FileVersion:
        assignment, path = self._assignment, self._assignment.path
        opened = await ask(self._driver, path, calls.reopen, path, assignment.inode, offset)
        # What has been appended since the splits were made is no part of the input.
        size = assignment.file_size
        return FileVersion(self._driver, path, opened._replace(size=size, head=opened.head[:size]))

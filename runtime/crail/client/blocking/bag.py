"""Many files as one stream."""

import errno
import functools
import io
import weakref
from collections.abc import Generator, Iterator
from typing import Any, NoReturn

from crail.client.core.buffers import Buffer
from crail.wire.errors import describe, path_error

_CHUNK = 1 << 20


class Bag(io.RawIOBase):
    """It lies under a BufferedReader, which drops the bytes that it had gathered if a read fails.

    Reading on would skip them silently, so every failure must be noticed here. An interrupt can
    land as a method is entered, before its `try`. So the reads are served by a generator, which is
    within its `try` already when it resumes.
    """

    def __init__(self, name: str, files: Iterator[io.BufferedIOBase]) -> None:
        self.name = name
        self._files = files
        self._file: io.BufferedIOBase | None = None  # The finalizer needs it if `next` raises.
        self._file = next(files, None)
        reads = _serve_reads(weakref.proxy(self))
        next(reads)
        vars(self).update(readinto=reads.send, readall=functools.partial(reads.send, None))

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()

    def _read(self, buffer: Buffer | None) -> int | bytes:
        return self._read_all() if buffer is None else self._read_into(buffer)

    def _read_into(self, buffer: Buffer) -> int:
        while self._file is not None and len(buffer):
            if size := self._file.readinto(buffer):
                return size
            self._file.close()
            self._file = next(self._files, None)
        return 0

    def _read_all(self) -> bytes:
        """The inherited `readall` would read 8 KiB at a time."""
        whole, chunk = io.BytesIO(), memoryview(bytearray(_CHUNK))
        while size := self._read_into(chunk):
            whole.write(chunk[:size])
        return whole.getvalue()


def _serve_reads(bag: Any) -> Generator[int | bytes, Buffer | None, None]:
    try:
        # No variable holds a buffer or a result between two reads.
        asked = [(yield 0)]
        while True:
            asked.append((yield bag._read(asked.pop())))
    except GeneratorExit:
        raise
    except BaseException as error:
        bag.readinto = bag.readall = functools.partial(_refuse, bag.name, describe(error))
        raise


def _refuse(name: str, failure: str, *_: object) -> NoReturn:
    raise path_error(errno.EIO, name, f"an earlier read failed ({failure}); open the bag again")

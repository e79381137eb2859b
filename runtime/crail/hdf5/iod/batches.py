"""Reads a packed batch of operations, a few at a time, so that its size costs no memory.

Only the ObjectServer does this. It can therefore build the validators as it starts, without making
every client pay for them.
"""

from collections.abc import Callable, Iterator
from typing import Any, get_args

import msgpack
import pydantic

from crail.hdf5.iod.operations import Operation
from crail.wire.calls import validator
from crail.wire.errors import ProtocolError, describe
from crail.wire.framing import Bytes, malformed
from crail.wire.requests import decode_request

_WINDOW_BYTES, _MOST_ITEMS = 64 << 10, 1024
_HEADER_BYTES = 5
_VALIDATORS = {kind.__name__: validator(kind) for kind in get_args(Operation)}


class OperationTooLarge(Exception):
    """One operation of the batch is larger than its reader allows."""


class PackedBatch:
    """The operations in `size` bytes, of which `read(offset, count)` returns a part.

    Each pass reads and checks them anew, and raises ValueError if they are malformed.
    """

    def __init__(self, read: Callable[[int, int], Bytes], size: int, largest: int) -> None:
        self._read, self._size, self._largest = read, size, largest
        unpacker = msgpack.Unpacker(max_buffer_size=_HEADER_BYTES)
        unpacker.feed(read(0, min(size, _HEADER_BYTES)))
        try:
            self.count: int = unpacker.read_array_header()
        except (ValueError, msgpack.OutOfData) as error:
            raise _refusal(malformed(error)) from None
        self._first = unpacker.tell()

    @classmethod
    def of(cls, packed: bytes) -> "PackedBatch":
        view = memoryview(packed)
        return cls(lambda offset, count: view[offset : offset + count], len(view), len(view))

    def __iter__(self) -> Iterator[Operation]:
        offset, left = self._first, self.count
        try:
            while left:
                size, items = self._next_items(offset, left)
                offset, left = offset + size, left - len(items)
                while items:
                    yield _checked(items.pop())
            if offset < self._size:
                raise ProtocolError("malformed message: more follows its end")
        except (ProtocolError, pydantic.ValidationError) as error:
            raise _refusal(error) from None

    def _next_items(self, offset: int, most: int) -> tuple[int, list[memoryview]]:
        """Returns some packed operations, the first one last, and the bytes that they take."""
        rest, size = self._size - offset, _WINDOW_BYTES
        while True:
            window = memoryview(self._read(offset, min(size, rest)))
            if ends := _ends_of_items(
                window, min(most, _MOST_ITEMS) if size == _WINDOW_BYTES else 1
            ):
                spans = zip([0, *ends], ends, strict=False)
                return ends[-1], [window[start:end] for start, end in spans][::-1]
            if size >= rest:
                raise malformed(msgpack.OutOfData())
            if size >= self._largest:
                raise OperationTooLarge
            size = min(2 * size, self._largest)


def _ends_of_items(window: memoryview, most: int) -> list[int]:
    unpacker, ends = msgpack.Unpacker(max_buffer_size=len(window) + 1), list[int]()
    unpacker.feed(window)
    try:
        while len(ends) < most:
            unpacker.skip()
            ends.append(unpacker.tell())
    except msgpack.OutOfData:
        pass
    except ValueError as error:
        raise malformed(error) from None
    return ends


def _checked(packed: Bytes) -> Any:
    match decode_request(packed):
        case (str(name), tuple(fields)) if name in _VALIDATORS:
            return _VALIDATORS[name](fields)
    raise ValueError("malformed transaction: not a list of known operations")


def _refusal(error: Exception) -> ValueError:
    return ValueError(f"malformed transaction: {describe(error)}")

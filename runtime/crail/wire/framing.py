"""Messages are msgpack. On a byte stream, each follows its length."""

import struct
from typing import Any

import msgpack

from crail.wire import limits
from crail.wire.errors import ProtocolError, from_wire, to_wire

Bytes = bytes | bytearray | memoryview

LENGTH = struct.Struct(">I")

# A tag is a byte that msgpack never uses, and a number. It may precede a request, and its reply.
TAGGED, TAG_BYTES = 0xC1, 5
# A message's length, and then its tag.
TAGGED_START = struct.Struct(">IBI")

# From this size, a copy to join a message to its length costs more than sending the two apart.
JOIN_BELOW = 32 << 10

_CAUSES: dict[type[Exception], str] = {
    msgpack.StackError: "it is nested too deeply",
    msgpack.OutOfData: "it is cut short",
    MemoryError: "it takes more memory than the server has",
}

# A packer is slow to make, so they are reused. One is not enough: a garbage collection in the
# middle of packing can switch to another thread.
_idle_packers: list[msgpack.Packer] = []
# A packer's buffer never shrinks, so one that has packed this much is not kept.
_KEPT_BUFFER_BYTES = 4 << 20


def encode(message: object) -> bytes:
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = msgpack.Packer()
    packed = packer.pack(message)
    if len(packed) < _KEPT_BUFFER_BYTES:
        _idle_packers.append(packer)
    return packed


def decode(data: Bytes) -> Any:
    try:
        return msgpack.unpackb(data, use_list=False)
    except (ValueError, TypeError) as error:
        raise malformed(error) from None


def decode_untrusted(data: Bytes) -> Any:
    """As `decode`, but it takes no map, and no array that announces more items than it has."""
    try:
        # msgpack allocates an array as soon as it reads the length, so first check that it is true.
        unpacker = msgpack.Unpacker(max_buffer_size=len(data), read_size=len(data))
        unpacker.feed(data)
        unpacker.skip()
        del unpacker
        return msgpack.unpackb(
            data, use_list=False, max_array_len=limits.ARRAY_ITEMS, max_map_len=0
        )
    except (ValueError, TypeError, MemoryError, msgpack.OutOfData) as error:
        raise malformed(error) from None


def malformed(error: Exception) -> ProtocolError:
    cause = _CAUSES.get(type(error)) or str(error) or type(error).__name__
    return ProtocolError(f"malformed message: {cause}")


def encode_result(result: object) -> bytes:
    return encode((None, result))


def encode_error(error: Exception) -> bytes:
    return encode((to_wire(error), None))


def decode_reply(data: Bytes) -> Any:
    """The result in a reply, or the error in it, raised."""
    match decode(data):
        case (None, result):
            return result
        case (error, None):
            raise from_wire(error)
    raise ProtocolError("malformed reply")


def too_long(size: int, limit: int) -> ProtocolError:
    return ProtocolError(f"a message of {size} bytes is over the limit of {limit}")


class Frames:
    """Cuts a byte stream into messages. A length over `limit` is refused as soon as it is read."""

    def __init__(self, limit: int = limits.HANDSHAKE_BYTES) -> None:
        self.limit = limit
        self.pending = bytearray()

    def feed(self, data: Bytes) -> None:
        self.pending += data

    def next(self) -> bytearray | None:
        if len(self.pending) < LENGTH.size:
            return None
        (size,) = LENGTH.unpack_from(self.pending)
        if size > self.limit:
            raise too_long(size, self.limit)
        end = LENGTH.size + size
        if len(self.pending) < end:
            return None
        if len(self.pending) - end < size:
            # Copy what follows the message rather than the message, since that is less.
            message, self.pending = self.pending, self.pending[end:]
            del message[end:], message[: LENGTH.size]
        else:
            message = self.pending[LENGTH.size : end]
            del self.pending[:end]
        return message

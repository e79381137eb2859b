"""Messages are msgpack. On a byte stream, each follows its length."""

import struct
from typing import Any

import msgpack

from crail.wire import limits
from crail.wire.errors import ProtocolError, from_wire, to_wire

Bytes = bytes | bytearray | memoryview

LENGTH = struct.Struct(">I")

# One packer serves all threads: for built-in types it runs no Python code, so it keeps the GIL.
_packer = msgpack.Packer()


def encode(message: object) -> bytes:
    return _packer.pack(message)


def decode(data: Bytes) -> Any:
    try:
        return msgpack.unpackb(data, use_list=False)
    except (ValueError, TypeError) as error:
        raise ProtocolError(f"malformed message: {error or type(error).__name__}") from None


def encode_result(result: object) -> bytes:
    return _packer.pack((None, result))


def encode_error(error: Exception) -> bytes:
    return _packer.pack((to_wire(error), None))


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
        message = self.pending[LENGTH.size : end]
        del self.pending[:end]
        return message

"""Decodes a request at a cost in memory and time that its size cannot hide.

One byte of msgpack can stand for a Python object of 70 bytes, and five can announce an array of
gigabytes, which is allocated before its items are read. msgpack can limit each array, but not all
of them together. So the items of a large request are counted before any is made.

No request has a map. One is refused here, since pydantic would describe each of its keys in full.
"""

from typing import Any

import msgpack

from crail.wire import limits
from crail.wire.errors import ProtocolError
from crail.wire.framing import Bytes, decode, decode_untrusted

# Arrays this short cost little even if they are only announced, and are nested to the limit.
_SHORT_ARRAY = 15

# What the first byte of an item says, by msgpack's specification. Most fix how many items lie
# within it, and how many bytes it takes without those.
_FIXED = {
    **dict.fromkeys((*range(0x80), 0xC0, 0xC2, 0xC3, *range(0xE0, 0x100)), (0, 1)),
    **{0x90 + size: (size, 1) for size in range(16)},  # Arrays.
    **{0xA0 + size: (0, 1 + size) for size in range(32)},  # Texts.
    **{0xCA + n: (0, 1 + (4 << n)) for n in range(2)},  # Floats.
    **{first + n: (0, 1 + (1 << n)) for first in (0xCC, 0xD0) for n in range(4)},  # Integers.
}
# The others are followed by a length, of this many bytes.
_BINARY = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_TEXT = {0xD9: 1, 0xDA: 2, 0xDB: 4}
_ARRAY = {0xDC: 2, 0xDD: 4}
_WIDTHS = _BINARY | _TEXT | _ARRAY


def decode_request(data: Bytes) -> Any:
    if len(data) <= limits.REQUEST_ITEMS:
        # It is too small to hold too many items. Most requests have no long array either.
        try:
            return msgpack.unpackb(data, use_list=False, max_array_len=_SHORT_ARRAY, max_map_len=0)
        except (ValueError, TypeError):
            return decode_untrusted(data)
    _check_size(data)
    return decode(data)


def _check_size(data: Bytes) -> None:
    """Copies nothing, and stops as soon as too many items are announced."""
    position, unread, total, binary = 0, 1, 1, 0
    try:
        while unread:
            first, unread = data[position], unread - 1
            if first in _FIXED:
                items, size = _FIXED[first]
                position += size
                if not items:
                    continue
            else:
                width, length = _WIDTHS[first], data[position + 1]
                if width == 2:
                    length = length << 8 | data[position + 2]
                elif width == 4:
                    length = int.from_bytes(data[position + 1 : position + 5])
                position += 1 + width
                if first in _TEXT:
                    position += length
                    continue
                if first in _BINARY:
                    position, binary = position + length, binary + length
                    continue
                items = length
            unread, total = unread + items, total + items
            if total > limits.REQUEST_ITEMS:
                raise ProtocolError(f"a request has over {limits.REQUEST_ITEMS} items")
    except IndexError:
        raise ProtocolError("malformed message: it is cut short") from None
    except KeyError:
        raise ProtocolError("malformed message: it has a map or an unknown type") from None
    # Text is slow to decode, and one wide character makes all of it take four bytes for each.
    if position - binary > limits.REQUEST_TEXT_BYTES:
        raise ProtocolError(f"a request has over {limits.REQUEST_TEXT_BYTES} bytes of text")

"""What a DataNode's sockets carry after the handshake.

A request is a header, then any spans after the first, then for a write its bytes. A read is
answered with its bytes and then the stamp as it was afterwards, a write with the stamp alone.
"""

import enum
import struct

from crail.wire.blocks import Copy

# operation, further spans, stamp page, generation, and the first span's offset and size
HEADER = struct.Struct("<BxHQQQI")
SPAN = struct.Struct("<QI")


class Op(enum.IntEnum):
    READ = 1
    WRITE = 2
    # Asks to write under a lease. Answered with a stamp of 1, or of 0 if the lease has lapsed.
    BIND = 3
    # Asks for the arena's read-only descriptor. Answered with the capacity in place of a stamp.
    MAP = 4
    # A read that the client checks by checksum. Its bytes may be taken later than its stamp.
    READ_SUMMED = 5


def transfer_request(op: Op, copy: Copy, offset: int, size: int) -> bytes:
    first, *more = copy.spans(offset, size)
    header = HEADER.pack(op, len(more), copy.runs[0][0], copy.generation, *first)
    return header + b"".join([SPAN.pack(*span) for span in more]) if more else header


def bind_request(lease: int, ticket: int) -> bytes:
    return HEADER.pack(Op.BIND, 0, lease, ticket, 0, 0)


MAP_REQUEST = HEADER.pack(Op.MAP, 0, 0, 0, 0, 0)

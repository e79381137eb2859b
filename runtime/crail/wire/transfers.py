"""What a DataNode's sockets carry after the handshake.

A request is a header, and then any spans after the first.
"""

import enum
import struct

from crail.wire.arena import PAGE
from crail.wire.blocks import Copy

# operation, further spans, lease, ticket or generation, and the first span
HEADER = struct.Struct("<BxHQQQI")
SPAN = struct.Struct("<QI")
ANSWER = struct.Struct("<Q")

# A ticket that is a multiple of this also names the connections whose tickets lie before the next.
TICKET_FAMILY = 1 << 22


class Op(enum.IntEnum):
    # Answered with the bytes alone, which the client checks by their block's checksum.
    READ = 1
    # Followed by a whole block. Answered, once that is safe, with the checksum of what arrived.
    WRITE = 2
    # Asks to write under a lease. Answered with 1, or with 0 if the lease has lapsed.
    BIND = 3
    # Asks for the arena's read-only descriptor, which comes with the capacity as the answer. An
    # arena on a disk must not be mapped, and the answer is then 0.
    MAP = 4
    # Answered with whole pages, and then their stamps.
    READ_PAGES = 5
    # As WRITE, but answered without a sync.
    WRITE_UNSYNCED = 6


def transfer_request(op: Op, copy: Copy, offset: int, size: int) -> bytes:
    if len(copy.runs) == 1:
        return HEADER.pack(op, 0, 0, copy.generation, copy.runs[0][0] * PAGE + offset, size)
    first, *more = copy.spans(offset, size)
    header = HEADER.pack(op, len(more), 0, copy.generation, *first)
    return header + b"".join([SPAN.pack(*span) for span in more])


def bind_request(lease: int, ticket: int) -> bytes:
    return HEADER.pack(Op.BIND, 0, lease, ticket, 0, 0)


MAP_REQUEST = HEADER.pack(Op.MAP, 0, 0, 0, 0, 0)

"""Damages arenas from outside, as bad memory or a bad disk would."""

import os

from crail.client.internal import open_version
from crail.wire.arena import PAGE, data_offset, stamp_offset


def place_of(fs, datanode, path, offset):
    """Where in the member's arena file the file's byte lies, and where its page's stamp does."""
    block, routes = open_version(fs, path).cached_block(offset)
    status = datanode.status
    (copy,) = (copy for copy, peer in routes if peer.id == status.id)
    ((start, _),) = copy.spans(offset - block.start, 1)
    return data_offset(status.capacity) + start, stamp_offset(start // PAGE)


def byte_at(datanode, position):
    with (datanode.directory / "arena").open("rb") as arena:
        return os.pread(arena.fileno(), 1, position)[0]


def flip(datanode, position, bit=0):
    with (datanode.directory / "arena").open("r+b") as arena:
        byte = os.pread(arena.fileno(), 1, position)[0]
        os.pwrite(arena.fileno(), bytes([byte ^ 1 << bit]), position)

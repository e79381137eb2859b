"""The layout of an arena file, which DataNodes, mapped readers and RDMA peers all rely on.

One page of header, then a stamp for each data page, then the data pages. `stamps` says what a
stamp holds.
"""

PAGE = 4096
STAMP_BYTES = 8
STAMPS_OFFSET = PAGE


def pages_for(size: int) -> int:
    return -(-size // PAGE)


def stamp_offset(page: int) -> int:
    return STAMPS_OFFSET + page * STAMP_BYTES


def stamps_span(offset: int, size: int) -> tuple[int, int]:
    """Where in the file the stamps of whole pages lie, given their place among the data pages."""
    return STAMPS_OFFSET + offset // PAGE * STAMP_BYTES, size // PAGE * STAMP_BYTES


def data_offset(capacity: int) -> int:
    """Where data page 0 lies in the arena of a DataNode with this capacity."""
    return pages_for(stamp_offset(capacity // PAGE)) * PAGE


def arena_size(capacity: int, granule: int = PAGE) -> int:
    """The arena file's size, on a file system that hands out space by `granule` bytes."""
    size = data_offset(capacity) + capacity // PAGE * PAGE
    return -(-size // granule) * granule

"""What a lane keeps of one read or write: the requests still to post, and the memory of each."""

from collections import deque
from typing import NamedTuple

from crail.net.rdma.connection import READ
from crail.net.rdma.library import Segment
from crail.net.rdma.verbs import Region
from crail.wire.arena import PAGE, stamps_span
from crail.wire.blocks import Copy
from crail.wire.framing import Bytes

_SMALL_REQUEST = PAGE


class SmallRequest(NamedTuple):
    """It goes through its lane's ring. It writes `data` or, if that is None, reads."""

    offset_in_arena: int
    size: int
    data: Bytes | None


class Transfer:
    __slots__ = (
        "checksum",
        "copy",
        "is_complete",
        "is_intact",
        "last",
        "operation",
        "posted",
        "registered",
        "size",
        "skipped",
        "small",
        "spans",
        "stamps",
        "view",
        "waiting",
    )

    def __init__(
        self,
        operation: int,
        copy: Copy,
        offset: int,
        size: int,
        view: memoryview | None,
        checksum: int | None = None,
    ) -> None:
        self.operation, self.copy, self.size, self.view = operation, copy, size, view
        self.checksum = checksum
        # None until its checksum has been compared.
        self.is_intact: bool | None = None
        # If it reads whole pages for a caller who wants less: the bytes before the caller's.
        self.skipped: int | None = None
        self.spans = deque(copy.spans(offset, size) if size else ())
        self.small: deque[SmallRequest] = deque()
        self.posted = 0
        # The number of its last request, once that is posted.
        self.last = 0
        self.is_complete = False
        # What its small requests have read.
        self.stamps = bytearray()
        # Pieces that were read before the caller named its buffer.
        self.waiting: list[Piece] = []
        # Its latest piece of the caller's memory. That stays registered until the transfer is
        # finished, so that the next transfers into the same buffer can share the registration.
        self.registered: Piece | None = None

    def add_stamps(self, offset: int, size: int, stamps: bytes | None = None) -> None:
        """Has the stamps of these whole pages written or, if None, read."""
        done = 0
        for start, length in (stamps_span(*span) for span in self.copy.spans(offset, size)):
            for at in range(start, start + length, _SMALL_REQUEST):
                count = min(_SMALL_REQUEST, start + length - at)
                self.small.append(SmallRequest(at, count, stamps and stamps[done : done + count]))
                done += count

    def bytes_read(self) -> list[memoryview]:
        if self.view is not None:
            return [self.view]
        return [part for piece in self.waiting for part in piece.parts]


class RingSlot(NamedTuple):
    """Where a small request's bytes lie in the lane's own memory, and how much ring it takes up."""

    start: int
    bytes_to_read: int
    taken: int


class Piece:
    """The local memory of one request: the caller's own, or buffers to copy through."""

    __slots__ = ("buffers", "in_place", "parts", "segments", "size", "start")

    def __init__(self, start: int, size: int, buffers: list[Region]) -> None:
        self.start, self.buffers, self.size = start, buffers, 0
        self.in_place: Region | None = None
        # The used part of each buffer: as a view to copy with, and as a segment for the device.
        self.parts: list[memoryview] = []
        self.segments: list[Segment] = []
        for buffer in buffers:
            taken = min(size - self.size, buffer.size)
            self.parts.append(buffer.view[:taken])
            self.segments.append((buffer.address, taken, buffer.key))
            self.size += taken

    @classmethod
    def within(cls, region: Region, start: int, size: int, address: int) -> "Piece":
        piece = cls(start, size, [])
        piece.in_place, piece.size, piece.segments = region, size, [(address, size, region.key)]
        return piece

    def copy(self, view: memoryview, operation: int) -> None:
        start = self.start
        for part in self.parts:
            if operation == READ:
                view[start : start + len(part)] = part
            else:
                part[:] = view[start : start + len(part)]
            start += len(part)

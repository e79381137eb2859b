"""Gathers small writes in memory, and can take back those that came after a savepoint."""

from typing import Any, NamedTuple

import numpy as np

from crail.hdf5.api.arrays.spec import ArraySpec
from crail.hdf5.api.values.cells import Cells
from crail.hdf5.iod.regions import Mask, Region, Shape
from crail.hdf5.iod.selections import Selection

# A dataset's id, and the key of one of its tiles.
Slot = tuple[bytes, bytes]


class TileBuffer:
    """The small writes to one tile. Pages that are never written take no memory."""

    def __init__(self, array: ArraySpec, tile: Region, first: Region) -> None:
        self.array = array
        self.tile = tile
        self.values = np.empty(tile.shape, array.codec.cell)
        self.written = np.zeros(tile.shape, bool)
        # The corners of the box that holds all that was written.
        self.start, self.stop = first.start, first.stop
        self.nbytes = self.values.nbytes

    def read(self, selection: Selection, target: Cells) -> None:
        index = selection.relative_to(self.tile.start)
        np.copyto(target, self.values[index], where=self.written[index])


class _Overwritten(NamedTuple):
    buffer: TileBuffer
    start: Shape
    stop: Shape
    at: tuple[Any, ...]
    values: Cells
    written: Mask


class TileBuffers:
    """Each step is logged before it is taken, so `undo` is right wherever an interrupt lands."""

    def __init__(self) -> None:
        self.by_slot: dict[Slot, TileBuffer] = {}
        self.nbytes = 0
        # What each slot that has been touched held at the savepoint. None without a savepoint.
        self._saved: dict[Slot, TileBuffer | None] | None = None
        self._overwritten: list[_Overwritten] = []

    def write(
        self, slot: Slot, buffer: TileBuffer, part: Selection, box: Region, values: Cells, size: int
    ) -> None:
        """Writes to the slot's buffer, or to a new one. `size` counts variable lengths too."""
        at, present = part.relative_to(buffer.tile.start), self.by_slot.get(slot)
        if self._saved is not None and self._saved.setdefault(slot, present) is buffer:
            old = buffer.values[at].copy(), buffer.written[at].copy()
            self._overwritten.append(_Overwritten(buffer, buffer.start, buffer.stop, at, *old))
        buffer.start = tuple(map(min, buffer.start, box.start))
        buffer.stop = tuple(map(max, buffer.stop, box.stop))
        buffer.values[at] = values
        buffer.written[at] = True
        if present is None:
            self.by_slot[slot] = buffer
            self.nbytes += buffer.nbytes
        buffer.nbytes += size - values.nbytes
        self.nbytes += size - values.nbytes

    def drop(self, slot: Slot) -> None:
        if buffer := self.by_slot.get(slot):
            if self._saved is not None:
                self._saved.setdefault(slot, buffer)
            del self.by_slot[slot]
            self.nbytes -= buffer.nbytes

    def set_savepoint(self) -> None:
        self._saved, self._overwritten = {}, []

    def release_savepoint(self) -> None:
        self._saved, self._overwritten = None, []

    def undo(self) -> None:
        for buffer, start, stop, at, values, written in reversed(self._overwritten):
            buffer.start, buffer.stop = start, stop
            buffer.values[at], buffer.written[at] = values, written
        for slot, saved in (self._saved or {}).items():
            if saved:
                self.by_slot[slot] = saved
            else:
                self.by_slot.pop(slot, None)
        self.nbytes = sum(buffer.nbytes for buffer in self.by_slot.values())

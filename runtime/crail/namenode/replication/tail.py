"""The latest journal entries, kept in memory for a standby that has missed only a few."""

from collections import deque
from typing import NamedTuple

_MOST_BYTES = 16 << 20
_ENTRY_OVERHEAD = 150


class Position(NamedTuple):
    """An epoch has one leader, so two journals that share a position agree on all before it."""

    epoch: int
    last_index: int


class Tail:
    def __init__(self, start: Position, most_bytes: int = _MOST_BYTES) -> None:
        self._start: tuple[int, int] = start
        self._entries: deque[tuple[int, int, bytes]] = deque()
        self._room = most_bytes

    def append(self, epoch: int, last_index: int, payload: bytes) -> None:
        self._entries.append((epoch, last_index, payload))
        self._room -= len(payload) + _ENTRY_OVERHEAD
        while self._room < 0:
            oldest = self._entries.popleft()
            self._start = oldest[:2]
            self._room += len(oldest[2]) + _ENTRY_OVERHEAD

    def after(self, position: Position) -> list[bytes] | None:
        """What a journal that ends here lacks, or None if it needs a snapshot.

        It does if it is too far behind, or has changes that this history lacks. Epoch 0 is that of
        an empty journal, but also of one from before there were epochs.
        """
        later: list[bytes] = []
        for epoch, last_index, payload in reversed(self._entries):
            if last_index <= position.last_index:
                return later[::-1] if (epoch, last_index) == position else None
            later.append(payload)
        return later[::-1] if position == self._start and position.epoch else None

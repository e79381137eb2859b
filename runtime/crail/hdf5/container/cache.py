"""A bounded cache."""

import contextlib
from collections import deque
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(Generic[K, V]):
    """Keeps the values that were added last, up to a total weight.

    It has no lock, because a forked child or a finalizer could find one held and wait for ever. A
    race between threads only makes the total slightly wrong.
    """

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._values: dict[K, V] = {}
        self._added: deque[tuple[K, int]] = deque()
        self.get = self._values.get

    def add(self, key: K, value: V, weight: int = 1) -> V:
        with contextlib.suppress(IndexError):
            while self._room < weight:
                oldest, freed = self._added.popleft()
                self._values.pop(oldest, None)
                self._room += freed
        self._values[key] = value
        self._added.append((key, weight))
        self._room -= weight
        return value

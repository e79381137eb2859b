"""A mapping by number, in which no step takes longer because the table is large.

One dict would stop the server each time that it grew, or was copied for a snapshot: for a tenth of
a second with two million files. Inodes, generations and pages lie close together, so this keeps
a dict for each range of numbers.
"""

import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_SHIFT = 16


def is_sparse(items: dict[Any, Any]) -> bool:
    """Whether a copy would take far less memory. A dict never shrinks by itself."""
    return items.__sizeof__() > 400 + 150 * len(items)


class ShardedTable(MutableMapping[int, T]):
    def __init__(self) -> None:
        self.shards: dict[int, dict[int, T]] = {}
        self._snapshots: list[weakref.ref[_Snapshot[T]]] = []

    def __getitem__(self, key: int) -> T:
        return self.shards[key >> _SHIFT][key]

    def get(self, key: int, default: Any = None) -> T | None:  # type: ignore[override]
        shard = self.shards.get(key >> _SHIFT)
        return default if shard is None else shard.get(key, default)

    def __setitem__(self, key: int, value: T) -> None:
        if self._snapshots:
            self._preserve(key)
        try:
            self.shards[key >> _SHIFT][key] = value
        except KeyError:
            self.shards[key >> _SHIFT] = {key: value}

    def __delitem__(self, key: int) -> None:
        if self._snapshots:
            self._preserve(key)
        shard = self.shards[key >> _SHIFT]
        del shard[key]
        if not shard:
            del self.shards[key >> _SHIFT]
        elif not len(shard) % 16 and is_sparse(shard):
            self.shards[key >> _SHIFT] = dict(shard.items())

    def __len__(self) -> int:
        return sum(map(len, self.shards.values()))

    def __iter__(self) -> Iterator[int]:
        return self.keys_from(0)

    def keys_from(self, skipped: int) -> Iterator[int]:
        """All but the first few. The table may change meanwhile, and no key comes twice."""
        for number in sorted(self.shards):
            shard = self.shards.get(number, {})
            if skipped < len(shard):
                yield from list(shard)[skipped:]
                skipped = 0
            else:
                skipped -= len(shard)

    def snapshot(self) -> Iterator[tuple[int, T]]:
        """The items as they are now, whatever happens while they are read."""
        snapshot = _Snapshot(self)
        self._snapshots.append(weakref.ref(snapshot, self._snapshots.remove))
        return snapshot.items()

    def _preserve(self, key: int) -> None:
        for reference in self._snapshots:
            if (snapshot := reference()) is not None:
                earlier = snapshot.unread.get(key >> _SHIFT)
                if earlier is not None:
                    earlier.setdefault(key, self.get(key))


class _Snapshot(Generic[T]):
    def __init__(self, table: ShardedTable[T]) -> None:
        self._table = table
        # For each shard still to be read: what the keys that have changed since held at first.
        self.unread: dict[int, dict[int, T | None]] = {number: {} for number in table.shards}

    def items(self) -> Iterator[tuple[int, T]]:
        for number in sorted(self.unread):
            shard = self._table.shards.get(number, {}) | self.unread.pop(number)
            for key, value in shard.items():
                if value is not None:
                    yield key, value

"""Builds a container's next version in bounded memory.

A client keeps its changed records as Python objects, which take twenty times their packed size.
The server packs each at once. When many have gathered, it puts them into the tree, stores the new
nodes, and goes on from that tree.
"""

import heapq
import itertools
from collections.abc import Iterator
from typing import Any, TypeVar

from sortedcontainers import SortedList

from crail.hdf5.container.directory import NewNodes
from crail.hdf5.container.tree import Change
from crail.hdf5.iod import operations as ops
from crail.hdf5.iod.pending import PendingVersion, has_history
from crail.hdf5.iod.records import ID_BYTES, Table
from crail.hdf5.server.memory import ServedDirectory
from crail.wire.framing import decode, encode

T = TypeVar("T")

# Two `bytes` objects and their place in a dict.
_ROW_OVERHEAD = 140
_ROWS_PER_UPDATE = 2048
_DECODED_ROWS, _DECODED_ROW_BYTES = 128, 2048


class NextVersion(PendingVersion):
    def __init__(
        self, directory: ServedDirectory, nodes: NewNodes, root: bytes, version: int
    ) -> None:
        self._tree = directory.tree(root)
        super().__init__(self._tree, version)
        self._directory = directory
        self._memory = directory.memory
        self._nodes = nodes
        # The changes that are not yet in the tree. None marks a removed record.
        self._rows: dict[bytes, bytes | None] = {}
        self._row_bytes = 0
        # Their keys in order. Most commits scan nothing, so it is made on first use.
        self._sorted_keys: SortedList[bytes] | None = None
        # The last few records that were used, since an operation uses each several times.
        self._decoded: dict[bytes, Any] = {}
        self._keys_with_history: set[bytes] = set()

    def get(self, table: Table[T], id: bytes, name: bytes = b"") -> T | None:
        key = id + table.tag + name
        if key not in self._decoded:
            value = self._rows[key] if key in self._rows else self._tree.get(key)
            found = None if value is None else table.parse(decode(value))
            self._keep_decoded(key, value, found)
            return found
        record: T | None = self._decoded[key]
        return record

    def scan(self, table: Table[T], id: bytes) -> Iterator[tuple[bytes, T]]:
        if self._sorted_keys is None:
            self._sorted_keys = SortedList(self._rows)
        prefix = id + table.tag
        keys = itertools.takewhile(lambda k: k.startswith(prefix), self._sorted_keys.irange(prefix))
        changed = {key: self._rows[key] for key in keys}
        stored = (row for row in self._tree.scan(prefix) if row[0] not in changed)
        own = ((key, value) for key, value in changed.items() if value is not None)
        rows = heapq.merge(stored, own)
        return ((key[len(prefix) :], table.parse(decode(value))) for key, value in rows)

    def put(self, table: Table[T], id: bytes, name: bytes, record: T | None) -> None:
        key, value = id + table.tag + name, None if record is None else encode(record)
        if key in self._rows:
            self._row_bytes -= len(self._rows[key] or b"")
        else:
            self._row_bytes += _ROW_OVERHEAD + len(key)
            if self._sorted_keys is not None:
                self._sorted_keys.add(key)
        self._rows[key] = value
        self._row_bytes += len(value or b"")
        self._keep_decoded(key, value, record)
        if has_history(record):
            self._keys_with_history.add(key)
        self._memory.reserve(self._row_bytes)
        if self._row_bytes > self._memory.changes_bytes:
            self._update_tree()

    def with_history(self, table: Table[T]) -> Iterator[tuple[bytes, bytes, T]]:
        for key in [key for key in self._keys_with_history if key[ID_BYTES:].startswith(table.tag)]:
            id, name = key[:ID_BYTES], key[ID_BYTES + 1 :]
            if (record := self.get(table, id, name)) is not None:
                yield id, name, record

    def apply(self, operation: ops.Operation) -> None:
        super().apply(operation)
        # Within an operation, a scan may still be reading an earlier tree.
        self._nodes.remove_superseded()

    def finish(self) -> bytes:
        """Returns the root of the new version's tree."""
        self._update_tree(is_last=True)
        self._nodes.remove_superseded()
        return self._tree.root

    def _keep_decoded(self, key: bytes, value: bytes | None, record: object) -> None:
        if len(self._decoded) >= _DECODED_ROWS:
            self._decoded.clear()
        if len(key) + len(value or b"") <= _DECODED_ROW_BYTES:
            self._decoded[key] = record
        else:
            self._decoded.pop(key, None)

    def _update_tree(self, is_last: bool = False) -> None:
        """Goes in the order of the keys, so that each part rewrites other nodes."""
        rows, self._rows, self._row_bytes, self._sorted_keys = self._rows, {}, 0, None
        keys, nodes = sorted(rows, reverse=True), self._nodes
        while keys:
            part = (keys.pop() for _ in range(min(len(keys), _ROWS_PER_UPDATE)))
            changes: list[Change] = [(key, rows.pop(key)) for key in part]
            root = self._tree.update(changes, nodes.save, nodes.supersede)
            if keys or not is_last:
                nodes.write()  # They are read again, perhaps after the cache has dropped them.
            self.source = self._tree = self._directory.tree(root)

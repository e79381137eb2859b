"""What write-back owes to the buckets, as the journal's changes build it.

It goes by key and not by file. A file may be replaced, renamed or removed many times while the
bucket is slow, and what matters is only the file that is there now, and the object last seen there.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from sortedcontainers import SortedList

from crail.namenode.state import changes as c
from crail.namenode.state import sizes
from crail.namenode.state.changes import Change, KeyPending
from crail.namenode.state.clock import Footprint
from crail.namenode.state.namespace import Namespace
from crail.namenode.state.table import ShardedTable

_NAMED_CONFLICTS = 20


class KeyIndex:
    """Pending keys in order. Unlike a dict, it never stalls to grow."""

    def __init__(self) -> None:
        self._items: SortedList[tuple[str, int]] = SortedList()

    def __len__(self) -> int:
        return len(self._items)

    def count(self, pending: KeyPending, sign: int) -> None:
        (self._items.add if sign > 0 else self._items.remove)((pending.key, pending.id))

    def id_of(self, key: str) -> int | None:
        found, id = next(self._items.irange((key, 0)), (None, 0))
        return id if found == key else None

    def under(self, top: str) -> Iterator[str]:
        """A key and all beneath it, where "" stands for all. They may change meanwhile."""
        if top and self.id_of(top):
            yield top
        start, end = _span(top)
        while page := list(itertools.islice(self._items.irange(start, end), 64)):
            yield from (key for key, _ in page)
            start = page[-1][0] + "\0", 0

    def last_under(self, top: str, count: int) -> list[str]:
        if self.id_of(top):
            return [top]
        found = self._items.irange(*_span(top), reverse=True)
        return [key for key, _ in itertools.islice(found, count)]


def _span(top: str) -> tuple[tuple[str, int], tuple[str, int] | None]:
    # "0" is the character after the slash.
    return ((f"{top}/", 0), (f"{top}0", 0)) if top else (("", 0), None)


class PendingKeys:
    """Those of one backed directory."""

    def __init__(self, footprint: Footprint) -> None:
        self.by_id = ShardedTable[KeyPending]()
        self.keys, self.uploads, self.conflicts = KeyIndex(), KeyIndex(), KeyIndex()
        # The bytes of the dirty files, and of those among them that are in conflict.
        self.size = self.conflict_size = 0
        self.deletions = 0
        # The keys whose heir may have bytes in the bucket alone. A leader strikes off the others.
        self.inherited = ShardedTable[bool]()
        # Only a leader sets these: what to tell of each change, and when an upload last moved on.
        self.on_change: Callable[[str], None] = lambda key: None
        self.moved_at = -math.inf
        # And this, which raises until it has fetched all at and beneath a path.
        self.require_fetched: Callable[[str], None] = lambda path: None
        self._footprint = footprint

    @property
    def files(self) -> int:
        return len(self.uploads)

    def get(self, key: str) -> KeyPending | None:
        id = self.keys.id_of(key)
        return None if id is None else self.by_id[id]

    def under(self, top: str) -> Iterator[KeyPending]:
        return filter(None, map(self.get, self.keys.under(top)))

    def oldest(self) -> KeyPending | None:
        shards = self.by_id.shards
        return self.by_id[min(shards[min(shards)])] if shards else None

    def first_conflicts(self) -> tuple[tuple[str, str], ...]:
        found = map(self.get, itertools.islice(self.conflicts.under(""), _NAMED_CONFLICTS))
        return tuple((each.key, each.conflict[0]) for each in found if each and each.conflict)

    def set(self, key: str, new: KeyPending | None) -> None:
        """For appliers."""
        if old := self.get(key):
            self._count(old, -1)
            del self.by_id[old.id]
            self.inherited.pop(old.id, None)
        if new:
            self._count(new, 1)
            self.by_id[new.id] = new
            if new.heir:
                self.inherited[new.id] = True
        self.on_change(key)

    def _count(self, pending: KeyPending, sign: int) -> None:
        self.keys.count(pending, sign)
        if pending.size is not None:
            self.uploads.count(pending, sign)
            self.size += sign * pending.size
        elif pending.is_removed and pending.version:
            self.deletions += sign
        if pending.conflict:
            self.conflicts.count(pending, sign)
            self.conflict_size += sign * (pending.size or 0)
        texts = [pending.key, pending.version or ""]
        texts += pending.moved_to[:1] if pending.moved_to else ()
        texts += (pending.upload[0] or "", *pending.upload[1]) if pending.upload else ()
        texts += (pending.conflict[0], pending.key) if pending.conflict else ()
        text_bytes = sum(map(sizes.utf8_length, texts))
        self._footprint.memory += sign * (sizes.PENDING_KEY + text_bytes)
        self._footprint.snapshot += sign * (sizes.PENDING_KEY_SNAPSHOT + text_bytes)


class Pending:
    def __init__(self, names: Namespace, footprint: Footprint) -> None:
        self.by_backing: dict[int, PendingKeys] = {}
        # The trees whose keys have yet to be noted, oldest first. Until then no bucket is changed.
        self.trees: dict[int, c.TreeChanged] = {}
        # Only a leader has these: its way through the first tree, and the paths removed last.
        self.walk: Iterator[int] | None = None
        self.removed_paths: dict[str, None] = {}
        # For the trees that are about to move: the nodes counted so far, and the rest of the count.
        self.counts: dict[int, tuple[int, Iterator[int]]] = {}
        self._names = names
        self._footprint = footprint
        self.appliers: dict[type, Callable[..., None]] = {
            c.KeyPending: self._key_pending,
            c.KeySettled: self._key_settled,
            c.TreeChanged: self._tree_changed,
            c.TreeNoted: self._tree_noted,
        }

    def of(self, backing: int) -> PendingKeys:
        if backing not in self.by_backing:
            self.by_backing[backing] = PendingKeys(self._footprint)
        return self.by_backing[backing]

    def snapshot(self) -> Iterator[Change]:
        """These must come before the files, so that no tree which is still needed gets swept."""
        tables = [keys.by_id.snapshot() for keys in self.by_backing.values()]
        records = (pending for table in tables for _, pending in table)
        return itertools.chain(list(self.trees.values()), records)

    def _key_pending(self, *fields: Any) -> None:
        pending = KeyPending(*fields)
        self.of(pending.backing).set(pending.key, pending)

    def _key_settled(self, backing: int, key: str) -> None:
        self.of(backing).set(key, None)

    def _tree_changed(self, *fields: Any) -> None:
        tree = c.TreeChanged(*fields)
        self.trees[tree.id] = tree
        self._names.spare(tree.inode, 1)
        self._count(tree, 1)

    def _tree_noted(self, id: int) -> None:
        tree = self.trees.pop(id)
        self._names.spare(tree.inode, -1)
        self._count(tree, -1)

    def _count(self, tree: c.TreeChanged, sign: int) -> None:
        size = sizes.PENDING_KEY + sizes.utf8_length(tree.old + tree.new)
        self._footprint.memory += sign * size
        self._footprint.snapshot += sign * size

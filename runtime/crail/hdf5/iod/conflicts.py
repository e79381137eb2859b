"""Replays a transaction on the newest version, and refuses it if it conflicts.

Writers take no locks, so the version that a writer read may be out of date when it commits. No log
of past commits is needed to find conflicts. Links and attributes are compared between the version
that the writer read and the newest one. Values are too large to compare, so each tile lists its
recent writes and each dataspace its recent shrinks, until every open writer has seen them.
"""

import bisect
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import xxhash

from crail.hdf5.iod import operations as ops
from crail.hdf5.iod.pending import PendingVersion
from crail.hdf5.iod.records import ATTRIBUTES, CONTENTS, LINKS, SPACES, TILES, Table, Tile
from crail.hdf5.iod.regions import Region, Shape, tile_key, union
from crail.hdf5.iod.view import VersionView, quoted
from crail.wire.framing import encode

# Beyond this many, a tile's recent writes are merged.
_MAX_RECENT_WRITES = 8
# This bounds the search for an object's path, which only serves an error message.
_LINKS_SEARCHED_FOR_A_PATH = 10_000


class ConflictError(RuntimeError):
    """Another writer committed a conflicting change first. Nothing of this transaction was kept."""


class TooManyOperations(Exception):
    """The peers of a transaction made more different operations than can be compared."""


class WriterBatch(NamedTuple):
    """One writer's operations, which can be gone through twice, and the version that it read."""

    base: VersionView
    number: int
    operations: Iterable[ops.Operation]


def replay(
    pending: PendingVersion,
    batches: Sequence[WriterBatch],
    open_versions: Sequence[int],
    most_shared: float = math.inf,
) -> None:
    """Applies one transaction to `pending`, or raises ConflictError.

    A shared transaction has a batch for each peer, in the order of their ranks. `open_versions` are
    the versions that other writers are still reading.
    """
    applied: Counter[bytes] = Counter()
    for rank, batch in enumerate(batches):
        writer, operations = _BatchReplay(pending, batch), batch.operations
        is_new: Callable[[ops.Operation], bool] | None = None
        if len(batches) > 1:
            is_new = functools.partial(writer.is_new, applied, most_shared)
        # The first batch cannot conflict if its writer read the newest version.
        if rank > 0 or batch.number != pending.version - 1:
            # All are checked before any is applied. Each is checked before the repeats after it
            # are counted, since a write may overlap a shared one only if it comes later.
            wanted = bytes(
                (not is_new or is_new(operation)) and writer.should_apply(operation)
                for operation in operations
            )
            operations = itertools.compress(operations, wanted)
        elif is_new:
            operations = filter(is_new, operations)
        for operation in operations:
            writer.apply(operation, record_writes=len(batches) > 1 or bool(open_versions))
        pending.drop_unlinked()
    _trim_history(pending, sorted(open_versions))


class _BatchReplay:
    """Checks and applies the operations of one batch."""

    def __init__(self, pending: PendingVersion, batch: WriterBatch) -> None:
        self._pending = pending
        self._base, self._base_number = batch.base, batch.number
        # The writes and resizes of this batch that an earlier peer has already applied. They are
        # counted by dataset and by region or shape, and are not conflicts.
        self._shared: Counter[tuple[bytes, object]] = Counter()
        self._shared_shapes: dict[bytes, Shape | None] = {}
        # Implicit groups that another writer created first, and that this one uses as they are.
        self._adopted: set[bytes] = set()
        self._seen: Counter[bytes] = Counter()

    def is_new(self, applied: Counter[bytes], most: float, operation: ops.Operation) -> bool:
        """Counts an operation. Returns False if an earlier peer has applied an identical one."""
        identity = xxhash.xxh3_128_digest(encode(_identity(operation)))
        self._seen[identity] += 1
        if self._seen[identity] > applied[identity]:
            applied[identity] += 1
            if len(applied) > most:
                raise TooManyOperations
            return True
        if isinstance(operation, ops.Write):
            self._shared[operation.id, operation.fragment.region] += 1
        elif isinstance(operation, ops.Create | ops.Resize):
            self._shared_shapes[operation.id] = operation.shape
            self._shared[operation.id, operation.shape] += isinstance(operation, ops.Resize)
        return False

    def should_apply(self, operation: ops.Operation) -> bool:
        """Returns False if the operation's effect is already there, and raises on a conflict."""
        id = operation.id
        self._check_alive(id)
        match operation:
            case ops.Create(implicit=implicit) if existing := self._pending.find(id):
                if not implicit or existing.properties.kind != "group":
                    raise self._conflict(id, "was also created")
                self._adopted.add(id)
                return False
            case ops.AddLink(_, name, link):
                if link.kind == "hard" and link.target in self._adopted:
                    if self._pending.link(id, name) != link:
                        raise self._conflict(link.target, "was also created")
                    return False
                self._check_alive(link.target if link.kind == "hard" else id)
                self._check_unchanged(LINKS, id, name, "member")
            case ops.RemoveLink(_, name):
                self._check_unchanged(LINKS, id, name, "member")
                self._check_subtree_unchanged(id, name)
            case ops.SetAttribute(_, name) | ops.RemoveAttribute(_, name):
                self._check_unchanged(ATTRIBUTES, id, name, "attribute")
            case ops.Resize() if self._pending.find(id):
                self._check_resize(operation)
            case ops.Write() if self._pending.find(id):
                self._check_write(id, operation.fragment.region)
        return True

    def apply(self, operation: ops.Operation, record_writes: bool) -> None:
        pending = self._pending
        try:
            pending.apply(operation)
        except (KeyError, TypeError, ValueError) as error:
            raise ConflictError(f"{self._name(operation.id)}: {error.args[0]}") from None
        if record_writes and isinstance(operation, ops.Write):
            key, tile = self._tile(operation.id, operation.fragment.region)
            recent_writes = (*tile.recent_writes, (pending.version, operation.fragment.region))
            pending.put(TILES, operation.id, key, Tile(tile.fragments, recent_writes))

    def _check_alive(self, id: bytes) -> None:
        """Raises if an object that this writer read has been deleted, or deleted and made again."""
        if read := self._base.find(id):
            newest = self._pending.find(id)
            if newest is None or newest.created != read.created:
                raise self._conflict(id, "was deleted")

    def _check_unchanged(self, table: Table[Any], id: bytes, name: bytes, what: str) -> None:
        if self._base.get(table, id, name) != self._pending.get(table, id, name):
            raise self._conflict(id, f"had its {what} {quoted(name)} changed")

    def _check_subtree_unchanged(self, parent: bytes, name: bytes) -> None:
        """Removing a link conflicts with any change to what lies beneath it."""
        link = self._base.link(parent, name)
        if link is None or link.kind != "hard":
            return
        below = (child.target for _, child, new in self._base.walk(link.target) if new)
        for id in itertools.chain([link.target], below):
            # Another writer's new link would keep alive an object that this one has deleted.
            newest = self._pending.find(id)
            if newest is None or newest.links != self._base.header(id).links:
                raise self._conflict(id, "was linked or unlinked")
            for table in CONTENTS:
                rows = itertools.zip_longest(
                    self._base.scan(table, id), self._pending.scan(table, id)
                )
                if any(read != newest for read, newest in rows):
                    raise self._conflict(id, "was changed")

    def _check_resize(self, operation: ops.Resize) -> None:
        id, shape = operation
        read, newest = self._base.get(SPACES, id), self._pending.get(SPACES, id)
        if newest is None or newest.shape is None:
            return
        if id in self._shared_shapes:
            resized = self._shared_shapes[id] != newest.shape
        else:
            resized = read is not None and read.version != newest.version
        if resized:
            raise self._conflict(id, "was resized")
        if any(new < old for new, old in zip(shape, newest.shape, strict=False)):
            for _, tile in self._pending.scan(TILES, id):
                if not all(region.fits(shape) for region in self._unseen(id, tile.recent_writes)):
                    raise self._conflict(id, f"was written outside {shape}")

    def _check_write(self, id: bytes, region: Region) -> None:
        space = self._pending.get(SPACES, id)
        for shape in self._unseen(id, space.shrinks if space else ()):
            if not region.fits(shape):
                raise self._conflict(id, f"was shrunk to {shape}")
        for other in self._unseen(id, self._tile(id, region)[1].recent_writes):
            if region.overlaps(other):
                box = region.common_box(other)
                where = ", ".join(f"{a}:{b}" for a, b in zip(box.start, box.stop, strict=True))
                raise self._conflict(id, f"was also written within [{where}]")

    def _unseen(self, id: bytes, events: Sequence[tuple[int, Any]]) -> list[Any]:
        """Returns the writes or shrinks that this writer has neither read nor made too."""
        counts = Counter(event for event in events if event[0] > self._base_number)
        return [
            what
            for (version, what), count in counts.items()
            if version < self._pending.version or count > self._shared[id, what]
        ]

    def _tile(self, id: bytes, region: Region) -> tuple[bytes, Tile]:
        key = tile_key(region.start, self._pending.layout(id).tile)
        return key, self._pending.get(TILES, id, key) or Tile()

    def _conflict(self, id: bytes, what: str) -> ConflictError:
        return ConflictError(f"{self._name(id)} {what} by another writer")

    def _name(self, id: bytes) -> str:
        for view in self._base, self._pending:
            if path := view.path_of(id, _LINKS_SEARCHED_FOR_A_PATH):
                return quoted(path)
        return "an object"


def _identity(operation: ops.Operation) -> object:
    """Returns a key that is equal for two peers' operations if they have the same effect."""
    match operation:
        case ops.Create():
            return "create", operation._replace(implicit=False)
        case ops.Write(id, fragment, digest) if digest:
            return "write", id, fragment.region, digest
    return type(operation).__name__, operation


def _trim_history(pending: PendingVersion, open_versions: list[int]) -> None:
    """Bounds the recent writes and shrinks of the records that this transaction changed.

    Those that every open writer has seen are dropped. Those that the same writers have yet to see
    can be merged, because no later check needs to tell them apart.
    """

    def batched(events: Sequence[tuple[int, Any]]) -> list[tuple[int, list[Any]]]:
        groups = itertools.groupby(events, lambda e: bisect.bisect_left(open_versions, e[0]))
        runs = [list(run) for unaware, run in groups if unaware]
        return [(run[-1][0], [what for _, what in run]) for run in runs]

    for id, key, tile in pending.with_history(TILES):
        if len(tile.recent_writes) > _MAX_RECENT_WRITES:
            recent_writes = tuple(
                (version, union(regions)) for version, regions in batched(tile.recent_writes)
            )
        else:
            recent_writes = tuple(
                t for t in tile.recent_writes if open_versions and t[0] > open_versions[0]
            )
        pending.put(TILES, id, key, Tile(tile.fragments, recent_writes))
    for id, _, space in pending.with_history(SPACES):
        shrinks = tuple(
            (version, tuple(map(min, zip(*shapes, strict=True))))
            for version, shapes in batched(space.shrinks)
        )
        pending.put(SPACES, id, b"", space._replace(shrinks=shrinks))

"""Replays transactions on the newest version, and refuses those that clash with what came since.

No log of past commits is needed. Records are compared with the version that the writer read,
and a tile remembers who wrote where for as long as an open writer has not seen it.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from crail.hdf5.iod import operations as ops
from crail.hdf5.iod.pending import Draft
from crail.hdf5.iod.records import ATTRIBUTES, CONTENTS, LINKS, SPACES, TILES, Table, Tile
from crail.hdf5.iod.regions import Region, Shape, tile_key, union
from crail.hdf5.iod.view import View, shown

_LOOSE_TOUCHES = 8
_SEARCH_FOR_A_NAME = 10_000


class ConflictError(RuntimeError):
    """Another writer got there first. Nothing of this transaction was kept."""


class Batch(NamedTuple):
    """One writer's operations, and the version that it read, as a view and by its number."""

    base: View
    number: int
    operations: Sequence[ops.Operation]


def replay(draft: Draft, batches: Sequence[Batch], open_versions: Sequence[int]) -> None:
    """Applies the batches of one transaction's peers. Other writers read `open_versions`."""
    applied: Counter[object] = Counter()
    for rank, batch in enumerate(batches):
        writer = _Writer(draft, batch)
        operations: Iterable[ops.Operation] = batch.operations
        if len(batches) > 1:
            operations = writer.without_repeats(applied)
        if rank > 0 or batch.number != draft.stamp - 1:
            operations = [operation for operation in operations if writer.admits(operation)]
        for operation in operations:
            writer.apply(operation, watched=len(batches) > 1 or bool(open_versions))
        draft.drop_unlinked()
    _forget(draft, sorted(open_versions))


class _Writer:
    def __init__(self, draft: Draft, batch: Batch) -> None:
        self._draft = draft
        self._base, self._number, self._operations = batch
        # What an earlier peer did for this one too: touches by dataset, and shapes by dataset.
        self._shared: Counter[tuple[bytes, object]] = Counter()
        self._shared_shapes: dict[bytes, Shape | None] = {}
        self._adopted: set[bytes] = set()

    def without_repeats(self, applied: Counter[object]) -> Iterator[ops.Operation]:
        """Leaves out what an earlier peer has done in the same way.

        It is lazy: an operation may lie over a shared one only if its own writer put it there.
        """
        seen: Counter[object] = Counter()
        for operation in self._operations:
            identity = _identity(operation)
            seen[identity] += 1
            if seen[identity] > applied[identity]:
                applied[identity] += 1
                yield operation
            elif isinstance(operation, ops.Write):
                self._shared[operation.id, operation.piece.region] += 1
            elif isinstance(operation, ops.Create | ops.Resize):
                self._shared_shapes[operation.id] = operation.shape
                self._shared[operation.id, operation.shape] += isinstance(operation, ops.Resize)

    def admits(self, operation: ops.Operation) -> bool:
        """Raises on a conflict. False means that the operation's effect is there already."""
        id = operation.id
        self._check_alive(id)
        match operation:
            case ops.Create(implicit=implicit) if existing := self._draft.find(id):
                if not implicit or existing.properties.kind != "group":
                    raise self._conflict(id, "was also created")
                self._adopted.add(id)
                return False
            case ops.AddLink(_, name, link):
                if link.kind == "hard" and link.target in self._adopted:
                    if self._draft.link(id, name) != link:
                        raise self._conflict(link.target, "was also created")
                    return False
                self._check_alive(link.target if link.kind == "hard" else id)
                self._check_same(LINKS, id, name, "member")
            case ops.RemoveLink(_, name):
                self._check_same(LINKS, id, name, "member")
                self._check_beneath(id, name)
            case ops.SetAttribute(_, name) | ops.RemoveAttribute(_, name):
                self._check_same(ATTRIBUTES, id, name, "attribute")
            case ops.Resize() if self._draft.find(id):
                self._check_resize(operation)
            case ops.Write() if self._draft.find(id):
                self._check_write(id, operation.piece.region)
        return True

    def apply(self, operation: ops.Operation, watched: bool) -> None:
        draft = self._draft
        try:
            draft.apply(operation)
        except (KeyError, TypeError, ValueError) as error:
            raise ConflictError(f"{self._name(operation.id)}: {error.args[0]}") from None
        if watched and isinstance(operation, ops.Write):
            key, tile = self._tile(operation.id, operation.piece.region)
            touches = (*tile.touches, (draft.stamp, operation.piece.region))
            draft.put(TILES, operation.id, key, Tile(tile.pieces, touches))

    def _check_alive(self, id: bytes) -> None:
        if read := self._base.find(id):
            newest = self._draft.find(id)
            if newest is None or newest.born != read.born:
                raise self._conflict(id, "was deleted")

    def _check_same(self, table: Table[Any], id: bytes, name: bytes, what: str) -> None:
        if self._base.get(table, id, name) != self._draft.get(table, id, name):
            raise self._conflict(id, f"had its {what} {shown(name)} changed")

    def _check_beneath(self, parent: bytes, name: bytes) -> None:
        link = self._base.link(parent, name)
        if link is None or link.kind != "hard":
            return
        below = (child.target for _, child, new in self._base.walk(link.target) if new)
        for id in itertools.chain([link.target], below):
            # A new link would keep alive what this writer has already let go of.
            newest = self._draft.find(id)
            if newest is None or newest.links != self._base.pad(id).links:
                raise self._conflict(id, "was linked or unlinked")
            for table in CONTENTS:
                if list(self._base.scan(table, id)) != list(self._draft.scan(table, id)):
                    raise self._conflict(id, "was changed")

    def _check_resize(self, operation: ops.Resize) -> None:
        id, shape = operation
        read, newest = self._base.get(SPACES, id), self._draft.get(SPACES, id)
        if newest is None or newest.shape is None:
            return
        if id in self._shared_shapes:
            resized = self._shared_shapes[id] != newest.shape
        else:
            resized = read is not None and read.stamp != newest.stamp
        if resized:
            raise self._conflict(id, "was resized")
        if any(new < old for new, old in zip(shape, newest.shape, strict=False)):
            for _, tile in self._draft.scan(TILES, id):
                if not all(region.fits(shape) for region in self._news(id, tile.touches)):
                    raise self._conflict(id, f"was written outside {shape}")

    def _check_write(self, id: bytes, region: Region) -> None:
        space = self._draft.get(SPACES, id)
        for shape in self._news(id, space.cuts if space else ()):
            if not region.fits(shape):
                raise self._conflict(id, f"was shrunk to {shape}")
        for other in self._news(id, self._tile(id, region)[1].touches):
            if region.overlaps(other):
                box = region.common_box(other)
                where = ", ".join(f"{a}:{b}" for a, b in zip(box.start, box.stop, strict=True))
                raise self._conflict(id, f"was also written within [{where}]")

    def _news(self, id: bytes, events: Sequence[tuple[int, Any]]) -> list[Any]:
        """The touches or cuts that this writer has neither seen nor shared in."""
        counts = Counter(event for event in events if event[0] > self._number)
        return [
            what
            for (stamp, what), count in counts.items()
            if stamp < self._draft.stamp or count > self._shared[id, what]
        ]

    def _tile(self, id: bytes, region: Region) -> tuple[bytes, Tile]:
        key = tile_key(region.start, self._draft.layout(id).tile)
        return key, self._draft.get(TILES, id, key) or Tile()

    def _conflict(self, id: bytes, what: str) -> ConflictError:
        return ConflictError(f"{self._name(id)} {what} by another writer")

    def _name(self, id: bytes) -> str:
        for view in self._base, self._draft:
            if path := view.path_of(id, _SEARCH_FOR_A_NAME):
                return shown(path)
        return "an object"


def _identity(operation: ops.Operation) -> object:
    match operation:
        case ops.Create():
            return "create", operation._replace(implicit=False)
        case ops.Write(id, piece, digest) if digest:
            return "write", id, piece.region, digest
    return type(operation), operation


def _forget(draft: Draft, open_versions: list[int]) -> None:
    """Drops the touches and cuts that every writer has seen, and joins those seen by the same."""

    def batched(events: Sequence[tuple[int, Any]]) -> list[tuple[int, list[Any]]]:
        groups = itertools.groupby(events, lambda e: bisect.bisect_left(open_versions, e[0]))
        runs = [list(run) for unaware, run in groups if unaware]
        return [(run[-1][0], [what for _, what in run]) for run in runs]

    for id, key, tile in draft.changed(TILES):
        if len(tile.touches) > _LOOSE_TOUCHES:
            touches = tuple((stamp, union(regions)) for stamp, regions in batched(tile.touches))
        else:
            touches = tuple(t for t in tile.touches if open_versions and t[0] > open_versions[0])
        draft.put(TILES, id, key, Tile(tile.pieces, touches))
    for id, _, space in draft.changed(SPACES):
        cuts = tuple(
            (stamp, tuple(map(min, zip(*shapes, strict=True))))
            for stamp, shapes in batched(space.cuts)
        )
        draft.put(SPACES, id, b"", space._replace(cuts=cuts))

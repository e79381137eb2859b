"""An ordered map whose nodes never change: a copy-on-write B+tree.

A look-up reads one node for each level. An update makes new nodes along the paths that it
touches and shares the rest, so each version is a root, and costs only what it changed.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

# This is well under the size up to which the NameNode returns a file's bytes in its reply.
NODE_BYTES = 6 << 10
EMPTY = b""
# An update holds about this many bytes of rows at a time, on each level.
_RUN_BYTES = 256 << 10
# What a node takes in memory beside its bytes, and what each of its rows does.
_NODE_OVERHEAD, _ROW_OVERHEAD = 400, 96

Row = tuple[bytes, bytes]
Change = tuple[bytes, bytes | None]


class TreeNode(NamedTuple):
    """A leaf has level 0. Any other node has each child's first key, and its name as the value."""

    level: int
    keys: tuple[bytes, ...]
    values: tuple[bytes, ...]


def weight_of(node: TreeNode) -> int:
    """About the bytes of memory that a node takes."""
    own = sum(map(len, node.keys)) + sum(map(len, node.values))
    return _NODE_OVERHEAD + _ROW_OVERHEAD * len(node.keys) + own


class Tree:
    def __init__(self, load: Callable[[bytes], TreeNode], root: bytes) -> None:
        self._load = load
        self.root = root

    def get(self, key: bytes) -> bytes | None:
        name = self.root
        while name:
            level, keys, values = self._load(name)
            at = bisect.bisect_right(keys, key) - 1
            if at < 0:
                break
            if level == 0:
                return values[at] if keys[at] == key else None
            name = values[at]
        return None

    def scan(self, prefix: bytes) -> Iterator[Row]:
        """The rows whose keys begin with `prefix`, in order."""
        return self._scan(self.root, prefix) if self.root else iter(())

    def update(
        self,
        changes: Sequence[Change],
        save: Callable[[TreeNode], bytes],
        discard: Callable[[bytes], None] = lambda name: None,
    ) -> bytes:
        """Applies sorted changes, in which None removes a key, and returns the new root.

        `save` stores a new node and returns its name. `discard` is called with each old node that
        the new tree does not share.
        """
        if not changes:
            return self.root
        level, rows = self._rewrite(self.root, changes, save, discard)
        while rows and (level == 0 or len(rows) > 1):
            level, rows = level + 1, _save_nodes(level, rows, save)
        return rows[0][1] if rows else EMPTY

    def _scan(self, name: bytes, prefix: bytes) -> Iterator[Row]:
        level, keys, values = self._load(name)
        first = bisect.bisect_left(keys, prefix)
        if level and first:
            yield from self._scan(values[first - 1], prefix)
        for at in range(first, len(keys)):
            if not keys[at].startswith(prefix):
                return
            if level:
                yield from self._scan(values[at], prefix)
            else:
                yield keys[at], values[at]

    def _rewrite(
        self,
        name: bytes,
        changes: Sequence[Change],
        save: Callable[[TreeNode], bytes],
        discard: Callable[[bytes], None],
    ) -> tuple[int, list[Row]]:
        """Returns a node's level, and its rows after the changes."""
        level, keys, values = self._load(name) if name else TreeNode(0, (), ())
        if name:
            discard(name)
        if level == 0:
            merged = {**dict(zip(keys, values, strict=True)), **dict(changes)}
            return 0, sorted((key, value) for key, value in merged.items() if value is not None)
        rows: list[Row] = []
        # The rows of adjacent changed children are split anew together, which merges small nodes.
        run: list[Row] = []
        untouched = run_bytes = 0
        for at, own in itertools.groupby(changes, lambda c: bisect.bisect_right(keys, c[0], 1) - 1):
            if at > untouched or run_bytes > _RUN_BYTES:
                rows += _save_nodes(level - 1, run, save)
                rows += zip(keys[untouched:at], values[untouched:at], strict=True)
                run, run_bytes = [], 0
            held = len(run)
            run += self._rewrite(values[at], list(own), save, discard)[1]
            run_bytes += sum([len(key) + len(value) for key, value in run[held:]])
            untouched = at + 1
        rows += _save_nodes(level - 1, run, save)
        rows += zip(keys[untouched:], values[untouched:], strict=True)
        return level, rows


def _save_nodes(level: int, rows: list[Row], save: Callable[[TreeNode], bytes]) -> list[Row]:
    """Splits rows into nodes of about equal size, saves those, and returns their parent's rows."""
    if not rows:
        return []
    ends = list(itertools.accumulate([len(key) + len(value) + 4 for key, value in rows]))
    share = ends[-1] / -(-ends[-1] // NODE_BYTES)
    # An inner node takes at least two rows. Otherwise very long keys would add levels for ever.
    fewest = 2 if level else 1
    parents = []
    start = 0
    while start < len(rows):
        before = ends[start - 1] if start else 0
        stop = bisect.bisect_left(ends, before + share) + 1
        if stop <= len(rows) and ends[stop - 1] - before > 2 * NODE_BYTES:
            # Leave a very large row for a node of its own.
            stop -= 1
        stop = max(stop, start + fewest)
        keys, values = zip(*rows[start:stop], strict=True)
        parents.append((keys[0], save(TreeNode(level, keys, values))))
        start = stop
    return parents

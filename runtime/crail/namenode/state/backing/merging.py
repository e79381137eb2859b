"""Brings a backed directory's files in line with one listing of its bucket, a page at a time.

Keys come in ascending order, so a page speaks for a range of keys: a clean file in that range which
the page lacks has gone from the bucket. Nothing has to be marked on the files, and a page that
matches them records no change.

Keys are not in the tree's order. A directory `a` stands for the keys that begin with `a/`, and
those come after the files `a-1` and `a.txt`.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from crail.namenode.state import changes as c
from crail.namenode.state import files, residency
from crail.namenode.state.backed import Backing, Origin
from crail.namenode.state.changes import shared_policy
from crail.namenode.state.core import State
from crail.namenode.state.nodes import Directory, File, Node
from crail.namenode.state.placement import DISPOSABLE
from crail.wire import limits
from crail.wire.backing import ListedObject
from crail.wire.blocks import Block
from crail.wire.keys import CLASH, why_no_path

# A unit of work is the look at one key or file. A change takes this many.
CHANGE_WORK = 6
_NAMED_REFUSALS = 20
_MOST_DEFERRED = 10_000
# Listed names leave some of the NameNode's memory for blocks and for other files.
_MEMORY_SHARE = 0.9


@dataclass
class Refusals:
    """The keys that became no file: how many, and the first few with their reasons."""

    count: int = 0
    first: list[tuple[str, str]] = field(default_factory=list)

    def add(self, key: str, reason: str) -> None:
        self.count += 1
        if len(self.first) < _NAMED_REFUSALS:
            self.first.append((key, reason))


class Merge:
    def __init__(self, state: State, backing: Backing, may_change: Callable[[str], bool]) -> None:
        self.refusals = Refusals()
        # The last key of the pages so far.
        self.reached = ""
        self.lacks_memory = False
        self.now = 0.0
        self._state = state
        self._backing = backing
        self._may_change = may_change
        # Objects whose name a directory has. That may yet go, when its own keys' turn comes.
        self._deferred: list[ListedObject] = []
        # The directories from which this listing has removed something, until it has passed them.
        self._shrunk: set[int] = set()

    def page(self, page: tuple[ListedObject, ...], is_last: bool) -> Iterator[int]:
        """Yields the work that it has done, after each step."""
        keys = [key for key, *_ in page]
        high = None if is_last else keys[-1] if keys else self.reached
        top = self._state.names.directory(self._backing.inode)
        yield from self._remove_unlisted(top, "", high, [self.reached, *keys], set(keys))
        for listed in page:
            yield self.take(listed)
        self.reached = keys[-1] if keys else self.reached
        if is_last:
            for listed in self._deferred:
                yield self.take(listed, may_defer=False)

    def take(self, listed: ListedObject, may_defer: bool = True) -> int:
        """Makes or replaces the file of one object, if need be. Returns the work that it took."""
        state, (key, size, version, _) = self._state, listed
        path, depth = self._backing.prefix + key, key.count("/")
        node = state.names.find(path)
        if isinstance(node, File):
            origin = state.backings.origin(node.inode)
            is_same = origin is not None and (origin.version, origin.size) == (version, size)
            if is_same or not residency.is_clean(state, node):
                return 1 + depth // 4
        if isinstance(node, Directory):
            if may_defer and len(self._deferred) < _MOST_DEFERRED:
                self._deferred.append(listed)
            elif size and self._may_change(key):
                self.refusals.add(key, CLASH)
        elif reason := why_no_path(self._backing.path, key, size):
            self.refusals.add(key, reason)
        elif self._may_change(key) and self._make_way(path.removesuffix("/"), key):
            before = len(state.unwritten)
            self._create(path, listed)
            return 1 + depth + CHANGE_WORK * (len(state.unwritten) - before) // 2
        return 1 + depth

    def remove(self, file: File, key: str) -> bool:
        """Removes the file of an object that has gone, unless a client has changed it."""
        if not (residency.is_clean(self._state, file) and self._may_change(key)):
            return False
        self._remove(file)
        return True

    def _remove(self, node: Node) -> None:
        self._shrunk.add(node.parent)
        self._state.record(c.Removed(node.inode))

    def _make_way(self, path: str, key: str) -> bool:
        """A directory wins a clash, since it may stand for any number of files."""
        names = path[1:].split("/")
        way = self._state.names.descend(names if key.endswith("/") else names[:-1])
        if not isinstance(file := way[-1], File):
            return True
        its_key = "/".join(names[self._backing.path.count("/") : len(way) - 1])
        if not self.remove(file, its_key):
            self.refusals.add(key, f"a client has written a file at {its_key}")
            return False
        if file.size:
            self.refusals.add(its_key, CLASH)
        return True

    def _create(self, path: str, listed: ListedObject) -> None:
        state, (key, size, version, mtime) = self._state, listed
        target = files.locate(state, path.removesuffix("/"))
        is_marker = path.endswith("/")
        if target.found is None and state.footprint.in_use > _MEMORY_SHARE * state.settings.memory:
            self.lacks_memory = True
        elif is_marker and target.found is None:
            files.make_parents(state, target._replace(missing=[*target.missing, ""]), self.now)
        elif not is_marker:
            old = target.found
            parent, name = (
                (old.parent, old.name) if old else files.make_parents(state, target, self.now)
            )
            # One copy is enough, since the bucket has another.
            policy = (
                old.policy if old else shared_policy((target.above.policy.tier, DISPOSABLE, None))
            )
            blocks = (Block.absent(0, size).pack(),) if size else ()
            id, since = state.new_id(), self.now - state.clock.wall_offset
            state.record(
                c.FileCreated(id, parent, name, mtime, policy, id, size, b"", blocks, 0, since)
            )
            origin = Origin(self._backing.id, key, version, id, size, size)
            state.record(c.OriginSet(id, origin.pack()))

    def _remove_unlisted(
        self, directory: Directory, prefix: str, high: str | None, order: list[str], keys: set[str]
    ) -> Iterator[int]:
        """Goes through the entries that have keys after `order[0]`, up to `high` or the end."""
        low = order[0][len(prefix) :] if order[0].startswith(prefix) else ""
        until = high[len(prefix) :] if high is not None and high.startswith(prefix) else None
        for name in _names_between(directory, low, until):
            node, key = directory.entries.get(name), prefix + name
            if isinstance(node, File):
                is_gone = name > low and key not in keys and self.remove(node, key)
                yield CHANGE_WORK if is_gone else 1
            elif node is not None and (until is None or f"{name}/" <= until):
                yield from self._remove_unlisted(node, f"{key}/", high, order, keys)
                if self._is_left_empty(node, key, order):
                    self._remove(node)
                if until is None or not until.startswith(f"{name}/"):
                    self._shrunk.discard(node.inode)
                yield CHANGE_WORK

    def _is_left_empty(self, directory: Directory, key: str, order: list[str]) -> bool:
        if directory.entries or _any_begins_with(order, f"{key}/"):
            return False
        # Under write-back, an empty directory may be one that a client has made.
        if self._backing.write_back and directory.inode not in self._shrunk:
            return False
        there = self._state.names.find(self._backing.prefix + key)
        return there is not None and there.inode == directory.inode and self._may_change(f"{key}/")


def _names_between(directory: Directory, low: str, high: str | None) -> Iterator[str]:
    """The names after `low` up to `high`, and before those, any whose directory may reach there."""
    first = low.partition("/")[0] + "/"
    yield from (first[:at] for at, letter in enumerate(first) if at and letter <= "/")
    while True:
        names = directory.entries.page(low)
        for name in names:
            if high is not None and name > high:
                return
            yield name
        if len(names) < limits.BATCH:
            return
        low = names[-1]


def _any_begins_with(order: list[str], prefix: str) -> bool:
    index = bisect_left(order, prefix)
    return index < len(order) and order[index].startswith(prefix)

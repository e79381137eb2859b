"""Reading one version of a container: its tables, and paths through its links."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple, Protocol, TypeVar

from crail.hdf5.iod.records import (
    HEADERS,
    ID_BYTES,
    LINKS,
    PLAIN_GROUP,
    ROOT,
    SPACES,
    TILES,
    DataExtent,
    LinkRecord,
    ObjectHeader,
    OrderedEntry,
    Table,
)
from crail.hdf5.iod.regions import Shape
from crail.wire.framing import decode

T = TypeVar("T")

# The most soft and external links that one path may follow. libhdf5 has the same limit.
LINK_HOPS = 16
# An empty container has no records at all, and still has a root group.
_BLANK_ROOT = ObjectHeader(PLAIN_GROUP, created=0, links=1)


class OrderedMap(Protocol):
    """An ordered map that never changes."""

    def get(self, key: bytes) -> bytes | None: ...

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]: ...


class ExternalPath(NamedTuple):
    """The rest of a path, which continues in another container and may follow `hops` more links."""

    file: bytes
    path: bytes
    hops: int


class VersionView:
    """Reads the records of one version from its ordered map."""

    def __init__(self, source: OrderedMap) -> None:
        self.source = source

    def get(self, table: Table[T], id: bytes, name: bytes = b"") -> T | None:
        value = self.source.get(id + table.tag + name)
        return None if value is None else table.parse(decode(value))

    def scan(self, table: Table[T], id: bytes) -> Iterator[tuple[bytes, T]]:
        """Yields an object's records in one table, sorted by name."""
        for key, value in self.source.scan(id + table.tag):
            yield key[ID_BYTES + 1 :], table.parse(decode(value))

    def in_creation_order(self, table: Table[OrderedEntry[T]], id: bytes) -> list[tuple[bytes, T]]:
        """Returns an object's links or attributes, oldest first."""
        rows = sorted(self.scan(table, id), key=lambda row: row[1].order)
        return [(name, entry.value) for name, entry in rows]

    def names(self, table: Table[OrderedEntry[T]], id: bytes, tracked: int) -> list[bytes]:
        return [
            name
            for name, _ in (self.in_creation_order(table, id) if tracked else self.scan(table, id))
        ]

    def find(self, id: bytes) -> ObjectHeader | None:
        return self.get(HEADERS, id) or (_BLANK_ROOT if id == ROOT else None)

    def header(self, id: bytes) -> ObjectHeader:
        if header := self.find(id):
            return header
        raise _deleted()

    def shape(self, id: bytes) -> Shape | None:
        if space := self.get(SPACES, id):
            return space.shape
        raise _deleted()

    def link(self, id: bytes, name: bytes) -> LinkRecord | None:
        entry = self.get(LINKS, id, name)
        return None if entry is None else entry.value

    def resolve(self, start: bytes, path: bytes, hops: int = LINK_HOPS) -> bytes | ExternalPath:
        """Returns the id of the object at a path, or where an external link sends the search.

        Raises KeyError if the path leads nowhere.
        """
        here = ROOT if path.startswith(b"/") else start
        names = deque(names_in(path))
        while names:
            name = names.popleft()
            link = self.link(here, name)
            if link is None:
                raise KeyError(f"cannot open {quoted(path)}: {quoted(name)} does not exist")
            if link.kind == "hard":
                here = link.target
                continue
            if hops == 0:
                raise KeyError(f"cannot open {quoted(path)}: over {LINK_HOPS} links, or a loop")
            hops -= 1
            if link.kind == "external":
                return ExternalPath(link.file, b"/".join([link.target, *names]), hops)
            here = ROOT if link.target.startswith(b"/") else here
            names.extendleft(reversed(names_in(link.target)))
        return here

    def walk(self, start: bytes) -> Iterator[tuple[bytes, LinkRecord, bool]]:
        """Yields every link beneath a group, depth first and by name.

        Each comes with its path, and with whether it is the first hard link to its object.
        """
        seen = {start}
        stack = [(b"", self.scan(LINKS, start))]
        while stack:
            prefix, links = stack[-1]
            for name, (link, _, _) in links:
                new = link.kind == "hard" and link.target not in seen
                yield prefix + name, link, new
                if new:
                    seen.add(link.target)
                    stack.append((prefix + name + b"/", self.scan(LINKS, link.target)))
                    break
            else:
                stack.pop()

    def path_of(self, id: bytes, max_links: float = float("inf")) -> bytes | None:
        """Searches breadth first for a path to an object, and gives up after `max_links` links."""
        if id == ROOT:
            return b"/"
        groups = deque([(b"", ROOT)])
        seen = {ROOT}
        while groups:
            prefix, group = groups.popleft()
            for name, (link, _, _) in self.scan(LINKS, group):
                if link.kind != "hard" or link.target in seen:
                    continue
                if link.target == id:
                    return prefix + b"/" + name
                if len(seen) > max_links:
                    return None
                seen.add(link.target)
                groups.append((prefix + b"/" + name, link.target))
        return None


def names_in(path: bytes) -> list[bytes]:
    return [name for name in path.split(b"/") if name and name != b"."]


def quoted(name: bytes) -> str:
    """Formats a name for an error message."""
    return repr(name[:1024].decode(errors="backslashreplace"))


def files_in(key: bytes, value: bytes) -> list[str]:
    """Returns the data files that a stored record refers to."""
    if key[ID_BYTES : ID_BYTES + 1] != TILES.tag:
        return []
    fragments = TILES.parse(decode(value)).fragments
    return [fragment.data.file for fragment in fragments if isinstance(fragment.data, DataExtent)]


def _deleted() -> KeyError:
    return KeyError("the object is not in this version: it was deleted, or never committed")

"""Reading one version of a container: its tables, and paths through its links."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple, Protocol, TypeVar

from crail.hdf5.iod.records import (
    ID_BYTES,
    LINKS,
    PADS,
    PLAIN_GROUP,
    ROOT,
    SPACES,
    TILES,
    Entry,
    Extent,
    Link,
    Pad,
    Table,
)
from crail.hdf5.iod.regions import Shape
from crail.wire.framing import decode

T = TypeVar("T")

# As in libhdf5: the soft and external links that one path may lead through.
LINK_HOPS = 16
_BLANK_ROOT = Pad(PLAIN_GROUP, born=0, links=1)


class OrderedMap(Protocol):
    """An ordered map that never changes."""

    def get(self, key: bytes) -> bytes | None: ...

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]: ...


class Elsewhere(NamedTuple):
    """A path goes on in another container, with this many `hops` left."""

    file: bytes
    path: bytes
    hops: int


class View:
    def __init__(self, source: OrderedMap) -> None:
        self.source = source

    def get(self, table: Table[T], id: bytes, name: bytes = b"") -> T | None:
        value = self.source.get(id + table.tag + name)
        return None if value is None else table.parse(decode(value))

    def scan(self, table: Table[T], id: bytes) -> Iterator[tuple[bytes, T]]:
        """An object's records in one table, by name."""
        for key, value in self.source.scan(id + table.tag):
            yield key[ID_BYTES + 1 :], table.parse(decode(value))

    def by_age(self, table: Table[Entry[T]], id: bytes) -> list[tuple[bytes, T]]:
        """An object's links or attributes, in the order in which they were made."""
        rows = sorted(self.scan(table, id), key=lambda row: row[1].order)
        return [(name, entry.value) for name, entry in rows]

    def names(self, table: Table[Entry[T]], id: bytes, tracked: int) -> list[bytes]:
        return [name for name, _ in (self.by_age(table, id) if tracked else self.scan(table, id))]

    def find(self, id: bytes) -> Pad | None:
        return self.get(PADS, id) or (_BLANK_ROOT if id == ROOT else None)

    def pad(self, id: bytes) -> Pad:
        if pad := self.find(id):
            return pad
        raise _deleted()

    def shape(self, id: bytes) -> Shape | None:
        if space := self.get(SPACES, id):
            return space.shape
        raise _deleted()

    def link(self, id: bytes, name: bytes) -> Link | None:
        entry = self.get(LINKS, id, name)
        return None if entry is None else entry.value

    def resolve(self, start: bytes, path: bytes, hops: int = LINK_HOPS) -> bytes | Elsewhere:
        """The id of the object at a path. Raises KeyError if there is none."""
        here = ROOT if path.startswith(b"/") else start
        names = deque(names_in(path))
        while names:
            name = names.popleft()
            link = self.link(here, name)
            if link is None:
                raise KeyError(f"cannot open {shown(path)}: {shown(name)} does not exist")
            if link.kind == "hard":
                here = link.target
                continue
            if hops == 0:
                raise KeyError(f"cannot open {shown(path)}: over {LINK_HOPS} links, or a loop")
            hops -= 1
            if link.kind == "external":
                return Elsewhere(link.file, b"/".join([link.target, *names]), hops)
            here = ROOT if link.target.startswith(b"/") else here
            names.extendleft(reversed(names_in(link.target)))
        return here

    def walk(self, start: bytes) -> Iterator[tuple[bytes, Link, bool]]:
        """Each link beneath a group, depth first by name: its path, and if its object is new."""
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

    def path_of(self, id: bytes, most: float = float("inf")) -> bytes | None:
        """Searches up to `most` links, breadth first, for a path to an object."""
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
                if len(seen) > most:
                    return None
                seen.add(link.target)
                groups.append((prefix + b"/" + name, link.target))
        return None


def names_in(path: bytes) -> list[bytes]:
    return [name for name in path.split(b"/") if name and name != b"."]


def shown(name: bytes) -> str:
    """A name as it stands in a message."""
    return repr(name[:1024].decode(errors="backslashreplace"))


def files_in(key: bytes, value: bytes) -> list[str]:
    """The data files that a stored record needs."""
    if key[ID_BYTES : ID_BYTES + 1] != TILES.tag:
        return []
    pieces = TILES.parse(decode(value)).pieces
    return [piece.data.file for piece in pieces if isinstance(piece.data, Extent)]


def _deleted() -> KeyError:
    return KeyError("the object is not in this version: it was deleted, or never committed")

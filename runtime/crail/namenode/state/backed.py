"""Which directories are backed by a bucket, and which object each of their files came from.

An object is an ordinary file, whose ranges that are not here are absent blocks. Its origin is kept
beside the tree, so other files pay nothing for it. A backed directory can be neither moved nor
removed, like a mount point, so a path alone says whether it is in one.
"""

import errno
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from crail.namenode.state import changes as c
from crail.namenode.state import sizes
from crail.namenode.state.changes import Change
from crail.namenode.state.clock import Clock, Footprint
from crail.namenode.state.nodes import Node
from crail.namenode.state.table import ShardedTable
from crail.wire.blocks import unpack_block
from crail.wire.errors import path_error
from crail.wire.framing import decode, encode
from crail.wire.records import Policy

# A first listing counts as progress for this long after each page.
_PAGE_SECONDS = 2.0


class Origin(NamedTuple):
    """The object behind a file. This is stored, so it may only gain fields."""

    backing: int
    key: str
    version: str
    id: int
    """The file's id when it last had the object's bytes."""
    size: int
    absent: int
    """How many of the file's bytes are only in the bucket."""

    def pack(self) -> bytes:
        return encode(self)


@dataclass(eq=False)
class Backing:
    """A backed directory. Its first fields are those of `BackingSet`."""

    id: int
    inode: int
    path: str
    url: str
    write_back: bool
    refresh: float
    preload: bool
    owner: str
    is_listed: bool
    is_preloaded: bool
    is_detaching: bool
    # The keys at and beneath which nothing is evicted.
    pins: set[str] = field(default_factory=set)
    # Sums over the origins.
    files: int = 0
    size: int = 0
    resident_files: int = 0
    absent: int = 0
    # Only a leader knows the rest, and counts from when it took the lead.
    hits: int = 0
    misses: int = 0
    evictions: int = 0
    fetched: int = 0
    # The keys that writers are waiting to have fetched, so that nothing beneath them is evicted.
    # True means that more has become absent there all the same, and the load must count again.
    loading: dict[str, bool] = field(default_factory=dict)
    # The key that the first listing has reached, and the uptime at which it did.
    listed_to: str = ""
    listed_at: float = -math.inf
    # Why the latest listing failed, if waiting will not help.
    failure: tuple[int, str] | None = None
    # What work on this directory is waiting for.
    delay: str = "no backing server is connected; start `crail backing`"

    @property
    def prefix(self) -> str:
        return self.path + "/"

    @property
    def record(self) -> c.BackingSet:
        return c.BackingSet._make(getattr(self, name) for name in c.BackingSet._fields)

    def pin_over(self, key: str) -> str | None:
        """The pin that covers a key, if any does."""
        while key and self.pins and key not in self.pins:
            key = key.rpartition("/")[0]
        return key if key in self.pins else None

    def loading_over(self, key: str) -> list[str]:
        """The keys in `loading` that cover this one."""
        found = []
        while key and self.loading:
            found += [key] if key in self.loading else []
            key = key.rpartition("/")[0]
        return found

    def pins_within(self, key: str) -> list[str]:
        prefix = key + "/" if key else ""
        return [pin for pin in self.pins if pin == key or pin.startswith(prefix)]


class Backings:
    def __init__(self, clock: Clock, footprint: Footprint, nodes: ShardedTable[Node]) -> None:
        self.by_id: dict[int, Backing] = {}
        # For `str.startswith`, which is all that a path outside them pays.
        self.prefixes: tuple[str, ...] = ()
        # Packed, by inode.
        self.origins = ShardedTable[bytes]()
        self._clock = clock
        self._nodes = nodes
        self._footprint = footprint
        self.appliers: dict[type, Callable[..., None]] = {
            c.BackingSet: self._backing_set,
            c.BackingRemoved: self._backing_removed,
            c.OriginSet: self._origin_set,
            c.PinSet: self._pin_set,
        }

    def covering(self, path: str) -> Backing | None:
        """The backed directory that is at `path`, or that has it beneath."""
        for backing in self.by_id.values():
            if path == backing.path or path.startswith(backing.prefix):
                return backing
        return None

    def within(self, path: str) -> list[Backing]:
        """The backed directories at or beneath a path."""
        prefix = path.rstrip("/") + "/"
        return [backing for backing in self.by_id.values() if backing.prefix.startswith(prefix)]

    def origin(self, inode: int) -> Origin | None:
        packed = self.origins.get(inode)
        return None if packed is None else Origin(*decode(packed))

    def is_pinned(self, origin: Origin) -> bool:
        backing = self.by_id.get(origin.backing)
        return backing is not None and backing.pin_over(origin.key) is not None

    def is_being_loaded(self, origin: Origin) -> bool:
        """Whether a writer is waiting to have all of the file."""
        backing = self.by_id.get(origin.backing)
        return backing is not None and bool(backing.loading_over(origin.key))

    def set_origin(self, inode: int, new: Origin | None) -> Origin | None:
        """For appliers. Returns the origin that the file had."""
        if old := self.origin(inode):
            self._count(old, -1)
            if new is None:
                del self.origins[inode]
        if new:
            self.origins[inode] = new.pack()
            self._count(new, 1)
            backing = self.by_id.get(new.backing)
            if backing and backing.loading and new.absent > (old.absent if old else 0):
                backing.loading.update(dict.fromkeys(backing.loading_over(new.key), True))
        return old

    def add_absent(self, inode: int, size: int) -> None:
        """For appliers."""
        if origin := self.origin(inode):
            self.set_origin(inode, origin._replace(absent=origin.absent + size))

    def count_read(self, inode: int) -> None:
        """A file is about to be read. That is a hit if all of it is here."""
        if (origin := self.origin(inode)) and (backing := self.by_id.get(origin.backing)):
            backing.hits += not origin.absent
            backing.misses += bool(origin.absent)

    def require_listed(self, path: str) -> None:
        """Raises unless all that the bucket has at and beneath a path is in the tree."""
        backing = self.covering(path)
        if backing is None or backing.is_listed or backing.is_detaching:
            return
        beneath, reached = path[len(backing.prefix) :] + "/", backing.listed_to
        if path != backing.path and reached > beneath and not reached.startswith(beneath):
            return
        if backing.failure:
            code, cause = backing.failure
            raise path_error(code, path, f"{backing.url} could not be listed: {cause}")
        is_moving = self._clock.uptime - backing.listed_at < _PAGE_SECONDS
        cause = f"{backing.url} has not been listed yet: {backing.delay}"
        raise path_error(errno.EINPROGRESS if is_moving else errno.EAGAIN, path, cause)

    def require_writable(self, path: str) -> None:
        """Raises unless a client may make, change or remove what is at `path`."""
        if not path.startswith(self.prefixes) or not (backing := self.covering(path)):
            return
        if backing.is_detaching:
            raise path_error(errno.EINPROGRESS, path, f"{backing.path} is being detached")
        if not backing.write_back:
            cause = f"Read-only file system: {backing.path} shows {backing.url}"
            remedy = "write elsewhere, or back it with --write-back"
            raise path_error(errno.EROFS, path, f"{cause}; {remedy}")
        self.require_listed(path)

    def require_removable(self, path: str) -> None:
        """Raises unless a client may remove or move what is at `path`, or put another there."""
        if not self.prefixes:
            return
        for backing in self.within(path):
            cause = f"{backing.path} is backed by {backing.url}"
            remedy = "stop its servers, and run `crail backing --detach` with that --path first"
            raise path_error(errno.EBUSY, path, f"{cause}; {remedy}")
        self.require_writable(path)

    def require_no_ttl(self, path: str, policy: Policy | None) -> None:
        """The next listing would bring back what had expired."""
        if policy and policy.ttl and (backing := self.covering(path)):
            cause = f"a ttl cannot remove what {backing.url} has, and its files are evicted anyway"
            raise path_error(errno.EINVAL if backing.write_back else errno.EROFS, path, cause)

    def snapshot(self) -> Iterator[Change]:
        """These must follow the files."""
        origins = itertools.starmap(c.OriginSet, self.origins.snapshot())
        pins = [c.PinSet(id, key, True) for id, each in self.by_id.items() for key in each.pins]
        return itertools.chain([backing.record for backing in self.by_id.values()], pins, origins)

    def _backing_set(self, id: int, *fields: object) -> None:
        record = c.BackingSet._make((id, *fields))
        vars(self.by_id.setdefault(id, Backing(*record))).update(record._asdict())
        self._index()

    def _backing_removed(self, id: int) -> None:
        self._pin_set(id, "", False)
        del self.by_id[id]
        self._index()

    def _origin_set(self, inode: int, packed: bytes) -> None:
        # A standby may have swept the file from the trash by now.
        if self._nodes.get(inode):
            self.set_origin(inode, Origin(*decode(packed)) if packed else None)

    def _pin_set(self, id: int, key: str, is_pinned: bool, is_alone: bool = False) -> None:
        backing = self.by_id[id]
        for pin in [key] if is_pinned or is_alone else backing.pins_within(key):
            (backing.pins.add if is_pinned else backing.pins.remove)(pin)
            size = (sizes.PIN + sizes.utf8_length(pin)) * (1 if is_pinned else -1)
            self._footprint.memory += size
            self._footprint.snapshot += size

    def _index(self) -> None:
        self.prefixes = tuple(backing.prefix for backing in self.by_id.values())

    def _count(self, origin: Origin, sign: int) -> None:
        size = sizes.utf8_length(origin.key) + sizes.utf8_length(origin.version)
        self._footprint.memory += sign * (sizes.ORIGIN + size)
        self._footprint.snapshot += sign * (sizes.ORIGIN_SNAPSHOT + size)
        # A file in the trash can outlast its backed directory.
        if backing := self.by_id.get(origin.backing):
            backing.files += sign
            backing.size += sign * origin.size
            backing.absent += sign * origin.absent
            backing.resident_files += sign * (not origin.absent)


def absent_bytes(blocks: Iterable[bytes]) -> int:
    return sum(block.size for block in map(unpack_block, blocks) if block.is_absent)

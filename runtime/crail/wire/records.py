"""The records in the NameNode's calls and replies."""

import struct
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple, TypeVar

from pydantic import Field

from crail.wire import limits
from crail.wire.blocks import Run

T = TypeVar("T")
# Checked only up to its first wrong item, since pydantic would describe every one.
Many = Annotated[tuple[T, ...], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, lt=1 << 63)]
Checksum = Annotated[int, Field(ge=0)]
Label = Annotated[str, Field(max_length=limits.LABEL_LENGTH)]
Endpoint = Annotated[str, Field(max_length=2 * limits.LABEL_LENGTH)]
Tier = Annotated[int, Field(ge=0, le=limits.TIER)]
Replication = Annotated[int, Field(ge=1, le=limits.REPLICATION)]
Ttl = Annotated[float, Field(gt=0, le=limits.TTL_SECONDS)]
AttrKey = Annotated[str, Field(min_length=1, max_length=limits.ATTRS_BYTES)]
AttrValue = Annotated[bytes, Field(max_length=limits.ATTRS_BYTES)]
# Keys with their new values, or with None to remove them.
AttrChanges = Annotated[
    Many[tuple[AttrKey, AttrValue | None]], Field(max_length=limits.ATTRS_BYTES)
]

PolicyField = Literal["tier", "replication", "ttl"]
MemberState = Literal["live", "draining", "drained", "dead"]
NameNodeRole = Literal["leader", "standby", "catching-up", "away"]
ShownState = Literal[MemberState, "joining", "failing"]
SplitMode = Literal["broadcast", "queue", "local"]


class Policy(NamedTuple):
    """How a file, or what is in a directory, is kept. None leaves the choice to the defaults."""

    tier: Tier | None = None
    replication: Replication | None = None
    ttl: Ttl | None = None

    def over(self, defaults: "Policy") -> "Policy":
        return Policy(
            defaults.tier if self.tier is None else self.tier,
            self.replication or defaults.replication,
            self.ttl or defaults.ttl,
        )


class Stat(NamedTuple):
    """A file or directory. Its `id` changes with its content, and is never used again."""

    id: int
    size: int
    is_dir: bool
    mtime: float
    replication: int
    expires: float | None
    """When a ttl will remove it, alone or with a directory that it is in, if nothing changes."""


class Entry(NamedTuple):
    """A file or directory, for a mount. A directory's `mtime` is of the last change beneath it."""

    inode: int
    id: int
    size: int
    is_dir: bool
    mtime: float
    attrs: dict[str, bytes]
    is_read_only: bool = False


class Usage(NamedTuple):
    """What lies at or beneath a path, and the room that is left. All but `files` are bytes."""

    size: int
    stored: int
    """What it takes on DataNodes: whole pages, with every copy. Small values take none."""
    files: int
    free: int
    """Room on the DataNodes that take new blocks, in the whole store. Each copy needs its own."""
    resident: int
    """The part of `size` that is in the store, and not only in a bucket."""
    dirty: int
    """The part of `size` that write-back has yet to bring to a bucket."""


class Locality(NamedTuple):
    """Where the blocks at or beneath a path lie. For a large tree the figures are estimates."""

    size: int
    """Their bytes, whatever the number of copies."""
    hosts: dict[str, int]
    """How many of those can be read at each location."""


class Contact(NamedTuple):
    """How a DataNode is reached. `socket` is its unix socket; a leading @ makes it abstract."""

    address: Endpoint
    socket: Endpoint
    rdma: Endpoint


class Peer(NamedTuple):
    """A DataNode as its clients know it.

    One that is `lost` is not worth waiting for. One that is `expected` has not joined since the
    NameNode started, and has not had the time to, so nothing is known of it yet.
    """

    number: int
    id: str
    incarnation: int
    location: str
    contact: Contact
    online: bool
    lost: bool
    expected: bool


class BlockPage(NamedTuple):
    blocks: tuple[bytes, ...]
    peers: tuple[Peer, ...]
    # Whether the file came from a bucket, so that its blocks may come and go.
    is_backed: bool = False


class Opened(NamedTuple):
    """A file to read. It begins with `head`, which the NameNode keeps; blocks hold the rest.

    Appending changes `id` but not `inode`, and the bytes that were there stay where they are.
    """

    id: int
    inode: int
    size: int
    head: bytes
    page: BlockPage


class AllocationRequest(NamedTuple):
    """A writer's request for one block of `size` bytes, and for `spare` more if room is ample."""

    size: Annotated[int, Field(gt=0, le=limits.MAX_BLOCK_SIZE)]
    spare: Annotated[int, Field(ge=0, le=limits.PAGE_OF_BLOCKS)]
    append: bool
    location: Label | None
    avoid: Annotated[Many[Count], Field(max_length=limits.BATCH)]
    # As in the write's `Condition`. One that is bound to fail gets no blocks.
    replaces: Count | None = None


class Allocation(NamedTuple):
    """New blocks, and the alias of their lease, under which DataNodes will take their bytes."""

    alias: int
    page: BlockPage
    # False for blocks that may be evicted, which a DataNode on a disk confirms without a sync.
    needs_sync: bool = True


class ReleasedBlocks(NamedTuple):
    """Blocks that a writer gives back, by key. Bytes may still arrive over the connections in
    `fences`, each a member's number and a ticket, so those are cut before the pages are reused."""

    keys: Annotated[Many[Count], Field(max_length=limits.BATCH)] = ()
    fences: Annotated[Many[tuple[Count, Count]], Field(max_length=limits.BATCH)] = ()

    def pages(self) -> Iterator["ReleasedBlocks"]:
        """Parts that each fit a call. No key comes before a fence, which must take effect first."""
        for at in range(0, len(self.fences) - limits.BATCH, limits.BATCH):
            yield ReleasedBlocks((), self.fences[at : at + limits.BATCH])
        fences = self.fences[-limits.BATCH :]
        for at in range(0, len(self.keys), limits.BATCH):
            yield ReleasedBlocks(self.keys[at : at + limits.BATCH], () if at else fences)


class Condition(NamedTuple):
    """What a write does to a file that is there. `replaces` is that file's id, or 0 for none.

    An append keeps the file's attributes, apart from those in `attrs`. Other writes keep none.
    """

    append: bool = False
    replaces: Count | None = None
    attrs: AttrChanges = ()
    # A client and its number for a hold on the new version. Only for calls that give `Committed`.
    hold: tuple[Count, Count] | None = None


class Merge(NamedTuple):
    """Short blocks of a file, which should give way to one block with the same bytes."""

    inode: Count
    start: Count
    size: Count


class SplitPlan(NamedTuple):
    """The arguments of a set of splits, with a digest in place of the paths."""

    paths_digest: Annotated[bytes, Field(max_length=16)]
    size: Annotated[int, Field(gt=0)] | None
    mode: SplitMode
    delimiter: Annotated[bytes, Field(min_length=1, max_length=limits.DELIMITER_BYTES)] | None
    lease: Annotated[float, Field(gt=0)]
    attempts: Annotated[Count, Field(gt=0)] = 4
    seed: Count | None = None
    # False for a set that release 0.1.0 stored, which has hidden files and cuts all files alike.
    knows_formats: bool = False


class FoundSplits(NamedTuple):
    """The set of splits that has a name. A draft is "yours" to fill, or "another's"."""

    id: int
    state: Literal["yours", "another's", "complete"]
    knows_formats: bool


# An offset at which a file is cut.
CUT = struct.Struct("<Q")


class FileCuts(NamedTuple):
    """How a client has cut a file. `starts` has a CUT for each split after the first."""

    inode: Count
    size: Count
    header_size: Count
    starts: Annotated[bytes, Field(max_length=CUT.size * limits.SPLITS)]


class SplitsStatus(NamedTuple):
    """How far a set of splits has got. Those that have `failed` are set aside for good."""

    total: int
    done: int
    leased: int
    failed: int


class SplitsEpoch(NamedTuple):
    """A set of splits, as a trainer sees it. Its `id` changes each time that it is begun anew."""

    id: int
    first_id: int
    epoch: int
    seed: int | None
    """That of this epoch's order."""
    is_begun: bool
    plan: SplitPlan
    digest: str
    """Stands for its files' paths, sizes and cuts."""


class NoSplit(NamedTuple):
    """No split of the set `id` is free. `error` names those that have been set aside.

    `own` are some of the splits that the asking worker holds.
    """

    id: int
    others_hold: bool
    error: str | None
    own: tuple[int, ...] = ()


class Worker(NamedTuple):
    """`holder` tells apart the processes that have used one name."""

    name: Annotated[str, Field(min_length=1, max_length=limits.LABEL_LENGTH)]
    holder: Count
    client: Count = 0


class Holdings(NamedTuple):
    """The leases of a client, or a part of them. A split is its set's id, worker and number."""

    writes: Annotated[Many[Count], Field(max_length=limits.BATCH)] = ()
    splits: Annotated[Many[tuple[Count, Worker, Count]], Field(max_length=limits.BATCH)] = ()
    sessions: Annotated[Many[Label], Field(max_length=limits.BATCH)] = ()


class Renewed(NamedTuple):
    """`removed_sets` are the ids of those sets of splits in a renewal that no longer exist."""

    lease_seconds: float
    removed_sets: tuple[int, ...]


class SplitAssignment(NamedTuple):
    """Split `number` of the set `id`. With a `delimiter`, its ends have yet to move to records'."""

    id: int
    number: int
    input_index: int
    path: str
    inode: int
    file_size: int
    offset: int
    size: int
    delimiter: bytes | None
    header_size: int
    lease: float


class Registration(NamedTuple):
    """A DataNode as it describes itself."""

    id: Label
    name: Label
    location: Label
    rack: Label
    tier: Tier
    capacity: Annotated[int, Field(ge=limits.MIN_CAPACITY, le=limits.MAX_CAPACITY)]
    incarnation: Count
    contact: Contact


class Job(NamedTuple):
    """Work for a DataNode: check its copy of a block or, given a `target`, make one."""

    inode: int
    block: bytes
    peers: tuple[Peer, ...]
    generation: int
    target: tuple[Run, ...]


class Commands(NamedTuple):
    """A heartbeat's reply. Each of the `fences` names connections that the DataNode must cut: by
    their lease's alias, and by a ticket or 0 for all."""

    fences: tuple[tuple[int, int], ...] = ()
    jobs: tuple[Job, ...] = ()
    audit_is_over: bool = False


class MemberStatus(NamedTuple):
    id: str
    name: str
    location: str
    rack: str
    tier: int
    state: MemberState
    capacity: int
    used: int
    lacking: int
    address: str
    transports: tuple[str, ...]
    rejoining: bool = False
    """It is not connected, but the NameNode has only just started and still expects it."""
    disk_fails: bool = False
    cached: int = 0
    """The part of `used` that would give way to a write or a drain."""

    @property
    def needed(self) -> int:
        return self.used - self.cached

    @property
    def shown_state(self) -> ShownState:
        """The state for users, whom `dead` and `live` would mislead in those two cases."""
        if self.state == "dead" and self.rejoining:
            return "joining"
        return "failing" if self.state == "live" and self.disk_fails else self.state


class NameNodeStatus(NamedTuple):
    name: str
    address: str
    role: NameNodeRole


class BackingStatus(NamedTuple):
    """A backed directory. The counts of events begin when a NameNode takes the lead."""

    path: str
    url: str
    write_back: bool
    owner: str
    state: Literal["listing", "ready", "detaching"]
    servers: tuple[str, ...]
    error: str | None
    files: int
    size: int
    resident_files: int
    resident: int
    refused: int
    """How many keys make no file. `refused_keys` has the first few, each with its reason."""
    refused_keys: tuple[tuple[str, str], ...]
    preloaded: float | None
    """The share that a preload has brought in, or None if none was asked for."""
    hits: int
    misses: int
    fetched: int
    evictions: int
    dirty_files: int = 0
    dirty: int = 0
    conflicts: int = 0
    dirty_seconds: float = 0.0
    """The age of the oldest change that the bucket lacks."""
    deletions: int = 0
    conflict_keys: tuple[tuple[str, str], ...] = ()
    """The first few keys that are in conflict, each with its reason."""
    incomplete: int = 0
    """At most so many changed or renamed files have bytes in their old objects alone."""


class Status(NamedTuple):
    cluster_id: str
    files: int
    under_replicated: int
    missing: int
    datanodes: tuple[MemberStatus, ...]
    objectservers: tuple[str, ...]
    namenodes: tuple[NameNodeStatus, ...]
    without_tls: tuple[str, ...] = ()
    """The serving members that have TLS off, each by its kind and its name or address."""
    backings: tuple[BackingStatus, ...] = ()
    evictable: tuple[str, ...] = ()
    evictions: int = 0
    """The entries of those directories that have been evicted since the NameNode took the lead."""

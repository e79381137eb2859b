"""The records in the NameNode's calls for files, blocks and leases."""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from crail.wire import limits
from crail.wire.fields import Count, Endpoint, Label, Many, Tier
from crail.wire.splits import Worker

Replication = Annotated[int, Field(ge=1, le=limits.REPLICATION)]
Ttl = Annotated[float, Field(gt=0, le=limits.TTL_SECONDS)]
AttrKey = Annotated[str, Field(min_length=1, max_length=limits.ATTRS_BYTES)]
AttrValue = Annotated[bytes, Field(max_length=limits.ATTRS_BYTES)]
# Keys with their new values, or with None to remove them.
AttrChanges = Annotated[
    Many[tuple[AttrKey, AttrValue | None]], Field(max_length=limits.ATTRS_BYTES)
]

PolicyField = Literal["tier", "replication", "ttl"]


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
    # The appender has seen a file there. If a cache has evicted that, its end must not pass for it.
    continues: bool = False


class Merge(NamedTuple):
    """Short blocks of a file, which should give way to one block with the same bytes."""

    inode: Count
    start: Count
    size: Count


class Holdings(NamedTuple):
    """The leases of a client, or a part of them. A split is its set's id, worker and number."""

    writes: Annotated[Many[Count], Field(max_length=limits.BATCH)] = ()
    splits: Annotated[Many[tuple[Count, Worker, Count]], Field(max_length=limits.BATCH)] = ()
    sessions: Annotated[Many[Label], Field(max_length=limits.BATCH)] = ()


class Renewed(NamedTuple):
    """`removed_sets` are the ids of those sets of splits in a renewal that no longer exist."""

    lease_seconds: float
    removed_sets: tuple[int, ...]

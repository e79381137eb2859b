"""Everything that can happen to the state. These are the journal's records, a stored format.

Fields are stored by position, also those of the records within them: Policy, Registration, Contact
and SplitPlan. So never reorder or remove one. `log/entries.py` says how a record can grow.

`mtime` and `at` are by the wall clock, and a change without an `at` restarts no ttl. `since` and
`changed` are steady times, which only a snapshot gives. Otherwise they follow from `mtime`.
"""

import functools
from typing import Any, NamedTuple

from crail.wire.cluster import Registration
from crail.wire.records import Policy
from crail.wire.splits import SplitPlan


class IdsReserved(NamedTuple):
    """Until the next such record, every id and generation that is given out is below this."""

    ceiling: int


class FileCreated(NamedTuple):
    """It replaces any file of its name. Its blocks were granted under `lease`, unless that is 0."""

    inode: int
    parent: int
    name: str
    mtime: float
    policy: Policy
    id: int
    size: int
    head: bytes
    blocks: tuple[bytes, ...]
    lease: int
    since: float | None = None


class BlocksListed(NamedTuple):
    """In a snapshot: the next blocks of a file that has too many for one record."""

    inode: int
    blocks: tuple[bytes, ...]


class DirectoryCreated(NamedTuple):
    inode: int
    parent: int
    name: str
    mtime: float
    policy: Policy
    since: float | None = None
    changed: float | None = None


class Appended(NamedTuple):
    """A file has grown to `size`, by `blocks` or by the bytes in `head`, which the NameNode keeps.

    Those fill the file's head while it has no blocks, and then inline blocks of 16 KiB each.
    """

    inode: int
    id: int
    mtime: float
    policy: Policy
    size: int
    head: bytes
    blocks: tuple[bytes, ...]
    lease: int


class Rewritten(NamedTuple):
    """A file has changed in the middle, and hands its unchanged blocks over to a new inode, `id`.

    `blocks` take the place of all that they overlap, and blocks from `size` on are dropped. A
    `draft` stands for its blocks. With a `value`, that is the whole file. The inode must be new,
    because readers of the old one must not see a mix of the two.
    """

    inode: int
    id: int
    mtime: float
    size: int
    blocks: tuple[bytes, ...]
    lease: int
    value: bytes | None = None
    draft: int = 0


class Staged(NamedTuple):
    """The next blocks of a draft of the lease `owner`. `lease` is as in `FileCreated`.

    A draft that rewrites a file has that file's inode as its `base`, and its id as its `version`.
    """

    draft: int
    owner: int
    base: int
    version: int
    blocks: tuple[bytes, ...]
    lease: int


class DraftUsed(NamedTuple):
    """A file, whose size counts them already, takes a draft's blocks from `start` on."""

    inode: int
    draft: int
    start: int


class DraftDropped(NamedTuple):
    draft: int


class Merged(NamedTuple):
    """A block takes the place of the shorter ones that it overlaps. It holds the same bytes."""

    inode: int
    block: bytes
    lease: int


class Moved(NamedTuple):
    inode: int
    parent: int
    name: str
    at: float | None = None


class Removed(NamedTuple):
    inode: int
    at: float | None = None


class PolicySet(NamedTuple):
    inode: int
    policy: Policy
    at: float | None = None


class AttrsSet(NamedTuple):
    """All of a node's attributes, packed."""

    inode: int
    attrs: bytes
    at: float | None = None


class UploadNoted(NamedTuple):
    """A file is being written to `path`, for as long as `lease` holds the block `key`."""

    lease: int
    path: str
    key: int


class ClockStepped(NamedTuple):
    """From here on, the wall clock is this far ahead of steady time."""

    offset: float
    # A snapshot's nodes are not in the order of their changes, so it needs this at its end.
    last_change: float = 0.0


class CopiesChanged(NamedTuple):
    """A file's block, packed, with the copies that it has now."""

    inode: int
    block: bytes


class DamageSet(NamedTuple):
    """The last copy of a file's block was found damaged, or is no longer."""

    inode: int
    start: int
    is_damaged: bool


class HolderJoined(NamedTuple):
    """A client holds files open. While any does, what is replaced or removed is kept."""

    client: int


class HolderLeft(NamedTuple):
    client: int


class VersionKept(NamedTuple):
    """In a snapshot: a kept version, or its next blocks."""

    inode: int
    policy: Policy
    size: int
    head: bytes
    successor: int
    is_whole: bool
    blocks: tuple[bytes, ...]


class VersionReleased(NamedTuple):
    """Nobody holds a kept version. If another shares its blocks, this is for the last 256 only."""

    inode: int


class TreesKept(NamedTuple):
    """In a snapshot, before the nodes: the removed directories that may have held files in them."""

    inodes: tuple[int, ...]


class TreesReleased(NamedTuple):
    inodes: tuple[int, ...]


class BackingSet(NamedTuple):
    """A directory is backed by a bucket, or its options or its stage have changed."""

    id: int
    inode: int
    path: str
    url: str
    write_back: bool
    refresh: float
    preload: bool
    owner: str
    is_listed: bool = False
    is_preloaded: bool = False
    is_detaching: bool = False


class BackingRemoved(NamedTuple):
    id: int


class OriginSet(NamedTuple):
    """The object behind a file, as a packed `Origin`. Empty bytes stand for none."""

    inode: int
    origin: bytes


class ResidencyChanged(NamedTuple):
    """Blocks, fetched or absent, take the place of all that they overlap. No byte changes."""

    inode: int
    blocks: tuple[bytes, ...]
    lease: int


class EvictableSet(NamedTuple):
    inode: int
    evictable: bool


class PinSet(NamedTuple):
    """A pin on a key and all beneath it, where "" stands for all. Its end is that of all there."""

    backing: int
    key: str
    is_pinned: bool
    # Whether its end leaves the pins beneath it after all.
    is_alone: bool = False


class KeyPending(NamedTuple):
    """The bucket has yet to follow what clients did to a key. This replaces the key's last record.

    Ids rise with time, so they say which keys were pending when somebody asked to wait for them.
    """

    id: int
    backing: int
    key: str
    since: float
    # The size of the file that is to be uploaded, or None if there is none.
    size: int | None = None
    # The object's version as last seen, or None if there was none. No other one may be changed.
    version: str | None = None
    # Whether a client has removed or renamed the file. Nothing else lets an object be deleted.
    is_removed: bool = False
    # The inode of the file that has this object as its origin, wherever that file is now.
    heir: int = 0
    # The key or prefix to which the file or its tree was renamed, and an id from that moment.
    moved_to: tuple[str, int] | None = None
    # The name of an upload that may be open in the bucket, and those of others that were there.
    upload: tuple[str | None, tuple[str, ...]] | None = None
    # A change that may have been made: a file's inode, id, size and digest, or 0s for a deletion.
    attempt: tuple[int, int, int, str] | None = None
    # Why the change cannot be made, and the object that is there instead, as it would be listed.
    conflict: tuple[str, tuple[str, int, str, float] | None] | None = None
    # The least id among the keys whose dirty files were renamed to this one, or 0. The first is of
    # those that came since its last upload ended, and the second of those that came before that.
    carried: int = 0
    carried_earlier: int = 0


class KeySettled(NamedTuple):
    backing: int
    key: str


class TreeChanged(NamedTuple):
    """A directory has moved, gone or come under write-back. Its keys have yet to be noted.

    `old` is the path from which a client removed or renamed it, and `new` the one that it got.
    """

    id: int
    inode: int
    at: float
    old: str = ""
    new: str = ""


class TreeNoted(NamedTuple):
    id: int


class LeaseOpened(NamedTuple):
    lease: int


class Granted(NamedTuple):
    lease: int
    blocks: tuple[bytes, ...]


class BlocksReturned(NamedTuple):
    lease: int
    keys: tuple[int, ...]


class LeaseLapsed(NamedTuple):
    lease: int


class MemberRegistered(NamedTuple):
    number: int
    registration: Registration


class DrainSet(NamedTuple):
    number: int
    draining: bool


class MemberForgotten(NamedTuple):
    number: int


class DrainRemembered(NamedTuple):
    """In a snapshot: the id of a member that was drained and then forgotten."""

    id: str


class CallOutcome(NamedTuple):
    """How a client's latest update ended, for when it is sent again."""

    sender: int
    number: int
    error: Any
    result: Any


class SplitsCreated(NamedTuple):
    """Only release 0.1.0 stored `inputs` here, each a file's path, inode and size."""

    id: int
    name: str
    plan: SplitPlan
    inputs: tuple[tuple[str, int, int], ...]
    is_complete: bool = True


class SplitInputsAdded(NamedTuple):
    """More files of a draft, each a packed `Input`. With the last, the set is complete."""

    id: int
    inputs: tuple[bytes, ...]
    is_last: bool


class SplitsRemoved(NamedTuple):
    """A set that `lingers` loses only its name, and is removed again when its loops have ended."""

    id: int
    lingers: bool = False


class SplitsRestarted(NamedTuple):
    """A set gets a new id, and all its splits are free again, in the order of `seed`."""

    id: int
    new_id: int
    epoch: int
    seed: int | None


class SplitTaken(NamedTuple):
    id: int
    queue: str
    number: int
    holder: int


class SplitSettled(NamedTuple):
    """A split is done, or else free again."""

    id: int
    queue: str
    number: int
    done: bool


class SplitFailed(NamedTuple):
    """A split has used up an attempt. It goes to the back, or is set aside after the last."""

    id: int
    queue: str
    number: int
    cause: str
    keeps_place: bool


class SplitsProgressed(NamedTuple):
    """All the progress of one queue of splits, in a snapshot."""

    id: int
    queue: str
    cursor: int
    ahead: tuple[int, ...]
    returned: tuple[int, ...]
    held: tuple[tuple[int, int], ...]
    failures: tuple[tuple[int, int], ...] = ()
    postponed: tuple[int, ...] = ()
    set_aside: tuple[tuple[int, str], ...] = ()


Change = tuple[Any, ...]


@functools.lru_cache(maxsize=1024)
def shared_policy(policy: tuple[Any, ...]) -> Policy:
    """One object for equal policies, since every node holds one."""
    return Policy(*policy)

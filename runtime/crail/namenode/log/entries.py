"""The payload of a journal entry: its place in the log, and changes that take effect together.

In format 2 it is `[epoch, index, [[tag, [field, ...]], ...]]` in msgpack, where `index` is that of
the entry's last change. Every entry of a snapshot has the position at which the snapshot was taken.

A record can grow without a new format: give it a further field with a default, which older entries
then get. A new kind of record takes a new tag. Either way an older NameNode refuses the journal.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from crail.namenode.state import changes as c
from crail.namenode.state.changes import Change, shared_policy
from crail.wire.cluster import Registration
from crail.wire.framing import decode, encode
from crail.wire.records import Contact
from crail.wire.splits import SplitPlan

# A tag is stored, so it is kept for good and never given to another kind. Format 1 used 2.
KINDS: dict[int, Callable[..., Change]] = {
    1: c.IdsReserved,
    3: c.Appended,
    4: c.Moved,
    5: c.Removed,
    6: c.PolicySet,
    7: c.CopiesChanged,
    8: c.LeaseOpened,
    9: c.Granted,
    10: c.BlocksReturned,
    11: c.LeaseLapsed,
    12: c.MemberRegistered,
    13: c.DrainSet,
    14: c.MemberForgotten,
    15: c.CallOutcome,
    16: c.SplitsCreated,
    17: c.SplitsRemoved,
    18: c.SplitTaken,
    19: c.SplitSettled,
    20: c.SplitsProgressed,
    21: c.FileCreated,
    22: c.DirectoryCreated,
    23: c.Rewritten,
    24: c.DrainRemembered,
    25: c.BlocksListed,
    26: c.AttrsSet,
    27: c.UploadNoted,
    28: c.ClockStepped,
    29: c.Merged,
    30: c.SplitInputsAdded,
    31: c.SplitFailed,
    32: c.Staged,
    33: c.DraftUsed,
    34: c.DraftDropped,
    35: c.DamageSet,
    40: c.BackingSet,
    41: c.BackingRemoved,
    42: c.OriginSet,
    43: c.ResidencyChanged,
    50: c.HolderJoined,
    51: c.HolderLeft,
    52: c.VersionKept,
    53: c.VersionReleased,
    54: c.TreesKept,
    55: c.TreesReleased,
    56: c.EvictableSet,
    57: c.PinSet,
    60: c.KeyPending,
    61: c.KeySettled,
    62: c.TreeChanged,
    63: c.TreeNoted,
    70: c.SplitsRestarted,
}
TAGS = {kind: tag for tag, kind in KINDS.items()}


class Entry(NamedTuple):
    epoch: int
    last_index: int
    changes: list[Change]


class UnknownRecord(ValueError):
    """A record of a kind, or with a field, that only a newer release knows."""


def pack_entry(epoch: int, last_index: int, changes: Iterable[Change]) -> bytes:
    return encode((epoch, last_index, [(TAGS[type(change)], change) for change in changes]))


def unpack_entry(payload: bytes) -> Entry:
    epoch, last_index, records = decode(payload)
    return Entry(epoch, last_index, [unpack_change(tag, fields) for tag, fields in records])


def unpack_change(tag: int, fields: tuple[Any, ...]) -> Change:
    try:
        kind = KINDS[tag]
        return (
            _file_created(*fields) if kind is c.FileCreated else _with_typed_fields(kind(*fields))
        )
    except (KeyError, TypeError):
        raise UnknownRecord(f"a record with tag {tag} and {len(fields)} fields") from None


def _file_created(
    inode: int, parent: int, name: str, mtime: float, policy: tuple[Any, ...], id: int, *rest: Any
) -> Change:
    """Most of a restart's records are of this kind, so it has a quicker way of its own."""
    id = inode if id == inode else id  # They are usually equal, and can share one object.
    return c.FileCreated(inode, parent, name, mtime, shared_policy(policy), id, *rest)


def _with_typed_fields(change: Change) -> Change:
    """msgpack gives plain tuples back for the records that lie within a record."""
    match change:
        case c.DirectoryCreated() | c.Appended() | c.PolicySet():
            return change._replace(policy=shared_policy(change.policy))
        case c.MemberRegistered(number, fields):
            registration = Registration(*fields)
            contact = Contact(*registration.contact)
            return c.MemberRegistered(number, registration._replace(contact=contact))
        case c.SplitsCreated():
            return change._replace(plan=SplitPlan(*change.plan))
    return change

"""Everything that can happen to the state. These are the journal's records, a stored format."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from crail.wire.records import Contact, Enrolment, Policy, SplitPlan

# A file as it was when splits were made of it: its path, inode and size.
Input = tuple[str, int, int]


class Node(NamedTuple):
    """A file or directory. It never changes in place, so a list of nodes is a snapshot."""

    inode: int
    id: int
    parent: int
    name: str
    mtime: float
    policy: Policy
    size: int = 0
    head: bytes = b""
    blocks: tuple[bytes, ...] | None = None

    @property
    def is_dir(self) -> bool:
        return self.blocks is None


class IdsReserved(NamedTuple):
    """Every id and generation given out so far, or before the next such record, is below this."""

    ceiling: int


class Linked(NamedTuple):
    """A new node, in place of any file of its name. Its blocks were `lease`'s."""

    node: Node
    lease: int


class Appended(NamedTuple):
    inode: int
    id: int
    mtime: float
    policy: Policy
    size: int
    head: bytes
    blocks: tuple[bytes, ...]
    lease: int


class Moved(NamedTuple):
    inode: int
    parent: int
    name: str


class Removed(NamedTuple):
    inode: int


class PolicySet(NamedTuple):
    inode: int
    policy: Policy


class Recopied(NamedTuple):
    """A block has other copies now."""

    inode: int
    block: bytes


class LeaseOpened(NamedTuple):
    lease: int


class Granted(NamedTuple):
    lease: int
    blocks: tuple[bytes, ...]


class GivenBack(NamedTuple):
    lease: int
    keys: tuple[int, ...]


class LeaseLapsed(NamedTuple):
    lease: int


class Enrolled(NamedTuple):
    number: int
    enrolment: Enrolment


class DrainSet(NamedTuple):
    number: int
    draining: bool


class Forgotten(NamedTuple):
    number: int


class Answered(NamedTuple):
    """How a caller's latest call ended, for when it is asked again."""

    caller: int
    number: int
    error: Any
    result: Any


class SplitsCreated(NamedTuple):
    id: int
    name: str
    plan: SplitPlan
    inputs: tuple[Input, ...]


class SplitsRemoved(NamedTuple):
    id: int


class SplitTaken(NamedTuple):
    id: int
    ledger: str
    number: int
    holder: int


class SplitSettled(NamedTuple):
    """A split is done, or else free again."""

    id: int
    ledger: str
    number: int
    done: bool


class SplitsProgressed(NamedTuple):
    """A whole ledger, in a snapshot."""

    id: int
    ledger: str
    cursor: int
    ahead: tuple[int, ...]
    returned: tuple[int, ...]
    held: tuple[tuple[int, int], ...]


Change = tuple[Any, ...]

# A kind's tag is stored, so it is kept for good and never given to another.
_KINDS: dict[int, Callable[..., Change]] = {
    1: IdsReserved,
    2: Linked,
    3: Appended,
    4: Moved,
    5: Removed,
    6: PolicySet,
    7: Recopied,
    8: LeaseOpened,
    9: Granted,
    10: GivenBack,
    11: LeaseLapsed,
    12: Enrolled,
    13: DrainSet,
    14: Forgotten,
    15: Answered,
    16: SplitsCreated,
    17: SplitsRemoved,
    18: SplitTaken,
    19: SplitSettled,
    20: SplitsProgressed,
}
_TAGS = {kind: tag for tag, kind in _KINDS.items()}


@functools.lru_cache(maxsize=1024)
def shared_policy(policy: tuple[Any, ...]) -> Policy:
    """One object for equal policies, since every node holds one."""
    return Policy(*policy)


def to_stored(changes: list[Change]) -> list[tuple[int, Change]]:
    return [(_TAGS[type(change)], change) for change in changes]


def from_stored(tag: int, fields: tuple[Any, ...]) -> Change:
    change = _KINDS[tag](*fields)
    match change:
        case Linked((inode, id, parent, name, mtime, policy, size, head, blocks), lease):
            id = inode if id == inode else id  # One int in memory, not two.
            node = Node(inode, id, parent, name, mtime, shared_policy(policy), size, head, blocks)
            return Linked(node, lease)
        case Appended(policy=policy) | PolicySet(policy=policy):
            return change._replace(policy=shared_policy(policy))
        case Enrolled(number, enrolment):
            enrolment = Enrolment(*enrolment)
            return Enrolled(number, enrolment._replace(contact=Contact(*enrolment.contact)))
    return change

"""The calls between NameNodes, and the one that an admin makes of a member that does not lead."""

# mypy: disable-error-code=empty-body
from typing import NamedTuple

from crail.wire.calls import session_call
from crail.wire.fields import Count, Endpoint, Label


class Batch(NamedTuple):
    # The serial of the leader's record, which tells the standby when to read the arbiter again.
    serial: int
    entries: tuple[bytes, ...]
    # The next entry of a snapshot, which an empty one ends. The `entries` come after all of it.
    snapshot: bytes | None
    # Whether the next `fetch` should wait until the entries are on the disk.
    must_sync: bool
    # The leader has stopped serving for good, and this standby is to take over.
    is_invited: bool


@session_call
def follow(
    member: tuple[Label, Endpoint, Endpoint], epoch: Count, position: tuple[Count, Count]
) -> int | None:
    """Makes this connection a standby's.

    If a snapshot must replace its journal, this returns about how many bytes that will take.
    """


@session_call
def fetch(held: Count, synced: Count) -> Batch:
    """Confirms the last batch, promises not to take over yet, and waits a moment for the next."""


@session_call
def promote() -> None:
    """Has a member lead with what it has, although it may lack acknowledged changes."""

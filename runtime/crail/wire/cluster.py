"""The NameNode's calls for DataNodes, ObjectServers and admins."""

# mypy: disable-error-code=empty-body
from typing import Annotated, NamedTuple

from pydantic import Field

from crail.wire import limits
from crail.wire.blocks import Run
from crail.wire.calls import call, session_call, update
from crail.wire.fields import Batch, Count, Endpoint, Label, Path, Tier
from crail.wire.records import Contact, Peer
from crail.wire.status import Locality, Status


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


# DataNodes


@update(once=False, uses_reserve=True, always_synced=True)
def join(registration: Registration, rebooted: bool, needs_audit: bool) -> tuple[int, bool]:
    """Starts a session, and returns its id and whether writes must wait for a sync.

    An audit has each of the member's copies checked, while it serves.
    """


@session_call
def heartbeat(session: Count, sequence: Count, disk_fails: bool, tls: bool) -> Commands:
    """Confirms the last reply's commands, and waits a moment for more. `sequence` counts from 0."""


@update(once=False, uses_reserve=True)
def report(session: Count, outcomes: Batch[tuple[Count, bool | None]]) -> None:
    """For each job, by its generation: whether the copy is good, or None after a disk's error."""


@call
def lease_is_live(alias: Count) -> bool: ...


# ObjectServers and admins


@session_call
def announce(address: Endpoint, tls: bool) -> None:
    """An ObjectServer is listed for as long as it repeats this every few seconds."""


@session_call
def object_servers() -> tuple[str, ...]: ...


@session_call
def damaged_blocks(inode: Count) -> tuple[int, ...]:
    """Where those of a file's blocks begin whose last copy has been found damaged."""


@call
def peers() -> tuple[Peer, ...]: ...


@call
def locality(path: Path) -> Locality:
    """Other calls are served meanwhile, as for `usage`."""


@call
def hand_over(session: Count) -> int:
    """Says that the DataNode is about to stop. It asks again until nothing is left to wait for."""


@call
def expect_restart(member: Label) -> None:
    """Says that this DataNode's next stop keeps its arena, so that it needs no handover."""


@call
def status() -> Status: ...


@update(once=False, uses_reserve=True, always_synced=True)
def set_draining(member: Label, draining: bool) -> None: ...


@session_call
def forget_namenode(name: Endpoint) -> None:
    """Stops listing a NameNode that is away. Any other is refused with EBUSY."""

"""What the NameNode reports to admins and the operator."""

from typing import Literal, NamedTuple

MemberState = Literal["live", "draining", "drained", "dead"]
NameNodeRole = Literal["leader", "standby", "catching-up", "away"]
ShownState = Literal[MemberState, "joining", "failing"]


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


class Locality(NamedTuple):
    """Where the blocks at or beneath a path lie. For a large tree the figures are estimates."""

    size: int
    """Their bytes, whatever the number of copies."""
    hosts: dict[str, int]
    """How many of those can be read at each location."""

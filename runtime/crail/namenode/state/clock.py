"""The counters that the state's parts share: where it stands, and how large it is."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Clock:
    # Rises each time that a NameNode takes the lead.
    epoch: int = 0
    # The number of the latest change. It counts from the cluster's first, across all epochs.
    index: int = 0
    # Seconds for which this process has been serving. Leases and silences are measured by it,
    # so that an outage of the NameNode does not count against anyone else.
    uptime: float = 0.0
    # A ttl is measured in steady time, which is the wall clock's without the steps that it has
    # taken. This is their sum. So a clock that is set, rightly or wrongly, removes no file early.
    wall_offset: float = 0.0
    # The steady time at which this host's monotonic clock read 0, once a leader has compared them.
    monotonic_zero: float | None = None
    # The steady time of the last change that had a time. A restart never goes back before it.
    last_change: float = 0.0

    def note_change(self, wall: float) -> float:
        """Returns the change's steady time."""
        # Keeping the same object saves memory for each file.
        self.last_change = wall - self.wall_offset if self.wall_offset else wall
        return self.last_change


@dataclass(slots=True)
class Footprint:
    """Estimates, in bytes, and the number of files and directories."""

    nodes: int = 0
    memory: int = 0
    snapshot: int = 0
    # The part of `memory` that holds the contents of small files.
    small_values: int = 0
    # Memory beside `memory`, which no change accounts for. A leader measures it now and then.
    working: int = field(default=0, compare=False)

    @property
    def in_use(self) -> int:
        return self.memory + self.working

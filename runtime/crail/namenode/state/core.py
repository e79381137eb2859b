"""The NameNode's state, and the one way in which it changes.

Whatever must outlast a restart changes only by applying one of the records in `changes`. A leader
decides on a change and `record`s it, which leaves it for the journal. Replay hands the same changes
to `apply`, and so builds the same state. What can be worked out again, such as free space, is not
journalled, and exists only once `take_lead` has been called.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from crail.namenode.state import changes as c
from crail.namenode.state import sizes
from crail.namenode.state.blockpool import BlockPool
from crail.namenode.state.changes import Change
from crail.namenode.state.clock import Clock, Footprint
from crail.namenode.state.namespace import Namespace
from crail.namenode.state.pending import Pending
from crail.namenode.state.presence import Presence
from crail.namenode.state.retries import RetryCache
from crail.namenode.state.splitsets import SplitSets
from crail.namenode.state.tree import ROOT

_ID_RANGE = 1 << 26


@dataclass(frozen=True)
class StoreSettings:
    # None gives new files the default, which follows the hosts: see `Placement.wanted`.
    replication: int | None = None
    block_size: int = 1 << 20
    memory: int = 1 << 30
    lease_seconds: float = 20.0
    dead_seconds: float = 10.0
    scrub_seconds: float = 7 * 86400.0


class State:
    def __init__(self, settings: StoreSettings) -> None:
        self.settings = settings
        self.clock = Clock()
        self.footprint = Footprint()
        self.pool = BlockPool(self.clock, self.footprint)
        self.names = Namespace(self.pool, self.clock, self.footprint)
        self.backings, self.caches = self.names.backings, self.names.caches
        self.pending = Pending(self.names, self.footprint)
        self.splits = SplitSets(self.clock, self.footprint)
        self.retries = RetryCache(self.clock, settings.memory // 8)
        self.presence = Presence(self.clock)
        # The changes that have been recorded and not yet journalled. The last has `clock.index`.
        self.unwritten: list[Change] = []
        self._last_id = self._id_ceiling = ROOT + 1
        # Every id from an earlier epoch is below this.
        self.first_id = 0
        self._appliers: dict[type, Callable[..., None]] = {
            c.IdsReserved: self._ids_reserved,
            c.ClockStepped: self._clock_stepped,
            c.LeaseLapsed: self._lease_lapsed,
            c.MemberForgotten: self._member_forgotten,
            **self.pool.appliers,
            **self.names.appliers,
            **self.pending.appliers,
            **self.splits.appliers,
            **self.retries.appliers,
        }

    def apply(self, change: Change) -> None:
        self._appliers[type(change)](*change)

    def record(self, change: Change) -> None:
        """Applies a new change, and leaves it for the journal."""
        self.clock.index += 1
        self._appliers[type(change)](*change)
        self.unwritten.append(change)

    def take_lead(self, now: float, epoch: int | None = None) -> None:
        """Begins a new epoch. What this records must be committed before anyone is served."""
        self.clock.epoch = epoch or self.clock.epoch + 1
        self.names.sweep()
        self.names.settle()
        self.pool.take_lead(now)
        # Going by the time keeps ids unique even if an admin has cut a damaged journal short.
        self._last_id = max(self._id_ceiling, int(now * 1e6))
        self.first_id = self._last_id + 1
        self.record(c.IdsReserved(self._last_id + _ID_RANGE))

    def new_id(self) -> int:
        """An unused number, for an inode, version, lease, session or generation."""
        self._last_id += 1
        # Reserve more when half are left. Those last for minutes, and a commit takes milliseconds.
        if self._id_ceiling - self._last_id < _ID_RANGE // 2:
            self.record(c.IdsReserved(self._last_id + _ID_RANGE))
        return self._last_id

    def snapshot(self) -> Iterator[Change]:
        """Changes that rebuild the state as it is now, whatever happens while they are read."""
        first = (
            [c.IdsReserved(self._id_ceiling)],
            self.pool.snapshot(),
            list(self.splits.snapshot()),
            self.pending.snapshot(),
        )
        # The offset comes last, so that it is not taken off the times of the nodes.
        last = [c.ClockStepped(self.clock.wall_offset, self.clock.last_change)]
        return itertools.chain(*first, self.retries.snapshot(), self.names.snapshot(), last)

    def measure_working_memory(self) -> None:
        """Adds up what a leader holds beside the files, leases and splits."""
        members = self.pool.members.values()
        self.footprint.working = (
            self.retries.memory
            + sizes.HOLD * self.names.holders.total
            + sizes.RECENCY * sum(map(len, self.caches.orders))
            + sizes.LAYOUT * len(self.pool.layouts)
            + sizes.RECLAIM * sum(len(member.reclaims) for member in members)
            + sizes.FREE_RUN * sum(member.free.runs for member in members if member.free)
        )

    def _lease_lapsed(self, lease: int) -> None:
        self.pool.lapse(lease)
        for draft in self.names.drafts.of_lease(lease):
            self.names.drafts.drop(draft.id)

    def _ids_reserved(self, ceiling: int) -> None:
        self._id_ceiling = ceiling

    def _clock_stepped(self, offset: float, last_change: float) -> None:
        self.clock.wall_offset, self.clock.last_change = offset, last_change

    def _member_forgotten(self, number: int) -> None:
        # The leader had emptied the trash. In replay, files there may still name this member.
        self.names.sweep()
        self.pool.forget(number)

"""Who leads: one member's decisions. It does no I/O, and time is passed in.

The arbiter fences nobody, since a leader that was stopped wakes up still believing. It only keeps a
record that changes by compare-and-swap, and the members fence each other:

1. A change is acknowledged, or shown, only when every member in sync has it (`standbys`).
2. Only a member in sync takes over, with the next epoch. It follows no earlier epoch after that,
   so the old leader can have nothing more acknowledged.
3. A leader answers only while every standby's promise lasts, and a successor waits out its own.
4. A member's id belongs to its journal, so one that may have lost changes is no longer in sync.

If the record is deleted, or restored from a backup, the members sign a record that has no leader.
The last leader writes it anew once all who could have succeeded it have signed with no later epoch.
"""

import enum
import math
from collections.abc import Iterable
from typing import NamedTuple

from crail.namenode.replication import timing
from crail.namenode.replication.standbys import Standbys
from crail.wire.leadership import NameNode, Record

_MOST_MEMBERS = 8


class Role(enum.Enum):
    FOLLOWER = "It follows the record's leader, or waits for one."
    ELECTED = "The record names it, and it waits until its last promise has run out."
    LEADER = "It serves, whenever its standbys' promises allow."
    RESIGNED = "It has stopped serving for good, so that a standby need not wait."


class Memory(NamedTuple):
    """What a member keeps beside its journal. It must be stored before each swap is sent."""

    id: str
    # The newest record that it has seen.
    record: Record | None = None
    # If that names it as the leader: the others who may be in sync, or have a claim on a promise.
    rivals: tuple[str, ...] = ()
    has_journal: bool = False

    @property
    def was_alone(self) -> bool:
        """Whether it led with no standby, so that nobody can have taken over since."""
        return self.record is not None and self.record.leader == self.id and not self.rivals

    def after_losing_unsynced(self, new_id: str) -> "Memory":
        """One that was alone has lost no more than its --sync allows, and nobody else has more."""
        return self if self.was_alone else self._replace(id=new_id)

    def with_journal(self, is_empty: bool, new_id: str) -> "Memory":
        """An empty journal keeps the id only if it never had anything to lose."""
        if is_empty:
            return Memory(new_id if self.has_journal else self.id)
        return self._replace(has_journal=True)


class Log(NamedTuple):
    """What the protocol needs to know of a journal that is loaded."""

    cluster: str
    epoch: int
    is_empty: bool


class Swap(NamedTuple):
    version: str
    record: Record


class Failover:
    def __init__(self, me: NameNode, memory: Memory, may_found: bool, now: float) -> None:
        """`may_found` allows an empty journal to begin a new cluster."""
        self.me = me
        self.role = Role.FOLLOWER
        # The newest record that it has seen. `found` is what the arbiter had when it was last read.
        self.record = memory.record
        self.found: Record | None = None
        # None while the state is being loaded.
        self.log: Log | None = None
        self.standbys = Standbys()
        # Set while an admin wants it to lead with what it has. A leader that turns up ends that.
        self.accepts_loss = False
        self._may_found = may_found
        self._has_journal = memory.has_journal
        self._rivals = set(memory.rivals)
        self._version: str | None = None
        # The swaps of this version that have been sent. Any one of them may still land.
        self._proposals: set[Record] = set()
        # The process before this one may have just given a promise.
        is_free = memory.record is None or memory.was_alone
        self._promised_until = -math.inf if is_free else now + timing.PROMISE
        self._heard_at = now
        self._is_connected = self._is_refused = self._is_invited = False
        self._forgotten: set[str] = set()

    @property
    def memory(self) -> Memory:
        return Memory(self.me.id, self.record, tuple(sorted(self.rivals)), self._has_journal)

    @property
    def rivals(self) -> set[str]:
        return self.standbys.successors if self.is_leader else self._rivals

    @property
    def is_leader(self) -> bool:
        return self.role in (Role.LEADER, Role.RESIGNED)

    @property
    def is_following(self) -> bool:
        return self._is_connected

    @property
    def is_in_sync(self) -> bool:
        return self.record is not None and self.me.id in self.record.in_sync

    @property
    def is_foreign(self) -> bool:
        """Whether the arbiter has another cluster's record."""
        known = self.record or self.log
        if self.found is None or known is None or (known is self.log and self._is_blank):
            return False
        return self.found.cluster != known.cluster

    @property
    def has_read(self) -> bool:
        return self._version is not None

    @property
    def leader_to_follow(self) -> NameNode | None:
        record = self.record
        if self.role is not Role.FOLLOWER or record is None or record.leader == self.me.id:
            return None
        return record.member(record.leader)

    @property
    def successor(self) -> str | None:
        """For a leader: the id of the standby that is best placed to take over."""
        in_sync = self.record.in_sync if self.record else ()
        ready = [standby for standby in self.standbys.connected() if standby.member.id in in_sync]
        best = max(ready, key=lambda standby: (standby.held, standby.heard_at), default=None)
        return best.member.id if best else None

    def loaded(self, log: Log, now: float) -> None:
        """The journal has been replayed, replaced by a snapshot, or given its first entry."""
        self.log, self._has_journal, self._heard_at = log, not log.is_empty, now

    def observe(self, version: str, found: Record | None, now: float) -> None:
        """Takes what was read from the arbiter, or swapped in. Each must be later than the last."""
        has_moved, was_proposed = version != self._version, found in self._proposals
        self._version, self.found = version, found
        if has_moved:
            self._proposals.clear()
        if found is None or not self._is_current(found):
            return
        before, self.record = self.record, found
        if before is None or (before.epoch, before.leader) != (found.epoch, found.leader):
            self._begin_epoch(was_proposed, now)
        elif self.is_leader and has_moved:
            self.standbys.settled(self._others(found.in_sync))
            self.accepts_loss = False
            self._forgotten &= {member.name for member in found.members}

    def heard(self, epoch: int, now: float) -> bool:
        """A message has come from the leader of `epoch`. Returns whether it may be taken."""
        if not self._follows(epoch):
            return False
        self._heard_at = now
        # A leader that has resigned needs no promise, and one would only delay the takeover.
        if not self._is_invited:
            self._promised_until = now + timing.PROMISE
        self._is_connected, self._is_refused, self.accepts_loss = True, False, False
        return True

    def lost_leader(self, epoch: int, is_refused: bool) -> None:
        """`is_refused` says that its host answered, so there is no need to wait for it for long."""
        if self._follows(epoch):
            self._is_connected, self._is_refused = False, is_refused

    def invited(self, epoch: int) -> None:
        """The leader has resigned in this member's favour, which frees it of its promise."""
        if self._follows(epoch):
            self._promised_until, self._is_invited = -math.inf, True

    def begin_leading(self, now: float) -> int | None:
        """Returns the epoch in which it is to lead from now on, if that time has come."""
        if self.role is not Role.ELECTED or self.log is None or now < self._promised_until:
            return None
        assert self.record is not None
        self.role, self.standbys = Role.LEADER, Standbys()
        return self.record.epoch

    def resign(self) -> str | None:
        """Returns the id of the standby that should be invited to take over, if there is one."""
        self.role = Role.RESIGNED
        return self.successor

    def stand_down(self) -> None:
        """Ends its time as the leader. If nobody else takes over, it may again, in a new epoch."""
        if self.is_leader:
            # Its state has more than the journal's changes, so it is loaded again.
            self.role, self._rivals, self.log = Role.FOLLOWER, self.standbys.successors, None

    def forget(self, name: str) -> None:
        self._forgotten.add(name)

    def propose(self, now: float, wall: float) -> Swap | None:
        """The swap to send now, if any. Its outcome goes to `observe` when it is known."""
        if self._version is None or self.log is None or self.is_foreign:
            return None
        if self.role is Role.LEADER:
            record = self._as_leader()
        else:
            record = self._as_follower(self.log, now, wall) if self.role is Role.FOLLOWER else None
        if record is None:
            return None
        self._proposals.add(record)
        if self.is_leader:
            self.standbys.proposed(self._others(record.in_sync))
        elif record.leader and self.record is not None:
            self._rivals |= self._others((self.record.leader, *self.record.in_sync))
        return Swap(self._version, record)

    @property
    def _is_blank(self) -> bool:
        """Whether nothing ties it to one cluster yet."""
        return self._may_found and not self._has_journal

    @property
    def _log_epoch(self) -> int:
        return self.log.epoch if self.log else 0

    def _begin_epoch(self, is_mine: bool, now: float) -> None:
        self.stand_down()
        self.role = Role.ELECTED if is_mine else Role.FOLLOWER
        self._heard_at = now
        self._is_connected = self._is_refused = self._is_invited = self.accepts_loss = False
        if self.record is not None and self.record.leader != self.me.id:
            self._rivals = set()

    def _follows(self, epoch: int) -> bool:
        return self.role is Role.FOLLOWER and self.record is not None and epoch == self.record.epoch

    def _is_current(self, found: Record) -> bool:
        """Whether a record is this cluster's, has a leader, and is no older than what is known."""
        if self.is_foreign or not found.leader:
            return False
        if self.record is None:
            return not self._has_journal or found.leader == self.me.id
        if found.epoch < self._log_epoch and found.leader != self.me.id:
            return False
        return (found.epoch, found.serial) >= (self.record.epoch, self.record.serial)

    def _as_leader(self) -> Record | None:
        assert self.record is not None
        is_lost = self.found != self.record
        if is_lost and not (self.accepts_loss or self._all_have_signed()):
            return None
        connected = self.standbys.connected()
        in_sync = (self.me.id, *sorted(s.member.id for s in connected if s.is_caught_up))
        members = self._members([self.me, *(standby.member for standby in connected)])
        wanted = self.record._replace(in_sync=in_sync, members=members)
        # A swap that may still land is made harmless by moving the version on.
        if wanted == self.record and not (is_lost or self._proposals):
            return None
        return wanted._replace(serial=self._latest()[1] + 1)

    def _as_follower(self, log: Log, now: float, wall: float) -> Record | None:
        # A journal from outside may be a backup, and DataNodes may have seen any epoch since. The
        # time of day is beyond them all.
        if self.accepts_loss and not log.is_empty and now - self._heard_at >= timing.PROMISE:
            return self._takeover(log, int(wall))
        if self.record is None:
            if self.found is not None or (log.is_empty and not self._may_found):
                return None
            return self._takeover(log, 0 if log.is_empty else int(wall))
        if self.found == self.record:
            return self._takeover(log) if self.is_in_sync and self._is_time(now) else None
        if self.record.leader == self.me.id and self._all_have_signed():
            return self._takeover(log)
        return None if log.is_empty else self._signature(log)

    def _is_time(self, now: float) -> bool:
        assert self.record is not None
        if self._is_invited or self.record.in_sync == (self.me.id,):
            return True
        if self.record.leader == self.me.id:
            return now - self._heard_at >= timing.PROMISE + timing.HEAD_START
        return now - self._heard_at >= (
            timing.PROMISE if self._is_refused else timing.LEADER_SILENCE
        )

    def _takeover(self, log: Log, least_epoch: int = 0) -> Record:
        """The others rejoin once they are known to have nothing that this member lacks."""
        epoch, serial = self._latest()
        cluster = self.record.cluster if self.record else log.cluster
        me, members = self.me.id, self._members([self.me])
        return Record(cluster, serial + 1, max(epoch + 1, least_epoch), me, (me,), members)

    def _signature(self, log: Log) -> Record | None:
        signed = self._signatures()
        if self.me in signed:
            return None
        epoch, serial = self._latest()
        members = (*(member for member in signed if member.id != self.me.id), self.me)
        return Record(log.cluster, serial + 1, epoch, "", (), members[-_MOST_MEMBERS:])

    def _signatures(self) -> tuple[NameNode, ...]:
        return self.found.members if self.found and not self.found.leader else ()

    def _all_have_signed(self) -> bool:
        assert self.record is not None
        if self.found and self.found.epoch > max(self.record.epoch, self._log_epoch):
            return False
        return self.rivals <= {member.id for member in self._signatures()}

    def _latest(self) -> tuple[int, int]:
        """The highest epoch and serial that it knows of."""
        records = [record for record in (self.record, self.found) if record]
        epochs = [self._log_epoch, *(record.epoch for record in records)]
        return max(epochs), max((record.serial for record in records), default=0)

    def _members(self, present: list[NameNode]) -> tuple[NameNode, ...]:
        """Those that are away stay listed, until another has their name or they are forgotten."""
        ids, names = {m.id for m in present}, {m.name for m in present} | self._forgotten
        listed = self.record.members if self.record else ()
        away = [member for member in listed if member.id not in ids and member.name not in names]
        room = max(_MOST_MEMBERS - len(present), 0)
        return tuple(sorted([*present, *away[:room]], key=lambda member: (member.name, member.id)))

    def _others(self, ids: Iterable[str]) -> set[str]:
        return set(ids) - {self.me.id}

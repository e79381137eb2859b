"""One DataNode, as the NameNode sees it.

Each of its pages is free, owned by a block, or retired. Readers and writers reach pages without
asking anyone, so a retired page becomes free only when its release is committed, and the DataNode
has cut off any writer that might still reach it. A late reader does no harm: its check fails.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from crail.namenode.state.freelist import FreeList
from crail.wire.arena import PAGE
from crail.wire.blocks import Copy, Run
from crail.wire.cluster import Commands, Job, Registration
from crail.wire.records import Peer
from crail.wire.status import MemberState, MemberStatus

_RECLAIMS_AT_ONCE = 2048
_JOBS_AT_ONCE = 32


class ReclaimCommand(NamedTuple):
    """A fence to send, or pages that are free once the fences before them are confirmed.

    It is due when the journal is committed up to index `after`.
    """

    after: int
    fence: tuple[int, int] | None
    pages: Run | None


class Task(NamedTuple):
    """A job that a member has yet to report on: making the copy `target` or, if None, a check."""

    inode: int
    start: int
    size: int
    target: Copy | None
    # The pages of a copy that was released during its check. A check may mend their stamps, so
    # they are not reclaimed until it is over.
    released: tuple[Run, ...] = ()
    # The generation of an unreadable copy, which is dropped if this check finds its own good.
    instead_of: int = 0


@dataclass(eq=False)
class Member:
    number: int
    registration: Registration
    draining: bool = False
    used_pages: int = 0
    # Those of them whose blocks are `DISPOSABLE`.
    cached_pages: int = 0
    # None while the journal is replayed: what is free is worked out afterwards.
    free: FreeList | None = None
    retired_pages: int = 0
    reclaims: deque[ReclaimCommand] = field(default_factory=deque)
    # How many of the first `reclaims` went out in the last reply. The next heartbeat confirms them.
    reclaims_sent: int = 0
    tasks: dict[int, Task] = field(default_factory=dict)
    unsent_jobs: deque[Job] = field(default_factory=deque)
    # The steps that have its copies checked, from its joining until the last has been reported.
    audit: Iterator[None] | None = None
    session: int = 0
    # The number that its next heartbeat must carry.
    sequence: int = 0
    online: bool = False
    # Whether it has been online since this NameNode started.
    was_online: bool = False
    # It takes no new blocks and its copies are made anew elsewhere, but it may still serve reads.
    disk_fails: bool = False
    tls: bool = True
    heard_at: float = 0.0
    # It has been silent for so long that its blocks are copied anew elsewhere.
    dead: bool = False
    # It has been silent for so long that clients no longer wait for it.
    lost: bool = False
    # Bytes that a drain or a handover cannot move, for lack of room elsewhere.
    lacking: int = 0
    # When it said that it is about to stop. From then on it takes no new blocks.
    stopping_since: float | None = None
    # Until then, a stop is known to be a restart that keeps its arena.
    restarts_until: float = 0.0

    @property
    def pages(self) -> int:
        return self.registration.capacity // PAGE

    @property
    def is_staying(self) -> bool:
        """Whether its copies can be counted on, so that they need no replacement."""
        return not (self.dead or self.draining or self.disk_fails)

    @property
    def is_stopping(self) -> bool:
        return self.stopping_since is not None

    @property
    def is_rejoining(self) -> bool:
        """Whether it is yet to connect to a NameNode that has just started, and still has time."""
        return not (self.was_online or self.dead)

    @property
    def state(self) -> MemberState:
        settled = not (self.online and self.reclaims)
        if self.draining and not self.used_pages and not self.tasks and settled:
            return "drained"
        if not self.online:
            return "dead"
        return "draining" if self.draining else "live"

    def has_free(self, pages: int) -> bool:
        return self.free is not None and self.free.fits(pages)

    def will_have_free(self, pages: int) -> bool:
        if self.free is None:
            return False
        soon = self.retired_pages and self.free.pages + self.retired_pages >= pages
        return bool(soon) or self.free.fits(pages)

    def take(self, pages: int, generation: int) -> Copy:
        assert self.free is not None
        return Copy(self.number, generation, self.free.take(pages))

    def retire(self, runs: Iterable[Run], after: int) -> None:
        if self.free is not None:
            for run in runs:
                self.reclaims.append(ReclaimCommand(after, None, run))
                self.retired_pages += run[1]

    def retire_copy(self, copy: Copy, after: int) -> None:
        if task := self.tasks.get(copy.generation):
            self.tasks[copy.generation] = task._replace(released=copy.runs)
            self.retired_pages += sum(pages for _, pages in copy.runs)
        else:
            self.retire(copy.runs, after)

    def end_task(self, generation: int, after: int) -> Task | None:
        """The caller must keep or retire its target."""
        if task := self.tasks.pop(generation, None):
            self.reclaims += (ReclaimCommand(after, None, run) for run in task.released)
        return task

    def fence(self, lease: int, ticket: int, after: int) -> None:
        # One without a session needs no command, since a DataNode cuts all writers when it joins.
        if self.session:
            self.reclaims.append(ReclaimCommand(after, (lease, ticket), None))

    def has_commands(self, committed: int) -> bool:
        return bool(self.unsent_jobs) or (
            bool(self.reclaims) and self.reclaims[0].after <= committed
        )

    def commands(self, committed: int) -> Commands:
        """What is due. Reclaims stay queued until the next heartbeat confirms them."""
        due: list[ReclaimCommand] = []
        for command in self.reclaims:
            if command.after > committed or len(due) == _RECLAIMS_AT_ONCE:
                break
            due.append(command)
        self.reclaims_sent = len(due)
        count = min(len(self.unsent_jobs), _JOBS_AT_ONCE)
        return Commands(
            fences=tuple(command.fence for command in due if command.fence),
            jobs=tuple(self.unsent_jobs.popleft() for _ in range(count)),
            audit_is_over=self.audit is None,
        )

    def begin_session(self, session: int) -> None:
        self.session, self.sequence, self.dead, self.lost = session, 0, False, False
        self.restarts_until = 0.0
        # A join is committed before its reply, and the DataNode then cuts every writer. So its
        # first heartbeat confirms what is queued, and it comes online with room.
        self.reclaims_sent = min(len(self.reclaims), _RECLAIMS_AT_ONCE)

    def confirm_reclaims(self) -> None:
        assert self.free is not None
        for _ in range(self.reclaims_sent):
            if run := self.reclaims.popleft().pages:
                self.free.give(*run)
                self.retired_pages -= run[1]
        self.reclaims_sent = 0

    def peer(self) -> Peer:
        me = self.registration
        state = self.online, self.lost, self.is_rejoining
        return Peer(self.number, me.id, me.incarnation, me.location, me.contact, *state)

    def status(self) -> MemberStatus:
        me = self.registration
        return MemberStatus(
            id=me.id,
            name=me.name,
            location=me.location,
            rack=me.rack,
            tier=me.tier,
            state=self.state,
            capacity=self.pages * PAGE,
            used=self.used_pages * PAGE,
            lacking=min(self.lacking, self.used_pages * PAGE) if self.draining else 0,
            address=me.contact.address,
            transports=("tcp", "shm", "rdma") if me.contact.rdma else ("tcp", "shm"),
            rejoining=self.is_rejoining,
            disk_fails=self.disk_fails and self.online,
            # Either count can run ahead of the other, while the pool has a backlog.
            cached=max(0, min(self.cached_pages, self.used_pages)) * PAGE,
        )

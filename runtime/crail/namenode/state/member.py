"""One DataNode, as the NameNode sees it.

A page is free, owned by a block, or retired. A retired page becomes free only when its release is
synced, the DataNode has cut any writer that might still reach it, and its stamp is wiped.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from crail.namenode.state.space import Space
from crail.wire.arena import PAGE
from crail.wire.blocks import Copy, Run
from crail.wire.records import Enrolment, Job, MemberState, MemberStatus, Orders, Peer

_CHORES_PER_ORDER = 2048
_JOBS_PER_ORDER = 32


class Chore(NamedTuple):
    """A fence or a wipe, which is due once the journal is synced up to change number `after`."""

    after: int
    fence: tuple[int, int] | None
    wipe: Run | None


class Task(NamedTuple):
    """A job that a member has yet to report on. A `target` is a copy being made; else a check."""

    inode: int
    start: int
    target: Copy | None


@dataclass(eq=False)
class Member:
    number: int
    enrolment: Enrolment
    draining: bool = False
    used_pages: int = 0
    # None while the journal is replayed: what is free is worked out afterwards.
    space: Space | None = None
    retired_pages: int = 0
    chores: deque[Chore] = field(default_factory=deque)
    chores_sent: int = 0
    tasks: dict[int, Task] = field(default_factory=dict)
    unsent_jobs: deque[Job] = field(default_factory=deque)
    session: int = 0
    turn: int = 0
    online: bool = False
    heard_at: float = 0.0
    # Silent for so long that its copies are made again, and so long that nobody waits for it.
    gone: bool = False
    lost: bool = False
    lacking: int = 0

    @property
    def pages(self) -> int:
        return self.enrolment.capacity // PAGE

    @property
    def takes_blocks(self) -> bool:
        return self.online and not self.draining

    @property
    def state(self) -> MemberState:
        settled = not (self.online and self.chores)
        if self.draining and not self.used_pages and not self.tasks and settled:
            return "drained"
        if not self.online:
            return "dead"
        return "draining" if self.draining else "live"

    def has_free(self, pages: int) -> bool:
        return self.space is not None and self.space.fits(pages)

    def will_have_free(self, pages: int) -> bool:
        if self.space is None:
            return False
        soon = self.retired_pages and self.space.pages + self.retired_pages >= pages
        return bool(soon) or self.space.fits(pages)

    def take(self, pages: int, generation: int) -> Copy:
        assert self.space is not None
        return Copy(self.number, generation, self.space.take(pages))

    def retire(self, runs: Iterable[Run], after: int) -> None:
        if self.space is not None:
            for run in runs:
                self.chores.append(Chore(after, None, run))
                self.retired_pages += run[1]

    def fence(self, lease: int, ticket: int, after: int) -> None:
        # Without a session there is nothing to order: a DataNode cuts all writers when it joins.
        if self.session:
            self.chores.append(Chore(after, (lease, ticket), None))

    def has_orders(self, synced: int) -> bool:
        return bool(self.unsent_jobs) or (bool(self.chores) and self.chores[0].after <= synced)

    def orders(self, synced: int) -> Orders:
        """What is due. The chores stay queued until they are confirmed."""
        due: list[Chore] = []
        for chore in self.chores:
            if chore.after > synced or len(due) == _CHORES_PER_ORDER:
                break
            due.append(chore)
        self.chores_sent = len(due)
        count = min(len(self.unsent_jobs), _JOBS_PER_ORDER)
        return Orders(
            fences=tuple(chore.fence for chore in due if chore.fence),
            wipes=tuple(chore.wipe for chore in due if chore.wipe),
            jobs=tuple(self.unsent_jobs.popleft() for _ in range(count)),
        )

    def confirm_chores(self) -> None:
        assert self.space is not None
        for _ in range(self.chores_sent):
            if run := self.chores.popleft().wipe:
                self.space.give(*run)
                self.retired_pages -= run[1]
        self.chores_sent = 0

    def peer(self) -> Peer:
        me = self.enrolment
        return Peer(
            self.number, me.id, me.incarnation, me.location, me.contact, self.online, self.lost
        )

    def status(self) -> MemberStatus:
        me = self.enrolment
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
        )

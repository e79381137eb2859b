"""Has copies checked in the background, to find the damage that no reader meets.

The scrub goes over all copies once in a long while. An audit goes over one member's at once, when
a reboot may have lost some of them.
"""

from collections.abc import Iterator

from crail.namenode.state.core import State
from crail.namenode.state.member import Member
from crail.namenode.state.repair import Repair, all_blocks

_STEP = 500
# Both wait for a member with this many tasks, so that repairs never queue behind it.
_BUSY, _BUSY_IN_AUDIT = 4, 24
_RECHECK_SECONDS = 60.0


class Scrub:
    def __init__(self, state: State, repair: Repair, now: float) -> None:
        self._state = state
        self._repair = repair
        # The time of day says where to begin, so restarts do not keep it from the later files.
        self._blocks = all_blocks(state, skipped=now / state.settings.scrub_seconds % 1)
        self._next = next(self._blocks, None)
        # How many nodes and blocks are due.
        self._due = 0.0
        self._stepped_at = self._rechecked_at = state.clock.uptime

    def step(self) -> None:
        """Queues the checks that have fallen due since the last step."""
        state, period = self._state, self._state.settings.scrub_seconds
        elapsed, self._stepped_at = state.clock.uptime - self._stepped_at, state.clock.uptime
        if state.clock.uptime - self._rechecked_at > min(_RECHECK_SECONDS, period):
            self._rechecked_at = state.clock.uptime
            self._repair.recheck_damaged()
        work = len(state.names.nodes) + state.pool.layouts.total()
        self._due = min(_STEP, self._due + work * elapsed / period)
        while self._due >= 1 and self._check_next():
            self._due -= 1
            try:
                self._next = next(self._blocks)
            except StopIteration:
                self._blocks, self._next = all_blocks(state), None

    def begin_audit(self, member: Member) -> None:
        member.audit = self._audit(member)

    def step_audits(self) -> None:
        for member in self._state.pool.members.values():
            if member.audit and member.online and next(member.audit, True):
                member.audit = None

    def _audit(self, member: Member) -> Iterator[None]:
        """Yields after a few milliseconds of work, and to wait for the member."""
        for count, listed in enumerate(all_blocks(self._state), 1):
            if count % _STEP == 0:
                yield
            if listed and any(copy.member == member.number for copy in listed[1].copies):
                while len(member.tasks) >= _BUSY_IN_AUDIT:
                    yield
                # The block may have changed during a pause.
                if found := self._repair.block_at(listed[0].inode, listed[1].start):
                    for copy in found[1].copies:
                        if copy.member == member.number:
                            self._repair.check(found[0].inode, found[1], copy)
        for generation in list(member.tasks):
            while generation in member.tasks:
                yield

    def _check_next(self) -> bool:
        """False if it has to wait for a member."""
        if self._next is None:
            return True
        found = self._repair.block_at(self._next[0].inode, self._next[1].start)
        if found is None:
            return True
        file, block = found
        if any(len(self._state.pool.members[copy.member].tasks) >= _BUSY for copy in block.copies):
            return False
        for copy in block.copies:
            self._repair.check(file.inode, block, copy)
        return True

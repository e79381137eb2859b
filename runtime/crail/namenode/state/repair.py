"""Keeps blocks at their number of good copies: after a loss, for a drain, and after a check.

Nothing here is journalled until a block's copies change, so after a restart the need is found
afresh. A copy is dropped only in favour of another, and the last one is kept even if it is damaged:
most of its pages may still be good, and a disk that fails today may read tomorrow.
"""

import enum
import functools
import itertools
from collections import Counter
from collections.abc import Iterator

from crail.namenode.state import changes as c
from crail.namenode.state.blockpool import Layout, layout_of
from crail.namenode.state.core import State
from crail.namenode.state.member import Member, Task
from crail.namenode.state.nodes import File
from crail.namenode.state.placement import CopyRule
from crail.wire import limits
from crail.wire.arena import PAGE, pages_for
from crail.wire.blocks import Block, Copy, unpack_block
from crail.wire.records import Job

_TASKS_PER_MEMBER = 32
_STEP = 1500
# Beyond this many damaged blocks, only `crail fsck --verify` counts them all.
_MOST_DAMAGED = 2000
_REST_SECONDS = 0.5


class Need(enum.Enum):
    ANOTHER_COPY = enum.auto()
    FEWER_COPIES = enum.auto()


class Repair:
    def __init__(self, state: State) -> None:
        self._state = state
        # The inode and start of each block whose last copy was found damaged, oldest check first.
        self.damaged: dict[tuple[int, int], None] = {}
        self._pass: Iterator[bool] | None = None
        self._next_pass_at = 0.0
        self._work_left = 0

    def step(self) -> None:
        """Does a few milliseconds of the current pass over all blocks, or begins one if needed."""
        state = self._state
        if self._pass is None:
            if state.clock.uptime < self._next_pass_at or self._is_under_way():
                return
            self._next_pass_at = state.clock.uptime + _REST_SECONDS
            self._pass = self._pass_if_needed()
        work, self._work_left = self._pass, _STEP
        while self._work_left > 0 and next(work, False):
            self._work_left -= 1

    def suspect(self, inode: int, offset: int, generation: int) -> None:
        """A reader's word is not enough to drop a copy: its DataNode checks it first."""
        if found := self.block_at(inode, offset):
            for copy in found[1].copies:
                if copy.generation == generation:
                    self.check(inode, found[1], copy)

    def check(self, inode: int, block: Block, copy: Copy) -> None:
        member = self._state.pool.members[copy.member]
        idle = copy.generation not in member.tasks and len(member.tasks) < limits.BATCH
        if member.online and idle:
            self._assign(member, inode, block, copy, make=False)

    def recheck_damaged(self) -> None:
        """Has some of the damaged blocks checked again, in turn."""
        for place in list(itertools.islice(self.damaged, _TASKS_PER_MEMBER)):
            del self.damaged[place]
            if found := self.block_at(*place):
                self.damaged[place] = None
                for copy in found[1].copies:
                    self.check(found[0].inode, found[1], copy)

    def report(self, member: Member, generation: int, good: bool) -> None:
        task = member.end_task(generation, self._state.clock.index)
        if task is None:
            return
        found = self.block_at(task.inode, task.start)
        if task.target is None:
            if found and not task.released:
                self._checked(member, *found, generation, good)
            return
        copies: list[Copy] = []
        # The block may have been merged into a longer one meanwhile.
        if found and good and found[1][:2] == (task.start, task.size):
            copies = self._best([*found[1].copies, task.target], found[0].copy_rule, generation)
            self._set_copies(*found, copies)
        if task.target not in copies:
            member.retire(task.target.runs, self._state.clock.index)

    def shortfall(self) -> tuple[int, int]:
        """How many blocks are short of reachable copies, and how many have no good one."""
        pool, short, missing = self._state.pool, 0, 0
        wanted = functools.cache(pool.placement.wanted)
        offline = {number for number, member in pool.members.items() if not member.online}
        counts = dict(pool.layouts) if self.damaged else pool.layouts
        for place in list(self.damaged):
            if found := self.block_at(*place):
                layout = layout_of(found[1], found[0].copy_rule)
                counts[layout] = counts.get(layout, 0) - 1
                missing += 1
            else:
                del self.damaged[place]
        for (rule, numbers), count in counts.items():
            reachable = len(numbers)
            if offline and not offline.isdisjoint(numbers):
                reachable -= len(offline.intersection(numbers))
            # A count can be negative for a moment, while the pool has a backlog.
            if reachable < wanted(rule) and count > 0:
                missing += count * (reachable == 0)
                short += count * (reachable > 0)
        return short, missing

    def _checked(
        self, member: Member, file: File, block: Block, generation: int, good: bool
    ) -> None:
        others = [copy for copy in block.copies if copy.generation != generation]
        if good:
            self.damaged.pop((file.inode, block.start), None)
            need = self._need(layout_of(block, file.copy_rule))
            if need is Need.FEWER_COPIES and not member.draining:
                copies = self._best(list(block.copies), file.copy_rule, generation)
                self._set_copies(file, block, copies)
        elif others or member.draining:
            self._set_copies(file, block, others)
        elif len(self.damaged) < _MOST_DAMAGED:
            self.damaged[file.inode, block.start] = None

    def _pass_if_needed(self) -> Iterator[bool]:
        pool = self._state.pool
        # Hundreds of members make for very many layouts.
        for layout in list(pool.layouts):
            if layout in pool.layouts and self._need(layout):
                yield from self._one_pass()
                return
            yield True
        for member in pool.members.values():
            member.lacking = 0
        self._pass = None

    def _one_pass(self) -> Iterator[bool]:
        """Yields True after a unit of work, and False to wait for the DataNodes."""
        state, began = self._state, self._state.clock.uptime
        lacking: Counter[int] = Counter()
        progress = False
        for found in all_blocks(state):
            while found and (need := self._need(layout_of(found[1], found[0].copy_rule))):
                file, block = found
                pages = pages_for(block.size)
                if need is Need.FEWER_COPIES or (file.inode, block.start) in self.damaged:
                    # The outcome of a check decides: see `_checked`.
                    copy = min(block.copies, key=self._weakness)
                    member = state.pool.members[copy.member]
                    if need is Need.ANOTHER_COPY and not member.draining:
                        break
                    if len(member.tasks) < _TASKS_PER_MEMBER:
                        self.check(file.inode, block, copy)
                        progress = True
                        break
                elif (target := self._target(file, block)) is None:
                    for copy in block.copies:
                        lacking[copy.member] += pages * PAGE
                    break
                elif target.has_free(pages) and len(target.tasks) < _TASKS_PER_MEMBER:
                    copy = target.take(pages, state.new_id())
                    self._assign(target, file.inode, block, copy, make=True)
                    progress = True
                    break
                yield False
                found = self.block_at(file.inode, block.start)
            yield True
        for member in state.pool.members.values():
            member.lacking = lacking[member.number]
        if not progress:
            self._next_pass_at = (
                state.clock.uptime + _REST_SECONDS + 4 * (state.clock.uptime - began)
            )
        self._pass = None

    def _need(self, layout: Layout) -> Need | None:
        rule, numbers = layout
        placement = self._state.pool.placement
        holders = [self._state.pool.members[number] for number in numbers]
        if not any(member.online for member in holders):
            return None
        staying, required = _staying(holders), placement.required(rule)
        hosts = {member.registration.location for member in staying}
        if len(staying) < required or (len(hosts) < required and not placement.hosts <= hosts):
            return Need.ANOTHER_COPY
        has_surplus = len(holders) > placement.wanted(rule) or any(m.draining for m in holders)
        if has_surplus and sum(member.online for member in staying) >= required:
            return Need.FEWER_COPIES
        return Need.ANOTHER_COPY if self._in_better_tier(rule, holders) else None

    def _in_better_tier(self, rule: CopyRule, holders: list[Member]) -> Member | None:
        """A member to take the place of a holder that is not in the tier that was asked for."""
        if (tier := rule[0]) is None or not all(member.online for member in holders):
            return None
        pages = pages_for(self._state.settings.block_size)
        for leaving in [member for member in holders if member.registration.tier != tier]:
            others = [member for member in holders if member is not leaving]
            target = self._choose(pages, rule, others, holders)
            if target is None:
                continue
            # A faster tier is not worth having two copies on one host.
            hosts = {member.registration.location for member in others}
            is_apart = target.registration.location not in hosts
            now, then = leaving.registration.tier, target.registration.tier
            if now < tier or (then < now and (is_apart or leaving.registration.location in hosts)):
                return target
        return None

    def _target(self, file: File, block: Block) -> Member | None:
        placement = self._state.pool.placement
        holders = [self._state.pool.members[copy.member] for copy in block.copies]
        staying = _staying(holders)
        target = self._choose(pages_for(block.size), file.copy_rule, staying, holders)
        required = placement.required(file.copy_rule)
        if len(staying) < required:
            return target
        # There are enough copies, so only a further host or a better tier is a gain.
        hosts = {member.registration.location for member in staying}
        if target and len(hosts) < required and target.registration.location not in hosts:
            return target
        return self._in_better_tier(file.copy_rule, holders)

    def _choose(
        self, pages: int, rule: CopyRule, beside: list[Member], never: list[Member]
    ) -> Member | None:
        placement = self._state.pool.placement
        # A search may go through all the members, and then takes as long as many blocks do.
        self._work_left -= len(placement.members) // 16
        return placement.choose(pages, rule, beside, never=never)

    def _best(self, copies: list[Copy], rule: CopyRule, known_good: int) -> list[Copy]:
        """Drops the copies that are not needed, but never the one with that generation."""
        members, placement = self._state.pool.members, self._state.pool.placement
        hosts = Counter(members[copy.member].registration.location for copy in copies)
        ready = [m for m in _staying([members[copy.member] for copy in copies]) if m.online]
        if len(ready) >= placement.required(rule):
            copies = [
                copy
                for copy in copies
                if copy.generation == known_good or not members[copy.member].draining
            ]

        def weakness(copy: Copy) -> tuple[object, ...]:
            at = members[copy.member].registration
            place = at.tier < (rule[0] or 0), hosts[at.location], at.tier
            return copy.generation != known_good, self._weakness(copy), place

        while len(copies) > placement.wanted(rule):
            copies.remove(weakest := max(copies, key=weakness))
            hosts[members[weakest.member].registration.location] -= 1
        return copies

    def _weakness(self, copy: Copy) -> tuple[bool, bool, bool]:
        member = self._state.pool.members[copy.member]
        return member.dead, not member.online, member.draining

    def _assign(self, member: Member, inode: int, block: Block, copy: Copy, make: bool) -> None:
        member.tasks[copy.generation] = Task(inode, block.start, block.size, copy if make else None)
        packed = block.pack()
        peers = self._state.pool.peers_of([packed]) if make else ()
        target = copy.runs if make else ()
        member.unsent_jobs.append(Job(inode, packed, peers, copy.generation, target))

    def _set_copies(self, file: File, block: Block, copies: list[Copy]) -> None:
        self.damaged.pop((file.inode, block.start), None)
        self._state.record(c.CopiesChanged(file.inode, block._replace(copies=tuple(copies)).pack()))

    def block_at(self, inode: int, offset: int) -> tuple[File, Block] | None:
        file = self._state.names.file(inode)
        if file is None or not file.blocks:
            return None
        block = unpack_block(file.blocks[file.block_index(offset)])
        return (file, block) if block.inline is None else None

    def _is_under_way(self) -> bool:
        members = self._state.pool.members.values()
        return any(task.target for member in members for task in member.tasks.values())


def all_blocks(state: State, skipped: float = 0.0) -> Iterator[tuple[File, Block] | None]:
    """Each block as it is when its turn comes, and a None for each node, as a unit of work.

    It leaves out the first nodes, as the fraction `skipped` says.
    """
    names = state.names
    for inode in names.nodes.keys_from(int(skipped * len(names.nodes))):
        yield None
        file, index, end = None, 0, 0
        while (now := names.file(inode)) is not None:
            if now is not file:
                # A merge may have moved the later blocks up the list.
                file, index = now, now.index_from(end)
            if index >= len(now.blocks):
                break
            block = unpack_block(now.blocks[index])
            index, end = index + 1, block.start + block.size
            yield (now, block) if block.inline is None else None


def _staying(holders: list[Member]) -> list[Member]:
    return [member for member in holders if not member.dead and not member.draining]

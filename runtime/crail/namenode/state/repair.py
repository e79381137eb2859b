"""Keeps blocks at their number of good copies: after a loss, for a drain, and after a check.

Nothing here is journalled until a copy is made, so after a restart the need is found afresh.
"""

import itertools
from collections import Counter
from collections.abc import Iterator

from crail.namenode.state import changes as c
from crail.namenode.state.blockpool import Layout, layout_of
from crail.namenode.state.core import State
from crail.namenode.state.member import Member, Task
from crail.namenode.state.nodes import File
from crail.wire import limits
from crail.wire.arena import PAGE, pages_for
from crail.wire.blocks import Block, Copy, unpack_block
from crail.wire.records import Job

_TASKS_PER_MEMBER = 32
_STEP = 1500
_REST_SECONDS = 0.5


class Repair:
    def __init__(self, state: State) -> None:
        self._state = state
        self._pass: Iterator[bool] | None = None
        self._next_pass_at = 0.0

    def step(self) -> None:
        """Does a few milliseconds of the current pass over all blocks, or begins one if needed."""
        state = self._state
        if self._pass is None:
            if state.clock.uptime < self._next_pass_at or self._copies_under_way():
                return
            self._next_pass_at = state.clock.uptime + _REST_SECONDS
            if not any(map(self._needs_a_copy, state.pool.layouts)):
                for member in state.pool.members.values():
                    member.lacking = 0
                return
            self._pass = self._one_pass()
        for _ in range(_STEP):
            if not next(self._pass, False):
                return

    def suspect(self, inode: int, offset: int, generation: int) -> None:
        """A reader's word is not enough to drop a copy: its DataNode checks it first."""
        if found := self._block_at(inode, offset):
            for copy in found[1].copies:
                member = self._state.pool.members[copy.member]
                idle = generation not in member.tasks and len(member.tasks) < limits.BATCH
                if copy.generation == generation and member.online and idle:
                    self._assign(member, inode, found[1], copy, make=False)

    def audit(self, member: Member) -> Iterator[None]:
        """Has every copy on a member checked. Each step queues one batch of checks."""
        blocks = self._all_blocks()
        while batch := list(itertools.islice(blocks, _STEP)):
            for file, block in filter(None, batch):
                for copy in block.copies:
                    if copy.member == member.number:
                        self._assign(member, file.inode, block, copy, make=False)
            yield

    def report(self, member: Member, generation: int, good: bool) -> None:
        task = member.tasks.pop(generation, None)
        if task is None:
            return
        found = self._block_at(task.inode, task.start)
        if task.target is None:
            if found and not good:
                copies = [copy for copy in found[1].copies if copy.generation != generation]
                self._set_copies(*found, copies)
        elif found and good:
            file, block = found
            copies = self._best([*block.copies, task.target], file)
            self._set_copies(file, block, copies)
            if task.target not in copies:
                member.retire(task.target.runs, self._state.clock.index)
        else:
            member.retire(task.target.runs, self._state.clock.index)

    def shortfall(self) -> tuple[int, int]:
        """How many blocks are short of reachable copies, and how many have none."""
        short = missing = 0
        for (wanted, numbers), count in self._state.pool.layouts.items():
            reachable = sum(self._state.pool.members[number].online for number in numbers)
            missing += count * (reachable == 0)
            short += count * (0 < reachable < wanted)
        return short, missing

    def _one_pass(self) -> Iterator[bool]:
        """Yields True after a unit of work, and False to wait for the DataNodes."""
        state, began = self._state, self._state.clock.uptime
        lacking: Counter[int] = Counter()
        progress = False
        for found in self._all_blocks():
            while found and self._needs_a_copy(layout_of(found[1], found[0].copies_wanted)):
                target = self._target(*found)
                if target is None:
                    for copy in found[1].copies:
                        lacking[copy.member] += pages_for(found[1].size) * PAGE
                    break
                pages = pages_for(found[1].size)
                if target.has_free(pages) and len(target.tasks) < _TASKS_PER_MEMBER:
                    copy = target.take(pages, state.new_id())
                    self._assign(target, found[0].inode, found[1], copy, make=True)
                    progress = True
                    break
                yield False
                found = self._block_at(found[0].inode, found[1].start)
            yield True
        for member in state.pool.members.values():
            member.lacking = lacking[member.number]
        if not progress:
            self._next_pass_at = (
                state.clock.uptime + _REST_SECONDS + 4 * (state.clock.uptime - began)
            )
        self._pass = None

    def _all_blocks(self) -> Iterator[tuple[File, Block] | None]:
        """Each block as it is when its turn comes, and a None for each node, as a unit of work."""
        names = self._state.names
        for inode in list(names.nodes):
            yield None
            for index in itertools.count():
                file = names.file(inode)
                if file is None or index >= len(file.blocks):
                    break
                yield file, unpack_block(file.blocks[index])

    def _needs_a_copy(self, layout: Layout) -> bool:
        wanted, numbers = layout
        holders = [self._state.pool.members[number] for number in numbers]
        if not any(member.online for member in holders):
            return False
        staying = _staying(holders)
        hosts = {member.registration.location for member in staying}
        crowded = len(hosts) < wanted and not self._state.pool.placement.hosts <= hosts
        return len(staying) < wanted or crowded

    def _target(self, file: File, block: Block) -> Member | None:
        holders = [self._state.pool.members[copy.member] for copy in block.copies]
        staying = _staying(holders)
        pages, tier = pages_for(block.size), file.policy.tier or 0
        target = self._state.pool.placement.choose(pages, tier, staying, never=holders)
        if target is None or len(staying) < file.copies_wanted:
            return target
        # There are enough copies, but on too few hosts: only another host is a gain.
        hosts = {member.registration.location for member in staying}
        return None if target.registration.location in hosts else target

    def _best(self, copies: list[Copy], file: File) -> list[Copy]:
        """Keeps as many copies as the file wants. It prefers live, undrained and separate hosts."""
        members = self._state.pool.members
        hosts = Counter(members[copy.member].registration.location for copy in copies)

        def weakness(copy: Copy) -> tuple[bool, bool, bool, int]:
            member = members[copy.member]
            return (
                member.dead,
                not member.online,
                member.draining,
                hosts[member.registration.location],
            )

        while len(copies) > file.copies_wanted:
            copies.remove(weakest := max(copies, key=weakness))
            hosts[members[weakest.member].registration.location] -= 1
        return copies

    def _assign(self, member: Member, inode: int, block: Block, copy: Copy, make: bool) -> None:
        member.tasks[copy.generation] = Task(inode, block.start, copy if make else None)
        packed = block.pack()
        peers = self._state.pool.peers_of([packed]) if make else ()
        target = copy.runs if make else ()
        member.unsent_jobs.append(Job(inode, packed, peers, copy.generation, target))

    def _set_copies(self, file: File, block: Block, copies: list[Copy]) -> None:
        self._state.record(c.CopiesChanged(file.inode, block._replace(copies=tuple(copies)).pack()))

    def _block_at(self, inode: int, offset: int) -> tuple[File, Block] | None:
        file = self._state.names.file(inode)
        if file is None or not file.blocks:
            return None
        return file, unpack_block(file.blocks[file.block_index(offset)])

    def _copies_under_way(self) -> bool:
        members = self._state.pool.members.values()
        return any(task.target for member in members for task in member.tasks.values())


def _staying(holders: list[Member]) -> list[Member]:
    return [member for member in holders if not member.dead and not member.draining]

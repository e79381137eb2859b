"""Keeps blocks at their number of good copies: after a loss, for a drain, and after a check.

Only what was found and done is journalled, so after a restart the need is found afresh. A copy that
may be good is dropped only once another has just been found good. That holds for one that cannot be
read too, since a disk that fails today may read tomorrow. A copy with wrong bytes is dropped at
once, unless it is the last. Most of its pages may still be good, so even a drain keeps that one.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator

from crail.namenode.state import changes as c
from crail.namenode.state import eviction, holds, losses
from crail.namenode.state.blockpool import layout_of
from crail.namenode.state.core import State
from crail.namenode.state.kept import own_index
from crail.namenode.state.member import Member, Task
from crail.namenode.state.nodes import File
from crail.namenode.state.placement import DISPOSABLE
from crail.namenode.state.planner import Need, Planner
from crail.wire import limits
from crail.wire.arena import PAGE, pages_for
from crail.wire.blocks import Block, Copy, unpack_block
from crail.wire.cluster import Job

_TASKS_PER_MEMBER = 32
_STEP, _GIVING_UP_WORK = 1500, 10
# Beyond this many damaged blocks, only `crail fsck --verify` counts them all.
_MOST_DAMAGED = 2000
_REST_SECONDS = 0.5


class Repair:
    def __init__(self, state: State) -> None:
        self._state = state
        self.damaged = state.pool.damaged
        self._pass: Iterator[bool] | None = None
        self._next_pass_at = 0.0
        self._planner = Planner(state)

    def step(self) -> None:
        """Does a few milliseconds of the current pass over all blocks, or begins one if needed."""
        state = self._state
        if self._pass is None:
            if state.clock.uptime < self._next_pass_at or self.is_under_way():
                return
            self._next_pass_at = state.clock.uptime + _REST_SECONDS
            self._pass = self._pass_if_needed()
        steps, planner = self._pass, self._planner
        planner.work = 0
        while planner.work < _STEP and next(steps, False):
            planner.work += 1

    def start_over(self) -> None:
        """Makes the next pass begin as soon as the copies under way are done."""
        self._pass, self._next_pass_at = None, 0.0

    def suspect(self, inode: int, offset: int, generation: int) -> None:
        """A reader's word is not enough to drop a copy: its DataNode checks it first.

        For a cached block it is, since its reader should have a miss at once.
        """
        if shared := holds.owner(self._state, inode, offset):
            inode = shared[0].inode
        if found := self.block_at(inode, offset):
            for copy in found[1].copies:
                if copy.generation != generation:
                    continue
                is_last = len(found[1].copies) == 1
                if not (is_last and losses.give_up_soon(self._state, found[0], found[1].start)):
                    self.check(inode, found[1], copy)

    def check(self, inode: int, block: Block, copy: Copy, instead_of: int = 0) -> None:
        member = self._state.pool.members[copy.member]
        if task := member.tasks.get(copy.generation):
            member.tasks[copy.generation] = task._replace(instead_of=instead_of or task.instead_of)
        elif member.online and len(member.tasks) < limits.BATCH:
            task = Task(inode, block.start, block.size, None, instead_of=instead_of)
            self._assign(member, task, block, copy.generation)

    def recheck_damaged(self) -> None:
        """Has some of the damaged blocks checked again, in turn."""
        for place in list(itertools.islice(self.damaged, _TASKS_PER_MEMBER)):
            del self.damaged[place]
            if found := self.block_at(*place):
                self.damaged[place] = None
                for copy in found[1].copies:
                    self.check(found[0].inode, found[1], copy)

    def report(self, member: Member, generation: int, good: bool | None) -> None:
        """`good` is None if the member's disk gave an error."""
        task = member.end_task(generation, self._state.clock.index)
        if task is None:
            return
        found = self.block_at(task.inode, task.start)
        if task.target is None:
            if not found or task.released:
                return
            if good:
                self._found_good(member, *found, generation, task.instead_of)
            elif good is None:
                self._found_unreadable(*found, generation, task.instead_of)
            else:
                self._found_wrong(*found, generation)
            return
        copies: list[Copy] = []
        # The block may have been merged into a longer one meanwhile.
        if found and good and found[1][:2] == (task.start, task.size):
            copies = [*found[1].copies, task.target]
            copies = self._planner.to_keep(copies, found[0].copy_rule, generation)
            self._set_copies(*found, copies)
        if task.target not in copies:
            member.retire(task.target.runs, self._state.clock.index)

    def shortfall(self) -> tuple[int, int]:
        """How many blocks are short of reachable copies, and how many have no good one."""
        pool, short, missing = self._state.pool, 0, 0
        wanted = functools.cache(pool.placement.wanted)
        offline = pool.placement.offline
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
            if reachable < wanted(rule) and count > 0 and rule[1] != DISPOSABLE:
                missing += count * (reachable == 0)
                short += count * (reachable > 0)
        return short, missing

    def _found_good(
        self, member: Member, file: File, block: Block, generation: int, instead_of: int
    ) -> None:
        self._forget_damage(file, block)
        copies = [copy for copy in block.copies if copy.generation != instead_of]
        if len(copies) < len(block.copies):
            self._set_copies(file, block, copies)
        elif member.is_staying and self._need(file, block) is Need.FEWER_COPIES:
            self._set_copies(file, block, self._planner.to_keep(copies, file.copy_rule, generation))

    def _found_wrong(self, file: File, block: Block, generation: int) -> None:
        if others := [copy for copy in block.copies if copy.generation != generation]:
            self._set_copies(file, block, others)
        else:
            self._note_damage(file, block)

    def _found_unreadable(self, file: File, block: Block, generation: int, instead_of: int) -> None:
        others = [copy for copy in block.copies if copy.generation not in (generation, instead_of)]
        if not others:
            self._note_damage(file, block)
        elif not instead_of:
            for copy in others:
                self.check(file.inode, block, copy, instead_of=generation)

    def _note_damage(self, file: File, block: Block) -> None:
        """For a block's last copy. A cache gives such a block up instead."""
        if losses.give_up(self._state, file, block.start):
            return
        if (file.inode, block.start) not in self.damaged and len(self.damaged) < _MOST_DAMAGED:
            self._state.record(c.DamageSet(file.inode, block.start, True))

    def _forget_damage(self, file: File, block: Block) -> None:
        if (file.inode, block.start) in self.damaged:
            self._state.record(c.DamageSet(file.inode, block.start, False))

    def _need(self, file: File, block: Block) -> Need | None:
        return self._planner.need(layout_of(block, file.copy_rule))

    def _give_up_or_need(self, file: File, block: Block) -> Need | None:
        """A cached block that is pinned or open is moved like any other, if it can be."""
        if (need := self._need(file, block)) is not Need.GIVING_UP:
            return need
        state = self._state
        need = self._planner.need(layout_of(block, (file.policy.tier, 1)))
        origin = state.backings.origin(file.inode)
        if need and origin and state.backings.is_pinned(origin):
            return need
        self._planner.work += _GIVING_UP_WORK
        return None if losses.give_up(state, file, block.start) else need

    def _evicts_for(self, file: File, block: Block) -> bool:
        """Whether caches make room for a copy that the block lacks."""
        state, rule = self._state, file.copy_rule
        holders = [state.pool.members[copy.member] for copy in block.copies]
        staying = [member for member in holders if member.is_staying and not member.is_stopping]
        if not state.caches.is_active or len(staying) >= state.pool.placement.required(rule):
            return False
        try:
            return eviction.make_room_for_copy(
                state, "/", "/", pages_for(block.size), rule, staying
            )
        except BlockingIOError:
            return True

    def _pass_if_needed(self) -> Iterator[bool]:
        pool = self._state.pool
        # Hundreds of members make for very many layouts.
        for layout in list(pool.layouts):
            if layout in pool.layouts and self._planner.need(layout):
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
            while found and (need := self._give_up_or_need(*found)):
                file, block = found
                pages = pages_for(block.size)
                if need is Need.FEWER_COPIES or (file.inode, block.start) in self.damaged:
                    # The outcome of a check decides: see `report`.
                    copy = self._planner.safest(block)
                    member = state.pool.members[copy.member]
                    if need is Need.ANOTHER_COPY and not member.draining:
                        break
                    if len(member.tasks) < _TASKS_PER_MEMBER:
                        self.check(file.inode, block, copy)
                        progress = True
                        break
                elif (target := self._planner.target(block, file.copy_rule)) is None:
                    if not self._evicts_for(file, block):
                        for copy in block.copies:
                            lacking[copy.member] += pages * PAGE
                        break
                elif target.has_free(pages) and len(target.tasks) < _TASKS_PER_MEMBER:
                    copy = target.take(pages, state.new_id())
                    task = Task(file.inode, block.start, block.size, copy)
                    self._assign(target, task, block, copy.generation)
                    eviction.evict_ahead(state, "/", file.copy_rule, target)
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

    def _assign(self, member: Member, task: Task, block: Block, generation: int) -> None:
        member.tasks[generation] = task
        packed = block.pack()
        peers = self._state.pool.peers_of([packed]) if task.target else ()
        runs = task.target.runs if task.target else ()
        member.unsent_jobs.append(Job(task.inode, packed, peers, generation, runs))

    def _set_copies(self, file: File, block: Block, copies: list[Copy]) -> None:
        self._forget_damage(file, block)
        self._state.record(c.CopiesChanged(file.inode, block._replace(copies=tuple(copies)).pack()))

    def block_at(self, inode: int, offset: int) -> tuple[File, Block] | None:
        names = self._state.names
        file = names.file(inode) or names.kept.file(inode)
        if file is None or (index := own_index(file, offset)) is None:
            return None
        block = unpack_block(file.blocks[index])
        return (file, block) if block.is_stored else None

    def is_under_way(self) -> bool:
        members = self._state.pool.members.values()
        return any(task.target for member in members for task in member.tasks.values())


def all_blocks(state: State, skipped: float = 0.0) -> Iterator[tuple[File, Block] | None]:
    """Each block as it is when its turn comes, and a None for each node, as a unit of work.

    It leaves out the first nodes, as the fraction `skipped` says.
    """
    names = state.names
    named = names.nodes.keys_from(int(skipped * len(names.nodes)))
    for inode in itertools.chain(named, names.kept.versions):
        yield None
        file, index, end = None, 0, 0
        while (now := names.file(inode) or names.kept.file(inode)) is not None:
            if now is not file:
                # A merge may have moved the later blocks up the list.
                file, index = now, now.index_from(end)
            if index >= len(now.blocks):
                break
            block = unpack_block(now.blocks[index])
            index, end = index + 1, block.start + block.size
            yield (now, block) if block.is_stored else None

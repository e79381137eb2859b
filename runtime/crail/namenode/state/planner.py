"""Decides which copies a block should gain or lose. It changes nothing: `repair` does that."""

import enum
from collections import Counter

from crail.namenode.state.blockpool import Layout
from crail.namenode.state.core import State
from crail.namenode.state.member import Member
from crail.namenode.state.placement import DISPOSABLE, CopyRule
from crail.wire.arena import pages_for
from crail.wire.blocks import Block, Copy


class Need(enum.Enum):
    ANOTHER_COPY = enum.auto()
    FEWER_COPIES = enum.auto()
    # It is `DISPOSABLE`, and its members are leaving or gone.
    GIVING_UP = enum.auto()


class Planner:
    def __init__(self, state: State) -> None:
        self._state = state
        self._pool = state.pool
        # The time spent in searches for a member, in units of one look at a block.
        self.work = 0

    def need(self, layout: Layout) -> Need | None:
        """None too if no copy can be reached, since nothing can be done then."""
        rule, numbers = layout
        placement = self._pool.placement
        holders = [self._pool.members[number] for number in numbers]
        if rule[1] == DISPOSABLE:
            if all(member.lost or member.draining or member.disk_fails for member in holders):
                return Need.GIVING_UP
            if any(member.is_stopping for member in holders):
                return None
        if not any(member.online for member in holders):
            return None
        if any(member.is_stopping for member in holders):
            return Need.ANOTHER_COPY if has_only_stopping_holders(holders) else None
        staying, required = _staying(holders), placement.required(rule)
        hosts = _hosts(staying)
        if len(staying) < required or (len(hosts) < required and not placement.hosts <= hosts):
            return Need.ANOTHER_COPY
        has_surplus = len(holders) > placement.wanted(rule) or any(m.draining for m in holders)
        if has_surplus and sum(member.online for member in staying) >= required:
            return Need.FEWER_COPIES
        return Need.ANOTHER_COPY if self._in_better_tier(rule, holders) else None

    def target(self, block: Block, rule: CopyRule) -> Member | None:
        """The member that should get another copy, or None if there is no room for one."""
        holders = [self._pool.members[copy.member] for copy in block.copies]
        if has_only_stopping_holders(holders):
            return self._choose(pages_for(block.size), rule, [], holders)
        staying, required = _staying(holders), self._pool.placement.required(rule)
        target = self._choose(pages_for(block.size), rule, staying, holders)
        if len(staying) < required:
            return target
        # There are enough copies, so only a further host or a better tier is a gain.
        hosts = _hosts(staying)
        if target and len(hosts) < required and target.registration.location not in hosts:
            return target
        return self._in_better_tier(rule, holders)

    def to_keep(self, copies: list[Copy], rule: CopyRule, known_good: int) -> list[Copy]:
        """The copies that are needed. The one with the generation `known_good` always is."""
        members, placement = self._pool.members, self._pool.placement
        holders = [members[copy.member] for copy in copies]
        hosts = Counter(member.registration.location for member in holders)
        if sum(member.online for member in _staying(holders)) >= placement.required(rule):
            copies = [
                copy
                for copy in copies
                if copy.generation == known_good or not members[copy.member].draining
            ]

        def weakness(copy: Copy) -> tuple[object, ...]:
            at = members[copy.member].registration
            place = at.tier < (rule[0] or 0), hosts[at.location], at.tier
            return copy.generation != known_good, self._risk(copy), place

        while len(copies) > placement.wanted(rule):
            copies.remove(weakest := max(copies, key=weakness))
            hosts[members[weakest.member].registration.location] -= 1
        return copies

    def safest(self, block: Block) -> Copy:
        return min(block.copies, key=self._risk)

    def _risk(self, copy: Copy) -> tuple[bool, ...]:
        member = self._pool.members[copy.member]
        return (
            member.dead,
            not member.online,
            member.is_stopping,
            member.disk_fails,
            member.draining,
        )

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
            hosts = _hosts(others)
            is_apart = target.registration.location not in hosts
            now, then = leaving.registration.tier, target.registration.tier
            if now < tier or (then < now and (is_apart or leaving.registration.location in hosts)):
                return target
        return None

    def _choose(
        self, pages: int, rule: CopyRule, beside: list[Member], never: list[Member]
    ) -> Member | None:
        placement = self._pool.placement
        self.work += len(placement.members) // 16
        return placement.choose(pages, rule, beside, never=never)


def has_only_stopping_holders(holders: list[Member]) -> bool:
    return all(member.is_stopping for member in holders if member.online)


def _staying(holders: list[Member]) -> list[Member]:
    return [member for member in holders if member.is_staying]


def _hosts(members: list[Member]) -> set[str]:
    return {member.registration.location for member in members}

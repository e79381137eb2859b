"""The DataNodes, and who holds which of their pages. It knows nothing of names or files.

A block belongs to a writer's lease until it is published, and then to the namespace, which only
tells the pool when it takes one on and when it lets one go. So several namespaces could share it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import xxhash

from crail.namenode.state import changes as c
from crail.namenode.state.changes import Change
from crail.namenode.state.clock import Clock
from crail.namenode.state.freelist import FreeList, gaps
from crail.namenode.state.member import Member
from crail.namenode.state.placement import CopyRule, Placement
from crail.wire.arena import pages_for
from crail.wire.blocks import Block, Copy, Run, unpack_block
from crail.wire.framing import decode, encode
from crail.wire.records import Peer, Registration

# The rule for a block's copies, and the numbers of the members that hold those it has.
Layout = tuple[CopyRule, tuple[int, ...]]

_MOST_DRAINS_REMEMBERED = 4096


@dataclass
class Lease:
    renewed_at: float
    # None after a restart, until its client claims it. Meanwhile the lease is in doubt.
    client: int | None = None
    # The blocks that were granted under it and are not yet published, by their keys.
    blocks: dict[int, Block] = field(default_factory=dict)


class BlockPool:
    def __init__(self, clock: Clock) -> None:
        self.members: dict[int, Member] = {}
        self.leases: dict[int, Lease] = {}
        # How many published blocks have each layout, so that repair need not look at every block.
        self.layouts: Counter[Layout] = Counter()
        self.placement = Placement(())
        # The ids of members that were drained and then forgotten, the oldest first. One that
        # comes back is still drained. A dict keeps the order.
        self.drained_ids: dict[str, None] = {}
        self._clock = clock
        self._alias_mask = 0
        self.appliers: dict[type, Callable[..., None]] = {
            c.LeaseOpened: self._lease_opened,
            c.Granted: self._granted,
            c.BlocksReturned: self._blocks_returned,
            c.LeaseLapsed: self._lease_lapsed,
            c.MemberRegistered: self._member_registered,
            c.DrainSet: self._drain_set,
            c.DrainRemembered: self._drain_remembered,
        }

    def adopt(self, block: Block, rule: CopyRule, lease: int) -> None:
        """A file takes a block on. It was granted under `lease`, unless that is 0."""
        if lease and block.inline is None:
            self._count_pages(self.leases[lease].blocks.pop(block.key), -1)
        self._count(block, rule, 1)

    def release(self, block: Block, rule: CopyRule) -> None:
        self._count(block, rule, -1)
        self.retire(block.copies)

    def replace(self, old: Block, old_rule: CopyRule, new: Block, new_rule: CopyRule) -> None:
        """A published block has other copies now, or should have another number of them."""
        self._count(old, old_rule, -1)
        self._count(new, new_rule, 1)
        self.retire(copy for copy in old.copies if copy not in new.copies)

    def retire(self, copies: Iterable[Copy]) -> None:
        for copy in copies:
            self.members[copy.member].retire_copy(copy, self._clock.index)

    def alias(self, lease: int) -> int:
        """The number by which DataNodes know a lease. The alias of an alias is the lease.

        It changes whenever a NameNode takes the lead. The journal may have been restored or cut
        by then, so a writer may hold pages that now count as free. Under its old alias no
        DataNode lets it in, and it gets the new one only with new blocks.
        """
        return lease ^ self._alias_mask

    def take_lead(self, published: Iterable[Block], now: float) -> None:
        """Works out what is not journalled. After replay, a page is free if no block holds it."""
        # A restore brings an old epoch back, so the time goes into the mask too.
        self._alias_mask = xxhash.xxh3_64_intdigest(encode((now, self._clock.epoch))) >> 2
        self.update_placement()
        owned: defaultdict[int, list[Run]] = defaultdict(list)
        for blocks in published, self.leased_blocks():
            for block in blocks:
                for copy in block.copies:
                    owned[copy.member] += copy.runs
        for member in self.members.values():
            self.open_free_list(member, owned[member.number])

    def open_free_list(self, member: Member, owned: Iterable[Run] = ()) -> None:
        """A writer may still reach pages that no block owns, so they all begin as retired."""
        member.free = FreeList()
        member.retire(gaps(owned, member.pages), self._clock.index)

    def update_placement(self) -> None:
        """Call it whenever a member comes, goes, or changes its state."""
        self.placement = Placement(self.members.values())

    def forget(self, number: int) -> None:
        if (member := self.members.pop(number)).draining:
            self._drain_remembered(member.registration.id)

    def leased_blocks(self) -> Iterator[Block]:
        for lease in self.leases.values():
            yield from lease.blocks.values()

    def peers_of(self, packed: Iterable[bytes]) -> tuple[Peer, ...]:
        """The members that hold copies of these blocks."""
        numbers = {copy[0] for block in packed for copy in decode(block)[3]}
        return tuple([self.members[number].peer() for number in numbers])

    def snapshot(self) -> Iterator[Change]:
        yield from map(c.DrainRemembered, self.drained_ids)
        for number, member in self.members.items():
            yield c.MemberRegistered(number, member.registration)
            yield c.DrainSet(number, member.draining)
        for id, lease in self.leases.items():
            yield c.LeaseOpened(id)
            yield c.Granted(id, tuple(block.pack() for block in lease.blocks.values()))

    def _lease_opened(self, lease: int) -> None:
        self.leases[lease] = Lease(self._clock.uptime)

    def _granted(self, lease: int, blocks: tuple[bytes, ...]) -> None:
        for block in map(unpack_block, blocks):
            self.leases[lease].blocks[block.key] = block
            self._count_pages(block, 1)

    def _blocks_returned(self, lease: int, keys: Iterable[int]) -> None:
        for key in keys:
            block = self.leases[lease].blocks.pop(key)
            self._count_pages(block, -1)
            self.retire(block.copies)

    def _lease_lapsed(self, lease: int) -> None:
        blocks = self.leases[lease].blocks
        # The writer may still be writing, so its DataNodes must cut it off before pages are free.
        for number in {copy.member for block in blocks.values() for copy in block.copies}:
            self.members[number].fence(self.alias(lease), 0, self._clock.index)
        self._blocks_returned(lease, list(blocks))
        del self.leases[lease]

    def _member_registered(self, number: int, registration: Registration) -> None:
        self.members.setdefault(number, Member(number, registration)).registration = registration
        self.drained_ids.pop(registration.id, None)

    def _drain_set(self, number: int, draining: bool) -> None:
        self.members[number].draining = draining

    def _drain_remembered(self, id: str) -> None:
        self.drained_ids[id] = None
        if len(self.drained_ids) > _MOST_DRAINS_REMEMBERED:
            del self.drained_ids[next(iter(self.drained_ids))]

    def _count(self, block: Block, rule: CopyRule, sign: int) -> None:
        if block.inline is not None:
            return
        self._count_pages(block, sign)
        layout = layout_of(block, rule)
        self.layouts[layout] += sign
        if not self.layouts[layout]:
            del self.layouts[layout]

    def _count_pages(self, block: Block, sign: int) -> None:
        for copy in block.copies:
            self.members[copy.member].used_pages += sign * pages_for(block.size)


def layout_of(block: Block, rule: CopyRule) -> Layout:
    return rule, tuple(sorted([copy.member for copy in block.copies]))

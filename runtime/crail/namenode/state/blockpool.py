"""The DataNodes, and who holds which of their pages. It knows nothing of names or files.

A block belongs to a writer's lease until it is published, and then to the namespace, which only
tells the pool when it takes one on and when it lets one go. So several namespaces could share it.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import xxhash

from crail.namenode.state import changes as c
from crail.namenode.state import sizes
from crail.namenode.state.backlog import Backlog
from crail.namenode.state.changes import Change
from crail.namenode.state.clock import Clock, Footprint
from crail.namenode.state.freelist import FreeList, OwnedPages
from crail.namenode.state.member import Member
from crail.namenode.state.placement import DISPOSABLE, CopyRule, Placement
from crail.namenode.state.table import ShardedTable
from crail.wire import limits
from crail.wire.arena import pages_for
from crail.wire.blocks import Block, Copy, unpack_block
from crail.wire.cluster import Registration
from crail.wire.framing import decode, encode
from crail.wire.records import Peer

# The rule for a block's copies, and the numbers of the members that hold those it has.
Layout = tuple[CopyRule, tuple[int, ...]]

_MOST_DRAINS_REMEMBERED = 4096


@dataclass
class Lease:
    renewed_at: float
    # None after a restart, until its client claims it. Meanwhile the lease is in doubt.
    client: int | None = None
    # The blocks that were granted under it and are not yet published, by their keys.
    blocks: ShardedTable[bytes] = field(default_factory=ShardedTable)
    # How many pages those take on each member that has any.
    pages: dict[int, int] = field(default_factory=dict)


class BlockPool:
    def __init__(self, clock: Clock, footprint: Footprint) -> None:
        self.members: dict[int, Member] = {}
        self.leases: dict[int, Lease] = {}
        # How many published blocks have each layout, so that repair need not look at every block.
        self.layouts: Counter[Layout] = Counter()
        self.backlog = Backlog()
        # The ids of members that were drained and then forgotten, the oldest first. One that
        # comes back is still drained. A dict keeps the order.
        self.drained_ids: dict[str, None] = {}
        # The inode and start of each block whose last copy was found damaged, oldest check first.
        # Those that have since been removed stay until `Repair` notices.
        self.damaged: dict[tuple[int, int], None] = {}
        self._clock = clock
        self._footprint = footprint
        self._alias_mask = 0
        # For each member that has no free list yet, by its number.
        self._owned: defaultdict[int, OwnedPages] = defaultdict(OwnedPages)
        self.appliers: dict[type, Callable[..., None]] = {
            c.LeaseOpened: self._lease_opened,
            c.Granted: self._granted,
            c.BlocksReturned: self._blocks_returned,
            c.MemberRegistered: self._member_registered,
            c.DrainSet: self._drain_set,
            c.DrainRemembered: self._drain_remembered,
            c.DamageSet: self._damage_set,
        }

    def adopt(self, block: Block, rule: CopyRule | None, lease: int) -> None:
        """A file takes a block on. It was granted under `lease`, unless that is 0."""
        if lease and block.copies:
            self._take_from(self.leases[lease], block)
        else:
            self._count_pages(block, 1)
        self._count_layout(block, rule, 1)

    def release(self, block: Block, rule: CopyRule | None) -> None:
        self._count_layout(block, rule, -1)
        self._count_pages(block, -1)
        self.retire(block.copies)

    def change_rule(self, block: Block, old: CopyRule | None, new: CopyRule) -> None:
        self._count_layout(block, old, -1)
        self._count_layout(block, new, 1)

    def replace(self, old: Block, new: Block, rule: CopyRule) -> None:
        """A published block has other copies now."""
        for block, sign in (old, -1), (new, 1):
            self._count_layout(block, rule, sign)
            self._count_pages(block, sign)
        self.retire(copy for copy in old.copies if copy not in new.copies)

    def lapse(self, lease: int) -> None:
        held = self.leases.pop(lease)
        # The writer may still be writing, so its DataNodes must cut it off before pages are free.
        for number in held.pages:
            self.members[number].fence(self.alias(lease), 0, self._clock.index)
        self.backlog.add(
            len(held.blocks), map(self._give_back, itertools.repeat(held), held.blocks)
        )
        self._count_lease(-1)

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

    def take_lead(self, now: float) -> None:
        """Works out what is not journalled. After replay, a page is free if no block holds it."""
        # A restore brings an old epoch back, so the time goes into the mask too.
        self._alias_mask = xxhash.xxh3_64_intdigest(encode((now, self._clock.epoch))) >> 2
        self.update_placement()
        for member in self.members.values():
            self.open_free_list(member)

    def open_free_list(self, member: Member) -> None:
        """A writer may still reach pages that no block owns, so they all begin as retired."""
        member.free = FreeList()
        owned = self._owned.pop(member.number, None) or OwnedPages()
        member.retire(owned.gaps(member.pages), self._clock.index)

    def update_placement(self) -> None:
        """Call it whenever a member comes, goes, or changes its state."""
        vars(self).pop("placement", None)

    @functools.cached_property
    def placement(self) -> Placement:
        # It is made when it is next needed, since hundreds of members can fall silent at once.
        return Placement(self.members.values())

    def forget(self, number: int) -> None:
        if (member := self.members.pop(number)).draining:
            self._drain_remembered(member.registration.id)

    def peers_of(self, packed: Iterable[bytes]) -> tuple[Peer, ...]:
        """The members that hold copies of these blocks."""
        numbers = {copy[0] for block in packed for copy in decode(block)[3]}
        return tuple([self.members[number].peer() for number in numbers])

    def snapshot(self) -> Iterator[Change]:
        """Changes that rebuild the pool as it is now, whatever happens while they are read."""
        first: list[Change] = list(map(c.DrainRemembered, self.drained_ids))
        first += (c.DamageSet(*place, True) for place in self.damaged)
        for number, member in self.members.items():
            first += (
                c.MemberRegistered(number, member.registration),
                c.DrainSet(number, member.draining),
            )
        grants = [
            _grants(id, held.blocks.snapshot()) for id, held in self.leases.items() if held.pages
        ]
        return itertools.chain(first, map(c.LeaseOpened, list(self.leases)), *grants)

    def _lease_opened(self, lease: int) -> None:
        self.leases[lease] = Lease(self._clock.uptime)
        self._count_lease(1)

    def _granted(self, lease: int, blocks: tuple[bytes, ...]) -> None:
        held = self.leases[lease]
        for packed in blocks:
            held.blocks[(block := unpack_block(packed)).key] = packed
            self._count_leased(held, packed, block, 1)
            self._count_pages(block, 1)

    def _blocks_returned(self, lease: int, keys: Iterable[int]) -> None:
        for key in keys:
            self._give_back(self.leases[lease], key)

    def _give_back(self, held: Lease, key: int) -> None:
        self._take_from(held, block := unpack_block(held.blocks[key]))
        self.release(block, None)

    def _take_from(self, held: Lease, block: Block) -> None:
        self._count_leased(held, held.blocks[key := block.key], block, -1)
        del held.blocks[key]

    def _member_registered(self, number: int, registration: Registration) -> None:
        self.members.setdefault(number, Member(number, registration)).registration = registration
        self.drained_ids.pop(registration.id, None)

    def _drain_set(self, number: int, draining: bool) -> None:
        self.members[number].draining = draining

    def _drain_remembered(self, id: str) -> None:
        self.drained_ids[id] = None
        if len(self.drained_ids) > _MOST_DRAINS_REMEMBERED:
            del self.drained_ids[next(iter(self.drained_ids))]

    def _damage_set(self, inode: int, start: int, is_damaged: bool) -> None:
        if is_damaged:
            self.damaged[inode, start] = None
        else:
            self.damaged.pop((inode, start), None)

    def _count_lease(self, sign: int) -> None:
        self._footprint.memory += sign * sizes.LEASE
        self._footprint.snapshot += sign * sizes.LEASE_SNAPSHOT

    def _count_leased(self, held: Lease, packed: bytes, block: Block, sign: int) -> None:
        pages, size = sign * pages_for(block.size), sizes.block_bytes(packed)
        for copy in block.copies:
            if left := held.pages.get(copy.member, 0) + pages:
                held.pages[copy.member] = left
            else:
                del held.pages[copy.member]
        self._footprint.memory += sign * (size + sizes.LEASED_BLOCK)
        self._footprint.snapshot += sign * size

    def _count_layout(self, block: Block, rule: CopyRule | None, sign: int) -> None:
        if rule is not None and block.is_stored:
            layout = layout_of(block, rule)
            if count := self.layouts.get(layout, 0) + sign:
                self.layouts[layout] = count
            else:
                self.layouts.pop(layout)
            if rule[1] == DISPOSABLE:
                for number in layout[1]:
                    self.members[number].cached_pages += sign * pages_for(block.size)

    def _count_pages(self, block: Block, sign: int) -> None:
        pages = sign * pages_for(block.size)
        for copy in block.copies:
            member = self.members[copy.member]
            member.used_pages += pages
            if member.free is None:
                self._owned[member.number].toggle(copy.runs)


def layout_of(block: Block, rule: CopyRule) -> Layout:
    if len(copies := block.copies) == 1:
        return rule, (copies[0].member,)
    return rule, tuple(sorted([copy.member for copy in copies]))


def _grants(lease: int, blocks: Iterator[tuple[int, bytes]]) -> Iterator[Change]:
    while page := tuple(packed for _, packed in itertools.islice(blocks, limits.BATCH)):
        yield c.Granted(lease, page)

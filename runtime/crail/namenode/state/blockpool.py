"""The DataNodes, and who holds which of their pages. It knows nothing of names or files.

A block belongs to a writer's lease until it is published, and then to the namespace, which only
tells the pool when it takes one on and when it lets one go. So several namespaces could share it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from crail.namenode.state import changes as c
from crail.namenode.state.changes import Change
from crail.namenode.state.clock import Clock
from crail.namenode.state.freelist import FreeList, gaps
from crail.namenode.state.member import Member
from crail.namenode.state.placement import Placement
from crail.wire.arena import pages_for
from crail.wire.blocks import Block, Copy, Run, unpack_block
from crail.wire.framing import decode
from crail.wire.records import Peer, Registration

# How many copies a block should have, and the numbers of the members that hold those it has.
Layout = tuple[int, tuple[int, ...]]


@dataclass
class Lease:
    renewed_at: float
    # The blocks that were granted under it and are not yet published, by their keys.
    blocks: dict[int, Block] = field(default_factory=dict)


class BlockPool:
    def __init__(self, clock: Clock) -> None:
        self.members: dict[int, Member] = {}
        self.leases: dict[int, Lease] = {}
        # How many published blocks have each layout, so that repair need not look at every block.
        self.layouts: Counter[Layout] = Counter()
        self.placement = Placement(())
        self._clock = clock
        self.appliers: dict[type, Callable[..., None]] = {
            c.LeaseOpened: self._lease_opened,
            c.Granted: self._granted,
            c.BlocksReturned: self._blocks_returned,
            c.LeaseLapsed: self._lease_lapsed,
            c.MemberRegistered: self._member_registered,
            c.DrainSet: self._drain_set,
        }

    def adopt(self, block: Block, copies_wanted: int, lease: int) -> None:
        """A file takes a block on. It was granted under `lease`, unless that is 0."""
        if lease:
            self._count_pages(self.leases[lease].blocks.pop(block.key), -1)
        self._count(block, copies_wanted, 1)

    def release(self, block: Block, copies_wanted: int) -> None:
        self._count(block, copies_wanted, -1)
        self.retire(block.copies)

    def replace(self, old: Block, old_wanted: int, new: Block, new_wanted: int) -> None:
        """A published block has other copies now, or should have another number of them."""
        self._count(old, old_wanted, -1)
        self._count(new, new_wanted, 1)
        self.retire(copy for copy in old.copies if copy not in new.copies)

    def retire(self, copies: Iterable[Copy]) -> None:
        for copy in copies:
            self.members[copy.member].retire(copy.runs, self._clock.index)

    def find_free_pages(self, published: Iterable[Block]) -> None:
        """Free space is not journalled. After replay, it is whatever no block holds."""
        owned: defaultdict[int, list[Run]] = defaultdict(list)
        for blocks in published, self.leased_blocks():
            for block in blocks:
                for copy in block.copies:
                    owned[copy.member] += copy.runs
        for member in self.members.values():
            self.open_free_list(member, owned[member.number])

    def open_free_list(self, member: Member, owned: Iterable[Run] = ()) -> None:
        """Pages that no block owns may still bear stamps, so they all begin as retired."""
        member.free = FreeList()
        member.retire(gaps(owned, member.pages), self._clock.index)

    def update_placement(self) -> None:
        """Call it whenever a member starts or stops taking new blocks."""
        self.placement = Placement(self.members.values())

    def leased_blocks(self) -> Iterator[Block]:
        for lease in self.leases.values():
            yield from lease.blocks.values()

    def peers_of(self, packed: Iterable[bytes]) -> tuple[Peer, ...]:
        """The members that hold copies of these blocks."""
        numbers = {copy[0] for block in packed for copy in decode(block)[3]}
        return tuple([self.members[number].peer() for number in numbers])

    def snapshot(self) -> Iterator[Change]:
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
        # The writer may still be writing, so its DataNodes must cut it off before they wipe pages.
        for number in {copy.member for block in blocks.values() for copy in block.copies}:
            self.members[number].fence(lease, 0, self._clock.index)
        self._blocks_returned(lease, list(blocks))
        del self.leases[lease]

    def _member_registered(self, number: int, registration: Registration) -> None:
        self.members.setdefault(number, Member(number, registration)).registration = registration

    def _drain_set(self, number: int, draining: bool) -> None:
        self.members[number].draining = draining

    def _count(self, block: Block, copies_wanted: int, sign: int) -> None:
        self._count_pages(block, sign)
        layout = layout_of(block, copies_wanted)
        self.layouts[layout] += sign
        if not self.layouts[layout]:
            del self.layouts[layout]

    def _count_pages(self, block: Block, sign: int) -> None:
        for copy in block.copies:
            self.members[copy.member].used_pages += sign * pages_for(block.size)


def layout_of(block: Block, copies_wanted: int) -> Layout:
    return copies_wanted, tuple(sorted([copy.member for copy in block.copies]))

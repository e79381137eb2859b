"""The state, and the one way in which it changes: `apply`, for live changes and replay alike."""

import bisect
import itertools
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from crail.namenode.state import changes as c
from crail.namenode.state.changes import Change, Node
from crail.namenode.state.member import Member
from crail.namenode.state.namespace import ROOT, TRASH, Namespace
from crail.namenode.state.placement import Pool
from crail.namenode.state.space import Space, gaps
from crail.namenode.state.splitsets import SplitSets
from crail.wire.arena import pages_for
from crail.wire.blocks import Block, Run, unpack_block
from crail.wire.framing import decode
from crail.wire.records import Enrolment, Policy

# What a node and a block cost in memory and in a snapshot, beside their own bytes.
_NODE_MEMORY, _DIRECTORY_MEMORY, _BLOCK_MEMORY = 450, 300, 50
_NODE_STORED = 80
_ID_RANGE = 1 << 26

# The copies that a block should have, and the numbers of the members that hold those it has.
Layout = tuple[int, tuple[int, ...]]


@dataclass(frozen=True)
class StoreSettings:
    replication: int = 1
    block_size: int = 1 << 20
    memory: int = 1 << 30
    lease_seconds: float = 20.0
    dead_seconds: float = 10.0

    @property
    def small_value_budget(self) -> int:
        return self.memory // 4


@dataclass
class Lease:
    renewed_at: float
    blocks: dict[int, Block] = field(default_factory=dict)


class State:
    def __init__(self, settings: StoreSettings) -> None:
        self.settings = settings
        self.names = Namespace()
        self.members: dict[int, Member] = {}
        self.leases: dict[int, Lease] = {}
        self.answers: OrderedDict[int, tuple[c.Answered, float]] = OrderedDict()
        self.layouts: Counter[Layout] = Counter()
        self.pool = Pool(())
        self.splits = SplitSets(lambda: self.uptime, self._count_splits)
        self.memory = self.stored = self.small_bytes = 0
        # Seconds that this process has been serving. Leases and silences are measured by it.
        self.uptime = 0.0
        # Changes that have been applied and not yet journalled, and a count of all so far.
        self.unwritten: list[Change] = []
        self.sequence = 0
        self._next_id = self._ceiling = ROOT + 1
        self._appliers: dict[type, Callable[..., None]] = {
            c.IdsReserved: self._ids_reserved,
            c.Linked: self._linked,
            c.Appended: self._appended,
            c.Moved: self._moved,
            c.Removed: self._removed,
            c.PolicySet: self._policy_set,
            c.Recopied: self._recopied,
            c.LeaseOpened: self._lease_opened,
            c.Granted: self._granted,
            c.GivenBack: self._given_back,
            c.LeaseLapsed: self._lease_lapsed,
            c.Enrolled: self._enrolled,
            c.DrainSet: self._drain_set,
            c.Forgotten: self._forgotten,
            c.Answered: self._answered,
            **self.splits.appliers,
        }

    def apply(self, change: Change) -> None:
        self._appliers[type(change)](*change)

    def commit(self, change: Change) -> None:
        """Applies a new change, and leaves it for the journal."""
        self.sequence += 1
        self._appliers[type(change)](*change)
        self.unwritten.append(change)

    def start(self, now: float) -> None:
        """Ends replay. Its changes must be synced before anyone is served."""
        self.sweep()
        owned: defaultdict[int, list[Run]] = defaultdict(list)
        for block in self.all_blocks():
            for copy in block.copies:
                owned[copy.member] += copy.runs
        for member in self.members.values():
            self.open_space(member, owned[member.number])
        # The clock keeps ids unique even when an admin has cut a damaged journal short.
        self._next_id = max(self._ceiling, int(now * 1e6))
        self.commit(c.IdsReserved(self._next_id + _ID_RANGE))

    def open_space(self, member: Member, owned: Iterable[Run] = ()) -> None:
        """Pages that no block owns may still bear stamps, so they all begin as retired."""
        member.space = Space()
        member.retire(gaps(owned, member.pages), self.sequence)

    def new_id(self) -> int:
        self._next_id += 1
        # Half a range lasts for minutes, and a sync takes milliseconds.
        if self._ceiling - self._next_id < _ID_RANGE // 2:
            self.commit(c.IdsReserved(self._next_id + _ID_RANGE))
        return self._next_id

    def sweep(self, most: int | None = None) -> None:
        """Frees what removed directories held. Their removal is journalled, so this need not be."""
        for node in itertools.islice(self.names.sweep(), most):
            self._release(node)

    def keep_answer(self, answered: c.Answered) -> None:
        self.answers[answered.caller] = answered, self.uptime
        self.answers.move_to_end(answered.caller)

    def repool(self) -> None:
        self.pool = Pool(self.members.values())

    def all_blocks(self) -> Iterator[Block]:
        for node in self.names.nodes.values():
            yield from map(unpack_block, node.blocks or ())
        for lease in self.leases.values():
            yield from lease.blocks.values()

    def snapshot(self) -> Iterator[Change]:
        """Changes that rebuild the state as it is now, whatever happens while they are read."""
        first: list[Change] = [c.IdsReserved(self._ceiling)]
        for number, member in self.members.items():
            first += c.Enrolled(number, member.enrolment), c.DrainSet(number, member.draining)
        for id, lease in self.leases.items():
            blocks = tuple(block.pack() for block in lease.blocks.values())
            first += c.LeaseOpened(id), c.Granted(id, blocks)
        first.append(c.PolicySet(ROOT, self.names.nodes[ROOT].policy))
        first += self.splits.snapshot()
        answers, nodes = list(self.answers.values()), list(self.names.nodes.values())
        return itertools.chain(
            first,
            (answer for answer, _ in answers),
            (c.Linked(node, 0) for node in _used_up(nodes) if node.inode != ROOT),
        )

    def _ids_reserved(self, ceiling: int) -> None:
        self._ceiling = ceiling

    def _linked(self, node: Node, lease: int) -> None:
        self._vacate(node.parent, node.name)
        self.names.add(node)
        self._count(node, 1)
        if node.blocks:
            self._adopt(node.blocks, node, lease)

    def _appended(
        self,
        inode: int,
        id: int,
        mtime: float,
        policy: Policy,
        size: int,
        head: bytes,
        blocks: tuple[bytes, ...],
        lease: int,
    ) -> None:
        old = self.names.nodes[inode]
        new = old._replace(id=id, mtime=mtime, policy=policy, size=size, head=old.head + head)
        if policy.replication != old.policy.replication:
            for block in map(unpack_block, old.blocks or ()):
                self._count_block(block, old, -1)
                self._count_block(block, new, 1)
        self._swap(old, new._replace(blocks=(old.blocks or ()) + blocks))
        self._adopt(blocks, new, lease)

    def _moved(self, inode: int, parent: int, name: str) -> None:
        old = self.names.nodes[inode]
        self._vacate(parent, name)
        self.names.directories[old.parent].discard(old.name)
        self._swap(old, old._replace(parent=parent, name=name))

    def _removed(self, inode: int) -> None:
        # A file in the trash can expire, and replay may have swept it by then.
        if node := self.names.nodes.get(inode):
            self._drop(node, keep_name=False)

    def _policy_set(self, inode: int, policy: Policy) -> None:
        self.names.nodes[inode] = self.names.nodes[inode]._replace(policy=policy)

    def _recopied(self, inode: int, packed: bytes) -> None:
        node = self.names.nodes.get(inode)
        if node is None or not node.blocks:
            return
        new = unpack_block(packed)
        index = block_index(node, new.start)
        old = unpack_block(node.blocks[index])
        self._count_block(old, node, -1)
        self._count_block(new, node, 1)
        self._retire(old._replace(copies=tuple(set(old.copies) - set(new.copies))))
        self.memory += len(packed) - len(node.blocks[index])
        self.stored += len(packed) - len(node.blocks[index])
        blocks = (*node.blocks[:index], packed, *node.blocks[index + 1 :])
        self.names.nodes[inode] = node._replace(blocks=blocks)

    def _lease_opened(self, lease: int) -> None:
        self.leases[lease] = Lease(self.uptime)

    def _granted(self, lease: int, blocks: tuple[bytes, ...]) -> None:
        for block in map(unpack_block, blocks):
            self.leases[lease].blocks[block.key] = block
            self._count_pages(block, 1)

    def _given_back(self, lease: int, keys: Iterable[int]) -> None:
        for key in keys:
            block = self.leases[lease].blocks.pop(key)
            self._count_pages(block, -1)
            self._retire(block)

    def _lease_lapsed(self, lease: int) -> None:
        blocks = self.leases[lease].blocks
        # The writer may still be writing, so the fences go ahead of the wipes.
        for number in {copy.member for block in blocks.values() for copy in block.copies}:
            self.members[number].fence(lease, 0, self.sequence)
        self._given_back(lease, list(blocks))
        del self.leases[lease]

    def _enrolled(self, number: int, enrolment: Enrolment) -> None:
        self.members.setdefault(number, Member(number, enrolment)).enrolment = enrolment

    def _drain_set(self, number: int, draining: bool) -> None:
        self.members[number].draining = draining

    def _forgotten(self, number: int) -> None:
        self.sweep()
        del self.members[number]

    def _answered(self, caller: int, number: int, error: Any, result: Any) -> None:
        self.keep_answer(c.Answered(caller, number, error, result))

    def _vacate(self, parent: int, name: str) -> None:
        if old := self.names.child(parent, name):
            self._drop(old, keep_name=True)

    def _drop(self, node: Node, keep_name: bool) -> None:
        self.names.unlink(node, keep_name)
        if node.blocks is None:
            self.names.add(node._replace(parent=TRASH))
        else:
            self._release(node)

    def _swap(self, old: Node, new: Node) -> None:
        self.names.unlink(old, keep_name=True)
        self.names.add(new)
        self._count(old, -1)
        self._count(new, 1)

    def _adopt(self, blocks: tuple[bytes, ...], node: Node, lease: int) -> None:
        for packed in blocks:
            block = unpack_block(packed)
            if lease:
                self._count_pages(self.leases[lease].blocks.pop(block.key), -1)
            self._count_block(block, node, 1)
            self.memory += _BLOCK_MEMORY + len(packed)
            self.stored += len(packed)

    def _release(self, node: Node) -> None:
        self._count(node, -1)
        for packed in node.blocks or ():
            block = unpack_block(packed)
            self._count_block(block, node, -1)
            self._retire(block)
            self.memory -= _BLOCK_MEMORY + len(packed)
            self.stored -= len(packed)

    def _retire(self, block: Block) -> None:
        for copy in block.copies:
            self.members[copy.member].retire(copy.runs, self.sequence)

    def _count(self, node: Node, sign: int) -> None:
        head = len(node.head)
        size = head + len(node.name)
        self.small_bytes += sign * head
        self.stored += sign * (size + _NODE_STORED)
        self.memory += sign * (size + _NODE_MEMORY + (node.blocks is None) * _DIRECTORY_MEMORY)

    def _count_splits(self, size: int) -> None:
        self.memory += size
        self.stored += size // 2

    def _count_block(self, block: Block, node: Node, sign: int) -> None:
        self._count_pages(block, sign)
        layout = layout_of(block, node)
        self.layouts[layout] += sign
        if not self.layouts[layout]:
            del self.layouts[layout]

    def _count_pages(self, block: Block, sign: int) -> None:
        for copy in block.copies:
            self.members[copy.member].used_pages += sign * pages_for(block.size)


def _used_up(nodes: list[Node]) -> Iterator[Node]:
    """Lets go of each in turn: freeing all that were removed meanwhile at once would stall."""
    nodes.reverse()
    while nodes:
        yield nodes.pop()


def layout_of(block: Block, node: Node) -> Layout:
    return node.policy.replication or 1, tuple(sorted([copy.member for copy in block.copies]))


def block_index(node: Node, offset: int) -> int:
    """Which of a file's blocks holds `offset`; the first, for an offset in its head."""
    after = bisect.bisect_right(node.blocks or (), offset, key=lambda packed: decode(packed)[0])
    return max(0, after - 1)

"""Random histories of the NameNode's pure state, against a dict and simulated arenas."""

import contextlib
import errno
import itertools
import random
from dataclasses import dataclass, field

import pytest

from crail.namenode.log.entries import pack_entry, unpack_entry
from crail.namenode.state import (
    backlog,
    blocklist,
    edits,
    files,
    handover,
    holds,
    lookups,
    merges,
    policies,
    splitdrafts,
    splitepochs,
    splits,
    writers,
)
from crail.namenode.state.core import StoreSettings
from crail.namenode.state.expiry import Expiry
from crail.namenode.state.membership import Membership
from crail.namenode.state.repair import Repair, all_blocks
from crail.namenode.state.scrub import Scrub
from crail.wire import limits
from crail.wire.arena import PAGE
from crail.wire.blocks import PlacedBlock, unpack_block
from crail.wire.cluster import Registration
from crail.wire.limits import PAUSE_SECONDS
from crail.wire.records import AllocationRequest, Condition, Contact, Policy, ReleasedBlocks
from crail.wire.splits import NoSplit, SplitPlan, Worker
from tests.unit.store.invariants import check_invariants, durable, pages_of, replay_entries

SETTINGS = StoreSettings(lease_seconds=3, dead_seconds=6, scrub_seconds=5)
COPIES = [None, None, 1, 2]
PATHS = ["/" + "/".join(p) for n in (1, 2, 3) for p in itertools.product("ab", repeat=n)] + ["/c"]


@dataclass
class Arena:
    """A DataNode. A page holds a label in place of bytes."""

    registration: Registration
    up: bool = True
    stopping: bool = False
    disk_fails: bool = False
    session: int = 0
    turn: int = 0
    pages: dict = field(default_factory=dict)
    stamps: dict = field(default_factory=dict)
    connected: set = field(default_factory=set)

    def write(self, runs, generation, label):
        self.pages.update(dict.fromkeys(pages_of(runs), label))
        self.stamps.update(dict.fromkeys(pages_of(runs), generation))

    def read(self, copy):
        """The one label on a copy's pages, or None if their stamps say not to trust them."""
        if {self.stamps.get(page) for page in pages_of(copy.runs)} != {copy.generation}:
            return None
        (label,) = {self.pages[page] for page in pages_of(copy.runs)}
        return label


@dataclass
class Upload:
    lease: int
    path: str
    replication: int
    blocks: list = field(default_factory=list)


class Reference:
    """A path's content is a list of labels, holes and inline bytes, or None for a directory."""

    def __init__(self):
        self.entries, self.expiry = {}, {}

    def below(self, path):
        return [other for other in self.entries if other.startswith(path + "/")]

    def refusal(self, path, directory):
        if any(self.entries.get(parent) is not None for parent in parents(path)):
            return errno.ENOTDIR
        if path in self.entries and (self.entries[path] is None) != directory:
            return errno.ENOTDIR if directory else errno.EISDIR
        return None

    def set(self, path, content, expiry=None):
        self.entries.update(dict.fromkeys(parents(path)))
        self.entries[path], self.expiry[path] = content and joined(content), expiry

    def take(self, path):
        paths = [path, *self.below(path)]
        return [(p[len(path) :], self.entries.pop(p), self.expiry.pop(p, None)) for p in paths]


def joined(content):
    runs = itertools.groupby(content, key=type)
    return [x for kind, run in runs for x in ([b"".join(run)] if kind is bytes else run)]


def parents(path):
    return [path[:end] for end in range(1, len(path)) if path[end] == "/"]


class World:
    def __init__(self, seed):
        self.dice, self.now = random.Random(seed), 1000.0
        self.reference, self.journal, self.labels = Reference(), [], itertools.count(1)
        self.uploads, self.abandoned, self.seen, self.ids = [], [], [], set()
        self.arenas = [
            Arena(Registration(f"m{n}", "", f"h{n % 3}", "", 0, 48 * PAGE, 1, Contact("", "", "")))
            for n in range(4)
        ]
        # The merges that are planned or under way, and what the label of each stands for.
        self.planned, self.merging, self.meanings = [], [], {}
        # For each of two clients: the versions that it has open, with their contents.
        self.held = {1: {}, 2: {}}
        self.state = self.standby = None
        self.crash()

    def step(self):
        weights = {
            (self.allocate, self.heartbeat): 40,
            (self.publish, self.tick, self.sync): 12,
            (self.append, self.begin_merge, self.end_merge): 12,
            (self.rewrite, self.hold, self.patch): 6,
            (self.close, self.list_holds): 3,
            (self.put, self.mkdir, self.rename, self.remove, self.split, self.configure): 5,
            (self.abandon, self.flip_member, self.drain, self.stop): 2,
            (self.crash, self.compact): 1,
        }
        self.dice.choice([step for steps, n in weights.items() for step in steps * n])()
        holds.release_unheld(self.state)
        self.write_journal()
        # A writer may write at any time until it is cut off.
        for upload in self.uploads + self.abandoned + [each[0] for each in self.merging]:
            self.send(upload)

    def write_journal(self):
        self.journal.append(pack_entry(0, 0, self.state.unwritten))
        self.state.unwritten.clear()
        for change in unpack_entry(self.journal[-1]).changes:
            self.standby.apply(change)
        # A standby empties its trash at a pace of its own.
        self.standby.names.sweep(len(self.journal) % 3)
        self.standby.names.settle()

    def replayed(self):
        return replay_entries(self.journal, SETTINGS)

    def crash(self):
        """The NameNode is either restarted, or succeeded by its standby."""
        old, self.state = self.state, self.standby if len(self.journal) % 2 else self.replayed()
        self.standby = self.replayed()
        self.state.take_lead(0)
        if old:
            old.names.sweep()
            assert durable(self.state) == durable(old)
        self.membership, self.repair = Membership(self.state), Repair(self.state)
        self.scrub, self.expiry = Scrub(self.state, self.repair, self.now), Expiry(self.state)
        self.sync()

    def compact(self):
        self.journal = [pack_entry(0, 0, self.state.snapshot())]

    def sync(self):
        self.synced = self.state.clock.index

    def attempt(self, expected, change, *arguments):
        """True if the change was made. It is refused exactly when the reference says so."""
        try:
            result, code = change(self.state, *arguments), None
        except OSError as error:
            result, code = None, error.errno
        assert code == expected
        if result:
            assert result not in self.ids
            self.ids.add(result)
        return code is None

    def put(self):
        path, value = self.dice.choice(PATHS), b"%d" % next(self.labels)
        ttl, refusal = self.dice.choice([None, None, 5.0]), self.reference.refusal(path, False)
        if self.attempt(refusal, files.put, path, value, Policy(ttl=ttl), None, self.now):
            self.reference.set(path, [value], ttl and self.now + ttl)

    def append(self, path=None):
        path, size = (
            path or self.dice.choice(PATHS[:1] + PATHS[-1:] * 3),
            self.dice.randint(1, 4 * PAGE),
        )
        if self.reference.refusal(path, False):
            return
        value, before = self.dice.randbytes(size), self.reference.entries.get(path, [])
        if files.put(self.state, path, value, Policy(ttl=1e6), Condition(True), self.now):
            self.reference.set(path, [*before, value])
            self.plan_merge(path, size)

    def plan_merge(self, path, added):
        if merge := merges.plan(self.state, path, added):
            self.planned = [*self.planned[-2:], (path, merge)]

    def begin_merge(self):
        if not self.planned:
            return
        path, merge = self.planned.pop()
        file, end = self.state.names.file(merge.inode), merge.start + merge.size
        upload = Upload(writers.open_lease(self.state), path, None)
        if file and self.grant(upload, AllocationRequest(merge.size, 0, True, None, ())):
            blocks = file.blocks[file.index_from(merge.start) : file.index_from(end)]
            self.meanings[upload.blocks[0][1]] = self.read(b"", map(unpack_block, blocks))
            self.merging.append((upload, merge))

    def end_merge(self):
        """Whether it is accepted or not, the reference does not change."""
        if self.merging:
            upload, merge = self.merging.pop(self.dice.randrange(len(self.merging)))
            ((block, label, _),) = upload.blocks
            with contextlib.suppress(OSError):
                merges.merge(self.state, upload.lease, upload.path, merge, (block.key, label))

    def configure(self):
        policy = Policy(self.dice.choice([None, 0]), self.dice.choice(COPIES))
        with contextlib.suppress(OSError):
            policies.configure(self.state, tuple(PATHS[::3]), policy, ("replication",), self.now)

    def mkdir(self):
        path = self.dice.choice(PATHS)
        is_file = self.reference.entries.get(path) is not None
        refusal = errno.EEXIST if is_file else self.reference.refusal(path, True)
        if self.attempt(refusal, files.mkdir, path, None, self.now):
            self.reference.set(path, None)

    def rename(self):
        reference, (old, new) = self.reference, self.dice.sample(PATHS, 2)
        is_dir, replace = reference.entries.get(old) is None, self.dice.random() < 0.3
        if old not in reference.entries:
            refusal = errno.ENOENT
        elif is_dir and new.startswith(old + "/"):
            refusal = errno.EINVAL
        elif replace and new in reference.entries:
            refusal = None
        else:
            not_empty = errno.ENOTEMPTY if reference.below(new) else None
            refusal = reference.refusal(new, is_dir) or not_empty
        if self.attempt(refusal, files.rename, old, new, replace, self.now):
            moved = reference.take(old)
            if new in reference.entries:
                reference.take(new)
            for suffix, content, expiry in moved:
                reference.set(new + suffix, content, expiry)

    def remove(self):
        path, recursive = self.dice.choice(PATHS), self.dice.random() < 0.4
        refusal = errno.ENOTEMPTY if self.reference.below(path) and not recursive else None
        refusal = refusal if path in self.reference.entries else errno.ENOENT
        if self.attempt(refusal, files.remove, path, recursive, self.now):
            self.reference.take(path)

    def allocate(self):
        if len(self.uploads) < 3 or self.dice.random() < 0.2:
            lease = writers.open_lease(self.state)
            self.uploads.append(Upload(lease, self.dice.choice(PATHS), self.dice.choice(COPIES)))
        upload = self.dice.choice(self.uploads[-3:])
        want = AllocationRequest(
            self.dice.randint(1, 9 * PAGE), self.dice.randint(0, 1), False, None, ()
        )
        self.grant(upload, want)

    def grant(self, upload, want):
        try:
            policy = Policy(replication=upload.replication)
            page = writers.allocate(self.state, upload.lease, upload.path, policy, want).page
        except OSError:
            return False
        for block in map(unpack_block, page.blocks):
            arenas = [self.arena_of(copy) for copy in block.copies]
            upload.blocks.append((block, next(self.labels), arenas))
            for arena in arenas:
                arena.connected.add(upload.lease)
        return True

    def send(self, upload):
        for block, label, arenas in upload.blocks:
            for copy, arena in zip(block.copies, arenas, strict=True):
                if upload.lease in arena.connected:
                    arena.write(copy.runs, copy.generation, label)

    def publish(self):
        if not self.uploads:
            return
        upload = self.uploads.pop(-self.dice.randint(1, min(4, len(self.uploads))))
        path, append = upload.path, self.dice.random() < 0.4
        live = upload.lease in self.state.pool.leases
        refusal = self.reference.refusal(path, False) if live else errno.ESTALE
        refusal = self.is_stranded(upload) or refusal
        written = tuple((block.key, label) for block, label, _ in upload.blocks)
        policy, condition = Policy(replication=upload.replication, ttl=1e6), Condition(append)
        arguments = upload.lease, path, written, policy, condition, self.now
        publish = writers.publish
        if self.may_stage(upload):
            starts = itertools.accumulate((block.size for block, _, _ in upload.blocks), initial=0)
            placed = [
                PlacedBlock(start, block.size, block.key, label)
                for start, (block, label, _) in zip(starts, upload.blocks, strict=False)
            ]
            publish, arguments = self.publish_in_pages, (upload, placed, policy, condition)
        if self.attempt(refusal, publish, *arguments):
            before = self.reference.entries.get(path, []) if append else []
            self.reference.set(path, before + [label for _, label in written])
            if append:
                self.plan_merge(path, sum(block.size for block, _, _ in upload.blocks))

    def rewrite(self):
        """Gives a file other last blocks: it keeps a few, and takes an upload's and a hole."""
        upload = self.uploads[-1] if self.uploads else None
        if not upload or not self.reference.entries.get(upload.path):
            return
        self.uploads.pop()
        old = lookups.existing_file(self.state, upload.path)
        kept = list(map(unpack_block, old.blocks))[: self.dice.randint(0, 2)]
        before, placed = self.read(old.head, kept), []
        # Now and then the new blocks begin inside an old one, which must be refused.
        is_torn = self.dice.random() < 0.1 and bool(kept) and kept[-1].size > 1
        end = len(old.head) + sum(block.size for block in kept) - is_torn
        for block, label, _ in upload.blocks:
            placed.append(PlacedBlock(end, block.size, block.key, label))
            end += block.size
        placed.append(PlacedBlock(end, 7, 0, 0))
        live = upload.lease in self.state.pool.leases or not upload.blocks
        arguments = upload.lease, upload.path, placed, end + 7, Condition(replaces=old.id), self.now
        refusal = self.is_stranded(upload) or (None if live and not is_torn else errno.ESTALE)
        rewrite = edits.rewrite
        if self.may_stage(upload):
            rewrite, arguments = self.publish_in_pages, (upload, placed, None, arguments[4])
        if self.attempt(refusal, rewrite, *arguments):
            labels = [label for _, label, _ in upload.blocks]
            expiry = old.policy.ttl and self.now + old.policy.ttl
            self.reference.set(upload.path, [*before, *labels, "hole"], expiry)
            assert self.state.names.file(old.inode) is None

    def patch(self):
        """Puts a hole in place of one block, so that versions share the blocks on both sides."""
        if found := self.some_file_with_blocks():
            path, old = found
            block = unpack_block(self.dice.choice(old.blocks))
            hole, unchanged = PlacedBlock(block.start, block.size, 0, 0), Condition(replaces=old.id)
            edits.rewrite(self.state, 0, path, [hole], old.size, unchanged, self.now)
            blocks = (b.hole(*b[:2]) if b == block else b for b in map(unpack_block, old.blocks))
            expiry = old.policy.ttl and self.now + old.policy.ttl
            self.reference.set(path, self.read(old.head, blocks), expiry)

    def some_file_with_blocks(self):
        found = [(path, self.state.names.find(path)) for path in self.reference.entries]
        found = [(path, node) for path, node in found if getattr(node, "blocks", None)]
        return self.dice.choice(found) if found else None

    def hold(self):
        client, number = self.dice.choice([1, 2]), next(self.labels)
        if len(self.held[client]) < 3 and (found := self.some_file_with_blocks()):
            holds.hold(self.state, *found, client, number)
            self.held[client][number] = found[1], self.reference.entries[found[0]]

    def close(self):
        client = self.dice.choice([1, 2])
        if held := self.held[client]:
            del held[number := self.dice.choice(list(held))]
            holds.renew(self.state, client, [number])
        else:
            holds.leave_if_idle(self.state, client)

    def list_holds(self):
        for client, held in self.held.items():
            if holds.renew(self.state, client, ()) != len(held):
                listed = [(number, file.inode) for number, (file, _) in held.items()]
                ticket = holds.begin_listing(self.state, client)
                assert holds.add_listed(self.state, client, ticket, listed, True)

    def check_held(self, file, content):
        blocks, end = [], len(file.head)
        while end < file.size:
            for block in map(unpack_block, lookups.blocks_from(self.state, "", file.inode, end)[0]):
                assert block.start == end or block.start >= file.size
                blocks.append(block)
                end += block.size
        if end == file.size:  # Otherwise it has been appended to, which keeps its inode.
            assert self.read(file.head, blocks) == content

    def may_stage(self, upload):
        return upload.blocks and not self.is_stranded(upload) and self.dice.random() < 0.5

    def publish_in_pages(self, _, upload, placed, policy, condition):
        """The draft must outlast whatever happens before it is used."""
        where, draft = (upload.lease, upload.path), 0
        for block in placed:
            draft = edits.stage(self.state, *where, draft, [block], condition.replaces or 0)
        for step in self.dice.sample(
            [self.check, self.compact, self.crash, *[self.heartbeat] * 9], 3
        ):
            self.write_journal()
            step()
        size = placed[-1].start + placed[-1].size
        return edits.publish_draft(self.state, *where, draft, size, policy, condition, self.now)

    def is_stranded(self, upload):
        """The refusal, if one of its blocks has no copy on a member that is up."""
        if upload.lease in self.state.pool.leases:
            for block, _, _ in upload.blocks:
                holders = [self.state.pool.members[copy.member] for copy in block.copies]
                if not any(member.online for member in holders):
                    return errno.EIO if all(member.lost for member in holders) else errno.EAGAIN
        return None

    def abandon(self):
        """The writer gives its blocks back, though its bytes may still be on their way."""
        if self.uploads:
            upload = self.uploads.pop(0)
            blocks = [block for block, _, _ in upload.blocks]
            fences = {(copy.member, 1) for block in blocks for copy in block.copies}
            returned = ReleasedBlocks(tuple(block.key for block in blocks), tuple(fences))
            writers.give_back(self.state, upload.lease, returned)
            self.abandoned = [*self.abandoned[-4:], upload]

    def split(self):
        mode = self.dice.choice(["queue", "local", "broadcast"])
        if mode not in self.state.splits.by_name:
            paths = tuple(p for p, content in self.reference.entries.items() if content is not None)
            plan = SplitPlan(b"", 5 * PAGE, mode, None, 3.0, 2, self.dice.choice([None, 1]))
            draft = splitdrafts.begin(self.state, mode, plan, 0)
            splitdrafts.add_inputs(self.state, draft.id, tuple((p, None) for p in paths), True)
        worker = Worker(self.dice.choice("xy"), self.dice.randint(1, 3))
        taken = splits.take(self.state, mode, 0, worker, self.dice.choice(["h0", "h1", None]))
        if isinstance(taken, NoSplit):
            if not taken.others_hold:
                splits.remove(self.state, mode)
        elif self.dice.random() < 0.1:
            splits.remove(self.state, mode, taken.id)
        elif mode != "broadcast" and self.dice.random() < 0.2:
            id = splitepochs.restart(self.state, taken.id, 1, self.dice.choice([None, 2]))
            count = splits.status(self.state, mode).total
            splitepochs.finish(self.state, id, tuple(self.dice.choices(range(count), k=2)))
        elif self.dice.random() < 0.7:
            done, failure = self.dice.random() < 0.6, self.dice.choice([None, "it raised"])
            splits.settle(self.state, taken.id, worker, taken.number, done, failure)

    def tick(self):
        self.now += 0.5
        self.state.clock.uptime += 0.5
        self.state.names.sweep(2)
        while self.expiry.step(self.now):
            pass
        in_use = {p for _, path in self.state.names.uploads for p in (path, *parents(path))}
        for path, expiry in list(self.reference.expiry.items()):
            if expiry and expiry <= self.now and path not in in_use:
                self.reference.take(path)
        writers.lapse_leases(self.state)
        for client in self.held:
            holds.renew(self.state, client, ())
        holds.lapse(self.state)
        holds.release_unheld(self.state)
        splits.lapse_leases(self.state)
        self.membership.notice_silence()
        self.repair.step()
        self.scrub.step()

    def flip_member(self):
        arena = self.dice.choice(self.arenas)
        arena.up = not arena.up or self.dice.random() < 0.5
        arena.disk_fails = self.dice.random() < 0.2

    def drain(self):
        if ids := [member.registration.id for member in self.state.pool.members.values()]:
            self.membership.set_draining(self.dice.choice(ids), self.dice.random() < 0.3)

    def stop(self):
        """A DataNode gets SIGTERM. Often it holds a file that is being closed just then."""
        arena = self.dice.choice(self.arenas)
        arena.stopping = True
        self.publish()
        self.heartbeat(arena)

    def exit_if_handed_over(self, arena, member):
        if handover.hand_over(self.state, self.repair, member):
            return
        if self.state.pool.placement.members and not member.lacking:
            assert not self.only_copies(member), "it was let go with copies that could have moved"
        # It starts again at once, as when only its container was stopped.
        arena.stopping, arena.session = False, 0

    def only_copies(self, member):
        members, found = self.state.pool.members, []
        for _, block in filter(None, all_blocks(self.state)):
            holders = [members[copy.member] for copy in block.copies]
            if member in holders and not any(m.online and not m.is_stopping for m in holders):
                found.append(block)
        return found

    def heartbeat(self, arena=None):
        arena = arena or self.dice.choice(self.arenas)
        if not arena.up:
            return
        try:
            member = self.membership.heartbeat(arena.session, arena.turn)
        except ConnectionAbortedError:
            arena.session, arena.turn = self.membership.join(arena.registration, False).session, 0
            arena.connected.clear()
            self.sync()
            return
        if member.disk_fails != arena.disk_fails:
            member.disk_fails = arena.disk_fails
            self.state.pool.update_placement()
        commands = member.commands(self.synced)
        if self.dice.random() < 0.05:
            return  # The reply was lost.
        arena.turn += 1
        arena.connected -= {self.state.pool.alias(alias) for alias, _ in commands.fences}
        for job in commands.jobs:
            block = unpack_block(job.block)
            if not job.target:
                (copy,) = (copy for copy in block.copies if copy.generation == job.generation)
                assert arena.read(copy) == block.checksum, "pages were reused during their check"
                is_unreadable = member.disk_fails and self.dice.random() < 0.5
                self.repair.report(member, job.generation, None if is_unreadable else True)
                continue
            members = {peer.number: int(peer.id[1:]) for peer in job.peers}
            found = {self.arenas[members[copy.member]].read(copy) for copy in block.copies}
            if good := block.checksum in found and self.dice.random() < 0.9:
                arena.write(job.target, job.generation, block.checksum)
            self.repair.report(member, job.generation, good)
        if arena.stopping:
            self.exit_if_handed_over(arena, member)

    def arena_of(self, copy):
        return self.arenas[int(self.state.pool.members[copy.member].registration.id[1:])]

    def contents(self, directory="/"):
        for name, stat in lookups.entries(self.state, directory, ""):
            path = f"{directory.rstrip('/')}/{name}"
            if stat.is_dir:
                yield path, None
                yield from self.contents(path)
                continue
            node = lookups.existing(self.state, path)
            blocks = list(map(unpack_block, node.blocks))
            edges = itertools.accumulate((block.size for block in blocks), initial=len(node.head))
            assert list(edges) == [*(block.start for block in blocks), stat.size]
            yield path, self.read(node.head, blocks)

    def read(self, head, blocks):
        content = [head] if head else []
        for block in blocks:
            if block.inline is not None:
                content.append(block.inline or "hole")
                continue
            (label,) = {self.arena_of(copy).read(copy) for copy in block.copies}
            content += self.meanings.get(label, [label])
            self.seen += [(self.arena_of(copy), copy, label) for copy in block.copies]
        return joined(content)

    def check(self):
        assert dict(self.contents()) == self.reference.entries
        for held in self.held.values():
            for file, content in held.values():
                self.check_held(file, content)
        self.seen = list({(id(a), copy): (a, copy, label) for a, copy, label in self.seen}.values())
        for arena, copy, label in self.seen:  # However late a reader is.
            assert arena.read(copy) in (label, None)
        check_invariants(self.state)

    def heal(self):
        self.uploads.clear()
        self.merging.clear()
        for member in self.state.pool.members.values():
            self.membership.set_draining(member.registration.id, False)
        for _ in range(60):
            self.tick()
            self.sync()
            for arena in self.arenas:
                arena.up, arena.disk_fails = True, False
                self.heartbeat(arena)


@pytest.mark.parametrize("seed", range(15))
def test_random_histories(seed, monkeypatch):
    monkeypatch.setattr(blocklist, "_CHUNK", 2)
    monkeypatch.setattr(limits, "PAGE_OF_BLOCKS", 2 if seed % 2 else 256)
    monkeypatch.setattr(backlog, "DONE_AT_ONCE", 1)
    world = World(seed)
    for _ in range(1000):
        world.step()
        if world.dice.random() < 0.7:  # A check works off the backlog, which must meet changes too.
            world.check()
    world.heal()
    world.check()
    assert not any(arena.stopping for arena in world.arenas), "a handover never ended"
    assert len(world.seen) > 10, "the history stored too little to show anything"

    for name in lookups.names(world.state, "/", ""):
        files.remove(world.state, f"/{name}", True, world.now)
    for name in list(world.state.splits.by_name):
        splits.remove(world.state, name)
    world.held.clear()
    world.state.clock.uptime += PAUSE_SECONDS  # Leases from before a restart last this long.
    world.heal()
    state = world.state
    assert [member.used_pages for member in state.pool.members.values()] == [0] * 4
    assert (
        state.footprint.memory,
        state.footprint.snapshot,
        state.footprint.small_values,
        state.pool.leases,
    ) == (0, 0, 0, {})


def test_a_copy_that_was_begun_before_a_merge_is_not_taken_for_one_of_the_longer_block():
    def merge_once():
        while not world.planned:
            world.append("/log")
        world.begin_merge()
        world.send(world.merging[0][0])
        world.end_merge()
        return unpack_block(lookups.existing_file(world.state, "/log").blocks[0])

    world = World(0)
    world.heal()
    short = merge_once()
    policies.configure(world.state, ("/log",), Policy(replication=3), (), world.now)
    world.check()
    while not any(t.target for m in world.state.pool.members.values() for t in m.tasks.values()):
        world.tick()
    assert merge_once().size > short.size
    world.heal()
    world.check()

"""The random histories of test_model.py, with evictable directories and a backed one."""

import contextlib

import pytest

from crail.namenode.state import (
    backlog,
    blocklist,
    caching,
    files,
    lookups,
    losses,
    pins,
    recency,
    residency,
    writers,
)
from crail.namenode.state import changes as c
from crail.namenode.state.backed import Origin
from crail.namenode.state.backing import attaching
from crail.namenode.state.nodes import File
from crail.namenode.state.placement import DISPOSABLE
from crail.namenode.state.repair import all_blocks
from crail.wire.arena import PAGE
from crail.wire.backing import BackingOptions
from crail.wire.blocks import Block, unpack_block
from crail.wire.records import AllocationRequest, Policy
from tests.unit.store.test_model import PATHS, Upload, World, parents

BLOCK, BLOCKS = 3 * PAGE, 8
OBJECTS = ["/d/x", "/d/y", "/d/z"]


def label_of(path, start):
    return (OBJECTS.index(path) + 1 << 32) + start


def is_cached(file):
    return file.policy.replication == DISPOSABLE


class CachingWorld(World):
    def __init__(self, seed):
        super().__init__(seed)
        self.pinned, self.evicted = set(), 0
        state = self.state
        backing = attaching.attach(state, "/d", BackingOptions("memory://"), self.now)
        state.record(backing.record._replace(is_listed=True))
        for path in OBJECTS:
            id, size, policy = state.new_id(), BLOCK * BLOCKS, Policy(None, DISPOSABLE)
            absent = (Block.absent(0, size).pack(),)
            named = id, backing.inode, path[3:], self.now
            state.record(c.FileCreated(*named, policy, id, size, b"", absent, 0))
            state.record(c.OriginSet(id, Origin(backing.id, path[3:], "", id, size, size).pack()))
        self.write_journal()

    def step(self):
        steps = [self.fetch, self.store] * 5 + [
            self.mark,
            self.mark,
            self.pin,
            self.free,
            self.miss,
        ]
        if self.dice.random() < 0.25:
            self.dice.choice(steps)()
            self.write_journal()
        super().step()

    @contextlib.contextmanager
    def evicting(self):
        """The reference loses whole entries only, so any other loss fails the next check."""
        caches = caching.evictable_paths(self.state)
        yield
        for path in sorted(self.reference.entries):
            is_entry = path in self.reference.entries and path.rpartition("/")[0] in caches
            if is_entry and self.state.names.find(path) is None:
                self.evicted += len(self.reference.take(path))

    def grant(self, upload, want):
        pinned = list(map(self.state.names.find, self.pinned))
        with self.evicting():
            is_granted = super().grant(upload, want)
        assert list(map(self.state.names.find, self.pinned)) == pinned
        return is_granted

    def heartbeat(self, arena=None):
        with self.evicting():
            super().heartbeat(arena)

    def tick(self):
        with self.evicting():
            super().tick()
            losses.step(self.state)
            caching.step(self.state)

    def mark(self):
        path = self.dice.choice(PATHS[:4])
        if not self.reference.refusal(path, True):
            files.mkdir(self.state, path, None, self.now)
            self.reference.set(path, None)
            directory = lookups.existing(self.state, path)
            caching.set_evictable(self.state, directory, self.dice.random() < 0.8)

    def store(self):
        """Writes a new entry, alone or as a part of a tree."""
        if caches := caching.evictable_paths(self.state):
            name = f"{next(self.labels) % 9}{self.dice.choice(['', 'tree/a', 'tree/b'])}"
            path = f"{self.dice.choice(caches)}/{name}"
            others, self.uploads = (
                self.uploads,
                [Upload(writers.open_lease(self.state), path, None)],
            )
            if self.grant(self.uploads[0], AllocationRequest(BLOCK, 0, False, None, ())):
                self.send(self.uploads[0])
                self.publish()
            self.uploads = others

    def fetch(self):
        path, start = self.dice.choice(OBJECTS), BLOCK * self.dice.randrange(BLOCKS)
        state, want = self.state, AllocationRequest(BLOCK, 0, False, None, ())
        lease, label = writers.open_lease(state), label_of(path, start)
        with self.evicting(), contextlib.suppress(OSError):
            (block,) = map(
                unpack_block, writers.grant(state, lease, "/d", (None, DISPOSABLE), want)
            )
            arena = self.arena_of(block.copies[0])
            arena.connected.add(lease)
            self.send(Upload(lease, path, 1, [(block, label, [arena])]))
            block = block._replace(start=start, checksum=label)
            if residency.fill(state, state.names.find(path), [block], lease):
                caching.note_fill(state, state.names.find(path), [block])

    def pin(self):
        pins.pin(self.state, path := self.dice.choice(OBJECTS))
        self.pinned.add(path)

    def free(self):
        pins.unpin(self.state, path := self.dice.choice(OBJECTS))
        self.pinned.discard(path)
        assert pins.free(self.state, (path,)) == 1
        assert self.state.names.find(path).blocks == (Block.absent(0, BLOCK * BLOCKS).pack(),)

    def miss(self):
        """A reader meets any blocks that are out of reach."""
        for path in *OBJECTS, *self.reference.entries:
            with contextlib.suppress(OSError):
                lookups.value(self.state, path)

    def only_copies(self, member):
        """A DataNode that stops hands over no cached block."""
        cached = [block for file, block in filter(None, all_blocks(self.state)) if is_cached(file)]
        return [block for block in super().only_copies(member) if block not in cached]

    def check_held(self, file, content):
        with contextlib.suppress(BlockingIOError):
            super().check_held(file, content)

    def contents(self, directory="/"):
        if directory != "/d":
            yield from (each for each in super().contents(directory) if each[0] != "/d")

    def check(self):
        super().check()
        for path in OBJECTS:
            file = self.state.names.find(path)
            blocks = list(map(unpack_block, file.blocks))
            assert [block.start for block in blocks[1:]] == [sum(b[:2]) for b in blocks[:-1]]
            here = [block for block in blocks if not block.is_absent]
            assert self.read(b"", here) == [label_of(path, block.start) for block in here]
            assert self.state.backings.origin(file.inode).absent == file.size - BLOCK * len(here)


@pytest.mark.parametrize("seed", [3, 5])
def test_random_histories_with_caches(seed, monkeypatch):
    monkeypatch.setattr(blocklist, "_CHUNK", 2)
    monkeypatch.setattr(backlog, "DONE_AT_ONCE", 1)
    monkeypatch.setattr(recency, "_PART", 2)
    monkeypatch.setattr(caching, "_NODES_AT_ONCE", 3)
    world = CachingWorld(seed)
    for _ in range(1000):
        world.step()
        if world.dice.random() < 0.4:
            world.check()
    world.heal()
    world.check()
    assert world.evicted, "the history evicted too little to show anything"
    assert world.repair.shortfall()[1] == 0
    caches = set(caching.evictable_paths(world.state))
    for path in world.reference.entries:
        node = world.state.names.find(path)
        if isinstance(node, File):
            is_outside = caches.isdisjoint(parents(path))
            assert node.policy.replication != (DISPOSABLE if is_outside else None)


def test_a_new_leader_has_writers_wait_until_it_has_found_what_to_evict():
    world = CachingWorld(0)
    world.heal()
    for _ in range(100):
        world.fetch()
    state, want = world.state, AllocationRequest(48 * PAGE, 0, False, None, ())
    # This is all that a leader knows before its survey, once its DataNodes have joined.
    for path in OBJECTS:
        state.caches.forget(state.names.find(path).inode)
    state.caches.is_active = state.caches.is_surveyed = False
    upload = Upload(writers.open_lease(state), "/c", None)
    with pytest.raises(BlockingIOError, match="looking for files to evict"):
        writers.allocate(state, upload.lease, "/c", None, want)
    for _ in range(2):
        world.heal()
        upload.lease = writers.open_lease(state)
        is_granted = world.grant(upload, want)
    assert is_granted

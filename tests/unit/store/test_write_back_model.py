"""Random histories of write-back, against a dict of files and a simulated bucket.

Servers take one request at a time, die at any point, and leave requests that arrive late. Unless
somebody else writes to the bucket too, it heeds as few conditions as MinIO does.
"""

import contextlib
import errno
import hashlib
import itertools
import random

import pytest

from crail.namenode.log.entries import pack_entry, unpack_entry
from crail.namenode.state import admission, edits, files, holds, residency, tracking
from crail.namenode.state.backing import attaching, persisting
from crail.namenode.state.backing.servers import Server
from crail.namenode.state.backing.work import Work
from crail.namenode.state.core import State, StoreSettings
from crail.namenode.state.expiry import Expiry
from crail.namenode.state.nodes import File, nodes_beneath
from crail.wire.backing import BackingOptions, CheckJob, DeleteJob
from crail.wire.blocks import Block, PlacedBlock, unpack_block
from crail.wire.records import Condition, Policy
from tests.unit.store.invariants import check_invariants, durable, replay_entries

SETTINGS = StoreSettings(lease_seconds=2)
OPTIONS = BackingOptions("s3://bucket", write_back=True, refresh=4)
KEYS = ["/".join(p) for n in (1, 2, 3) for p in itertools.product("xy", repeat=n)]
PATHS = [f"/b/{key}" for key in KEYS] + ["/out/x", "/out/y", "/out/x/y"]


@pytest.fixture(autouse=True)
def nothing_is_fetched_first(monkeypatch):
    """So dirty files lack bytes all the time, as otherwise only the loss of a block makes them."""
    monkeypatch.setattr(admission, "require_whole", lambda state, path, node: None)


def version_of(data):
    return None if data is None else hashlib.md5(data).hexdigest()


class World:
    def __init__(self, seed, has_others):
        self.dice, self.has_others, self.now = random.Random(seed), has_others, 1000.0
        self.serial = itertools.count()
        self.objects = {key: self.new_bytes() for key in ("x/x/x", "x/x/y", "x/y", "y/x")}
        self.expected = {f"/b/{key}": data for key, data in self.objects.items()}
        # Every version that there ever was, and those of others that no client has been shown.
        self.versions, self.unseen = {version_of(d): d for d in self.objects.values()}, set()
        self.vacated, self.uploads, self.late, self.awaited = set(), set(), [], None
        self.journal, self.state, self.work = [], None, None
        self.standby = State(SETTINGS)
        self.restart()
        self.list_bucket()
        self.write_journal()

    def new_bytes(self):
        # Equal bytes have an equal version, which is what lets a late request through.
        return b"same" if self.dice.random() < 0.2 else b"<%d>" % next(self.serial)

    def step(self, quiet=False):
        weights = {(self.advance,): 50, (self.tick, self.take): 14, (self.list_bucket,): 2}
        if not quiet:
            weights[self.put, self.append, self.rewrite, self.rename, self.rename] = 3
            weights[self.remove, self.evict, self.persist, self.deliver, self.kill] = 2
            weights[self.restart, self.compact] = 1
            weights[self.meddle, self.decide] = self.has_others
        self.dice.choice([step for steps, n in weights.items() for step in steps * n])()
        self.write_journal()
        if not self.has_others:
            assert not self.work.writes.keys.conflicts
            assert self.contents() == self.expected

    # The NameNode

    def write_journal(self):
        holds.release_unheld(self.state)
        self.journal.append(pack_entry(0, 0, self.state.unwritten))
        self.state.unwritten.clear()
        for change in unpack_entry(self.journal[-1]).changes:
            self.standby.apply(change)
        self.standby.names.sweep(len(self.journal) % 4)

    def replayed(self):
        return replay_entries(self.journal, SETTINGS)

    def restart(self):
        old, self.state = self.state, self.standby if len(self.journal) % 2 else self.replayed()
        self.standby = self.replayed()
        if old:
            for each in (old, self.state):
                each.names.sweep()
            assert durable(self.state) == durable(old)
        self.state.take_lead(0)
        self.backing = attaching.attach(self.state, "/b", OPTIONS, self.now)
        self.work, self.expiry, self.jobs = Work(self.state, self.backing), Expiry(self.state), []
        self.connect()

    def compact(self):
        check_invariants(self.state)
        self.journal = [pack_entry(0, 0, self.state.snapshot())]

    def tick(self):
        self.now += 0.4
        self.state.clock.uptime += 0.4
        self.state.names.sweep(self.dice.randrange(4))
        tracking.note_trees(self.state, self.dice.randrange(8))
        self.expiry.step(self.now)
        self.work.step()

    def read(self, file):
        origin, data = self.state.backings.origin(file.inode), file.head
        for block in map(unpack_block, file.blocks):
            if block.is_absent:
                data += self.source(origin)[block.start : block.start + block.size]
            else:
                data += block.inline or bytes(block.size)
        return data

    def source(self, origin):
        """Between a change and the news of it, the new object has the file's absent ranges."""
        if self.has_others or version_of(self.objects.get(origin.key)) == origin.version:
            return self.versions[origin.version]
        assert self.work.writes.keys.get(origin.key).attempt
        return self.objects[origin.key]

    def files(self, top="/"):
        nodes = nodes_beneath([self.state.names.find(top)])
        return {tracking.path_of(self.state, n): n for n in nodes if isinstance(n, File)}

    def contents(self):
        return {path: self.read(file) for path, file in self.files().items()}

    # Clients

    def beneath(self, path):
        return [each for each in self.expected if each == path or each.startswith(path + "/")]

    def vacate(self, path):
        self.vacated.add(path + "/")
        return {each[len(path) :]: self.expected.pop(each) for each in self.beneath(path)}

    def some_file(self):
        return self.dice.choice([*self.files().items(), (None, None)])

    def put(self):
        path, data = self.dice.choice(PATHS), self.new_bytes()
        # What has a ttl may be moved in. It must not expire there while it is dirty.
        is_mortal = self.has_others and path.startswith("/out")
        policy = Policy(ttl=self.dice.choice([2, None])) if is_mortal else None
        with contextlib.suppress(OSError):
            assert files.put(self.state, path, data, policy, None, self.now)
            self.expected[path] = data

    def append(self):
        if (path := self.some_file()[0]) is not None:
            assert files.put(self.state, path, b"+", None, Condition(append=True), self.now)
            self.expected[path] = self.expected.get(path, b"") + b"+"

    def rewrite(self):
        path, file = self.some_file()
        if file is not None:
            hole, unchanged = [PlacedBlock(file.size, 2, 0, 0)], Condition(replaces=file.id)
            edits.rewrite(self.state, 0, path, hole, file.size + 2, unchanged, self.now)
            self.expected[path] = self.expected.get(path, b"") + bytes(2)

    def rename(self):
        old, new = self.dice.sample(PATHS, 2)
        with contextlib.suppress(OSError):
            files.rename(self.state, old, new, self.dice.random() < 0.7, self.now)
            moved = self.vacate(old)
            self.vacate(new)
            self.expected |= {new + rest: data for rest, data in moved.items()}

    def remove(self):
        with contextlib.suppress(OSError):
            files.remove(self.state, path := self.dice.choice(PATHS), True, self.now)
            self.vacate(path)

    def evict(self):
        for file in self.files("/b").values():
            if residency.is_clean(self.state, file):
                residency.drop(self.state, file, 0, len(file.blocks))

    def obstacle(self, mark):
        return next(filter(None, persisting.look_over(self.state, self.work, "/b", "", mark)), None)

    def persist(self):
        if self.awaited and not self.obstacle(self.awaited[0]):
            for path, file in self.files("/b").items():
                if self.awaited[1].get(path) == file.id and not self.has_others:
                    assert self.objects[path[3:]] == self.expected[path]
            self.awaited = None
        elif not (self.awaited or self.state.pending.trees):
            self.awaited = self.state.new_id(), {p: f.id for p, f in self.files("/b").items()}

    def decide(self):
        if not self.state.pending.trees:
            for pending in self.work.writes.keys.by_id.values():
                if pending.conflict and pending.conflict[1]:
                    self.unseen.discard(pending.conflict[1][2])
            persisting.decide(self.state, "/b", self.dice.choice(["store", "bucket"]), self.now)

    # The bucket

    def store(self, key, data):
        self.objects.pop(key, None)
        if data is not None:
            self.objects[key] = self.versions[version_of(data)] = data

    def meddle(self):
        data = self.dice.choice([b"theirs %d" % next(self.serial)] * 3 + [None])
        self.store(self.dice.choice(KEYS), data)
        self.unseen.add(version_of(data))

    def listed(self, key):
        data = self.objects.get(key)
        return None if data is None else (key, len(data), version_of(data), self.now)

    def change(self, key, data, expected, until, upload=None):
        """A request as it arrives. Returns whether it has succeeded."""
        found = version_of(self.objects.get(key))
        is_heeded = self.has_others or (data is not None and found is not None)
        if self.now > until or (is_heeded and found != expected):
            return False
        if upload is not None and upload not in self.uploads:
            return False
        assert found is None or found not in self.unseen
        assert data is not None or f"/b/{key}/".startswith(tuple(self.vacated))
        self.uploads.discard(upload)
        self.store(key, data)
        return True

    def deliver(self):
        if self.late:
            self.change(*self.late.pop(self.dice.randrange(len(self.late))))

    # Servers

    def connect(self):
        self.server = Server(self.state.new_id(), self.backing.id, "s", 0)
        self.work.servers.append(self.server)

    def kill(self):
        self.work.give_up(self.server)
        self.jobs = []
        self.connect()

    def list_bucket(self):
        if self.work.listing.take(self.server):
            self.jobs.append(self.list_once())
            while not self.backing.is_listed:
                self.advance()
                tracking.note_trees(self.state, 1)

    def list_once(self):
        page = tuple(map(self.listed, sorted(self.objects)))
        yield
        while self.state.pending.trees or not self.work.listing.merge_page(0, page, (), True, 0):
            yield
        for file in self.files("/b").values():
            if residency.is_clean(self.state, file):
                self.unseen.discard(self.state.backings.origin(file.inode).version)

    def take(self):
        self.jobs += map(self.write, self.work.writes.take(self.server, 1))
        self.jobs += map(self.fetch, self.work.fetches.take(self.server, 1))

    def advance(self):
        if self.jobs and next(job := self.dice.choice(self.jobs), "over") == "over":
            self.jobs.remove(job)

    def fetch(self, job):
        data = self.objects.get(job.key)
        yield
        fetch = self.work.fetches.held_by(self.server, job.id)
        if version_of(data) == job.version:
            block = Block(0, job.size, 0, (), data[job.offset : job.offset + job.size])
            self.work.fetches.fill_all(self.server, (job.id,), [block], 0)
        else:
            code = errno.ESTALE if self.has_others else errno.EAGAIN
            self.work.fetches.fail(fetch, code, "changed")

    def write(self, job):
        writes = self.work.writes
        write = writes.held_by(self.server, job.id)
        yield
        if isinstance(job, CheckJob):
            outcome = self.check(job)
        else:
            outcome = yield from self.attempt(job, write)
        yield
        while self.state.pending.trees:
            yield
        if outcome == "overtaken":
            writes.fail(write, errno.ECANCELED, "")
        elif outcome == "conflict":
            writes.conflicts(write, "changed", self.listed(job.key))
        else:
            writes.done(write, outcome, self.now)

    def check(self, job):
        self.uploads.discard(job.upload and job.upload[0])
        found = version_of(self.objects.get(job.key))
        return found if job.content and job.content[1] == (found or "") else job.expected

    def attempt(self, job, write):
        found, data, id, upload = version_of(self.objects.get(job.key)), None, 0, None
        if isinstance(job, DeleteJob):
            if found is None:
                return None
        else:
            file = self.state.names.find(f"/b/{job.key}")
            if file is None or file.inode != job.inode:
                return "overtaken"
            data, id = self.read(file), file.id
            lacks = any(unpack_block(block).is_absent for block in file.blocks)
            if lacks and version_of(self.objects.get(job.source[0])) != job.source[1]:
                return "conflict"
        if found != job.expected:
            return "conflict"
        if data and self.dice.random() < 0.4:
            self.work.writes.note_upload(write, upload := f"upload {next(self.serial)}", ())
            self.uploads.add(upload)
        yield
        while self.state.pending.trees:
            yield
        seconds = self.work.writes.permit(write, id, len(data or b""), version_of(data) or "")
        if seconds is None:
            return "overtaken"
        # A multipart upload needs no deadline, since the next job aborts it.
        request = job.key, data, job.expected, self.now + (1e9 if upload else seconds), upload
        self.late.append(request)
        yield
        if request not in self.late:
            return "conflict"  # It was delivered, and its answer was lost.
        self.late.remove(request)
        return version_of(data) if self.change(*request) else "conflict"


@pytest.mark.parametrize("has_others", [False, True], ids=["alone", "with others"])
@pytest.mark.parametrize("seed", range(8))
def test_the_bucket_ends_up_as_the_directory_and_is_never_wronged(seed, has_others, monkeypatch):
    monkeypatch.setattr(tracking, "_WORK_IN_CALL", seed % 2 * 4)
    world = World(seed, has_others)
    for _ in range(1200):
        world.step()
    for _ in range(20_000):
        if not (world.work.writes.keys.keys or world.state.pending.trees):
            break
        world.step(quiet=True)
        world.decide()
    assert not list(world.work.writes.keys.by_id.values())
    for _ in range(len(world.late)):
        world.deliver()
    assert not world.uploads
    check_invariants(world.state)
    if not has_others:
        inside = {path[3:]: data for path, data in world.expected.items() if path[:3] == "/b/"}
        assert world.objects == inside
        assert all(residency.is_clean(world.state, f) for f in world.files("/b").values())
        assert len(world.state.backings.origins) >= len(inside)


def test_a_directory_is_not_detached_while_a_file_needs_its_old_object():
    world = World(0, has_others=False)
    files.rename(world.state, "/b/x/y", "/b/moved", False, world.now)
    world.work.give_up(world.server)
    with pytest.raises(OSError, match="/b/moved is partly in the bucket alone"):
        world.work.begin_detaching(keep_dirty=True)


@pytest.mark.parametrize(
    "steps",
    [
        ["d/tmp d/new"],
        ["d/tmp d/new", "d/new"],
        ["d/tmp", "d/tmp d/between", "d/between d/new"],
        ["d/tmp", "d e", "e/tmp", "e/tmp d/new"],
        ["d/tmp d/new", "d e", "e/new", "e d"],
    ],
    ids=str,
)
def test_persist_waits_for_a_file_that_is_renamed_and_changed_meanwhile(steps):
    """A step with two names is a rename, and one with a single name replaces that file."""
    world = World(0, has_others=False)
    files.put(world.state, "/b/d/tmp", b"data", None, None, world.now)
    mark = world.state.new_id()
    for step in steps:
        old, _, new = step.partition(" ")
        if new:
            files.rename(world.state, f"/b/{old}", f"/b/{new}", False, world.now)
        else:
            files.put(world.state, f"/b/{old}", b"data", None, None, world.now)
    for _ in range(3):
        world.tick()
    assert world.obstacle(mark)
    world.expected["/b/d/new"] = b"data"
    for _ in range(300):
        world.step(quiet=True)
    assert (world.obstacle(mark), world.objects["d/new"]) == (None, b"data")


def test_persist_ends_though_files_keep_being_renamed_to_one_key():
    world = World(0, has_others=False)
    files.put(world.state, "/b/tmp", b"first", None, None, world.now)
    mark = world.state.new_id()
    for number in range(200):
        files.rename(world.state, "/b/tmp", "/b/latest", True, world.now)
        files.put(world.state, "/b/tmp", b"%d" % number, None, None, world.now)
        for step in world.tick, world.take, world.advance, world.advance, world.advance:
            step()
    assert not world.obstacle(mark)


def test_deletions_are_not_carried_over_to_another_url():
    world, mirror = World(0, has_others=False), OPTIONS._replace(url="s3://mirror")
    for path in "/b/x", "/b/y":
        files.remove(world.state, path, True, world.now)
    tracking.note_trees(world.state, 1000)
    world.state.names.sweep()
    with pytest.raises(FileExistsError, match="backed by s3://bucket"):
        attaching.attach(world.state, "/b", mirror, world.now)


def test_an_object_that_is_about_to_make_way_for_a_directory_is_no_clash():
    world = World(0, has_others=False)
    files.remove(world.state, "/b/x/y", False, world.now)
    files.put(world.state, "/b/x/y/inside", b"data", None, None, world.now)
    world.state.clock.uptime += OPTIONS.refresh
    world.list_bucket()
    while world.jobs:
        world.advance()
    assert world.work.listing.refusals.first == []


def test_a_tree_is_moved_only_if_its_keys_fit_the_memory_but_can_always_be_removed(monkeypatch):
    monkeypatch.setattr(admission, "_COUNTED_AT_ONCE", 100)
    state = State(StoreSettings(memory=1 << 20))
    state.take_lead(0)
    work = Work(state, backing := attaching.attach(state, "/b", OPTIONS, 0))
    tracking.note_trees(state, 10)
    work.listing.take(Server(1, backing.id, "s", 0))
    page = tuple((f"all/{n // 100:02}/{n:04}", 1, "e" * 32, 0.0) for n in range(1200))
    while not work.listing.merge_page(0, page, (), True, 0):
        pass

    def rename(old, new):
        while True:
            with contextlib.suppress(BlockingIOError):
                return files.rename(state, old, new, False, 0)

    with pytest.raises(OSError, match="a part at a time"):
        rename("/b/all", "/b/moved")
    rename("/b/all/00", "/b/moved")
    files.remove(state, "/b/all", True, 0)
    while state.pending.trees:
        tracking.note_trees(state, 50)
        assert state.footprint.in_use < 1.1 * state.settings.memory
    assert (work.writes.keys.files, work.writes.keys.deletions) == (100, 1200)

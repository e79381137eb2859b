"""Random histories of ttls, against a model that works each deadline out from scratch."""

import contextlib
import itertools
import math
import random
from dataclasses import dataclass, field

import pytest

from crail.namenode.log import format1
from crail.namenode.log.entries import pack_entry, unpack_entry
from crail.namenode.state import attributes, directory, expiry, files, lookups, policies, table
from crail.namenode.state.core import State, StoreSettings
from crail.wire.records import Condition, Policy
from tests.unit.store.invariants import check_invariants, durable

PATHS = ["/" + "/".join(p) for n in (1, 2, 3) for p in itertools.product("abé", repeat=n)]
TTLS = [None, None, None, 2.0, 7.0, 70.0]


@dataclass
class Entry:
    is_dir: bool
    changed: float
    ttl: float | None = None
    ttl_set: float = 0.0
    attrs: dict = field(default_factory=dict)


def ancestors(path):
    """From the nearest. The root is the empty text."""
    return [path[:end] for end in reversed(range(len(path))) if path[end] == "/"]


class Model:
    """It has a true clock, which no step affects."""

    def __init__(self):
        self.now, self.entries = 1000.0, {"": Entry(True, 0)}

    def tree(self, top):
        return [path for path in self.entries if path == top or path.startswith(top + "/")]

    def touch(self, path):
        for changed in path, *ancestors(path):
            self.entries.setdefault(changed, Entry(True, 0)).changed = self.now

    def take(self, top):
        return {path[len(top) :]: self.entries.pop(path) for path in self.tree(top)}

    def own_deadline(self, path):
        entry = self.entries[path]
        return (entry.changed if entry.is_dir else entry.ttl_set) + entry.ttl if entry.ttl else 0

    def deadline(self, path):
        entry, parent = self.entries[path], self.entries[ancestors(path)[0]]
        if entry.ttl and not entry.is_dir:
            return self.own_deadline(path)
        if not parent.ttl:
            return math.inf
        by_parent = max(entry.changed, parent.ttl_set) + parent.ttl
        return max(by_parent, *map(self.own_deadline, self.tree(path)))

    def expires(self, path):
        return min(map(self.deadline, [path, *ancestors(path)[:-1]]))

    def expire(self):
        for path in [path for path in self.entries if path and self.expires(path) <= self.now]:
            del self.entries[path]


class World:
    def __init__(self, seed):
        self.dice, self.model, self.offset = random.Random(seed), Model(), 0.0
        self.state, self.journal, self.snapshot, self.expired = None, [], None, 0
        self.crash()

    def wall(self):
        wall = self.model.now + self.offset
        expiry.follow_clock(self.state, wall, self.model.now)
        return wall

    def step(self):
        steps = [self.put, self.tick] * 5 + [self.mkdir, self.configure, self.rename] * 3
        steps += [self.remove, self.set_attrs, self.step_clock, self.compact, self.crash]
        # Which calls are refused is the other model's matter. A refusal must change nothing.
        with contextlib.suppress(OSError):
            self.dice.choice(steps)()
        self.write_journal()

    def write_journal(self):
        self.journal.append(pack_entry(0, 0, self.state.unwritten))
        self.state.unwritten.clear()

    def existing(self):
        return self.dice.choice([path for path in self.model.entries if path] or PATHS)

    def put(self):
        path, ttl, append = (
            self.dice.choice(PATHS),
            self.dice.choice(TTLS),
            self.dice.random() < 0.3,
        )
        attrs = self.dice.choice([{}, {"a": b"1"}, {"b": b"2"}])
        condition = Condition(append, None, tuple(attrs.items()))
        files.put(self.state, path, b"x", Policy(ttl=ttl), condition, self.wall())
        old = (append and self.model.entries.get(path)) or Entry(False, 0)
        self.model.entries[path] = Entry(
            False, 0, ttl or old.ttl, self.model.now, old.attrs | attrs
        )
        self.model.touch(path)

    def mkdir(self):
        path, ttl = self.dice.choice(PATHS[:12]), self.dice.choice(TTLS)
        files.mkdir(self.state, path, Policy(ttl=ttl), self.wall())
        if path not in self.model.entries or ttl not in (None, self.model.entries[path].ttl):
            self.set_ttl(path, ttl)

    def configure(self):
        path, ttl = self.dice.choice(["", *[self.existing()] * 5]), self.dice.choice(TTLS)
        cleared = () if ttl else ("ttl",)
        found = policies.configure(
            self.state, (path or "/",), Policy(ttl=ttl), cleared, self.wall()
        )
        if found and (ttl or self.model.entries[path].ttl):
            self.set_ttl(path, ttl)

    def set_ttl(self, path, ttl):
        self.model.touch(path)
        self.model.entries[path].ttl, self.model.entries[path].ttl_set = ttl, self.model.now

    def rename(self):
        model, old, new = self.model, self.existing(), self.dice.choice(PATHS)
        files.rename(self.state, old, new, self.dice.random() < 0.3, self.wall())
        if old != new:
            model.touch(old)
            moved = model.take(old)
            model.take(new)
            model.entries |= {new + suffix: entry for suffix, entry in moved.items()}
            model.touch(new)

    def remove(self):
        files.remove(self.state, path := self.existing(), True, self.wall())
        self.model.touch(path)
        self.model.take(path)

    def set_attrs(self):
        files.set_attrs(self.state, path := self.existing(), (("a", None), ("c", b"")), self.wall())
        self.model.touch(path)
        self.model.entries[path].attrs.pop("a", None)
        self.model.entries[path].attrs["c"] = b""

    def tick(self):
        self.model.now += self.dice.choice([1, 1, 1, 3])
        self.state.names.sweep(2)
        while self.expiry.step(self.wall()):
            pass
        before = len(self.model.entries)
        self.model.expire()
        self.expired += before - len(self.model.entries)

    def step_clock(self):
        self.offset += self.dice.choice([-500, -3, 3, 1e6])
        self.wall()

    def compact(self):
        """A snapshot is begun in one step and read in a later one."""
        if self.snapshot:
            self.journal[: self.snapshot[1]] = [pack_entry(0, 0, self.snapshot[0])]
            self.snapshot = None
        elif not self.state.unwritten:
            self.snapshot = self.state.snapshot(), len(self.journal)

    def crash(self):
        old, self.state, self.snapshot = self.state, State(StoreSettings()), None
        for entry in self.journal:
            for change in unpack_entry(entry).changes:
                self.state.apply(change)
        self.state.take_lead(0)
        if old:
            old.names.sweep()
            assert durable(self.state) == durable(old)
        self.expiry = expiry.Expiry(self.state)
        # A clock that was behind is put right while the NameNode is down.
        self.offset = max(self.offset, 0)
        self.wall()

    def found(self, top=""):
        for name, stat in lookups.entries(self.state, top or "/", ""):
            path = f"{top}/{name}"
            at = math.inf if stat.expires is None else stat.expires - self.offset
            yield path, (at, attributes.of(self.state, lookups.existing(self.state, path)))
            if stat.is_dir:
                yield from self.found(path)

    def check(self):
        entries = self.model.entries.items()
        assert dict(self.found()) == {p: (self.model.expires(p), e.attrs) for p, e in entries if p}
        check_invariants(self.state)


@pytest.mark.parametrize("seed", range(12))
def test_random_histories(seed, monkeypatch):
    monkeypatch.setattr(directory, "_LARGEST_PART", 2)
    monkeypatch.setattr(table, "_SHIFT", 3)
    monkeypatch.setattr(expiry, "_SCANNED_AT_ONCE", 2)
    monkeypatch.setattr(expiry, "_MOST_DUE_SOON", [2, 100][seed % 2])
    world = World(seed)
    for _ in range(600):
        world.step()
        if world.dice.random() < 0.3:  # A check settles the tree, and would hide a lack of that.
            world.check()
    assert world.expired > 20


def test_a_start_with_a_clock_that_is_far_behind_costs_no_time():
    world = World(0)
    files.put(world.state, "/f", b"", Policy(ttl=50.0), None, world.wall())
    world.state.clock.monotonic_zero, world.offset = None, -1000
    files.put(world.state, "/g", b"", Policy(ttl=50.0), None, world.wall())
    world.offset = 0
    assert world.wall() == 1000
    assert [stat.expires for _, stat in lookups.entries(world.state, "/", "")] == [1050, 1050]


def test_a_time_that_the_release_stored_in_the_future_costs_no_time():
    state = State(StoreSettings())
    files.put(state, "/f", b"", Policy(ttl=50.0), None, 1000.0)
    files.put(state, "/from a wrong clock", b"", None, None, 1e9)
    format1.migrate_ttls(state)
    restarted = State(StoreSettings())
    for change in state.snapshot():
        restarted.apply(change)
    for each in state, restarted:
        expiry.follow_clock(each, 1010.0, 0.0)
        assert lookups.stat(each, lookups.existing(each, "/f")).expires == 1050


def test_a_snapshot_has_the_times_of_its_beginning():
    world = World(0)
    files.put(world.state, "/a/moved/f", b"", None, None, 1000.0)
    world.write_journal()
    world.compact()
    files.rename(world.state, "/a/moved", "/b", False, 1001.0)
    files.put(world.state, "/b/f", b"", None, None, 1002.0)
    world.write_journal()
    world.compact()
    world.crash()
    assert lookups.existing(world.state, "/a").summary.changed == 1001.0


@pytest.mark.parametrize(
    ("name", "head", "left"),
    [
        ("head", b"crail-h5", [3, 3, None]),
        ("zarr.json", b"{}", [3, 3, None]),
        (".zarray", b"{}", [3, 3, None]),
        ("head", b"other", [3, 2, 0]),
    ],
)
def test_a_container_with_a_ttl_goes_as_one_and_any_other_directory_in_parts(name, head, left):
    state = State(StoreSettings())
    expiring = expiry.Expiry(state)
    files.mkdir(state, "/c", Policy(ttl=10.0), 0.0)
    for path, at in ("/c/data/old", 0.0), ("/c/nodes/new", 7.0), (f"/c/{name}", 7.0):
        files.put(state, path, head, None, None, at)
    found = []
    for now in 9.0, 11.0, 18.0:
        while expiring.step(now):
            pass
        found.append(len(lookups.names(state, "/c", "")) if state.names.find("/c") else None)
    assert found == left

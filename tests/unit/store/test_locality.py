"""Where a tree's bytes lie: exactly for a small one, and by a sample of bounded size otherwise."""

import pytest

from crail.namenode.state import files, locality, writers
from crail.namenode.state.core import State, StoreSettings
from crail.namenode.state.membership import Membership
from crail.wire.arena import PAGE
from crail.wire.blocks import unpack_block
from crail.wire.cluster import Registration
from crail.wire.records import AllocationRequest, Contact, Policy
from crail.wire.status import Locality


class Store:
    def __init__(self, *hosts):
        self.state = State(StoreSettings())
        self.state.take_lead(0)
        self.membership, self.members = Membership(self.state), []
        for number, host in enumerate(hosts):
            me = Registration(f"m{number}", "m", host, "", 0, 1 << 40, 1, Contact("", "", ""))
            self.members.append(self.membership.join(me, False))
            self.membership.heartbeat(self.members[-1].session, 0)
        self.lease = writers.open_lease(self.state)

    def write(self, path, *hosts, size=PAGE, copies=1):
        """A file with a block on each of the hosts."""
        state, policy, written = self.state, Policy(replication=copies), []
        for host in hosts:
            want = AllocationRequest(size, 0, False, host, ())
            (packed,) = writers.allocate(state, self.lease, path, policy, want).page.blocks
            written.append((unpack_block(packed).key, 0))
        writers.publish(state, self.lease, path, tuple(written), policy, None, 0)

    def steps(self, path):
        return list(locality.locality(self.state, path))


def test_a_small_tree_is_counted_exactly_and_by_the_copies_that_can_be_read():
    store = Store("a", "b")
    store.write("/d/one", "a", size=1000)
    store.write("/d/e/f/two", "a", "b", size=30_000)
    store.write("/d/copied", "a", size=500_000, copies=2)
    store.write("/elsewhere", "b")
    files.put(store.state, "/d/small", b"in the NameNode", None, None, 0)
    assert store.steps("/d") == [Locality(561_000, {"a": 531_000, "b": 530_000})]
    assert store.steps("/d/one") == [Locality(1000, {"a": 1000})]
    assert store.steps("/d/small") == [Locality(0, {})]
    store.membership.end_session(store.members[1])
    assert store.steps("/d") == [Locality(561_000, {"a": 531_000})]
    with pytest.raises(FileNotFoundError):
        store.steps("/d/none")


SHAPES = {
    "one directory, the hosts in turn": lambda n: (f"/d/{n:05}", "aabc"[n % 4]),
    "one directory, a range each": lambda n: (f"/d/{n:05}", "aabc"[n // 1000]),
    "a directory for each file": lambda n: (f"/d/{n:05}/x/f", "aabc"[n % 4]),
    "few files beside many": lambda n: (f"/d/{n % 40 == 0}/{n}", "aabc"[n // 1000]),
}


@pytest.mark.parametrize("shape", [*SHAPES, "one file"])
def test_a_large_tree_is_sampled_fairly_and_in_steps(shape, monkeypatch):
    monkeypatch.setattr(locality, "SAMPLE", 1000)
    monkeypatch.setattr(locality, "_WORK_AT_ONCE", 100)
    store = Store("a", "b", "c")
    if shape in SHAPES:
        for number in range(4000):
            store.write(*SHAPES[shape](number))
    else:
        store.write("/d", *"aabc" * 1000)
    *pauses, found = store.steps("/d")
    assert 10 <= len(pauses) <= 60
    assert found.size == pytest.approx(4000 * PAGE, rel=0.15)
    shares = {host: size / found.size for host, size in found.hosts.items()}
    assert shares == pytest.approx({"a": 0.5, "b": 0.25, "c": 0.25}, abs=0.07)


def test_the_tree_may_be_removed_during_a_pause(monkeypatch):
    monkeypatch.setattr(locality, "_WORK_AT_ONCE", 10)
    store = Store("a")
    for number in range(300):
        store.write(f"/d/{number % 100}/{number}", "a")
    steps = locality.locality(store.state, "/d")
    assert [next(steps) for _ in range(15)] == [None] * 15
    files.remove(store.state, "/d", True, 0)
    while (found := next(steps)) is None:
        store.state.names.sweep(50)
    assert 0 < found.size < 300 * PAGE

"""The queue of fetches: each absent byte is on its way once, whoever asks and whoever dies."""

import itertools
import random

import pytest

from crail.namenode.state import residency, writers
from crail.namenode.state.backing.fetches import Priority
from crail.namenode.state.backing.servers import Server
from crail.namenode.state.membership import Membership
from crail.wire.blocks import unpack_block
from crail.wire.cluster import Registration
from crail.wire.records import AllocationRequest, Contact
from tests.data import KIB, MIB
from tests.unit.store.invariants import check_invariants
from tests.unit.store.test_bucket_listing import Directory

BLOCK = 64 * KIB


class Store(Directory):
    def __init__(self, sizes, capacity):
        super().__init__(block_size=BLOCK)
        membership = Membership(self.state)
        me = Registration("m", "m", "host", "", 0, capacity, 1, Contact("", "", ""))
        self.member = membership.join(me, False)
        membership.heartbeat(self.member.session, 0)
        self.free_retired_pages()
        self.list({name: (size, "v") for name, size in sizes.items()})
        self.lease, self.fetches = writers.open_lease(self.state), self.work.fetches
        self.fetches.measure_store()

    def free_retired_pages(self):
        self.state.names.sweep()
        self.member.commands(self.state.clock.index)
        self.member.confirm_reclaims()

    def file(self, name):
        return self.state.names.find(f"/b/{name}")

    def fill(self, server, job):
        blocks, rule = [], self.file(job.key).copy_rule
        for at in range(0, job.size, BLOCK):
            want = AllocationRequest(min(BLOCK, job.size - at), 0, False, None, ())
            blocks += map(unpack_block, writers.grant(self.state, self.lease, "/b", rule, want))
        assert self.fetches.fill_all(server, (job.id,), blocks, self.lease) == []


@pytest.mark.parametrize("seed", range(10))
def test_random_histories(seed):
    chance, sizes = random.Random(seed), {"a": 1, "b": BLOCK, "c": 3 * MIB + 7}
    store = Store(sizes, 16 * MIB)
    servers = {Server(n, 0, "", 0): [] for n in range(2)}
    for _ in range(200):
        file = store.file(chance.choice("abccc"))
        server, jobs = chance.choice([*servers.items()])
        match chance.randrange(8):
            case 0 | 1:
                offset, size = chance.randrange(file.size), chance.randrange(1, MIB)
                found = store.fetches.request(file, offset, size, chance.choice([*Priority]))
                is_absent = unpack_block(file.blocks[file.block_index(offset)]).is_absent
                assert any(each.start <= offset < each.end for each in found) == is_absent
            case 2 | 3:
                jobs += store.fetches.take(server, share=0.5)
            case 4 | 5 if jobs:
                store.fill(server, jobs.pop(chance.randrange(len(jobs))))
            case 6:
                first = chance.randrange(len(file.blocks))
                residency.drop(store.state, file, first, first + chance.randint(1, 9))
                store.free_retired_pages()
            case 7:
                store.fetches.give_up(server)
                jobs.clear()
        assert server.fetch_bytes == sum(job.size for job in jobs)
        for name, size in sizes.items():
            check_file(store, store.file(name), size)
    check_invariants(store.state)


def check_file(store, file, size):
    blocks = list(map(unpack_block, file.blocks))
    assert [*(b.start for b in blocks), size] == [0, *itertools.accumulate(b.size for b in blocks)]
    assert not any(a.is_absent and b.is_absent for a, b in itertools.pairwise(blocks))
    absent = sum(block.size for block in blocks if block.is_absent)
    assert store.state.backings.origin(file.inode).absent == absent
    taken = [(b.start, b.start + b.size) for b in blocks if not b.is_absent]
    taken += [(f.start, f.end) for f in store.fetches.by_id.values() if f.inode == file.inode]
    assert all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(taken)))


def test_a_server_gets_a_bounded_share_and_a_waiting_reader_goes_first():
    store = Store({"large": 1 << 40, "small": 1}, 1 << 40)
    for offset in range(0, 1 << 30, store.fetches.window):
        store.fetches.request(store.file("large"), offset, 1 << 40)
    assert 0 < sum(job.size for job in store.fetches.take(store.server, share=1)) <= 96 * MIB
    store.fetches.request(store.file("small"), 0, 1, Priority.WAITED_FOR)
    assert [job.key for job in store.fetches.take(store.server, share=1)] == ["small"]

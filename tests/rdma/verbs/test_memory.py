"""Registered memory: the cache, the pool, lock limits, forks and leaks."""

import asyncio
import errno
import gc
import itertools
import mmap
import os
import subprocess
import sys

import numpy
import pytest
from pyverbs import fork

import crail
from crail.datanode.arena import Arena
from crail.datanode.rdma import ArenaServer
from crail.endpoints.base import Access
from crail.endpoints.rdma import endpoint as endpoints
from crail.endpoints.rdma import memory as memories
from crail.endpoints.rdma.endpoint import RdmaGroup
from crail.net.mapping import address_of
from crail.net.rdma import library
from crail.net.rdma.settings import RpcSettings
from crail.net.rdma.verbs import Region
from tests.data import KIB, MIB, noise, raises_errno
from tests.rdma.rig import ADDRESS, LONG
from tests.rdma.tools import Child, first_copy, holdings, limit_locking, memory
from tests.waiting import until

SHARE = 1 if LONG else 10


def read_into(fs, buffer):
    with fs.open("/file") as file:
        file.readinto(buffer)


@pytest.fixture
def registered(watch):
    return watch(Region, "_register", lambda _, region, *how: region.address)


def test_bytes_land_in_the_callers_buffer_which_stays_the_callers(fs, registered):
    fs.put("/file", data := noise(MIB))
    buffer = bytearray(MIB)
    read_into(fs, buffer)
    assert (buffer, registered[-1]) == (data, address_of(memoryview(buffer)))
    buffer.clear()  # BufferError, if anything still held it.


def test_a_long_transfer_takes_few_registrations_and_keeps_none(fs, watch):
    fs.put("/file", noise(MIB))
    pinned, data = memory("VmPin"), noise(40 * MIB)
    sizes = watch(Region, "_register", lambda _, region, *how: region.size // MIB)
    fs.put("/file", data)
    assert fs.get("/file") == data
    assert [size for size in sizes if size] == [1, 2, 4, 8, 16, 9] * 2
    buffer = bytearray(42 * MIB)
    read_into(fs, memoryview(buffer)[MIB:])
    assert buffer == bytes(MIB) + data + bytes(MIB)
    buffer.clear()
    assert memory("VmPin") - pinned < MIB


def test_an_array_is_registered_once_and_let_go_when_it_dies(fs, registered):
    fs.put("/file", data := noise(2 * MIB))
    pinned, array = memory("VmPin"), numpy.zeros((2, MIB // 4), "f4")
    registered.clear()
    for _ in range(3):
        array[:] = 0
        read_into(fs, array)
        fs.put("/copy", array)
        assert array.tobytes() == data
    assert len(registered) == 2
    del array
    assert memory("VmPin") == pinned


@pytest.mark.parametrize(
    "make",
    [lambda size: numpy.zeros(size, "u1"), bytearray, lambda size: mmap.mmap(-1, size)],
    ids=["array", "bytearray", "mmap"],
)
def test_a_reused_address_never_gets_a_stale_registration(fs, make):
    """Reads of less than a block, so that no checksum could put a wrong one right."""
    fs.put("/file", data := noise(MIB))
    addresses = []
    for _ in range(4):
        # So large that the allocator gives it back to the kernel, and gets new pages next time.
        buffer = make(33 * MIB)
        with memoryview(buffer)[: 512 * KIB] as part:
            addresses.append(address_of(part))
            read_into(fs, part)
            assert bytes(part) == data[: 512 * KIB]
        del buffer
    assert len(set(addresses)) < len(addresses)


@pytest.mark.parametrize("why", ["old kernel", "RDMAV_FORK_SAFE"])
def test_under_libibverbs_fork_protection_a_child_keeps_the_callers_memory(cluster, fs, why):
    fs.put("/file", noise(MIB))
    program = [sys.executable, "-m", "tests.rdma.protected_fork", why]
    subprocess.run(program, env=os.environ | cluster.environment, check=True)


def test_before_linux_5_12_rdma_is_refused_if_it_is_too_late_to_make_fork_safe(fs):
    fs.put("/file", noise(MIB))  # This process has now pinned pages, unprotected.

    def load_anew():
        fork.is_fork_initialized = lambda: 0
        with raises_errno(errno.ENOTSUP, "set RDMAV_FORK_SAFE=1"):
            library.pyverbs.__wrapped__()

    assert Child(load_anew).succeeds()


def test_idle_connections_are_bounded(fs, monkeypatch):
    monkeypatch.setattr(endpoints, "_SPARE_LANES", 2)
    fs.put("/file", noise(MIB))
    group, (_, peer) = RdmaGroup(fs._session.group._access), first_copy(fs, "/file")
    first = group.connect(peer)
    for lane in [first.lane() for _ in range(4)]:
        lane.release()
    assert first.idle == 4
    group.connect(peer).close()
    assert first.idle == 1
    first.close()


def test_the_cache_is_bounded(connect, monkeypatch):
    monkeypatch.setattr(memories, "_BUDGET", 3 * MIB)
    fs = connect()
    fs.put("/file", data := noise(8 * MIB))
    pinned, array = memory("VmPin"), numpy.zeros(8 * MIB, "u1")
    read_into(fs, array)
    assert array.tobytes() == data
    assert 0 < memory("VmPin") - pinned <= 3 * MIB + 64 * KIB


@pytest.mark.parametrize(("limit", "size"), [(8 * MIB, 24 * MIB), (400 * KIB, 2 * MIB)])
def test_a_large_file_moves_under_a_lock_limit(connect, limit, size):
    data = noise(size)

    def work():
        limit_locking(limit)
        fs = connect()
        fs.put("/file", data)
        with fs.open("/file") as file:
            assert b"".join(iter(lambda: file.read(MIB), b"")) == data
        assert fs.counters()["rdma"] == 2 * size

    connect().put("/warm", noise(MIB))  # The child may not be able to import.
    assert Child(work).succeeds()


def test_an_arena_over_the_lock_limit_is_explained(cluster):
    arena = Arena(cluster.directory / "over-the-limit", 9 * MIB)

    async def start():
        limit_locking(8 * MIB)
        need = f"register {len(arena.memory)} bytes"
        with pytest.raises(OSError, match=f"{need}.*may lock 8388608 bytes.*ulimit.*arena twice"):
            ArenaServer(ADDRESS, 0, arena, RpcSettings())

    assert Child(lambda: asyncio.run(start())).succeeds()


@pytest.mark.parametrize("mode", ["passive", "active"])
def test_a_forked_child_and_its_parent_both_carry_on(connect, watch, mode):
    fs, array = connect(mode=mode), numpy.zeros(6 * MIB, "u1")
    fs.put("/file", data := noise(6 * MIB))
    read_into(fs, array)

    def work():
        assert file.read() == data[3 * MIB :]
        array[:] = 0
        read_into(fs, array)
        fs.put("/child", array)
        file.close()
        fs.close()
        gc.collect()

    with fs.open("/file") as file:
        for _ in range(3):
            file.read(MIB)  # By now it has reads in flight.
        connects = watch(RdmaGroup, "_dial", lambda *_: None)
        assert Child(work).succeeds()
        assert file.read() == data[3 * MIB :]
    array[:] = 0
    with fs.open("/child") as copy:
        copy.readinto(array[: 512 * KIB])
    assert array[: 512 * KIB].tobytes() == data[: 512 * KIB]
    assert not connects


def test_a_client_that_is_dropped_unclosed_leaves_nothing(cluster, configure):
    configure("rdma", mode="active")
    gc.collect()
    before = holdings()
    fs = crail.connect(cluster.url, cluster.token, "rdma")
    fs.put("/file", noise(100 * KIB))
    del fs
    gc.collect()
    until(lambda: not holdings() - before)


@pytest.mark.timeout(1200)
def test_connects_and_transfers_leak_nothing(cluster, fs):
    fs.put("/file", data := noise(MIB))
    copy, peer = first_copy(fs, "/file")
    group = RdmaGroup(Access(cluster.token, fs._session.namenode.cluster, 60))
    small, medium, large = (memoryview(bytearray(size)) for size in (64, 21 * KIB, 128 * KIB))

    def churn(connects, transfers):
        for _ in range(connects):
            group.connect(peer).close()
        endpoint = group.connect(peer)
        lane, batch = endpoint.lane(), [large, medium, *[small] * 98]
        for _ in range(transfers // len(batch)):
            for into in batch:
                lane.begin_read(copy, 0, len(into), into, None)
            assert all(lane.finish_read(into) for into in batch)
        lane.release()
        endpoint.close()
        gc.collect()

    pids = os.getpid(), cluster.datanodes[0].pid
    churn(10, 200)
    held, resident = [holdings(pid) for pid in pids], [[memory("RssAnon", pid)] for pid in pids]
    for _ in range(4):
        churn(250 // SHARE, 25_000 // SHARE)
        for pid, sizes in zip(pids, resident, strict=True):
            sizes.append(memory("RssAnon", pid))
    print("resident bytes after each quarter:", resident)
    for pid, its_holdings, sizes in zip(pids, held, resident, strict=True):
        until(lambda: not holdings(pid) - its_holdings)  # noqa: B023
        # A leak shows in every quarter. The interpreter's own tables grow in a single step.
        growth = sorted(after - before for before, after in itertools.pairwise(sizes))
        assert sum(growth[:-1]) < 384 * KIB
    assert large == data[: len(large)]
    group.close()

"""Calls travel together, and each succeeds, fails or is cancelled alone."""

import asyncio
import contextlib
import errno
import itertools
import os
import random
import time
from pathlib import Path
from unittest import mock

import pytest

import crail.aio
from crail.client.core import listings
from crail.net import awaited
from crail.rpc.loop_channel import LoopChannel
from crail.wire import limits
from tests.data import MIB, noise
from tests.waiting import until


async def outcomes(*calls):
    results = await asyncio.gather(*calls, return_exceptions=True)
    return [(it.errno, it.filename) if isinstance(it, OSError) else it for it in results]


async def cancel(task):
    assert task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def turns_until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0)


@contextlib.contextmanager
def paused(*members):
    for member in members:
        member.pause()
    try:
        yield
    finally:
        for member in members:
            member.resume()


async def test_the_calls_of_one_turn_leave_in_one_write(fs, home, monkeypatch, any_loop):
    await fs.stat(home)
    messages, send = [], LoopChannel.send
    monkeypatch.setattr(
        LoopChannel,
        "send",
        lambda self, parts: (messages.append(len(parts) // 2), send(self, parts)),
    )
    paths = [f"{home}/{n}" for n in range(50)]
    await asyncio.gather(*(fs.put(path, b"x") for path in paths))
    await asyncio.gather(*map(fs.get, paths), *map(fs.stat, paths))
    assert messages == [1, 1 + 50]


async def test_each_get_and_put_of_a_batch_has_its_own_outcome(fs, home):
    a, b, none, under = (f"{home}/{name}" for name in ("a", "b", "none", "a/under"))
    first, bad, wrong, second = await outcomes(
        fs.put(a, b"1"), fs.put(home, b""), fs.put(under, b""), fs.put(b, b"2")
    )
    assert (bad, wrong) == ((errno.EISDIR, home), (errno.ENOTDIR, under))
    assert [first, second] == [stat.id for stat in await fs.stat_many([a, b])]
    expected = [b"1", (errno.ENOENT, none), (errno.ENOENT, under), b"2"]
    assert await outcomes(*map(fs.get, [a, none, under, b])) == expected
    assert await outcomes(fs.get(a), fs.get(home), fs.get(b)) == [b"1", (errno.EISDIR, home), b"2"]
    won, *lost = await outcomes(*(fs.put(none, b"%d" % n, replaces=0) for n in range(9)))
    assert (won, lost) == ((await fs.stat(none)).id, [(errno.EEXIST, none)] * 8)


async def test_puts_with_other_options_keep_them(fs, home):
    options = [{}, {}, {"ttl": 600}, {"ttl": 600}, {"attrs": {"k": b"v"}}, {}]
    await asyncio.gather(*(fs.put(f"{home}/{n}", b"", **it) for n, it in enumerate(options)))
    for n, given in enumerate(options):
        assert bool((await fs.stat(f"{home}/{n}")).expires) == ("ttl" in given)
        assert await fs.attrs(f"{home}/{n}") == given.get("attrs", {})


async def test_more_calls_and_bytes_than_may_be_under_way(fs, home):
    files = {f"{home}/{n}": noise(16_000, n % 7) for n in range(3000)}
    await asyncio.gather(*(fs.put(path, data) for path, data in files.items()))
    assert await asyncio.gather(*map(fs.get, files)) == list(files.values())
    assert await fs.get_many(files) == list(files.values())
    await asyncio.gather(*map(fs.remove, files))
    assert await fs.listdir(home) == []


async def test_a_call_that_the_namenode_takes_long_over_holds_up_no_other(fs, home):
    await fs.put_many({f"{home}/{n}": b"" for n in range(10_000)})
    ended = []

    async def note(name, call):
        await call
        ended.append(name)

    # The NameNode adds up in steps, between which it serves others.
    await asyncio.gather(note("usage", fs.usage(home)), note("get", fs.get(f"{home}/0")))
    assert ended == ["get", "usage"]


@pytest.mark.parametrize("turns", [1, 3], ids=["before it is sent", "after"])
async def test_a_cancelled_member_leaves_its_batch_alone(cluster, fs, home, turns):
    await fs.stat(home)
    with paused(cluster.namenode):
        puts = [asyncio.create_task(fs.put(f"{home}/{n}", b"x")) for n in range(3)]
        for _ in range(turns):
            await asyncio.sleep(0)
        await cancel(puts.pop(1))
    await asyncio.gather(*puts)
    assert await fs.listdir(home) == (["0", "2"] if turns == 1 else ["0", "1", "2"])


@pytest.mark.parametrize("transport", ["tcp", "shm"])
async def test_a_cancelled_read_leaves_its_buffer_alone(cluster, home, transport, any_loop):
    fs = await crail.aio.connect(cluster.url, cluster.token, transport)
    await fs.put(path := f"{home}/f", data := noise(MIB) * 32)
    before, buffer = fs.counters(), bytearray(len(data))
    reading = asyncio.create_task(fs.get_into(path, buffer))
    await turns_until(lambda: fs.counters() != before)
    await cancel(reading)
    buffer[:] = mine = b"m" * len(data)
    assert await fs.get(path) == data
    assert buffer == mine


async def test_a_cancelled_read_takes_no_memory_for_what_it_has_not_read(cluster, home):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    fs = await crail.aio.connect(cluster.url, cluster.token, "tcp")
    async with await fs.open(f"{home}/f", "wb") as file:
        await file.write(noise(MIB))
        await file.truncate(256 * MIB)
    async with await fs.open(f"{home}/f") as file:
        with paused(*cluster.datanodes):
            before, reading = resident(), asyncio.create_task(file.read())
            await fs.stat(home)
            await cancel(reading)  # The task keeps its exception, and so the room for the result.
    assert resident() - before < 64 * MIB


async def test_a_read_from_a_frozen_datanode_blocks_nothing_and_can_be_cancelled(cluster, home):
    fs = await crail.aio.connect(cluster.url, cluster.token, "tcp")
    await fs.put(path := f"{home}/f", data := noise(MIB))
    async with await fs.open(path) as file:
        with paused(*cluster.datanodes):
            waiting = [asyncio.create_task(call) for call in (file.read(), fs.put(path, data))]
            for n in range(20):
                await fs.put(f"{home}/small", b"%d" % n)
            for task in waiting:
                await cancel(task)
        assert await file.read() == data


async def test_writes_that_are_cancelled_anywhere_are_whole_or_absent(make_cluster):
    cluster = make_cluster(2, block_size="64Ki", lease_time=1)
    fs, choices = await crail.aio.connect(cluster.url, cluster.token, "tcp"), random.Random(3)
    data = noise(300_000)

    async def stream(path):
        async with await fs.open(path, "wb") as file:
            for start in range(0, len(data), 70_000):
                await file.write(data[start : start + 70_000])

    for n in range(60):
        writing = asyncio.create_task(stream(f"/{n}") if n % 2 else fs.put(f"/{n}", data))
        for _ in range(choices.randrange(12)):
            await fs.exists("/")
        writing.cancel()
        await asyncio.wait([writing])
        assert writing.cancelled() or not writing.exception()
    found = await fs.get_many(f"/{n}" for n in range(60))
    assert None in found
    assert set(found) <= {None, data}
    for name in await fs.listdir():
        await fs.remove(f"/{name}")
    # The tasks' exceptions are gone, as they would be in a program.
    del writing
    await asyncio.to_thread(until, lambda: cluster.used() == 0)


async def test_a_file_whose_write_was_cancelled_cannot_be_published(cluster, fs, home):
    file = await fs.open(f"{home}/f", "wb")
    await file.write(noise(MIB))
    with paused(*cluster.datanodes):
        writing = asyncio.create_task(file.write(bytearray(4 * MIB)))
        await fs.stat(home)
        await cancel(writing)
    with pytest.raises(OSError, match="nothing was published"):
        await file.close()
    assert await fs.listdir(home) == []


async def test_a_cancelled_task_hands_its_split_back_without_using_an_attempt(fs, home):
    await fs.put(f"{home}/f", b"x")
    await fs.create_splits(home, home, attempts=1)
    has_split = asyncio.Event()

    async def work():
        async for split in fs.splits(home):
            async with split:
                has_split.set()
                await asyncio.Event().wait()

    working = asyncio.create_task(work())
    await has_split.wait()
    await cancel(working)
    status = await fs.splits_status(home)
    assert (status.done, status.leased, status.failed) == (0, 0, 0)
    # One that a loop drops as it leaves is handed back by the thread that renews leases.
    async for _ in fs.splits(home):
        break
    del _
    assert [await split.read() async for split in fs.splits(home)] == [b"x"]


@pytest.mark.parametrize("transport", ["tcp", "shm"])
async def test_long_transfers_leave_the_loop_its_turns(cluster, home, transport, monkeypatch):
    """With no time in a slice, a turn moves about a block for each time that it asks."""
    fs = await crail.aio.connect(cluster.url, cluster.token, transport)
    monkeypatch.setattr(awaited, "_SLICE_SECONDS", 0)
    data, moved = noise(8 * MIB), [0]

    async def round_trip():
        await fs.put(f"{home}/f", data)
        assert await asyncio.gather(*(fs.get(f"{home}/f") for _ in range(2))) == [data] * 2

    working = asyncio.create_task(round_trip())
    while not working.done():
        await asyncio.sleep(0)
        moved.append(fs.counters()[transport])
    await working
    assert max(after - before for before, after in itertools.pairwise(moved)) <= MIB // 2


async def test_many_tasks_share_a_few_connections_and_no_threads(cluster, home, monkeypatch):
    def count(kind):
        return len(os.listdir(f"/proc/self/{kind}"))

    async def round_trip(n):
        await fs.put(f"{home}/{n}", data, replication=2)
        async with await fs.open(f"{home}/{n}") as file:
            for at in range(0, len(data), 50_000):
                assert await file.pread(9, at) == data[at : at + 9]

    fs = await crail.aio.connect(cluster.url, cluster.token, "tcp")
    data, descriptors = noise(150_000), count("fd")
    await asyncio.gather(*map(round_trip, range(200)))
    assert count("fd") - descriptors <= 2 * 2 * 32 + 2
    # A thread is for a new connection or lease, which a busy machine may yet call for.
    started, start = [], awaited.start_thread
    monkeypatch.setattr(awaited, "start_thread", lambda work: started.append(1) or start(work))
    for n in range(20):
        await round_trip(n)
    assert len(started) < 10


async def test_a_program_that_blocks_the_loop_loses_no_call(cluster, home, any_loop):
    fs = await crail.aio.connect(cluster.url, cluster.token, timeout=1)
    with paused(cluster.namenode):
        putting = asyncio.create_task(fs.put(f"{home}/f", b"x"))
        for _ in range(3):
            await asyncio.sleep(0)
    began = time.monotonic()
    until(lambda: time.monotonic() - began > 1.3)
    assert await putting


async def test_replies_that_wait_for_a_busy_program_do_not_time_out(cluster, home):
    async def get_and_work():
        value, began = await fs.get(f"{home}/f"), time.monotonic()
        while time.monotonic() - began < 0.0005:
            pass
        return len(value)

    fs = await crail.aio.connect(cluster.url, cluster.token, timeout=1)
    await fs.put(f"{home}/f", bytes(16_000))
    # All are sent at once, and the work on them takes twice the time-out.
    assert set(await outcomes(*(get_and_work() for _ in range(4000)))) == {16_000}


@pytest.mark.parametrize("mode", ["rb", "r+b"])
async def test_reads_that_are_cancelled_anywhere_lose_no_byte(cluster, home, mode):
    fs, choices = await crail.aio.connect(cluster.url, cluster.token, "tcp"), random.Random(4)
    await fs.put(f"{home}/f", data := noise(2 * MIB))
    for opening in fs.open(f"{home}/f", mode), fs.open_bag(home):
        async with await opening as file:
            parts = []
            while b"" not in parts:
                reading = asyncio.create_task(file.read(size := choices.choice([9, 9000, 200_000])))
                for _ in range(choices.randrange(12)):
                    await asyncio.sleep(0)
                reading.cancel()
                await asyncio.wait([reading])
                parts.append(await file.read(size) if reading.cancelled() else reading.result())
        assert b"".join(parts) == data


async def test_a_cancelled_read_of_a_bag_does_not_hide_that_it_was_replaced(fs, home, monkeypatch):
    for name in "old", "new":
        await fs.put_many({f"{home}/{name}/{n}": name.encode() for n in range(limits.BATCH + 1)})
    bag = await fs.open_bag(f"{home}/old")
    await fs.rename(f"{home}/new", f"{home}/old", replace=True)
    with monkeypatch.context() as patch:
        patch.setattr(listings, "stat_many", mock.AsyncMock(side_effect=asyncio.CancelledError))
        with pytest.raises(asyncio.CancelledError):
            await bag.read()
    with pytest.raises(OSError, match="moved or removed"):
        await bag.read()

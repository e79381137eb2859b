"""The client for asyncio does what the blocking one does."""

import asyncio
import contextlib
import errno
import gc
import inspect
import io
import multiprocessing
import os
import pickle
import random

import pytest

import crail
import crail.aio
from tests.data import MIB, noise
from tests.waiting import until

NOT_AWAITED = {"counters", "scandir", "splits", "walk"}


def public(kind):
    return {name: getattr(kind, name) for name in dir(kind) if not name.startswith("_")}


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def test_the_two_clients_have_the_same_methods_and_parameters():
    ours, theirs = public(crail.aio.Client), public(crail.Client)
    assert {name: parameters(it) for name, it in ours.items()} == {
        name: parameters(it) for name, it in theirs.items()
    }
    assert {name for name, it in ours.items() if not inspect.iscoroutinefunction(it)} == NOT_AWAITED
    assert parameters(crail.aio.connect) == parameters(crail.connect)
    assert parameters(crail.aio.Client) == parameters(crail.Client)
    assert public(crail.aio.Split).keys() == public(crail.Split).keys()


@pytest.mark.parametrize("transport", ["tcp", "shm"])
async def test_files_of_every_size_make_the_round_trip(cluster, home, transport, any_loop):
    files = {f"{home}/{size}": noise(size) for size in (0, 10, 16384, 16385, MIB, 5 * MIB + 1)}
    async with await crail.aio.connect(cluster.url, cluster.token, transport) as fs:
        ids = await asyncio.gather(*(fs.put(p, data, replication=2) for p, data in files.items()))
        assert ids == [stat.id for stat in await fs.stat_many(files)]
        assert await asyncio.gather(*map(fs.get, files)) == list(files.values())
        assert await fs.get_many([*files, f"{home}/none"]) == [*files.values(), None]
        buffers = {path: bytearray(len(data)) for path, data in files.items()}
        assert await fs.get_many_into(buffers) == list(map(len, files.values()))
        assert buffers == files
        assert [name for name, moved in fs.counters().items() if moved] == [transport]
    with pytest.raises(ValueError, match="closed"):
        await fs.get(home)


async def test_names_and_listings(fs, blocking, home):
    await fs.put_many({f"{home}/d/{n:04}": b"x" for n in range(1500)})
    await fs.rename(f"{home}/d/0000", f"{home}/f")
    await fs.remove(f"{home}/d/0001")
    await fs.set_attrs(f"{home}/f", {"k": b"v"})
    assert await fs.attrs(f"{home}/f") == {"k": b"v"}
    assert await fs.listdir(home) == ["d", "f"]
    assert [entry async for entry in fs.walk(home)] == list(blocking.walk(home))
    assert [entry async for entry in fs.scandir(f"{home}/d")] == list(blocking.scandir(f"{home}/d"))
    assert (await fs.usage(home)).files == 1499
    assert None not in await fs.stat_many([f"{home}/f"] * 5000)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
async def test_a_file_is_streamed_out_and_in(cluster, home, transport):
    fs, data = await crail.aio.connect(cluster.url, cluster.token, transport), noise(3 * MIB + 5)
    async with await fs.open(path := f"{home}/f", "wb") as file:
        for start in range(0, len(data), 100_000):
            await file.write(data[start : start + 100_000])
        assert not await fs.exists(path)
    async with await fs.open(path) as file:
        assert [line async for line in file] == io.BytesIO(data).readlines()
        places = range(0, len(data), 30_001)
        parts = await asyncio.gather(*(file.pread(5000, place) for place in places))
        assert parts == [data[place : place + 5000] for place in places]
        assert await file.seek(-MIB, os.SEEK_END) == len(data) - MIB
        assert await file.readinto(buffer := bytearray(2 * MIB)) == MIB
        assert buffer[:MIB] == data[-MIB:]
    with pytest.raises(ValueError, match="closed"):
        await file.read()


async def test_a_file_that_is_changed_in_place_follows_a_local_one(fs, home):
    model, choices = io.BytesIO(noise(300_000)), random.Random(1)
    await fs.put(path := f"{home}/f", model.getvalue())
    async with await fs.open(path, "r+b") as file:
        for _ in range(200):
            size = choices.choice([1, 100, 70_000])
            name, argument = choices.choice(
                [
                    ("seek", choices.randrange(300_000)),
                    ("write", choices.randbytes(size)),
                    ("read", size),
                    ("readline", size),
                ]
            )
            assert await getattr(file, name)(argument) == getattr(model, name)(argument)
    assert await fs.get(path) == model.getvalue()


async def test_a_file_that_ends_by_an_exception_or_is_dropped_is_not_published(fs, home):
    with contextlib.suppress(ZeroDivisionError):
        async with await fs.open(f"{home}/raised", "w") as file:
            await file.write("x" * MIB)
            raise ZeroDivisionError
    file = await fs.open(f"{home}/dropped", "wb")
    await file.write(b"x")
    with pytest.warns(RuntimeWarning, match="never closed"):
        del file
    assert await fs.listdir(home) == []


@pytest.mark.parametrize("encoding", [None, "utf-16"])
@pytest.mark.parametrize("newline", [None, "", "\n", "\r", "\r\n"])
async def test_text_is_as_with_the_blocking_client(fs, blocking, home, newline, encoding):
    text = "".join(random.Random(2).choices(["é", "abc" * 9, "\n", "\r", "\r\n"], k=30_000))
    options = {"encoding": encoding, "newline": newline}
    for mode in "wa":
        async with await fs.open(f"{home}/ours", mode, **options) as file:
            await file.writelines([text[:99], text[99:]])
        with blocking.open(f"{home}/theirs", mode, **options) as file:
            file.writelines([text[:99], text[99:]])
    assert blocking.get(f"{home}/ours") == blocking.get(f"{home}/theirs")
    async with await fs.open(f"{home}/ours", "r", **options) as ours:
        with blocking.open(f"{home}/ours", "r", **options) as theirs:
            assert await ours.read(7) == theirs.read(7)
            with pytest.raises(io.UnsupportedOperation, match="seek first"):
                await ours.tell()
            assert await ours.readlines() == theirs.readlines()
            assert await ours.seek(0) == theirs.seek(0)
            assert await ours.read() == theirs.read()


async def test_a_bag_is_its_files_in_order(fs, home):
    files = {"a": b"one\ntw", "b": b"", "c": b"o\n" + noise(2 * MIB), "d": b"end"}
    await fs.put_many({f"{home}/{name}": data for name, data in (files | {"_x": b"no"}).items()})
    async with await fs.open_bag(home) as bag:
        assert await bag.readlines() == io.BytesIO(b"".join(files.values())).readlines()
    with pytest.raises(FileNotFoundError):
        await fs.open_bag(f"{home}/none")


async def test_tasks_share_splits_and_one_that_fails_goes_out_again(fs, home):
    lines = [b"%d\n" % n for n in range(20_000)]
    await fs.put(f"{home}/in", b"".join(lines))
    await fs.create_splits(home, f"{home}/in", size=5000, delimiter=b"\n")
    found = []

    async def work(fails):
        async for split in fs.splits(home):
            async with split:
                data = await split.read()
                assert len(data) == await split.size
                if fails:
                    raise ZeroDivisionError
                found.extend(data.splitlines(keepends=True))

    with pytest.raises(ZeroDivisionError):
        await work(fails=True)
    await asyncio.gather(*(work(fails=False) for _ in range(4)))
    assert sorted(found) == sorted(lines)
    await fs.remove_splits(home)


async def test_mistakes_in_connecting_are_named(cluster):
    with pytest.raises(PermissionError, match="wrong token"):
        await crail.aio.connect(cluster.url, "wrong")
    with pytest.raises(OSError, match="expected a NameNode") as raised:
        await crail.aio.connect(cluster.datanodes[0].address.url, cluster.token)
    assert raised.value.errno == errno.EPROTO


def read_in_a_new_loop(fs, path):
    return asyncio.run(fs.get(path))


def test_a_client_outlasts_its_loop_and_a_fork_and_pickles(fs, home):
    asyncio.run(fs.put(path := f"{home}/f", data := noise(MIB)))
    assert read_in_a_new_loop(pickle.loads(pickle.dumps(fs)), path) == data

    async def fork_between_reads():
        await fs.get(path)
        child = multiprocessing.get_context("fork").Process(
            target=read_in_a_new_loop, args=(fs, path)
        )
        child.start()
        child.join()
        return child.exitcode, await fs.get(path)

    assert asyncio.run(fork_between_reads()) == (0, data)


def test_a_child_on_its_parents_loop_is_refused_and_costs_the_parent_no_put(fs, blocking, home):
    def in_child():
        with pytest.raises(ValueError, match="before a fork"):
            loop.run_until_complete(fs.put(f"{home}/refused", b""))
        asyncio.run(fs.put(f"{home}/child", b""))

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(fs.put(f"{home}/before", b""))
        child = multiprocessing.get_context("fork").Process(target=in_child)
        child.start()
        child.join()
        loop.run_until_complete(fs.put(f"{home}/parent", b""))
    assert (blocking.listdir(home), child.exitcode) == (["before", "child", "parent"], 0)


async def test_a_client_that_is_dropped_closes_its_connections(cluster, home, any_loop):
    def sockets():
        links = (os.path.realpath(entry) for entry in os.scandir("/proc/self/fd"))
        return {link for link in links if "socket:" in link}

    before = sockets()
    gc.disable()
    try:
        fs = await crail.aio.connect(cluster.url, cluster.token, "tcp")
        await asyncio.gather(*(fs.put(f"{home}/{n}", bytes(n * MIB // 4)) for n in range(5)))
        await asyncio.gather(*(fs.get(f"{home}/{n}") for n in range(5)))
        assert sockets() - before
        del fs
        await asyncio.to_thread(until, lambda: not sockets() - before)
    finally:
        gc.enable()

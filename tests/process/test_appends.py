"""Logs: many small appends, beside readers, other appenders and a shortage of room."""

import errno
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from crail.client import fsck
from tests.data import KIB, MIB, noise, raises_errno

BLOCK = 64 * KIB


@pytest.fixture(params=["tcp", "shm"])
def fs(calm_cluster, request):
    with calm_cluster.connect(transport=request.param) as fs:
        yield fs


def append(fs, path, data):
    with fs.open(path, "ab", replication=1) as file:
        file.write(data)
    return data


def test_a_file_that_is_opened_to_append_starts_at_its_end(fs, home):
    for size in 0, 3, 6:
        with fs.open(f"{home}/f", "ab") as file:
            assert (file.tell(), file.write(b"row"), file.tell()) == (size, 3, size + 3)


def test_appends_take_about_their_own_size(make_cluster):
    fs = make_cluster(1).connect()
    for size in 300, 5000, 16 * KIB + 1:
        path, count = f"/{size}", min(600, 2 * MIB // size)
        data = b"".join(append(fs, path, noise(size, number)) for number in range(count))
        blocks = fs.locations(path)
        assert fs.get(path) == data
        assert fs.usage(path).stored < 1.05 * len(data)
        assert sum(block.size for block in blocks if block.inline) <= 32 * KIB
        assert all(block.inline != bool(block.locations) for block in blocks)
        assert len(blocks) < 16
    assert {health.state for health in fsck.check(fs, verify=True)} == {"healthy"}


def test_appenders_land_whole_and_in_their_own_order(fs, home):
    def write(name):
        for number in range(100):
            append(fs, f"{home}/log", f"{name} {number} ".encode() + filling(number) + b"\n")

    def filling(number):
        return b"x" * (70_000 if number % 40 == 9 else 37 * number)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, "abc"))
    lines = [line.split(b" ") for line in fs.get(f"{home}/log").splitlines()]
    for name in b"a", b"b", b"c":
        own = [(int(number), rest) for writer, number, rest in lines if writer == name]
        assert own == [(number, filling(number)) for number in range(100)]


def test_readers_and_splits_go_on_while_their_blocks_are_merged(make_cluster):
    fs, dice = make_cluster(1, "4Mi", block_size="256Ki").connect(transport="tcp"), random.Random(1)
    data, readers = b"", []
    for number in range(250):
        data += append(fs, "/log", dice.randbytes(dice.choice([700, 6000, 6000, 17_000])))
        if number % 10 == 0:
            readers.append((fs.open("/log"), len(data)))
        if number == 30:
            fs.create_splits("early", "/log", size=20_000)
            splits = [(split, len(data)) for split in fs.splits("early", wait=False)]
        for reader, size in readers:
            at, length = reader.tell(), dice.choice([100, 20_000])
            assert reader.read(length) == data[at : min(at + length, size)]
            at = dice.randrange(size)
            assert reader.pread(40_000, at) == data[at : min(at + 40_000, size)]
    assert b"".join(split.read() for split, _ in splits) == data[: splits[0][1]]


def test_appends_stay_compact_when_the_namenode_has_no_room_for_values(make_cluster):
    fs = make_cluster(1, "4Mi", memory="1Mi").connect()
    fs.put_many({f"/full/{number}": bytes(16 * KIB) for number in range(16)})
    data = b"".join(append(fs, "/log", noise(50, number)) for number in range(300))
    assert not any(block.inline for block in fs.locations("/log"))
    assert (fs.get("/log"), fs.usage("/log").stored < 64 * KIB) == (data, True)


def test_a_log_in_a_full_store_gets_an_error_and_catches_up_later(make_cluster):
    cluster = make_cluster(1, "1Mi")
    fs, data = cluster.connect(), b""
    fs.put("/ballast", bytes(MIB))
    with raises_errno(errno.ENOSPC):
        for number in range(100):
            data += append(fs, "/log", noise(5000, number))
    cluster.namenode.restart()
    assert fs.get("/log") == data
    fs.remove("/ballast")
    data += b"".join(append(fs, "/log", noise(5000, number)) for number in range(12))
    assert fs.get("/log") == data
    assert sum(block.size for block in fs.locations("/log") if block.inline) <= 32 * KIB

"""Files that are written at any offset, in text modes, or on a condition."""

import errno
import io
import os
import random
import signal
import tracemalloc
import zipfile

import pytest

from crail.client import fsck
from crail.client.core import editing
from tests.data import KIB, MIB, noise, raises_errno
from tests.waiting import until

BLOCK = 64 * KIB


@pytest.fixture
def fs(calm_cluster):
    with calm_cluster.connect() as fs:
        yield fs


def moved(fs):
    return sum(fs.counters().values())


def random_step(dice, size, reads):
    length = dice.choice([0, 1, 100, 5000, BLOCK, dice.randrange(4 * BLOCK)])
    near = [0, size, size, size + 1, size // BLOCK * BLOCK, dice.randint(0, size)]
    offset = dice.choice([*near, dice.randint(0, size), size + dice.randrange(3 * BLOCK)])
    data = dice.randbytes(length)

    def read_into(file):
        return file.readinto(buffer := bytearray(length)), buffer

    steps = [lambda file: file.write(data), lambda file: file.seek(offset)] * 4
    steps += [lambda file: file.truncate(offset), lambda file: file.seek(0, os.SEEK_END)]
    if reads:
        steps += [lambda file: file.read(length), read_into, lambda file: file.readline()]
    return dice.choice(steps)


@pytest.mark.parametrize("seed", range(8))
def test_random_operations_match_a_local_file(calm_cluster, home, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(editing, "_MOST_DIRTY_BYTES", 3 * BLOCK)
    fs = calm_cluster.connect(transport=["tcp", "shm"][seed % 2])
    dice, path, local, used = random.Random(seed), f"{home}/f", tmp_path / "f", calm_cluster.used()
    for mode in ["w+b", *dice.choices(["r+b"] * 6 + ["ab"] * 4 + ["wb", "w+b"], k=40)]:
        with fs.open(path, mode) as ours, open(local, mode, buffering=0) as theirs:
            for _ in range(1 if mode == "ab" else dice.choice([1, 3, 30])):
                if mode == "ab":
                    data = dice.randbytes(dice.choice([10, 9000, 20_000, 2 * BLOCK + 1]))
                    assert ours.write(data) == theirs.write(data)
                else:
                    step = random_step(dice, local.stat().st_size, reads="+" in mode)
                    assert step(ours) == step(theirs)
                assert ours.tell() == theirs.tell()
        expected = local.read_bytes()
        assert fs.get(path) == expected
        with fs.open(path) as file:
            size = dice.choice([3000, BLOCK, 100_000])
            assert b"".join(iter(lambda: file.read(size), b"")) == expected  # noqa: B023
    until(lambda: calm_cluster.used() - used <= fs.usage(path).stored)
    assert [health.state for health in fsck.check(fs, path, verify=True)] == ["healthy"]


def test_a_change_costs_the_blocks_that_it_touches(fs, home):
    fs.put(path := f"{home}/f", b"head", replication=1, ttl=3600)
    with fs.open(path, "ab") as file:
        file.write(data := noise(50 * BLOCK))
    before = moved(fs)
    with fs.open(path, "r+b") as file:
        file.seek(4 + 7 * BLOCK + 5)
        file.write(b"x")
        file.seek(4 + 20 * BLOCK)
        file.write(bytes(BLOCK))
        assert fs.stat(path).size == 4 + len(data)
    assert moved(fs) - before == 3 * BLOCK  # One is read, and two are written.
    expected = bytearray(data)
    expected[7 * BLOCK + 5], expected[20 * BLOCK : 21 * BLOCK] = ord("x"), bytes(BLOCK)
    assert (fs.get(path), fs.stat(path).replication) == (b"head" + expected, 1)


@pytest.mark.parametrize("size", [10, 3 * BLOCK])
@pytest.mark.parametrize("writes", [True, False])
def test_closing_fails_if_the_file_changed_meanwhile(calm_cluster, fs, home, size, writes):
    fs.put(path := f"{home}/f", data := noise(size))
    used = calm_cluster.used()
    file = fs.open(path, "r+b")
    file.write(b"mine" * writes)
    with fs.open(path, "ab") as other:
        other.write(b"!")
    with raises_errno(errno.ESTALE, path):
        file.close()
    assert (fs.get(path), calm_cluster.used()) == (data + b"!", used)


def test_holes_take_no_room(fs, home):
    with fs.open(path := f"{home}/f", "w+b", replication=1) as file:
        file.truncate(1 << 40)
    with fs.open(path, "r+b") as file:
        file.seek(1 << 39)
        file.write(b"middle")
    assert fs.usage(path)[:2] == (1 << 40, BLOCK)
    assert [block.inline for block in fs.locations(path)] == [True, False, True]
    with fs.open(path) as file:
        assert file.read(10) == bytes(10)
        file.seek((1 << 39) - 2)
        assert file.read(10) == b"\0\0middle\0\0"
        assert [file.read(BLOCK) for _ in range(40)] == [bytes(BLOCK)] * 40


def test_memory_does_not_grow_with_the_file(fs, home, monkeypatch):
    monkeypatch.setattr(editing, "_MOST_DIRTY_BYTES", MIB)
    tracemalloc.start()
    try:
        with fs.open(f"{home}/f", "w+b", replication=1) as file:
            for turn in b"a", b"b":
                for number in reversed(range(300)):
                    file.seek(number * BLOCK + (turn == b"b"))
                    file.write(turn)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * MIB
    assert fs.get(f"{home}/f") == (b"ab".ljust(BLOCK, b"\0") * 300).rstrip(b"\0")


def test_changes_outlast_a_restart_and_an_exception_undoes_them(make_cluster):
    cluster = make_cluster(1, block_size="64Ki")
    fs = cluster.connect()
    fs.put("/f", data := noise(3 * BLOCK))
    with fs.open("/f", "r+b") as file:
        file.truncate(BLOCK + 1)
        file.truncate(9 * BLOCK)
    with pytest.raises(KeyError), fs.open("/f", "r+b") as file:  # noqa: PT012
        file.write(b"never")
        raise KeyError
    cluster.namenode.restart()
    assert fs.get("/f") == data[: BLOCK + 1].ljust(9 * BLOCK, b"\0")
    assert cluster.used() == BLOCK + 4 * KIB


def test_a_zip_file_can_be_written_and_added_to(fs, home):
    for mode, zip_mode in ("wb", "w"), ("r+b", "a"):
        with fs.open(f"{home}/f", mode) as file, zipfile.ZipFile(file, zip_mode) as archive:
            archive.writestr(mode, noise(5 * BLOCK, mode))
    with fs.open(f"{home}/f") as file, zipfile.ZipFile(file) as archive:
        assert [archive.read(name) for name in ("wb", "r+b")] == [
            noise(5 * BLOCK, name) for name in ("wb", "r+b")
        ]


def test_zipfile_can_probe_a_file_that_is_too_short(fs, home):
    with fs.open(path := f"{home}/f", "w+b") as file:
        zipfile.ZipFile(file, "a").close()
    with fs.open(path, "r+b") as file, zipfile.ZipFile(file, "a") as archive:
        archive.writestr("name", b"value")
    assert zipfile.ZipFile(fs.open(path)).read("name") == b"value"
    fs.put(path, b"short")
    assert not zipfile.is_zipfile(fs.open(path))
    with pytest.raises(ValueError, match="before the start"):
        fs.open(path).seek(-1)


@pytest.mark.parametrize("encoding", [None, "utf-16", "utf-8-sig", "latin-1"])
@pytest.mark.parametrize("newline", [None, "", "\r\n"])
def test_text_is_as_in_a_local_file(fs, home, tmp_path, encoding, newline):
    options = {"errors": "replace", "newline": newline}
    path, local = f"{home}/f", tmp_path / "f"
    for mode in "x", "a", "r+", "at", "r":
        with (
            fs.open(path, mode, encoding=encoding, **options) as ours,
            open(local, mode, encoding=encoding or "utf-8", **options) as theirs,
        ):
            if "r" in mode:
                assert list(ours) == list(theirs)
            if mode != "r":
                assert ours.write("é €\r\nline\n" * 3000) == theirs.write("é €\r\nline\n" * 3000)
        assert fs.get(path) == local.read_bytes()


def test_text_is_whole_or_absent(fs, home):
    with pytest.raises(UnicodeError), fs.open(f"{home}/f", "w", encoding="ascii") as file:
        file.writelines(["fine" * 10_000, "é"])
    file = fs.open(f"{home}/f", "w")
    file.write("half")
    file.discard()
    file.close()
    with pytest.warns(RuntimeWarning, match="never closed"):
        fs.open(f"{home}/f", "w").write("half")
    assert fs.listdir(home) == []


@pytest.mark.filterwarnings("error")
def test_mistakes_are_named(fs, home):
    path = f"{home}/f"
    for kind, text, mode, options in [
        (ValueError, "the mode is", "a+b", {}),
        (ValueError, "the mode is", "rw", {}),
        (ValueError, "are for text", "wb", {"encoding": "utf-8"}),
        (ValueError, "are for writing", "r+b", {"ttl": 5}),
        (LookupError, "unknown encoding", "w", {"encoding": "none"}),
        (FileNotFoundError, path, "r+b", {}),
    ]:
        with pytest.raises(kind, match=text):
            fs.open(path, mode, **options)
    assert fs.listdir(home) == []
    with fs.open(path, "ab") as file:
        file.write(b"kept")
        for mistake in file.read, lambda: file.seek(0), lambda: file.truncate(0):
            with pytest.raises(io.UnsupportedOperation, match=r"r\+b"):
                mistake()
    with fs.open(path, "r+b") as file, raises_errno(errno.EFBIG):
        file.truncate(1 << 60)
    assert fs.get(path) == b"kept"


def test_a_signal_handler_cannot_publish_half_a_write(fs, home, monkeypatch):
    async def interrupted(*arguments):
        signal.raise_signal(signal.SIGUSR1)
        return await write(*arguments)

    write, file = editing.EditedFile.write, fs.open(f"{home}/f", "wb")
    monkeypatch.setattr(editing.EditedFile, "write", interrupted)
    file.seek(5)
    before = signal.signal(signal.SIGUSR1, lambda *_: file.close())
    try:
        with pytest.raises(RuntimeError, match="signal handler"):
            file.write(b"x")
    finally:
        signal.signal(signal.SIGUSR1, before)
    with raises_errno(errno.EIO, "nothing was published"):
        file.close()
    assert fs.listdir(home) == []


def test_a_write_whose_condition_fails_sends_nothing_even_to_a_full_store(make_cluster):
    fs = make_cluster(1, "4Mi").connect()
    id = fs.put("/f", data := noise(4 * MIB))
    before = moved(fs)
    with pytest.raises(FileExistsError):
        fs.put("/f", data, replaces=0)
    with raises_errno(errno.ESTALE):
        fs.put("/f", data, replaces=id + 1)
    file = fs.open("/f", "xb")
    file.writelines([data, b"more", data])
    with pytest.raises(FileExistsError):
        file.close()
    assert (moved(fs), fs.stat("/f").id) == (before, id)

"""Open files, and clients across threads and processes."""

import errno
import gc
import io
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import crail
from crail.endpoints import tcp
from tests.data import KIB, MIB, noise, raises_errno
from tests.waiting import until

BLOCK = 64 * KIB


@pytest.fixture(params=["tcp", "shm"])
def fs(calm_cluster, request):
    with calm_cluster.connect(transport=request.param) as fs:
        yield fs


@pytest.mark.parametrize("seed", range(6))
def test_a_reader_behaves_as_a_file_does(fs, home, seed):
    dice, path = random.Random(seed), f"{home}/f"
    data = b""
    for size in [dice.choice([0, 100]), 5000, 40 * BLOCK + 7, 10, dice.randrange(3 * BLOCK)]:
        with fs.open(path, "ab") as file:
            file.write(part := dice.randbytes(size))
        data += part

    def read_into(file, size):
        buffer = bytearray(size)
        return file.readinto(buffer), buffer

    model = io.BytesIO(data)
    with fs.open(path) as file:
        for _ in range(400):
            size = dice.choice([0, 1, 300, 9000, BLOCK, 3 * BLOCK, dice.randrange(6 * BLOCK)])
            offset = dice.choice([0, dice.randrange(len(data) + 50), 5100 + 2 * BLOCK])
            assert file.pread(size, offset) == data[offset : offset + size]
            step = dice.choice(
                [
                    lambda f, size=size: f.read(size),
                    lambda f, size=size: f.read(size),
                    lambda f, size=size: read_into(f, size),
                    lambda f, size=size: read_into(f, size),
                    lambda f, size=size: f.readline(size or -1),
                    lambda f, offset=offset: f.seek(offset),
                ]
            )
            assert (step(file), file.tell()) == (step(model), model.tell())
        assert (file.seek(-3, os.SEEK_END), file.read()) == (len(data) - 3, data[-3:])


@pytest.mark.parametrize("seed", range(4))
def test_a_writer_takes_any_pieces_and_the_caller_may_reuse_its_buffer(fs, home, seed):
    dice, written = random.Random(seed), b""
    with fs.open(f"{home}/f", "wb") as file:
        for _ in range(40):
            size = dice.choice([0, 1, 5000, BLOCK, 3 * BLOCK + 1])
            buffer = dice.choice([bytes, bytearray])(dice.randbytes(size))
            assert file.write(buffer) == size
            written += buffer
            if isinstance(buffer, bytearray):
                buffer.clear()
    assert fs.get(f"{home}/f") == written


def test_other_libraries_take_its_files(fs, home):
    grid = numpy.arange(100_000.0).reshape(100, -1)
    with fs.open(f"{home}/grid", "wb") as file:
        pickle.dump(grid, file, protocol=5)
    with fs.open(f"{home}/grid") as file:
        assert (pickle.load(file) == grid).all()
    with io.TextIOWrapper(fs.open(f"{home}/text", "wb")) as text:
        text.writelines(f"line {n}\n" for n in range(30_000))
    with io.TextIOWrapper(fs.open(f"{home}/text")) as text:
        assert list(text) == [f"line {n}\n" for n in range(30_000)]


def test_readers_get_the_old_file_until_close(fs, home):
    fs.put(f"{home}/f", b"old")
    with fs.open(f"{home}/f", "wb") as file:
        file.write(noise(MIB))
        file.flush()
        assert fs.get(f"{home}/f") == b"old"
    assert fs.get(f"{home}/f") == noise(MIB)


def test_a_writer_that_raises_publishes_nothing_and_its_space_returns(calm_cluster, fs, home):
    def write_and_fail():
        with fs.open(f"{home}/f", "wb") as file:
            file.write(noise(3 * MIB))
            assert calm_cluster.used() >= before + 3 * MIB
            raise KeyError

    before = calm_cluster.used()
    with pytest.raises(KeyError):
        write_and_fail()
    assert (fs.listdir(home), calm_cluster.used()) == ([], before)


def test_a_writer_that_dies_or_is_dropped_publishes_nothing(make_cluster):
    cluster = make_cluster(1, lease_time=1)
    script = "import crail; f = crail.connect().open('/f', 'wb'); f.write(bytes(5 << 20)); input()"
    environment = os.environ | cluster.environment
    with subprocess.Popen([sys.executable, "-c", script], env=environment, stdin=-1) as writer:
        until(lambda: cluster.used() >= 5 * MIB)
        writer.send_signal(signal.SIGKILL)
    fs = cluster.connect()
    lasting, file = fs.open("/lasting", "wb"), fs.open("/g", "wb")
    lasting.write(noise(MIB))
    file.write(noise(2 * MIB))
    with pytest.warns(RuntimeWarning, match="/g was never closed"):  # noqa: PT031
        del file
        gc.collect()
    until(lambda: cluster.used() == MIB)
    lasting.close()
    assert fs.listdir("/") == ["lasting"]


def test_a_wrapper_that_closes_on_an_exception_publishes_nothing(fs, home):
    def write_text(fail):
        with io.TextIOWrapper(fs.open(f"{home}/f", "wb")) as text:
            text.write("half" if fail else "whole")
            if fail:
                raise KeyError

    write_text(fail=False)
    with pytest.raises(KeyError):
        write_text(fail=True)
    assert fs.get(f"{home}/f") == b"whole"
    with fs.open(f"{home}/f", "wb") as file:
        try:
            next(iter(()))
        except StopIteration:
            file.write(b"closed in a handler")
            file.close()
    assert fs.get(f"{home}/f") == b"closed in a handler"


@pytest.mark.parametrize("wrap", [lambda file: file, io.BufferedWriter])
def test_a_wrapper_that_is_dropped_publishes_nothing(fs, home, wrap):
    fs.put(f"{home}/f", b"old")
    with pytest.warns(RuntimeWarning, match="never closed"):
        io.TextIOWrapper(wrap(fs.open(f"{home}/f", "wb"))).write("half")
    assert fs.get(f"{home}/f") == b"old"
    with fs.open(f"{home}/f", "wb") as file:
        io.TextIOWrapper(wrap(file)).write("whole")
    assert fs.get(f"{home}/f") == b"whole"


def test_offsets_may_be_numpy_integers(fs, home):
    fs.put(f"{home}/f", data := noise(40 * BLOCK))
    with fs.open(f"{home}/f") as file:
        assert file.pread(numpy.uint8(200), numpy.uint16(65_500)) == data[65_500:65_700]
        assert file.pread(10, numpy.int64(39 * BLOCK)) == data[39 * BLOCK :][:10]


def test_exclusive_creation_is_decided_at_close(fs, home):
    first, second = fs.open(f"{home}/f", "xb"), fs.open(f"{home}/f", "xb")
    first.write(noise(MIB, 1))
    second.write(b"second")
    second.close()
    with pytest.raises(FileExistsError):
        first.close()
    assert fs.get(f"{home}/f") == b"second"


def test_two_appenders_both_land_whole_and_a_reader_carries_on(fs, home):
    fs.put(f"{home}/f", noise(40 * BLOCK))
    with fs.open(f"{home}/f") as reader:
        with fs.open(f"{home}/f", "ab") as first, fs.open(f"{home}/f", "ab") as second:
            first.write(noise(MIB + 1, 1))
            second.write(noise(MIB + 2, 2))
        fs.rename(f"{home}/f", f"{home}/g")
        assert reader.read() == noise(40 * BLOCK)
    assert fs.get(f"{home}/g") == noise(40 * BLOCK) + noise(MIB + 2, 2) + noise(MIB + 1, 1)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_late_reader_never_gets_another_files_bytes(make_cluster, transport):
    fs = make_cluster(1, "4Mi").connect(transport=transport)
    fs.put("/old", b"o" * 4 * MIB)
    with fs.open("/old") as late:
        assert late.pread(10, 5) == b"o" * 10
        fs.remove("/old")
        fs.put("/new", b"n" * 4 * MIB)
        for size in 10, MIB, 4 * MIB:
            buffer = bytearray(size)
            late.seek(size % MIB)
            with raises_errno(errno.ESTALE, "/old"):
                late.readinto(buffer)
            assert b"n" not in buffer
        with raises_errno(errno.ESTALE):
            late.pread(10, 5)


def test_blocks_that_wait_in_the_socket_never_turn_into_another_files(make_cluster):
    """A DataNode lends the kernel a block's pages, so they can change after the stamp has gone."""
    cluster = make_cluster(1, "4Mi", block_size="64Ki")
    fs, block = cluster.connect(transport="tcp"), bytearray(BLOCK)
    fs.put("/old", b"o" * 4 * MIB)
    with fs.open("/old") as late:
        for _ in range(4):
            late.readinto(block)
        fs.remove("/old")
        fs.put("/new", b"n" * 4 * MIB)
        with raises_errno(errno.ESTALE, "/old"):
            while late.readinto(block):
                assert block == b"o" * BLOCK
        assert b"n" not in block


def test_threads_share_a_client_and_a_reader(fs, home):
    def work(number):
        for turn in range(15):
            data = noise(turn * 20_000, number)
            fs.put(f"{home}/{number}", data)
            assert fs.get(f"{home}/{number}") == data
            assert shared.pread(70_000, number * turn) == whole[number * turn :][:70_000]
            fs.put(f"{home}/contended", noise(2 * BLOCK, number))
            assert fs.get(f"{home}/contended") in versions

    whole, versions = noise(MIB), [noise(2 * BLOCK, number) for number in range(8)]
    fs.put(f"{home}/shared", whole)
    with fs.open(f"{home}/shared") as shared, ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_forked_child_leaves_the_parents_connections_and_files_alone(fs, home):
    def child():
        assert reader.read() == data[10 * BLOCK :]
        with pytest.raises(ValueError, match="before a fork"):
            writer.write(b"x")
        writer.close()
        fs.put(f"{home}/child", data)
        fs.close()

    data = noise(40 * BLOCK)
    fs.put(f"{home}/f", data)
    with fs.open(f"{home}/f") as reader, fs.open(f"{home}/parent", "wb") as writer:
        assert b"".join(reader.read(BLOCK) for _ in range(10)) == data[: 10 * BLOCK]
        writer.write(data)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(60)
        assert (process.exitcode, fs.listdir(home)) == (0, ["child", "f"])
        assert reader.read() == data[10 * BLOCK :]
    assert fs.get_many([f"{home}/parent", f"{home}/child"]) == [data, data]


def test_a_pickle_holds_the_token_only_if_it_was_passed(calm_cluster, home, monkeypatch):
    token = calm_cluster.token
    passed = pickle.dumps(calm_cluster.connect())
    pickle.loads(passed).put(f"{home}/f", b"x")
    monkeypatch.setenv("CRAIL_URL", calm_cluster.url)
    monkeypatch.setenv("CRAIL_TOKEN", token + "\n")
    inherited = pickle.dumps(crail.connect())
    assert token.encode() not in inherited
    assert pickle.loads(inherited).get(f"{home}/f") == b"x"


def test_closed_things_say_so(fs, home):
    fs.put(f"{home}/f", b"x")
    reader, writer = fs.open(f"{home}/f"), fs.open(f"{home}/g", "wb")
    for closeable in reader, writer, writer, fs:
        closeable.close()
    for operation in reader.read, lambda: writer.write(b""), lambda: fs.get(f"{home}/f"):
        with pytest.raises(ValueError, match="closed"):
            operation()


def test_an_interrupt_as_a_tcp_read_begins_leaves_later_reads_right(make_cluster, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    fs = make_cluster(1).connect(transport="tcp")
    files = {f"/{number}": noise(MIB, number) for number in range(3)}
    fs.put_many(files)
    with monkeypatch.context() as patch:
        patch.setattr(tcp, "transfer_request", interrupt)
        with pytest.raises(KeyboardInterrupt):
            fs.get("/0")
    assert {path: fs.get(path) for path in reversed(files)} == files

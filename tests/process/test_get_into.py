"""Whole files, read straight into the caller's memory."""

import errno

import numpy
import pytest

from crail.client.core import version
from crail.wire import limits
from tests.data import KIB, noise

SIZES = [0, 1, 16 * KIB, 16 * KIB + 1, 64 * KIB, 200 * KIB + 3]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_file_fills_the_start_of_its_buffer(calm_cluster, home, transport):
    fs = calm_cluster.connect(transport=transport)
    files = {f"{home}/{size}": noise(size) for size in SIZES}
    fs.put_many(files)
    for path, data in files.items():
        buffer = bytearray(b"." * (len(data) + 5))
        assert fs.get_into(path, buffer) == len(data)
        assert buffer == data + b"....."

    buffers = {path: bytearray(b"." * (len(data) + 5)) for path, data in files.items()}
    buffers[f"{home}/missing"] = bytearray(b"kept")
    assert fs.get_many_into(buffers) == [*SIZES, None]
    assert list(buffers.values()) == [data + b"....." for data in files.values()] + [b"kept"]
    assert fs.get_many_into({}) == []


def test_each_file_of_a_long_batch_finds_its_own_row(calm_cluster, home):
    fs, count = calm_cluster.connect(), limits.BATCH + 20
    sizes = [5000 if n % 100 == 0 or n > limits.BATCH else 2 for n in range(count)]
    fs.put_many({f"{home}/{n}": numpy.full(size, n, "f4") for n, size in enumerate(sizes)})
    table = numpy.zeros((count, 5000), "f4")
    found = fs.get_many_into({f"{home}/{n}": row for n, row in enumerate(table)})
    assert found == [4 * size for size in sizes]
    assert table.sum(axis=1).tolist() == [n * size for n, size in enumerate(sizes)]


@pytest.mark.parametrize("size", [10, 100 * KIB])
def test_a_buffer_that_is_too_small_is_left_alone(calm_cluster, home, size):
    fs, buffer = calm_cluster.connect(), bytearray(size - 1)
    fs.put(path := f"{home}/file", noise(size))
    for read in lambda: fs.get_into(path, buffer), lambda: fs.get_many_into({path: buffer}):
        with pytest.raises(ValueError, match=f"{path} has {size} bytes.* only {size - 1}"):
            read()
    assert not any(buffer)


def test_what_cannot_be_filled_is_refused(calm_cluster, home):
    fs = calm_cluster.connect()
    fs.put(path := f"{home}/file", b"12345678")
    for buffer in bytes(8), numpy.zeros((4, 4))[:, 0], numpy.empty(1, object), [0] * 8:
        with pytest.raises(TypeError):
            fs.get_into(path, buffer)
    with pytest.raises(TypeError, match="mapping of paths to buffers"):
        fs.get_many_into([path])
    with pytest.raises(FileNotFoundError):
        fs.get_into(f"{home}/missing", bytearray(8))
    error, size = fs.get_many_into({home: bytearray(8), path: bytearray(8)}, on_error="return")
    assert (error.errno, size) == (errno.EISDIR, 8)


@pytest.mark.parametrize("newer", [b"small", noise(30 * KIB)], ids=["small", "large"])
def test_a_file_that_is_replaced_meanwhile_is_read_anew(calm_cluster, home, monkeypatch, newer):
    fs, path, buffer = calm_cluster.connect(), f"{home}/file", bytearray(100 * KIB)
    read_block = version.FileVersion.read_block

    async def replace_first(file, *arguments):
        if file.size == len(buffer):
            fs.put(path, newer)
            await file.look_up(0)
        await read_block(file, *arguments)

    monkeypatch.setattr(version.FileVersion, "read_block", replace_first)
    for read in lambda: fs.get_into(path, buffer), lambda: fs.get_many_into({path: buffer})[0]:
        fs.put(path, bytes(len(buffer)))
        buffer[:] = bytes(len(buffer))
        assert buffer[: read()] == newer

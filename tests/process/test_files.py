"""The client's API for names and whole files."""

import array
import errno
import pathlib
import time

import numpy
import pytest

from tests.data import KIB, MIB, noise, raises_errno
from tests.waiting import until

BLOCK = 64 * KIB


@pytest.fixture
def fs(calm_cluster):
    with calm_cluster.connect() as fs:
        yield fs


@pytest.mark.parametrize("transport", ["tcp", "shm"])
@pytest.mark.parametrize(
    "size", [0, 1, 16 * KIB, 16 * KIB + 1, BLOCK - 1, BLOCK, BLOCK + 1, 20 * MIB + 5]
)
def test_bytes_come_back_by_the_named_transport(calm_cluster, home, transport, size):
    fs, data = calm_cluster.connect(transport=transport), noise(size)
    id = fs.put(f"{home}/a/b", data)
    assert fs.get(f"{home}/a/b") == data
    stat = fs.stat(f"{home}/a/b")
    assert (stat.id, stat.size, stat.is_dir, stat.replication) == (id, size, False, 1)
    assert abs(stat.mtime - time.time()) < 120
    moved = 2 * size if size > 16 * KIB else 0
    assert fs.counters() == {"tcp": 0, "shm": 0, "rdma": 0, transport: moved}


def test_auto_takes_shared_memory_on_the_same_host(fs, home):
    fs.put(f"{home}/f", noise(MIB))
    assert fs.counters() == {"tcp": 0, "shm": MIB, "rdma": 0}


def test_a_named_transport_never_falls_back(calm_cluster, fs, home):
    fs.put(f"{home}/f", noise(MIB))
    for operation in (lambda fs: fs.get(f"{home}/f"), lambda fs: fs.put(f"{home}/g", noise(MIB))):
        with pytest.raises(OSError, match=r"(?i)rdma"):
            operation(calm_cluster.connect(transport="rdma"))


@pytest.mark.parametrize("count", [6, 60_000])
def test_any_buffer_can_be_put(fs, home, count):
    grid = numpy.arange(count, dtype=">f8").reshape(3, -1)
    fields = numpy.zeros(count, [("Offset", "i4"), ("x", "f4")])
    buffers = [grid, grid.T, grid[:, ::2], grid[:0], fields, array.array("i", range(count))]
    for buffer in [*buffers, bytearray(count), memoryview(noise(count))[1:]]:
        fs.put(f"{home}/f", buffer)
        assert fs.get(f"{home}/f") == memoryview(buffer).tobytes()


@pytest.mark.parametrize(
    "value", ["text", None, numpy.array([{}]), numpy.zeros(1, [("a", "i4"), ("b", "O")])]
)
def test_what_has_no_bytes_is_refused(fs, home, value):
    with pytest.raises(TypeError):
        fs.put(f"{home}/f", value)


def test_names_are_whole_and_listed_once_in_order(fs, home):
    names = ["Aa", "BB", "a b", "100%", "#x*", "é", "e\u0301", "日本", ".hidden", "..."]
    for name in names * 2:
        fs.put(f"{home}/{name}", name.encode())
    assert fs.listdir(home) == sorted(names)
    assert fs.get_many([f"{home}/{name}" for name in names]) == [n.encode() for n in names]


def test_a_path_has_many_spellings(fs, home):
    fs.put(f"{home}/d/f", b"x")
    for path in f"{home}//d/./f/", f"{home[1:]}/d/e/../f", pathlib.PurePosixPath(home, "d/f"):
        assert fs.get(path) == b"x"


def test_errors_are_the_built_in_ones_and_name_the_path(fs, home):
    file, directory, absent = f"{home}/d/f", f"{home}/d", f"{home}/absent"
    fs.put(file, b"x")
    for kind, path, operations in [
        (FileNotFoundError, absent, [fs.get, fs.stat, fs.open, fs.listdir, fs.remove, fs.open_bag]),
        (IsADirectoryError, directory, [fs.get, fs.open, fs.locations, lambda p: fs.put(p, b"")]),
        (IsADirectoryError, directory, [lambda p: fs.put(p, noise(MIB))]),
        (NotADirectoryError, file, [fs.listdir, fs.open_bag]),
        (NotADirectoryError, f"{file}/below", [fs.mkdir, lambda p: fs.put(p, b"")]),
        (FileExistsError, file, [fs.mkdir, lambda p: fs.put(p, b"", replaces=0)]),
    ]:
        for operation in operations:
            with pytest.raises(kind) as caught:
                operation(path)
            assert caught.value.filename == path
    assert fs.listdir(home) == ["d"]


def test_a_failed_create_leaves_no_name(fs, home):
    with raises_errno(errno.ENOSPC, "replication=3 needs 3 live DataNodes, found 2"):
        fs.put(f"{home}/new/f", noise(MIB), replication=3)
    with raises_errno(errno.ENAMETOOLONG, "255 bytes"):
        fs.put(f"{home}/new/{'é' * 128}", b"")
    with raises_errno(errno.ESTALE):
        fs.put(f"{home}/new/f", b"", replaces=5)
    assert fs.listdir(home) == []


@pytest.mark.parametrize(
    "option", [{"tier": -1}, {"replication": 0}, {"replication": 1.5}, {"ttl": 0}, {"ttl": "1h"}]
)
def test_a_bad_option_is_named(fs, home, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} is a"):
        fs.put(f"{home}/f", b"", **option)


@pytest.mark.parametrize("size", [10, MIB])
def test_compare_and_swap(fs, home, size):
    path = f"{home}/f"
    first = fs.put(path, noise(size, 1), replaces=0)
    second = fs.put(path, noise(size, 2), replaces=first)
    with raises_errno(errno.ESTALE, str(second)):
        fs.put(path, noise(size, 3), replaces=first)
    with fs.open(path, "ab") as file:
        file.write(b"more")
    with raises_errno(errno.ESTALE):
        fs.put(path, noise(size, 3), replaces=second)
    assert fs.get(path) == noise(size, 2) + b"more"


def test_rename(fs, home):
    fs.put_many({f"{home}/a/f": b"1", f"{home}/b/f": b"2", f"{home}/ab/f": b"3"})
    id = fs.stat(f"{home}/a/f").id
    for code, old, new in [
        (errno.ENOTEMPTY, "a", "b"),
        (errno.EINVAL, "a", "a/inner"),
        (errno.EISDIR, "a/f", "b"),
        (errno.ENOTDIR, "a", "b/f"),
        (errno.ENOENT, "absent", "c"),
    ]:
        with raises_errno(code):
            fs.rename(f"{home}/{old}", f"{home}/{new}")
    fs.rename(f"{home}/a", f"{home}/ab/x/y")
    fs.rename(f"{home}/ab/x/y/f", f"{home}/b/f")
    assert (fs.get(f"{home}/b/f"), fs.stat(f"{home}/b/f").id) == (b"1", id)
    fs.rename(f"{home}/b", f"{home}/ab/x/y")
    assert fs.listdir(home) == ["ab"]
    assert fs.get(f"{home}/ab/x/y/f") == b"1"


def test_a_directory_with_entries_goes_only_when_asked(fs, home):
    fs.put(f"{home}/d/e/f", b"x")
    with raises_errno(errno.ENOTEMPTY):
        fs.remove(f"{home}/d")
    with raises_errno(errno.EINVAL, "root"):
        fs.remove("/", recursive=True)
    fs.remove(f"{home}/d", recursive=True)
    assert fs.listdir(home) == []


def test_batches_may_exceed_a_message(fs, home):
    files = {f"{home}/{n:05}": noise(16 * KIB, n % 7) for n in range(2500)}
    files |= {f"{home}/large-{n}": noise(BLOCK * n + 20_000) for n in range(5)}
    fs.put_many(files)
    paths = [*files, f"{home}/absent"]
    assert fs.get_many(paths) == [*files.values(), None]
    assert [s and s.size for s in fs.stat_many(paths)] == [*map(len, files.values()), None]
    assert [f"{home}/{name}" for name in fs.listdir(home)] == sorted(files)
    assert fs.get_many([]) == []


def test_a_bag_is_its_files_in_name_order(fs, home):
    parts = [b"one\ntw", b"", b"o\n" + noise(3 * BLOCK), b"end"]
    fs.put_many({f"{home}/{n}": part for n, part in reversed(list(enumerate(parts)))})
    fs.put(f"{home}/1-nested/f", b"not in the bag")
    with fs.open_bag(home) as bag:
        assert (bag.readline(), bag.readline()) == (b"one\n", b"two\n")
        assert bag.read() == noise(3 * BLOCK) + b"end"


@pytest.mark.parametrize(("files", "size"), [(600, 16_000), (2048, 1000), (1500, 1000)])
@pytest.mark.parametrize("replaced", [False, True])
def test_a_bag_does_not_end_early_when_its_directory_goes(fs, home, files, size, replaced):
    fs.put_many({f"{home}/bag/{n}": bytes(size) for n in range(files)})
    with fs.open_bag(f"{home}/bag") as bag:
        bag.read(1)
        fs.rename(f"{home}/bag", f"{home}/moved")
        if replaced:
            fs.mkdir(f"{home}/bag")
        with pytest.raises(OSError, match=r"moved or removed|No such file"):
            bag.read()


def test_a_directory_gives_its_new_children_their_defaults(fs, home):
    fs.put(f"{home}/d/before", noise(BLOCK))
    fs.mkdir(f"{home}/d", replication=2)
    fs.put(f"{home}/d/e/after", noise(BLOCK))
    fs.put(f"{home}/d/own", noise(BLOCK), replication=1)
    copies = {
        n: len(fs.locations(f"{home}/d/{n}")[0].locations) for n in ("before", "e/after", "own")
    }
    assert copies == {"before": 1, "e/after": 2, "own": 1}


def test_files_expire_from_their_close(fs, home):
    fs.mkdir(f"{home}/d", ttl=0.3)
    fs.put(f"{home}/d/replaced", b"")
    fs.put(f"{home}/d/replaced", b"kept", ttl=3600)
    with fs.open(f"{home}/d/late", "wb", ttl=3600) as late:
        late.write(b"x")
        fs.put(f"{home}/d/brief", noise(BLOCK))
        until(lambda: fs.stat_many([f"{home}/d/brief"]) == [None])
        closing = time.time()
    assert fs.stat(f"{home}/d/late").mtime >= closing
    assert fs.listdir(f"{home}/d") == ["late", "replaced"]


def test_blocks_spread_over_members_unless_the_writer_has_one_beside_it(calm_cluster, fs, home):
    fs.put(f"{home}/spread", noise(4 * BLOCK + 1))
    blocks = fs.locations(f"{home}/spread")
    assert [(b.offset, b.size) for b in blocks[-2:]] == [(3 * BLOCK, BLOCK), (4 * BLOCK, 1)]
    assert {b.locations[0] for b in blocks} == {"host0", "host1"}
    calm_cluster.connect(location="host1").put(f"{home}/near", noise(4 * BLOCK))
    assert [b.locations for b in fs.locations(f"{home}/near")] == [["host1"]] * 4

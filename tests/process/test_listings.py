"""`exists`, `scandir`, `walk` and `usage`."""

import errno

import pytest

from crail.wire.arena import PAGE
from crail.wire.limits import BATCH, SMALL_VALUE
from tests.data import KIB, noise, raises_errno
from tests.waiting import until


@pytest.fixture
def fs(calm_cluster):
    with calm_cluster.connect() as fs:
        yield fs


def fill(fs, directory, count):
    names = [f"{number:05}" for number in range(count)]
    fs.mkdir(directory)
    fs.put_many({f"{directory}/{name}": name.encode() for name in names})
    return names


def test_exists_follows_files_and_directories(fs, home):
    fs.put(f"{home}/d/empty", b"")
    assert all(map(fs.exists, ["/", f"{home}/d", f"{home}//d/./empty"]))
    assert not any(map(fs.exists, [f"{home}/e", f"{home}/e/f", f"{home}/d/empty/below"]))
    with fs.open(f"{home}/open", "wb"):
        assert not fs.exists(f"{home}/open")
    assert fs.exists(f"{home}/open")
    fs.remove(f"{home}/d", recursive=True)
    assert not fs.exists(f"{home}/d/empty")


@pytest.mark.parametrize("count", [0, 1, BATCH, 2 * BATCH + 1])
def test_listings_give_each_entry_once_across_pages(fs, home, count):
    names = fill(fs, home, count)
    paths = [f"{home}/{name}" for name in names]
    stats = fs.stat_many(paths)
    assert list(fs.scandir(home)) == list(zip(names, stats, strict=True))
    assert list(fs.walk(home)) == list(zip(paths, stats, strict=True))
    assert fs.open_bag(home).read() == "".join(names).encode()
    assert fs.usage(home).files == count


def test_scandir_fetches_as_it_goes_and_loses_nothing_to_removals(fs, home):
    names, seen = fill(fs, home, BATCH + 10), []
    for name, _ in fs.scandir(home):
        if not seen:
            fs.remove(f"{home}/{names[-1]}")
            fs.put(f"{home}/later", b"")
        seen.append(name)
        fs.remove(f"{home}/{name}")
    assert seen == [*names[:-1], "later"]


def test_walk_gives_a_directory_before_its_entries_and_then_goes_on(fs, home):
    names = fill(fs, f"{home}/b", BATCH + 1)
    fs.put_many({f"{home}/{name}": b"" for name in ["a", "b/00000x/deep", "b.txt"]})
    fs.mkdir(f"{home}/c")
    below_b = [f"b/{name}" for name in [names[0], "00000x", "00000x/deep", *names[1:]]]
    found = [path.removeprefix(f"{home}/") for path, _ in fs.walk(home)]
    assert found == ["a", "b", *below_b, "b.txt", "c"]


def test_walk_passes_over_subdirectories_that_go_meanwhile(fs, home):
    fs.put_many({f"{home}/{name}/f": b"" for name in ["gone", "now-a-file", "stays"]})
    walk = fs.walk(home)
    assert next(walk)[0] == f"{home}/gone"
    fs.remove(f"{home}/gone", recursive=True)
    fs.remove(f"{home}/now-a-file", recursive=True)
    fs.put(f"{home}/now-a-file", b"")
    assert [path for path, _ in walk] == [f"{home}/{p}" for p in ["now-a-file", "stays", "stays/f"]]


@pytest.mark.parametrize("method", ["scandir", "walk"])
def test_a_listing_raises_unless_its_own_directory_is_there(fs, home, method):
    listing = getattr(fs, method)
    fill(fs, f"{home}/d", BATCH + 1)
    with raises_errno(errno.ENOTDIR):
        list(listing(f"{home}/d/00000"))
    with raises_errno(errno.ENOENT):
        list(listing(f"{home}/missing"))
    next(entries := listing(f"{home}/d"))
    fs.remove(f"{home}/d", recursive=True)
    with raises_errno(errno.ENOENT):
        list(entries)


def test_usage_counts_whole_pages_of_every_copy_and_none_for_small_values(make_cluster):
    cluster = make_cluster(2, block_size="64Ki")
    fs, large = cluster.connect(), 128 * KIB + 1
    stored = 128 * KIB + PAGE
    size, used, files, free = fs.usage()[:4]
    assert (size, used, files) == (0, 0, 0)
    assert free == sum(member.capacity for member in cluster.status().datanodes)
    fs.put("/d/small", noise(SMALL_VALUE))
    fs.put("/d/e/twice", noise(large), replication=2)
    fs.put("/once", noise(large), replication=1)
    left = free - 3 * stored
    assert fs.usage("/d/small")[:4] == (SMALL_VALUE, 0, 1, left)
    assert fs.usage("/once")[:4] == (large, stored, 1, left)
    assert fs.usage("/d")[:4] == (SMALL_VALUE + large, 2 * stored, 2, left)
    assert fs.usage()[:4] == (SMALL_VALUE + 2 * large, cluster.used(), 3, left)
    fs.remove("/d", recursive=True)
    until(lambda: fs.usage()[:4] == (large, stored, 1, free - stored))
    with raises_errno(errno.ENOENT):
        fs.usage("/d")

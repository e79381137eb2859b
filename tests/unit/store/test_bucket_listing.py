"""A backed directory follows its bucket, however the listing is cut into pages."""

import contextlib
import errno
import itertools
import random

import pytest

from crail.namenode.state import files, lookups
from crail.namenode.state.backing import attaching
from crail.namenode.state.backing.servers import Server
from crail.namenode.state.backing.work import Work
from crail.namenode.state.core import State, StoreSettings
from crail.namenode.state.nodes import File
from crail.wire.backing import BackingOptions
from crail.wire.keys import KeyTree
from tests.data import raises_errno
from tests.unit.store.invariants import check_invariants


class Directory:
    """Takes the part of a backing server. A bucket is a dict of keys with sizes and versions."""

    def __init__(self, write_back=False, **settings):
        self.state = State(StoreSettings(**settings))
        self.state.take_lead(0)
        options = BackingOptions("s3://b", write_back)
        self.work = Work(self.state, attaching.attach(self.state, "/b", options, 0))
        self.server = Server(1, self.work.backing.id, "", 0)

    def list_in_steps(self, bucket, page_size):
        self.state.clock.uptime += 100
        self.state.unwritten.clear()
        (job,) = self.work.listing.take(self.server)
        listed = [(key, *bucket[key], 0.0) for key in sorted(bucket) if key > job.after or not key]
        pages = [tuple(listed[at : at + page_size]) for at in range(0, len(listed), page_size)]
        for number, page in enumerate([*pages, ()]):
            while not self.work.listing.merge_page(number, page, (), not page, 0):
                yield
            yield

    def list(self, bucket, page_size=1000):
        return sum(1 for _ in self.list_in_steps(bucket, page_size))

    def tree(self, path="/b"):
        found = {}
        for node in self.state.names.find(path).entries.nodes():
            origin = self.state.backings.origin(node.inode)
            is_file = isinstance(node, File)
            found[node.name] = (
                (node.size, origin and origin.version)
                if is_file
                else self.tree(f"{path}/{node.name}")
            )
        return found


def as_tree(keys):
    return keys.files | {name: as_tree(each) for name, each in keys.directories.items()}


def count_refused(keys):
    return len(keys.refused) + sum(map(count_refused, keys.directories.values()))


# Some sort before a slash, and some after it.
NAMES = "a", "a-", "a.b", "a b", "a0", "b", "é"


def random_key(chance):
    return "/".join(chance.choices(NAMES, k=chance.randint(1, 3))) + "/" * (chance.random() < 0.1)


@pytest.mark.parametrize("seed", range(40))
def test_the_tree_is_what_cp_makes_of_the_same_keys(seed):
    chance, bucket, directory = random.Random(seed), {}, Directory()
    for round in range(8):
        for key in chance.sample(sorted(bucket), chance.randint(0, len(bucket))):
            del bucket[key]
        for key in [random_key(chance) for _ in range(chance.randrange(30))]:
            bucket[key] = 0 if key.endswith("/") else chance.randrange(3), f"v{round}"
        expected = KeyTree()
        for key, value in bucket.items():
            expected.add(key, value, is_empty=not value[0])
        directory.list(bucket, chance.choice([1, 2, 5, 1000]))
        assert directory.tree() == as_tree(expected)
        assert directory.work.status(0).refused == count_refused(expected)
        directory.list(bucket, chance.choice([1, 3, 1000]))
        assert directory.state.unwritten == []
        assert directory.work.status(0).refused == count_refused(expected)
        check_invariants(directory.state)


@pytest.mark.parametrize("seed", range(20))
def test_any_key_becomes_a_file_a_directory_or_a_refusal(seed):
    chance, directory = random.Random(seed), Directory()
    parts = "a", "b", "/", "/", ".", "..", "\0", "\n", "x" * 256, "é" * 100, "d/" * 130
    keys = {"".join(chance.choices(parts, k=chance.randrange(6))) for _ in range(60)}
    directory.list(dict.fromkeys(keys, (1, "v")), 7)
    status = directory.work.status(0)
    assert status.files + status.refused == len(keys)
    assert all(reason and key in keys for key, reason in status.refused_keys)
    check_invariants(directory.state)


def test_nothing_is_missing_until_the_first_listing_has_passed_it():
    directory = Directory()
    keys = "a", "d-1", "d/1", "d/2", "z"
    for _ in directory.list_in_steps(dict.fromkeys(keys, (1, "v")), 1):
        for path in "/b/d", *(f"/b/{key}" for key in keys):
            with contextlib.suppress(BlockingIOError):
                lookups.existing(directory.state, path)
        with contextlib.suppress(BlockingIOError):
            assert lookups.names(directory.state, "/b/d", "") == ["1", "2"]
        if directory.state.names.find("/b/d/1"):
            with raises_errno(errno.ENOENT):
                lookups.existing(directory.state, "/b/c")
    assert lookups.names(directory.state, "/b", "") == ["a", "d", "d-1", "z"]


def test_a_listing_that_fails_half_way_removes_nothing_and_goes_on():
    directory, bucket = Directory(), dict.fromkeys("abcd", (1, "v"))
    list(itertools.islice(directory.list_in_steps(bucket, 1), 2))
    directory.work.listing.fail(errno.EACCES, "denied")
    lookups.existing(directory.state, "/b/b")
    with raises_errno(errno.EACCES, "denied"):
        lookups.existing(directory.state, "/b/c")
    directory.list(bucket)

    list(itertools.islice(directory.list_in_steps(bucket, 1), 2))
    directory.work.listing.fail(errno.EIO, "broken")
    assert (directory.tree(), directory.work.status(0).error) == (bucket, "broken")
    del bucket["d"]
    directory.list(bucket)
    assert (directory.tree(), directory.work.status(0).error) == (bucket, None)


def test_a_mass_removal_is_done_in_slices():
    directory = Directory()
    directory.list({f"d/{number:05}": (1, "v") for number in range(5000)})
    assert directory.list({}) > 10
    assert directory.tree() == {}


def test_names_that_do_not_fit_are_an_error_and_not_missing():
    directory = Directory(memory=100_000)
    directory.list({f"{number:05}": (1, "v") for number in range(500)}, 100)
    assert "--memory" in directory.work.status(0).error
    lookups.existing(directory.state, "/b/00000")
    with raises_errno(errno.ENOSPC, "--memory"):
        lookups.existing(directory.state, "/b/00499")


def test_a_listing_leaves_what_clients_have_written():
    directory = Directory(write_back=True)
    directory.list({"old": (1, "v")})
    files.put(directory.state, "/b/mine", b"abc", None, None, 0)
    files.mkdir(directory.state, "/b/empty", None, 0)
    directory.list({"mine": (1, "v"), "mine/beneath": (1, "v")})
    assert directory.tree() == {"empty": {}, "mine": (3, None)}


def test_keys_out_of_order_remove_nothing():
    directory = Directory()
    directory.list({"a": (1, "v"), "b": (1, "v")})
    directory.state.clock.uptime += 100
    directory.work.listing.take(directory.server)
    with pytest.raises(ValueError, match="out of order"):
        directory.work.listing.merge_page(0, (("c", 1, "v", 0), ("a", 1, "v", 0)), (), False, 0)
    assert directory.tree().keys() == {"a", "b"}

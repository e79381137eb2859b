import errno
import gc
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from crail import h5


@pytest.fixture
def seeded(opened):
    with opened("w") as f:
        f.create_dataset("g/grid", (8, 8), "i4", maxshape=(None, 8), chunks=(8, 8))
        f.create_group("other/inner")
        f.attrs["count"] = 0
    return opened


def write(index, value=1):
    return lambda f: f["g/grid"].__setitem__(index, value)


def resize(rows):
    return lambda f: f["g/grid"].resize(rows, axis=0)


def delete(name):
    return lambda f: f.__delitem__(name)


def create(name):
    return lambda f: f.__setitem__(name, [1])


def count(f):
    f.attrs["count"] += 1


def recreate(f):
    del f["other"]
    f.flush()
    f.create_group("other")


def shrink_and_grow(f):
    resize(2)(f)
    f.flush()
    resize(8)(f)


CLASHES = {
    "one name": (create("x"), create("x")),
    "one element": (write(np.s_[1, :]), write(np.s_[:, 1])),
    "the same value": (count, count),
    "two appends": (resize(9), resize(9)),
    "delete above a write": (delete("g"), write(0)),
    "delete above a create": (delete("other"), create("other/inner/x")),
    "delete and a new link": (delete("g"), lambda f: f.__setitem__("keep", f["g/grid"])),
    "shrink over a write": (resize(4), write(6)),
    "shrink, grow and a write": (shrink_and_grow, write(6)),
    "a group made anew": (recreate, create("other/x")),
    "moves into each other": (
        lambda f: f.move("g", "other/inner/g"),
        lambda f: f.move("other", "g/other"),
    ),
}
HARMONIES = {
    "two names": (create("x"), create("y")),
    "two names in a new group": (create("step/new/0"), create("step/new/1")),
    "two rows of a chunk": (write(0), write(1)),
    "interleaved elements": (write(np.s_[::2, ::2]), write(np.s_[1::2, :])),
    "shrink beside a write": (resize(4), write(2)),
    "grow beside a write": (resize(20), write(7)),
    "delete beside a write": (delete("other"), write(0)),
    "an attribute beside values": (lambda f: f["g/grid"].attrs.create("a", 1), write(0)),
}


def contents(f):
    found = {"/": dict(f.attrs)}
    f.visititems(
        lambda name, item: found.update(
            {name: (dict(item.attrs), item[...].tolist() if hasattr(item, "shape") else None)}
        )
    )
    return found


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("case", CLASHES)
def test_the_later_of_two_clashing_writers_changes_nothing(seeded, case, order):
    first, second = CLASHES[case][::order]
    with seeded("a") as early, seeded("a") as late:
        first(early)
        early.flush()
        late["marker"] = 1
        with pytest.raises(h5.ConflictError, match="by another writer"):  # noqa: PT012
            second(late)
            late.flush()
        assert (late.version, contents(late)) == (early.version, contents(early))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("case", HARMONIES)
def test_writers_that_keep_apart_both_succeed(fs, path, seeded, case, order):
    first, second = HARMONIES[case][::order]
    with seeded() as before, h5.File(f"{path}.serial", "w", client=fs) as serial:
        for name in before:
            before.copy(name, serial)
        serial.attrs.update(before.attrs)
        first(serial)
        second(serial)
        expected = contents(serial)
    with seeded("a") as early, seeded("a") as late:
        first(early)
        second(late)
    with seeded() as f:
        assert contents(f) == expected


def test_a_conflict_names_the_dataset_and_the_place(seeded):
    with seeded("a") as early, seeded("a") as late:
        write(np.s_[2:5])(early)
        early.flush()
        write(np.s_[4:, 3])(late)
        with pytest.raises(h5.ConflictError, match=r"'/g/grid' was also written within \[4:5, 3:4"):
            late.flush()


def test_conflicts_stay_exact_for_a_writer_far_behind(seeded):
    with seeded("a") as busy, seeded("a") as apart, seeded("a") as clashing:
        for turn in range(40):
            write((turn % 7, turn % 8), turn)(busy)
            busy.flush()
        expected = busy["g/grid"][...]
        expected[7] = expected[0, 1] = -1
        write(7, -1)(apart)
        write((0, 1), -1)(apart)
        apart.flush()
        assert np.array_equal(apart["g/grid"], expected)
        write((1, 1))(clashing)
        with pytest.raises(h5.ConflictError):
            clashing.flush()


def test_a_transaction_is_all_or_nothing(seeded):
    with seeded("a") as f:
        f["before"] = 1
        with pytest.raises(ZeroDivisionError), f.transaction():  # noqa: PT012
            f["inside"] = np.arange(1 << 20)
            f.flush()
            del f["g"]
            raise ZeroDivisionError
        assert list(f) == ["before", "g", "other"]
        version = f.version
        with f.transaction():
            f["a"], f["b"] = 1, 2
            with ThreadPoolExecutor(1) as pool:
                assert "another thread" in str(pool.submit(f.flush).exception())
            with pytest.raises(ValueError, match="inside a transaction"):
                f.snapshot("half")
        assert f.version == version + 1


def test_a_file_reads_one_version_until_it_moves_on(seeded):
    with seeded() as reader, seeded("a") as writer, seeded("a") as other:
        write(0, 5)(other)
        other.flush()
        write(1, 6)(writer)
        assert (reader["g/grid"][:2, 0].tolist(), writer["g/grid"][:2, 0].tolist()) == (
            [0, 0],
            [0, 6],
        )
        writer.flush()
        reader.refresh()
        assert reader["g/grid"][:2, 0].tolist() == writer["g/grid"][:2, 0].tolist() == [5, 6]


def test_snapshots_keep_versions_by_name_and_number(seeded):
    with seeded("a") as f:
        write(0, 5)(f)
        f.snapshot("converged")
        number = f.version
        write(0, 6)(f)
        with pytest.raises(FileExistsError, match="'converged' is version"):
            f.snapshot("converged")
        for version in "converged", number:
            with seeded(version=version) as old:
                assert (old.version, old["g/grid"][0, 0], old.mode) == (number, 5, "r")
        f.remove_snapshot("converged")
        with pytest.raises(OSError, match="has been collected") as raised:
            seeded(version=number)
        assert raised.value.errno == errno.ESTALE


def test_a_reader_pickles_with_its_version(seeded):
    with seeded() as reader, seeded("a") as writer:
        write(0, 5)(writer)
        writer.flush()
        with pickle.loads(pickle.dumps(reader)) as twin:
            assert (twin.version, twin["g/grid"][0, 0]) == (reader.version, 0)
        assert pickle.loads(pickle.dumps(reader["g/grid"]))[0, 0] == 0
        with pytest.raises(TypeError, match="open for reading"):
            pickle.dumps(writer)


def test_w_replaces_while_readers_go_on(seeded):
    with seeded() as reader:
        with seeded("w") as fresh:
            assert not list(fresh)
        assert reader["g/grid"].shape == (8, 8)


def test_concurrent_appenders_create_once_and_lose_nothing(opened):
    def append(worker):
        with opened("a") as f:
            for item in range(worker * 10, worker * 10 + 10):
                while True:
                    try:
                        with f.transaction():
                            log = f.require_dataset("log", (0,), "i8", maxshape=(None,))
                            log.resize((len(log) + 1,))
                            log[-1] = item
                        break
                    except h5.ConflictError:
                        continue

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append, range(4)))
    with opened() as f:
        assert sorted(f["log"]) == list(range(40))


def test_a_file_that_is_dropped_commits_at_once(opened):
    gc.disable()
    try:
        opened("w")["x"] = 1
    finally:
        gc.enable()
    assert opened()["x"][()] == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_reads_but_neither_commits_nor_closes(seeded):
    with seeded("a") as f:
        f["pending"] = 7
        if (child := os.fork()) == 0:
            try:
                with pytest.raises(OSError, match="before a fork"):
                    f["child"] = 1
                read = f["pending"][()] + f["g/grid"][0, 0]
                f.close()
                os._exit(int(read) + len(seeded()))
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7 + 2
    assert "pending" in seeded()


def test_a_container_is_renamed_and_removed_as_one(fs, path, seeded):
    writer = seeded("a")
    writer["late"] = np.arange(100_000)
    fs.rename(path, f"{path}.moved")
    with pytest.raises(OSError, match="removed or renamed") as raised:
        writer.close()
    assert raised.value.errno == errno.ESTALE
    assert fs.stat_many([path]) == [None]
    with h5.File(f"{path}.moved", client=fs) as f:
        assert list(f) == ["g", "other"]


def test_external_links_lead_to_containers_and_cannot_loop(fs, path, opened):
    with h5.File(f"{path}.other", "w", client=fs) as other:
        other["deep/x"] = 3
        other["back"] = h5.ExternalLink("test.h5", "/loop")
    with opened("w") as f:
        f["out"] = h5.ExternalLink("test.h5.other", "/deep")
        f["loop"] = h5.ExternalLink("test.h5.other", "/back")
        f["out/y"] = 4
        with pytest.raises(ZeroDivisionError), f.transaction():
            f["out/z"] = f["out/never"] = 1 / len(f["out"].create_group("empty"))
    with opened() as f:
        assert {name: item[()] for name, item in f["out"].items()} == {"x": 3, "y": 4}
        with pytest.raises(KeyError, match="a loop"):
            f["loop"]
    assert opened()["out/x"][()] == 3

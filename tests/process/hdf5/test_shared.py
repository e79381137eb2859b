"""Transactions of several peers."""

import functools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from crail import Client, h5

DYING_PEER = """
import os, sys
from crail import h5
with h5.File(sys.argv[1], "a") as f, f.transaction("step", peers=2, rank=1):
    f["lost"] = 1
    os.kill(os.getpid(), 9)
"""


@pytest.fixture
def together(opened):
    """Runs `work(file, rank)` for each rank in one transaction, and returns what each raised."""

    def run(work, ranks=range(4), peers=4, timeout=60):
        def peer(rank):
            with opened("a") as f, f.transaction("step", peers=peers, rank=rank, timeout=timeout):
                work(f, rank)

        with ThreadPoolExecutor(len(ranks)) as pool:
            return [future.exception() for future in [pool.submit(peer, rank) for rank in ranks]]

    return run


def test_identical_changes_merge_into_one_version(opened, together):
    def work(f, rank):
        grid = f.create_dataset("a/grid", data=np.full((2, 500), -1), maxshape=(None, 500))
        grid.resize(5, axis=0)
        grid.attrs["step"] = 1
        f["x"] = np.arange(500.0)
        grid.dims[1].attach_scale(f["x"])
        grid[rank] = rank
        f[f"a/own{rank}"] = rank
        padded = np.full(32, rank, "u1").view(np.dtype([("a", "u1"), ("b", "g")], align=True))
        padded["a"] = padded["b"] = 1
        f["padded"] = f.attrs["padded"] = padded

    assert together(work) == [None] * 4
    with opened() as f:
        assert f.version == 1
        assert f["a/grid"][:, 7].tolist() == [0, 1, 2, 3, 0]
        assert f["a/grid"].dims[1][0] == f["x"]
        assert len(f["a"]) == 5


@pytest.mark.parametrize(
    "work",
    [
        lambda f, rank: f.attrs.create("step", rank),
        lambda f, rank: f.create_dataset("x", (rank + 1,), "i4"),
        lambda f, rank: f["grid"].__setitem__(0, rank),
        lambda f, rank: [f["grid"].__setitem__(..., value) for value in (1, 2)[1 - rank :]],
        lambda f, rank: f.create_dataset("x", (1,), "i4", maxshape=(9,)).resize((9 - rank,)),
        lambda f, rank: f["grid"].resize((9 + rank,)),
        lambda f, rank: f["grid"].__setitem__(0, 1) if rank else f.__delitem__("grid"),
        lambda f, rank: f.__delitem__("grid") if rank else f["grid"].__setitem__(0, 1),
        lambda f, rank: f["grid"].__setitem__(7, 1) if rank else f["grid"].resize((2,)),
        lambda f, rank: f["grid"].resize((2,)) if rank else f["grid"].__setitem__(7, 1),
    ],
)
def test_peers_that_disagree_all_get_a_conflict(opened, together, work):
    with opened("w") as f:
        f.create_dataset("grid", (8,), "i4", maxshape=(None,))
    assert {type(error) for error in together(work, range(2), 2)} == {h5.ConflictError}
    assert opened().version == 1


def test_a_peer_that_raises_aborts_it_and_the_next_attempt_is_clean(opened, together):
    def fail(f, rank):
        f[f"first{rank}"] = 1 / rank

    raised, *told = together(fail)
    assert isinstance(raised, ZeroDivisionError)
    assert all(isinstance(error, h5.TransactionAborted) for error in told)
    assert "rank 0 raised ZeroDivisionError" in str(told[0])
    assert together(lambda f, rank: f.create_group(f"second{rank}")) == [None] * 4
    assert list(opened()) == [f"second{rank}" for rank in range(4)]


def test_a_late_rank_of_a_failed_attempt_does_not_join_the_next(opened):
    with opened("a") as quick, opened("a") as slow, ThreadPoolExecutor(1) as pool:
        with pytest.raises(ZeroDivisionError), quick.transaction("step", peers=2, rank=0):
            quick["x"] = 1 / 0

        def second_attempt_of_slow():
            with slow.transaction("step", peers=2, rank=1):
                slow["second of 1"] = 1

        with quick.transaction("step", peers=2, rank=0):
            quick["second of 0"] = 1
            with pytest.raises(h5.TransactionAborted), slow.transaction("step", peers=2, rank=1):
                slow["first of 1"] = 1
            waiting = pool.submit(second_attempt_of_slow)
        waiting.result()
        assert list(quick) == list(slow) == ["second of 0", "second of 1"]


def test_a_peer_that_never_comes_times_it_out(opened, together):
    errors = together(lambda f, rank: f.create_group("x"), ranks=[0], peers=3, timeout=0.3)
    assert "timed out waiting for ranks [1, 2]" in str(errors[0])
    assert together(lambda f, rank: f.create_group("y"), range(3), 3) == [None] * 3
    assert list(opened()) == ["y"]


def test_a_repeated_rank_aborts_it(together):
    for error in together(lambda f, rank: None, ranks=[0, 0], peers=2):
        assert isinstance(error, h5.TransactionAborted)
        assert "rank 0 entered it twice" in str(error)


def test_a_dead_peer_aborts_it_and_holds_nobody_up(make_hdf5_cluster):
    def meanwhile():
        command = [sys.executable, "-c", DYING_PEER, "/f.h5"]
        assert subprocess.run(command, env=cluster.environment).returncode == -9
        with opened("a") as other:
            other["meanwhile"] = 1

    cluster = make_hdf5_cluster(lease_time=2)
    opened = functools.partial(h5.File, "/f.h5", client=cluster.connect())
    aborted = pytest.raises(h5.TransactionAborted, match="rank 1 died")
    with opened("a") as f, aborted, f.transaction("step", peers=2, rank=0):
        meanwhile()
    assert list(opened()) == ["meanwhile"]


def test_an_outage_of_the_namenode_aborts_no_transaction(make_hdf5_cluster):
    def peer(rank):
        with h5.File("/f.h5", "a", client=cluster.connect()) as f:
            with f.transaction("step", peers=2, rank=rank):
                f[f"rank{rank}"] = 1
                joined.wait(60)
                assert not rank or is_back.wait(60)
            return list(f)

    cluster = make_hdf5_cluster(lease_time=0.5)
    joined, is_back = threading.Barrier(3), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(peer, range(2))
        joined.wait(60)
        cluster.namenode.kill()
        with pytest.raises(TimeoutError):
            Client(cluster.url, cluster.token, timeout=1).stat("/")
        cluster.namenode.start()
        cluster.wait_until_live()
        is_back.set()
        assert list(results) == [["rank0", "rank1"]] * 2


@pytest.mark.parametrize(
    "arguments",
    [
        {"peers": 2},
        {"name": "x", "peers": 2},
        {"name": "x", "peers": 2, "rank": 2},
        {"name": "", "peers": 2, "rank": 0},
        {"name": "x", "peers": 2, "rank": 0, "timeout": float("nan")},
    ],
)
def test_bad_arguments_are_refused(opened, arguments):
    with opened("a") as f, pytest.raises(ValueError, match=r"name|rank|timeout"):
        f.transaction(**arguments)


def test_copies_and_anonymous_objects_merge_only_if_they_are_the_same(opened, together):
    with opened("w") as f:
        f["template"] = [0, 0]

    def work(f, rank):
        f.copy("template", "common")
        f.copy("template", f"copy{rank}")
        f[f"anonymous{rank}"] = f.create_dataset(None, (2,), "i8")
        for name in "common", f"copy{rank}", f"anonymous{rank}":
            f[name][rank] = 1

    assert together(work, range(2), 2) == [None, None]
    with opened() as f:
        found = [f[name][:].tolist() for name in ("common", "copy0", "anonymous1")]
    assert found == [[1, 1], [1, 0], [0, 1]]


def test_replacing_the_container_forgets_failed_attempts(opened, together):
    assert isinstance(together(lambda f, rank: 1 / 0, [0], 2)[0], ZeroDivisionError)
    opened("w").close()
    assert together(lambda f, rank: None, range(2), 2) == [None, None]

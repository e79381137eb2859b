"""Jobs as people run them: again and again, over bad input, and with many workers."""

import contextlib
import errno
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from crail.client.core import arguments
from crail.client.core.splits import sets
from crail.client.internal import session_of
from crail.wire import limits
from crail.wire import splits as calls
from crail.wire.splits import SplitPlan
from tests.data import raises_errno


@pytest.fixture
def fs(calm_cluster):
    with calm_cluster.connect() as fs:
        yield fs


def read_all(splits):
    parts = []
    for split in splits:
        with split:
            parts.append(split.read())
    return parts


def append(fs, path):
    with fs.open(path, "ab") as file:
        file.write(b"more")


CHANGES = {
    "a is new": lambda fs, top: fs.put(f"{top}/a", b"1"),
    "z is new": lambda fs, top: fs.put(f"{top}/z", b"1"),
    "b is gone": lambda fs, top: fs.remove(f"{top}/b"),
    "d/c is gone": lambda fs, top: fs.rename(f"{top}/d", f"{top}/_d"),
    "b has been written": lambda fs, top: fs.put(f"{top}/b", b"1"),
    "d/c has been written": lambda fs, top: append(fs, f"{top}/d/c"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_creating_again_over_changed_input_says_what_to_do(fs, home, change):
    fs.put_many({f"{home}/b": b"1", f"{home}/d/c": b"2"})
    fs.create_splits(home, home)
    assert read_all(fs.splits(home)) == [b"1", b"2"]
    fs.put(f"{home}/_SUCCESS", b"")
    fs.create_splits(home, home)
    CHANGES[change](fs, home)
    with pytest.raises(FileExistsError, match=f"{home}/{change}.*remove_splits"):
        fs.create_splits(home, home)
    fs.remove_splits(home)
    fs.create_splits(home, home)
    assert read_all(fs.splits(home))


def test_hidden_names_are_passed_over_unless_they_are_named(fs, home):
    names = "part-0", "_SUCCESS", ".part-0.crc", "_temporary/0/part-1", "x=1/part-2", "x=1/.crc"
    fs.put_many({f"{home}/_out/{name}": name.encode() for name in names})
    fs.create_splits(home, [f"{home}/_out", f"{home}/_out/_SUCCESS"], mode="queue")
    assert read_all(fs.splits(home)) == [b"part-0", b"x=1/part-2", b"_SUCCESS"]
    assert fs.open_bag(f"{home}/_out").read() == b"part-0"


def test_a_bag_raises_if_a_file_goes_while_it_is_read(fs, home):
    fs.put_many({f"{home}/{n:04}": b"x" for n in range(limits.BATCH + 10)})
    with fs.open_bag(home) as bag:
        fs.remove(f"{home}/1030")
        with raises_errno(errno.ESTALE, "/1030"):
            bag.read()


def test_a_corrupt_split_is_set_aside_and_every_worker_is_told(calm_cluster, fs, home):
    def work():
        for split in fs.splits(home):
            tried.append(split.index)
            with contextlib.suppress(ValueError), split:
                int(split.read())

    tried, late = [], calm_cluster.connect()
    fs.put_many({f"{home}/0": b"\x1b[2J", f"{home}/1": b"1", f"{home}/2": b"2"})
    for client in fs, late:
        client.create_splits(home, home, attempts=3)
    with raises_errno(errno.EIO, f"attempts=3 on split 0, {home}/0 .ValueError: invalid"):
        work()
    assert tried == [0, 1, 2, 0, 0]
    assert fs.splits_status(home) == (3, 2, 0, 1)
    fs.remove_splits(home)
    with raises_errno(errno.EIO, f"{home}/0"):
        list(late.splits(home))


def test_only_an_error_or_a_read_that_is_given_up_uses_an_attempt(fs, home):
    fs.put(f"{home}/f", b"x")
    fs.create_splits(home, home, attempts=1)
    with pytest.raises(KeyboardInterrupt), next(fs.splits(home)):
        raise KeyboardInterrupt
    assert next(fs.splits(home)).size == 1
    assert next(fs.splits(home)).read() == b"x"
    with raises_errno(errno.EIO, "dropped without done"):
        next(fs.splits(home))


CRASHING = "import crail, os, sys; split = next(crail.connect().splits(sys.argv[1])); os._exit(0)"


def test_a_split_that_kills_its_workers_is_set_aside(calm_cluster, fs, home):
    fs.put_many({f"{home}/0": b"0", f"{home}/1": b"1"})
    fs.create_splits(home, home, lease=0.3, attempts=1)
    environment = os.environ | calm_cluster.environment
    subprocess.run([sys.executable, "-c", CRASHING, home], env=environment, check=True)
    with raises_errno(errno.EIO, f"{home}/0 .its worker died"):
        read_all(fs.splits(home))
    assert fs.splits_status(home) == (2, 1, 0, 1)


def test_workers_that_all_clear_up_do_not_trip_each_other(calm_cluster, home):
    quick, slow, late = workers = [calm_cluster.connect() for _ in range(3)]
    quick.put_many({f"{home}/0": b"0", f"{home}/1": b"1"})
    for fs in workers:
        fs.create_splits(home, home)
    next(slow_loop := slow.splits(home, "slow")).done()
    assert read_all(quick.splits(home)) == [b"1"]
    quick.remove_splits(home)
    assert list(late.splits(home)) == []
    late.remove_splits(home)
    # The next epoch has the same name, and begins before the slow worker has ended this one.
    quick.create_splits(home, home)
    assert list(slow_loop) == []
    slow.remove_splits(home)
    assert read_all(quick.splits(home)) == [b"0", b"1"]


def test_a_broadcast_reaches_every_worker_although_the_first_removes_it(make_cluster):
    cluster = make_cluster(0)
    quick, slow, late = workers = [cluster.connect() for _ in range(3)]
    quick.put_many({"/in/0": b"0", "/in/1": b"1"})
    for fs in workers:
        fs.create_splits("job", "/in", mode="broadcast")
    next(slow_loop := slow.splits("job", "slow")).done()
    for _ in "this epoch", "the next":
        quick.create_splits("job", "/in", mode="broadcast")
        assert read_all(quick.splits("job", "quick")) == [b"0", b"1"]
        quick.remove_splits("job")
    cluster.namenode.restart()
    assert read_all(slow_loop) == [b"1"]
    slow.remove_splits("job")
    assert read_all(late.splits("job", "late")) == [b"0", b"1"]
    late.remove_splits("job")
    assert cluster.cli("splits").stdout == ""


def test_clients_that_take_turns_to_start_a_job_anew_each_read_all(calm_cluster, fs, home):
    fs.put(f"{home}/f", b"x")
    for client in fs, calm_cluster.connect(), fs:
        client.remove_splits(home)
        client.create_splits(home, home)
        assert read_all(client.splits(home)) == [b"x"]


def test_a_seed_shuffles_the_order_and_nothing_else(fs, home):
    fs.put(f"{home}/f", bytes(range(100)))
    orders = []
    for seed in 0, 1, 1:
        fs.create_splits(home, home, size=1, mode="queue", seed=seed)
        taken = [(split.index, split.read()[0]) for split in fs.splits(home)]
        fs.remove_splits(home)
        assert sorted(taken) == [(n, n) for n in range(100)] != taken
        orders.append(taken)
    assert orders[0] != orders[1] == orders[2]


def test_failures_and_a_large_shuffled_set_outlast_a_restart(make_cluster):
    cluster = make_cluster(0)
    fs, count = cluster.connect(), 2 * limits.BATCH + 1
    fs.put_many({f"/in/{n}": b"" for n in range(count)})
    for name in "b\x1b", "a":
        fs.create_splits(name, "/in", attempts=1, seed=3)
    loop = fs.splits("a")
    with pytest.raises(KeyError), next(loop):
        raise KeyError
    next(loop).done()
    held = next(loop)
    cluster.namenode.restart()
    fs.create_splits("a", "/in", attempts=1, seed=3)
    assert cluster.cli("splits").stdout == f"{count}\t1\t1\t1\ta\n{count}\t0\t0\t0\tb\\x1b\n"
    held.done()
    expected = {"name": "a", "total": count, "done": 2, "leased": 0, "failed": 1}
    assert json.loads(cluster.cli("splits", "a", "--json").stdout) == [expected]
    assert "no splits have this name" in cluster.cli("splits", "c").stderr


def test_workers_that_create_together_cut_a_file_once(calm_cluster, fs, home, monkeypatch):
    async def counted(file, *arguments):
        cut.append(file.path)
        return await find_cuts(file, *arguments)

    def work(number):
        with calm_cluster.connect() as own:
            own.create_splits(home, home, size="64Ki", delimiter=b"\n")
            return read_all(own.splits(home, str(number)))

    cut, find_cuts = [], sets.find_cuts
    monkeypatch.setattr(sets, "find_cuts", counted)
    fs.put(f"{home}/f.csv", data := b"1,2\n" * 500_000)
    with ThreadPoolExecutor(4) as pool:
        assert b"".join(part for parts in pool.map(work, range(4)) for part in parts) == data
    assert cut == [f"{home}/f.csv"]


DYING_CREATOR = """
import crail, os
from crail.client.core.splits import sets
sets.find_cuts = lambda *_: os._exit(0)
crail.connect().create_splits("job", "/f", size=2, delimiter=b"\\n")
"""


def test_another_worker_takes_over_from_a_creator_that_died(make_cluster):
    cluster = make_cluster(0, lease_time=0.5)
    fs = cluster.connect()
    fs.put("/f", b"a\nb\n")
    subprocess.run([sys.executable, "-c", DYING_CREATOR], env=os.environ | cluster.environment)
    fs.create_splits("job", "/f", size=2, delimiter=b"\n")
    assert read_all(fs.splits("job")) == [b"a\n", b"b\n"]
    assert fs.splits_status("job") == (2, 2, 0, 0)


def test_a_set_as_the_first_release_made_it_keeps_its_files_and_cuts(fs, home):
    fs.put_many(files := {f"{home}/_log": b"1\n", f"{home}/t.csv": b'"a\nb"\n'})
    plan = SplitPlan(*arguments.split_plan([home], 2, "queue", b"\n", 30, 4, None)[:5])
    call = session_of(fs).namenode.call
    draft = call(calls.begin_splits, home, plan, 0)
    call(calls.add_split_inputs, draft.id, tuple((path, None) for path in files), True)
    fs.create_splits(home, home, 2, "queue", b"\n")
    assert read_all(fs.splits(home)) == [b"1\n", b'"a\n', b'b"\n', b""]

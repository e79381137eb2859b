import contextlib
import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.data import KIB, noise, raises_errno
from tests.faults.proxy import Proxy
from tests.waiting import until

BLOCK = 64 * KIB


@pytest.fixture
def fs(calm_cluster):
    with calm_cluster.connect() as fs:
        yield fs


def work_through(splits):
    indexes = []
    for split in splits:
        with split:
            indexes.append(split.index)
    return indexes


def test_a_queue_gives_each_split_to_one_worker(fs, home):
    fs.put_many({f"{home}/a": noise(1000), f"{home}/d/b": noise(5), f"{home}/empty": b""})
    fs.create_splits(home, [home], size=10, mode="queue")
    with ThreadPoolExecutor(4) as pool:
        shares = list(pool.map(lambda n: work_through(fs.splits(home, f"w{n}")), range(4)))
    assert sorted(index for share in shares for index in share) == list(range(102))


def test_without_a_size_each_file_is_a_split(fs, home):
    files = {f"{home}/b": noise(3 * BLOCK), f"{home}/a": b"small", f"{home}/empty": b""}
    fs.put_many(files)
    fs.create_splits(home, files)
    found = [(split.path, split.offset, split.size, split.read()) for split in fs.splits(home)]
    assert found == [(path, 0, len(data), data) for path, data in files.items()]


def test_broadcast_gives_every_worker_every_split_in_order(fs, home):
    fs.put(f"{home}/f", noise(50))
    fs.create_splits(home, f"{home}/f", size=10, mode="broadcast")
    slow = fs.splits(home, "slow")
    next(slow).done()
    assert work_through(fs.splits(home, "quick")) == [0, 1, 2, 3, 4]
    assert work_through(slow) == [1, 2, 3, 4]
    assert list(fs.splits(home, "quick")) == []


def test_local_matches_locations_exactly_and_never_waits(calm_cluster, fs, home):
    fs.put(f"{home}/f", noise(8 * BLOCK))
    near = [n for n, b in enumerate(fs.locations(f"{home}/f")) if b.locations == ["host1"]]
    far = sorted({*range(8)} - {*near})
    for location, order in ("host1", near + far), ("host10", sorted(near + far)):
        fs.create_splits(home + location, [f"{home}/f"], size=BLOCK)
        worker = calm_cluster.connect(location=location)
        assert work_through(worker.splits(home + location)) == order
    assert len(near) == 4


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    lengths=st.lists(st.sampled_from([0, 1, 7, 30_000, BLOCK - 1, BLOCK, 150_000]), max_size=6),
    delimiter=st.sampled_from([b"\n", b"\r\n", b"\n\n"]),
    final=st.booleans(),
    size=st.sampled_from([20_000, BLOCK, BLOCK + 1, 500_000]),
)
def test_every_record_is_in_exactly_one_split(fs, home, lengths, delimiter, final, size):
    data = delimiter.join(b"r" * length for length in lengths) + delimiter * final
    fs.put(f"{home}/f", data)
    fs.create_splits(home, [f"{home}/f"], size=size, delimiter=delimiter)
    splits = list(fs.splits(home))
    fs.remove_splits(home)
    parts = [split.read() for split in splits]
    assert parts == [data[split.offset :][: split.size] for split in splits]
    assert b"".join(parts) == data
    assert all(part.endswith(delimiter) for part in list(filter(None, parts))[:-1])


def test_a_split_whose_worker_raises_goes_to_the_back(fs, home):
    fs.put(f"{home}/f", noise(20))
    fs.create_splits(home, [f"{home}/f"], size=10, lease=3600)
    with pytest.raises(KeyError), next(fs.splits(home, "clumsy")):
        raise KeyError
    assert work_through(fs.splits(home, "careful")) == [1, 0]


def test_a_split_that_is_dropped_when_its_loop_raises_goes_out_again(fs, home):
    def fail():
        for _ in fs.splits(home):
            raise KeyError

    fs.put(f"{home}/f", noise(20))
    fs.create_splits(home, [f"{home}/f"], size=10, lease=3600)
    with contextlib.suppress(KeyError):
        fail()
    assert work_through(fs.splits(home)) == [0, 1]


def test_removing_unfinished_splits_fails_the_loops_that_still_run(fs, home):
    fs.put(f"{home}/f", noise(20))
    fs.create_splits(home, [f"{home}/f"], size=10)
    next(splits := fs.splits(home)).done()
    fs.remove_splits(home)
    with raises_errno(errno.EIO, "removed before all were done"):
        next(splits)


HOLDER = """
import crail, sys
split = next(crail.connect().splits(sys.argv[1], "holder"))
print(split.index, flush=True)
input()
"""


@pytest.mark.parametrize("mode", ["queue", "broadcast"])
def test_a_lease_lasts_as_long_as_its_process(calm_cluster, fs, home, mode):
    fs.put(f"{home}/f", noise(30))
    lease = 0.5 if mode == "queue" else 3600
    fs.create_splits(home, [f"{home}/f"], size=10, mode=mode, lease=lease)
    environment = os.environ | calm_cluster.environment
    command = [sys.executable, "-c", HOLDER, home]
    with subprocess.Popen(command, env=environment, stdin=-1, stdout=-1) as holder:
        assert holder.stdout.readline() == b"0\n"
        if mode == "queue":
            fs.put(f"{home}/three-leases", b"", ttl=3 * lease)
            until(lambda: fs.listdir(home) == ["f"])
            assert work_through(fs.splits(home, wait=False)) == [1, 2]
        holder.kill()
    assert work_through(fs.splits(home, "holder")) == ([0] if mode == "queue" else [0, 1, 2])


def test_input_that_was_replaced_is_stale_but_moved_or_extended_input_is_not(fs, home):
    files = {f"{home}/{name}": b"1\n2" for name in ("replaced", "moved", "extended")}
    fs.put_many(files)
    fs.create_splits(home, files, delimiter=b"\n")
    fs.put(f"{home}/replaced", b"other")
    fs.rename(f"{home}/moved", f"{home}/elsewhere")
    with fs.open(f"{home}/extended", "ab") as file:
        file.write(b"3\n")
    replaced, moved, extended = fs.splits(home)
    with raises_errno(errno.ESTALE, "/replaced"):
        replaced.read()
    assert moved.read() == extended.read() == b"1\n2"


def test_creating_again_does_nothing_unless_the_arguments_differ(fs, home):
    fs.put(f"{home}/f", noise(20))
    fs.create_splits(home, [f"{home}/f"], size=10)
    next(fs.splits(home)).done()
    fs.create_splits(home, [f"{home}/f"], size=10)
    assert work_through(fs.splits(home)) == [1]
    with pytest.raises(FileExistsError):
        fs.create_splits(home, [f"{home}/f"], size=5)
    fs.remove_splits(home)
    for operation in fs.splits_status, lambda name: next(fs.splits(name)):
        with pytest.raises(FileNotFoundError):
            operation(home)
    with pytest.raises(FileNotFoundError, match="absent"):
        fs.create_splits(home, [f"{home}/absent"])
    wrong = {
        "size": "9Ei",
        "mode": "random",
        "delimiter": b"",
        "lease": 0,
        "attempts": 0,
        "seed": -1,
    }
    for bad in {"size": 0}, *({name: value} for name, value in wrong.items()):
        with pytest.raises(ValueError, match=next(iter(bad))):
            fs.create_splits(home, [f"{home}/f"], **bad)


def test_progress_survives_a_restart_and_a_lost_reply_loses_no_split(make_cluster):
    cluster = make_cluster(0)
    with Proxy(cluster.namenode.address) as proxy:
        fs = cluster.connect(url=proxy.address.url)
        fs.put("/f", noise(50))
        fs.create_splits("job", ["/f"], size=10, lease=3600)
        splits = fs.splits("job", "first")
        next(splits).done()
        proxy.replies_to_lose = 1
        held = next(splits)
        cluster.namenode.restart()
        assert (held.index, work_through(fs.splits("job", "second", wait=False))) == (1, [2, 3, 4])
        held.done()
        assert list(fs.splits("job", "third")) == []

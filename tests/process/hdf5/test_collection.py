"""What old versions cost, and what a large container costs."""

import errno
import functools

import numpy as np
import pytest

from crail import h5
from crail.hdf5.api.servers import servers_of
from crail.hdf5.container import calls
from crail.hdf5.container.directory import ContainerDirectory
from tests.waiting import until


def stored_bytes(fs, path):
    return sum(stat.size for _, stat in fs.walk(path))


def collect(fs, path):
    servers_of(fs).call(path, calls.collect, path)


def test_rewriting_a_dataset_1000_times_does_not_fill_the_store(make_hdf5_cluster):
    cluster = make_hdf5_cluster(capacity="16Mi")
    fs = cluster.connect()
    with h5.File("/run.h5", "w", client=fs) as f:
        data = f.create_dataset("x", (1 << 15,), "i4")
        for turn in range(1000):
            data[:] = turn
            f.flush()
        for turn in range(500):  # Nor do rewrites that are never flushed.
            data[:] = turn
            f.pop("anew", None)
            f["anew"] = np.full(1 << 15, turn, "i4")
    assert h5.File("/run.h5", client=fs)["x"][-1] == 499
    until(lambda: stored_bytes(fs, "/run.h5") < 5 << 20)


def test_a_full_store_fails_the_write_and_keeps_the_container(make_hdf5_cluster):
    cluster = make_hdf5_cluster(capacity="8Mi")
    with h5.File("/run.h5", "w", client=cluster.connect()) as f:
        f["small"] = 1
        with pytest.raises(OSError, match=r"/run\.h5") as raised, f.transaction():
            f["large"] = np.ones(16 << 20, "u1")
        assert raised.value.errno == errno.ENOSPC
        f["fits"] = np.ones(6 << 20, "u1")
        f.flush()
        assert list(f) == ["fits", "small"]


def test_a_write_that_fills_the_store_is_undone_and_keeps_the_pending_values(make_hdf5_cluster):
    opened = functools.partial(
        h5.File, "/f.h5", client=make_hdf5_cluster(capacity="32Mi").connect()
    )
    with opened("w") as f:
        rows = f.create_dataset("rows", (64, 1 << 20), "u1")
        rows[:28] = 1
        with pytest.raises(OSError, match=r"\[Errno 28\]"):
            rows[:] = 2
    assert opened()["rows"][:, -1].tolist() == [1] * 28 + [0] * 36


def test_named_and_open_versions_stay_until_they_are_let_go(fs, path, opened):
    with opened("w") as f:
        data = f.create_dataset("x", data=np.full(1 << 17, 1))
        f.snapshot("one")
        data[:] = 2
        f.flush()
        reader = opened()
        for value in 3, 4:
            data[:] = value
            f.flush()
        f["pending"] = np.full(9 << 17, 5)
        assert (f["pending"][::1000] == 5).all()
        collect(fs, path)
        assert (opened(version="one")["x"][-1], reader["x"][-1]) == (1, 2)
        reader.close()
        f.remove_snapshot("one")
    assert opened()["pending"][0] == 5
    until(lambda: stored_bytes(fs, path) < 10.1 * (1 << 20))


def test_a_copy_keeps_its_values_when_the_original_goes(fs, path, opened):
    with opened("w") as f:
        f["x"] = np.arange(1 << 17)
        f.flush()
        f.copy("x", "y")
        del f["x"]
    collect(fs, path)
    assert np.array_equal(opened()["y"], np.arange(1 << 17))


def test_a_session_whose_lease_has_lapsed_gets_estale_not_other_bytes(make_hdf5_cluster):
    fs = make_hdf5_cluster(lease_time=1).connect()
    opened = functools.partial(h5.File, "/f.h5", client=fs)
    with opened("w") as f:
        f["x"] = np.full(1 << 17, 1)
    silent = opened("a")
    data = silent["x"]
    with opened("a") as f:
        f["x"][:] = 2
    collect(fs, "/f.h5")
    assert data[0] == 1
    servers_of(fs).release(silent._session.id)

    def read_is_stale():
        # The old bytes can be read until another file takes their pages.
        fs.put("/filler", np.full(8 << 17, 3))
        fs.remove("/filler")
        try:
            assert (data[...] == 1).all()
        except OSError as error:
            return error.errno == errno.ESTALE

    until(read_is_stale)
    silent.attrs["late"] = 1
    with pytest.raises(OSError, match="lease lapsed"):
        silent.close()


def test_opening_and_committing_touch_a_few_nodes_whatever_the_size(fs, path, opened, monkeypatch):
    with opened("w") as f:
        for i in range(10_000):
            f.create_group(f"g{i}")
        for turn in range(100):
            f.attrs["turn"] = turn
            f.snapshot(f"s{turn}")
    collect(fs, path)
    nodes = set(fs.listdir(f"{path}/nodes"))
    read, original = [], ContainerDirectory.read_node
    monkeypatch.setattr(ContainerDirectory, "read_node", lambda *a: read.append(a) or original(*a))
    with opened("a") as f:
        assert len(f["g777"]) == 0
        f.attrs["turn"] = -1
        assert len(read) <= 8 < 200 < len(nodes)
    assert len(set(fs.listdir(f"{path}/nodes")) - nodes) <= 6
    assert fs.stat(f"{path}/head").size < 1024


def test_what_stays_does_not_keep_what_was_written_with_it(fs, path, opened):
    with opened("w") as f:
        state = f.create_dataset("state", (1 << 17,), "f8")
        for step in range(20):
            state[:] = step
            f[f"small/{step}"], f[f"medium/{step}"] = np.arange(100.0), np.arange(1000.0)
            f.flush()
    collect(fs, path)
    assert stored_bytes(fs, path) < 1.3 * (1 << 20)


def test_only_a_long_run_of_values_gets_large_files(fs, path, opened):
    def sizes():
        return sorted(stat.size >> 20 for _, stat in fs.scandir(f"{path}/data"))

    values = np.arange(7 << 20, dtype="i4")
    with opened("w") as f:
        f["long"] = values
        f["next"] = values[: 2 << 20]
    assert sizes() == [4] * 5 + [8] * 2
    assert np.array_equal(opened()["long"], values)

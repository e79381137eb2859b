import contextlib
import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from crail import h5
from crail.hdf5.api import servers
from crail.hdf5.container import calls
from tests.waiting import until


def test_killing_replicas_loses_no_version_and_shows_no_partial_one(make_hdf5_cluster):
    cluster = make_hdf5_cluster(objectservers=2)
    replicas = cluster.objectservers
    fs, stop, acknowledged = cluster.connect(), threading.Event(), [0, 0]
    with h5.File("/run.h5", "w", client=fs) as f:
        f.create_dataset("grid", (2, 2000), "i8")
        f.attrs["step"] = 0

    def write(rank):
        with h5.File("/run.h5", "a", client=fs) as f:
            while not f.attrs.get("last"):
                step = f.attrs["step"] + 1
                with f.transaction(f"step-{step}", peers=2, rank=rank):
                    f["grid"][rank] = f.attrs["step"] = step
                    if rank == 0 and stop.is_set():
                        f.attrs["last"] = True
                acknowledged[rank] = step

    def follow():
        with h5.File("/run.h5", client=fs) as f:
            while not stop.wait(0.005):
                known = max(acknowledged)
                f.refresh()
                assert np.unique(f["grid"]).tolist() == [f.attrs["step"]] == [f.version - 1]
                assert f.attrs["step"] >= known

    with ThreadPoolExecutor(3) as pool:
        running = [pool.submit(write, 0), pool.submit(write, 1), pool.submit(follow)]

        def progress():
            goal = acknowledged[0] + 10
            until(lambda: acknowledged[0] >= goal or any(task.done() for task in running))

        try:
            for replica in replicas * 2:
                progress()
                replica.kill()
                progress()
                replica.start()
        finally:
            stop.set()
        for task in running:
            task.result()
    assert h5.File("/run.h5", client=fs).version == acknowledged[0] + 1 > 80


def test_a_commit_whose_reply_is_lost_takes_effect_once(opened, monkeypatch):
    original = servers._Replica.call

    def lose_reply(error):
        def call(self, call, *arguments):
            result = original(self, call, *arguments)
            if call is calls.commit:
                monkeypatch.undo()
                raise error
            return result

        monkeypatch.setattr(servers._Replica, "call", call)

    with opened("w") as f:
        f["retried"] = 1
        lose_reply(servers._Gone())
        f.flush()
        f["in doubt"] = 2
        lose_reply(TimeoutError())
        with pytest.raises(TimeoutError):
            f.flush()
        f["after"] = 3
    with opened() as f:
        assert (f.version, len(f)) == (3, 3)


def test_changes_outlast_a_time_without_any_objectserver(make_hdf5_cluster):
    cluster = make_hdf5_cluster()
    server = cluster.objectservers[0]
    with h5.File("/run.h5", "w", client=cluster.connect(timeout=2)) as f:
        f["x"] = np.arange(100_000)
        assert server.kill(signal.SIGTERM) == 0
        with pytest.raises(TimeoutError, match="ObjectServer"):
            f.flush()
        assert f["x"][-1] == 99_999
        server.start()
        f["y"] = 1
    with h5.File("/run.h5", client=cluster.connect()) as f:
        assert (f.version, f["x"][-1], f["y"][()]) == (1, 99_999, 1)


def test_what_an_abandoned_transaction_leaves_in_memory_costs_no_later_write(
    fs, path, opened, monkeypatch
):
    with opened("w") as f:
        with monkeypatch.context() as patch:
            patch.setattr(servers.Servers, "tell", lambda *_: None)  # The withdrawal is lost.
            with contextlib.suppress(EOFError), f.transaction("step", peers=2, rank=0):
                f["dropped"] = np.arange(100)
                raise EOFError
        with opened("a") as other:
            other["news"] = 1
        f.refresh()
        f["kept"] = np.arange(100)
        f._session._files.upload()  # A sweep comes between the upload and the commit.
        servers.servers_of(fs).call(path, calls.collect, path)
    assert opened()["kept"][-1] == 99


def test_a_replacement_that_fails_changes_nothing(opened, monkeypatch):
    original = servers._Replica.call

    def lose_commit(self, call, *arguments):
        if call is calls.commit:
            monkeypatch.undo()
            raise TimeoutError
        return original(self, call, *arguments)

    with opened("w", userblock_size=512) as f:
        f["old"] = 1
    monkeypatch.setattr(servers._Replica, "call", lose_commit)
    with pytest.raises(TimeoutError):
        opened("w", track_order=True)
    gc.collect()
    assert (list(opened()), opened().userblock_size) == (["old"], 512)


def test_it_works_when_the_namenode_has_no_room_for_small_values(make_hdf5_cluster):
    cluster = make_hdf5_cluster(memory="1Mi")
    fs = cluster.connect()
    fs.put_many(
        {f"/filler/{number}": bytes(size) for number, size in enumerate([4096] * 80 + [64] * 80)}
    )

    def write(worker):
        with h5.File("/run.h5", "a", client=fs) as f:
            for turn in range(40):
                f[f"{worker}/{turn}"] = turn
                f.refresh()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, range(3)))
    with h5.File("/run.h5", client=fs) as f:
        assert [len(group) for group in f.values()] == [40] * 3
        assert all(block.locations for block in fs.locations("/run.h5/head"))

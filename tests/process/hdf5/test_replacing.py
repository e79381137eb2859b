"""Mode "w", a ttl and a full store never take what a live process or a snapshot needs."""

import contextlib
import errno
import itertools
import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest

from crail import h5
from crail.hdf5.api import servers
from crail.hdf5.container import calls
from tests.waiting import until

WRITER = """
import sys
from crail import h5
f = h5.File(sys.argv[1], "w")
f["results"] = [1]
f.flush()
print(flush=True)
sys.stdin.read()
"""


def collect(fs, path):
    servers.servers_of(fs).call(path, calls.collect, path)


def test_w_is_refused_while_a_writer_lives_and_not_once_it_has_crashed(hdf5_cluster, path, opened):
    command, environment = (
        [sys.executable, "-c", WRITER, path],
        os.environ | hdf5_cluster.environment,
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **pipes) as writer:
        try:
            writer.stdout.readline()
            writer.send_signal(signal.SIGSTOP)
            with pytest.raises(BlockingIOError, match="open for writing") as raised:
                opened("w")
            assert raised.value.filename == path
            reader = opened()
        finally:
            writer.kill()
    with opened("w") as f:
        assert (list(f), reader["results"][0]) == ([], 1)


def test_w_is_not_held_up_by_a_close_that_no_server_heard_of(opened, monkeypatch):
    first = opened("w")
    with pytest.raises(BlockingIOError):
        opened("w")
    with monkeypatch.context() as patch:
        patch.setattr(servers.Servers, "tell", lambda *_: None)
        first.close()
    opened("w").close()


def test_snapshots_outlast_w_and_a_second_run_may_take_their_names(fs, path, opened):
    with opened("w") as f:
        f["x"] = np.full(100_000, 1)
        f.snapshot("paper")
        f["y"] = 1
        f.snapshot("final")
        replaced = f.version
    with opened("w") as f:
        f["x"] = np.full(100_000, 2)
        f.snapshot("final")
        f["y"] = 2
        with pytest.raises(FileExistsError):
            f.snapshot("final")
    collect(fs, path)
    assert [opened(version=name)["x"][-1] for name in ("paper", "final")] == [1, 2]
    with pytest.raises(OSError, match="has been collected"):
        opened(version=replaced)


def test_a_ttl_on_a_container_removes_all_of_it_at_once(fs, path, opened):
    with opened("w") as f:
        f["x"] = np.arange(100_000)
        fs.configure(path, ttl=600)
        f.flush()
        f.attrs["later"] = 1
    assert len({stat.expires for stat in fs.stat_many([path, f"{path}/data", f"{path}/head"])}) == 1
    fs.configure(path, ttl=0.2)
    until(lambda: not fs.exists(path))


def test_a_ttl_waits_for_a_writer_that_is_open_and_idle(fs, path, opened):
    with opened("w") as f:
        f["early"] = 1
        f.flush()
        fs.configure(path, ttl=10)
        first = fs.stat(path).expires
        until(lambda: fs.stat(path).expires > first + 1)
        f["late"] = 2
    with opened() as f:
        assert list(f) == ["early", "late"]


def test_a_snapshots_dataset_comes_back_by_a_copy_and_not_by_a_link(opened):
    with opened("w") as f:
        f["x"] = [1]
        f.snapshot("before")
        f["x"][0] = 2
        f.flush()
        with opened(version="before") as before:
            with pytest.raises(OSError, match="use `copy`"):
                f["restored"] = before["x"]
            f.copy(before["x"], "restored")
        assert f["restored"][0] == 1


def test_a_full_store_can_be_read_and_its_readers_keep_their_version(make_hdf5_cluster):
    fs, names = make_hdf5_cluster(capacity="4Mi", memory="1Mi").connect(), itertools.count()

    def fill():
        for size in 1 << 18, 1 << 14, 1 << 12, 64, 1:
            with pytest.raises(OSError, match="full") as raised:  # noqa: PT012
                while True:
                    fs.put(f"/filler/{next(names)}", bytes(size))
            assert raised.value.errno == errno.ENOSPC

    def write(value):
        with h5.File("/f.h5", "w", client=fs) as f:
            f["x"] = np.full(10_000, value)

    with contextlib.ExitStack() as files:
        write(1)
        early = files.enter_context(h5.File("/f.h5", client=fs))
        write(2)
        fill()
        reader = files.enter_context(h5.File("/f.h5", client=fs))
        assert reader._session._pin
        early.refresh()
        assert early["x"][0] == 2
        early.close()
        fs.remove("/filler", recursive=True)
        write(3)
        collect(fs, "/f.h5")
        assert pickle.loads(pickle.dumps(reader))["x"][-1] == reader["x"][-1] == 2
        reader.refresh()
        assert reader["x"][0] == 3
        until(lambda: len(fs.listdir("/f.h5/data")) == 1)

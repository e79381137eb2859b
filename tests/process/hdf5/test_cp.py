"""`crail cp` and `sync` copy a container as one whole version."""

import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from crail import h5
from crail.hdf5.container.directory import ContainerDirectory

WITHOUT_EXTRA = "import runpy, sys; sys.modules['h5py'] = None; runpy.run_module('crail')"


@pytest.fixture
def crail(hdf5_cluster):
    def run(*arguments, launcher=("-m", "crail"), code=0):
        command = [sys.executable, *launcher, *map(str, arguments)]
        environment = os.environ | hdf5_cluster.environment
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == code, done.stderr
        return done.stderr

    return run


def test_a_container_that_is_being_written_is_copied_whole(crail, fs, path, opened, tmp_path):
    stop, copy = threading.Event(), f"{path}.copy"

    def write(f):
        while not stop.wait(0.002):
            f["x"][:] = f.attrs["step"] = f.attrs["step"] + 1
            f.snapshot(f"s{f.attrs['step']}")
            f.remove_snapshot(f"s{f.attrs['step'] - 1}")
            f._session._make_room()

    def check():
        with h5.File(copy, "a", client=fs) as f:
            assert np.unique(f["x"]).tolist() == [f.attrs["step"]]
        assert h5.File(copy, client=fs, version="first")["x"][-1] == -1
        assert not ContainerDirectory(fs, copy).read_head()[1].sessions

    with opened("w") as f, ThreadPoolExecutor() as pool:
        f["x"], f.attrs["step"] = np.full(20_000, -1), 0
        f.snapshot("first")
        f.snapshot("s0")
        writing = pool.submit(write, f)
        try:
            crail("cp", "-r", f"crail://{path}", tmp_path / "backup")
            crail("cp", "-r", "--ttl", 600, tmp_path / "backup", f"crail://{copy}")
            check()
            assert len({stat.expires for _, stat in fs.walk(copy)}) == 1
            assert fs.stat(copy).expires
            crail("sync", f"crail://{path}", f"crail://{copy}")
            check()
            assert "open for writing" in crail(
                "sync", tmp_path / "backup", f"crail://{path}", code=1
            )
        finally:
            stop.set()
        writing.result()


def test_a_copy_is_never_taken_for_its_original(crail, fs, path, opened):
    with opened("w") as f:
        f["x"] = [1]
    crail("cp", "-r", f"crail://{path}", f"crail://{path}.copy")
    with opened("a") as f, h5.File(f"{path}.copy", "a", client=fs) as copy:
        copy["x"][0] = 2
        copy.flush()
        assert f["x"] != copy["x"]
        with pytest.raises(OSError, match="another container"):
            f["restored"] = copy["x"]
        f["runs/a"], f["runs/b"] = f["x"], h5.ExternalLink(copy.filename, "x")
        f.copy("runs", "gathered", expand_external=True)
        assert [each[0] for each in f["gathered"].values()] == [1, 2]


def test_a_pickle_does_not_take_a_restored_copys_version_for_its_own(crail, path, opened, tmp_path):
    def store(value):
        with opened("a") as f:
            f.require_dataset("x", (), "i8")[()] = value
            f.flush()
            return f.version

    store(1)
    crail("cp", "-r", f"crail://{path}", tmp_path / "backup")
    number = store(2)
    with opened() as f:
        pickled = pickle.dumps(f["x"])
    crail("sync", tmp_path / "backup", f"crail://{path}")
    assert store(3) == number
    with pytest.raises(OSError, match="taken its place"):
        pickle.loads(pickled)


def test_a_second_copy_does_not_hide_inside_the_first(crail, fs, path, opened, tmp_path):
    with opened("w") as f:
        f["x"] = [1]
    stored, backup = f"crail://{path}", tmp_path / "backup"
    crail("cp", "-r", stored, backup)
    for source, target in (stored, backup), (backup, stored):
        assert "`crail sync` replaces it" in crail("cp", "-r", source, target, code=1)
    assert {*fs.listdir(path), *os.listdir(backup)} <= {"head", "nodes", "data"}
    crail("cp", "-r", stored, tmp_path)
    assert (tmp_path / "test.h5" / "head").exists()


def test_a_copy_that_lacks_a_part_gets_no_head(crail, path, opened, tmp_path):
    with opened("w") as f:
        f["x"] = np.arange(20_000)
    (tmp_path / "data").touch()
    assert "in the way" in crail("sync", f"crail://{path}", tmp_path, code=1)
    assert sorted(os.listdir(tmp_path)) == ["data", "nodes"]


def test_a_closed_container_is_copied_without_the_extra(crail, fs, path, opened):
    with opened("w") as f:
        f["x"] = np.arange(20_000)
    crail("cp", "-r", f"crail://{path}", f"crail://{path}.copy", launcher=("-c", WITHOUT_EXTRA))
    assert h5.File(f"{path}.copy", client=fs)["x"][-1] == 19_999

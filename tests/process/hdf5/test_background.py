"""Large reads and writes use threads, which must cope with errors, forks and Python's exit."""

import errno
import gc
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from crail import h5
from crail.hdf5.container.data import DataFiles
from tests.waiting import until

# Three data files are uploaded in the background while the fourth is filled.
VALUES = np.arange(2 << 20)

AT_EXIT = """
import atexit, sys
import numpy as np
from crail import h5

f = h5.File(sys.argv[1], "w")

@atexit.register
def write_and_read():
    f["x"] = np.arange(2 << 20)
    f["sum"] = f["x"][:].sum()
"""


def in_the_background():
    return threading.current_thread() is not threading.main_thread()


@pytest.fixture
def before_background_upload(monkeypatch):
    """Takes a function to call in the thread of each upload, before the upload itself."""

    def install(action):
        original = DataFiles._put

        def put(*arguments):
            if in_the_background():
                action()
            return original(*arguments)

        monkeypatch.setattr(DataFiles, "_put", put)

    return install


def failing_with(code):
    def fail():
        raise OSError(code, "injected")

    return fail


def test_a_close_after_an_outage_that_failed_its_uploads_loses_nothing(
    opened, before_background_upload, caplog
):
    before_background_upload(failing_with(errno.ETIMEDOUT))
    with opened("w") as f:
        f["x"] = VALUES
    assert np.array_equal(opened()["x"], VALUES)
    assert caplog.messages == ["sending a data file again, after: injected"] * 3


def test_a_bug_in_an_upload_reaches_the_caller(opened, before_background_upload):
    before_background_upload(lambda: 1 / 0)
    f = opened("w")
    f["x"] = VALUES
    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            f.flush()
    assert list(opened()) == []
    f.close()
    assert np.array_equal(opened()["x"], VALUES)


def test_a_file_that_found_the_store_full_still_commits_when_it_is_dropped(
    opened, before_background_upload
):
    before_background_upload(failing_with(errno.ENOSPC))
    gc.disable()
    try:
        opened("w")["x"] = np.tile(VALUES, 2)
        assert np.array_equal(opened()["x"], np.tile(VALUES, 2))
    finally:
        gc.enable()


def test_a_dropped_file_that_is_collected_in_its_own_upload_still_commits(
    hdf5_cluster, path, opened, before_background_upload
):
    dropped = threading.Event()
    before_background_upload(lambda: dropped.wait() and gc.collect())
    gc.disable()
    try:
        cycle = [h5.File(path, "w", client=hdf5_cluster.connect())]
        cycle[0]["x"] = VALUES
        cycle.append(cycle)
        del cycle
        dropped.set()
        until(lambda: "x" in opened())
    finally:
        gc.enable()
    assert np.array_equal(opened()["x"], VALUES)


def test_an_error_in_a_reading_thread_reaches_the_caller(opened, monkeypatch):
    original = DataFiles.read_into

    def read_into(*arguments):
        if in_the_background():
            raise OSError(errno.EIO, "injected")
        original(*arguments)

    with opened("w") as f:
        f["x"] = VALUES
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    monkeypatch.setattr(DataFiles, "read_into", read_into)
    with opened() as f, pytest.raises(OSError, match="injected"):
        f["x"][:]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_uploads_reads_them_and_never_waits_for_them(
    opened, before_background_upload
):
    forked = threading.Event()
    before_background_upload(forked.wait)
    with opened("w") as f:
        f["x"] = VALUES
        if (child := os.fork()) == 0:
            try:
                assert np.array_equal(f["x"], VALUES)
                with pytest.raises(OSError, match="before a fork"):
                    f.id.session._files.upload()
                f.close()
                os._exit(0)
            finally:
                os._exit(1)
        forked.set()
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    assert np.array_equal(opened()["x"], VALUES)


def test_a_file_is_written_read_and_committed_while_python_exits(hdf5_cluster, path, opened):
    environment = os.environ | hdf5_cluster.environment
    subprocess.run([sys.executable, "-c", AT_EXIT, path], env=environment, check=True)
    with opened() as f:
        assert np.array_equal(f["x"], VALUES)
        assert f["sum"][()] == VALUES.sum()

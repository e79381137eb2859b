"""After a copy that did not finish, the same command finishes it. test_s3.py has buckets' turn."""

import fcntl
import os
import signal
import subprocess

import pytest

from crail.cli.copying.backend import staging_name, temporary_name
from tests.copying.trees import DATA, ids, on_disk, plant, put_tree, stored
from tests.process.commands import datanodes_paused, start
from tests.waiting import until

FILES = {"small": b"small", "a": DATA, "sub/b": DATA[1:]}


def interrupt(cluster, number, arguments, has_begun):
    """No large file can be read or written meanwhile, so the copy cannot have finished."""
    with datanodes_paused(cluster):
        arguments = "--timeout", "600", "cp", "-r", *arguments
        with start(cluster, *arguments, stderr=subprocess.PIPE) as copy:
            try:
                until(has_begun, interval=0.005)
                copy.send_signal(number)
                assert copy.wait(60) == (130 if number == signal.SIGINT else -number)
                assert copy.stderr.read() == b""
            finally:
                copy.kill()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_after_a_signal(cluster, cp, fs, tmp_path, monkeypatch, number):
    monkeypatch.setenv("CRAIL_TRANSPORT", "tcp")
    plant(tmp_path / "data", FILES)
    upload = tmp_path / "data", "crail:///staged/data"
    interrupt(cluster, number, upload, lambda: fs.exists("/staged/data/small"))
    cp("-r", "data/", "crail:///staged/data")
    assert stored(fs, "/staged/data") == FILES
    assert (fs.listdir("/staged"), fs.attrs("/staged/data")) == (["data"], {})

    download = "crail:///staged/data", tmp_path / "out/back"
    interrupt(cluster, number, download, (tmp_path / "out/back/small").exists)
    cp("-r", *download)
    assert on_disk(tmp_path / "out/back") == FILES
    assert os.listdir(tmp_path / "out") == ["back"]


@pytest.mark.parametrize("sources", ["data", "data/a data/b"])
def test_after_a_full_store_that_has_no_room_to_write_a_file_again(cp, fs, tmp_path, sources):
    room = fs.usage().free
    files = {"a": b"a" * (room * 6 // 10), "b": b"b" * (room * 3 // 10)}
    plant(tmp_path / "data", files)
    fs.put("/filler", bytes(room * 2 // 10), replication=1)
    command = "-r", "-j1", "--replication=1", "--ttl=3600", *sources.split(), "crail:///data/"
    cp(*command, code=1)
    first = ids(fs, "/data")
    assert list(first) == ["a"]
    fs.remove("/filler")
    cp(*command)
    assert stored(fs, "/data") == files
    assert ids(fs, "/data")["a"] == first["a"]
    assert fs.stat("/data/a").expires


def test_after_a_refused_file_and_then_by_cps_rule_again(cp, fs, tmp_path):
    plant(tmp_path, {"data/a": b"old", "data/b": b"b", "other/c": b"c"})
    os.mkfifo(tmp_path / "data/pipe")
    cp("-r", "data", "crail:///t", code=1)
    cp("-r", "other", "crail:///t")  # The marker holds for its own source alone.
    (tmp_path / "data/pipe").unlink()
    plant(tmp_path, {"data/a": b"new"})
    cp("-r", "--replication=1", "data", "crail:///t")
    finished = {"a": b"new", "b": b"b", "other/c": b"c"}
    assert (stored(fs, "/t"), fs.stat("/t/b").replication) == (finished, 1)
    cp("-r", "data", "crail:///t")
    assert stored(fs, "/t") == finished | {"data/a": b"new", "data/b": b"b"}


def test_what_a_killed_copy_left_goes_and_what_a_running_one_is_writing_stays(cp, fs, tmp_path):
    put_tree(fs, "/data", {"a": b"a"})
    dead, live, others = temporary_name("a"), temporary_name("a"), temporary_name("b")
    plant(tmp_path / "out", dict.fromkeys([dead, live, others], b"half"))
    with open(tmp_path / "out" / live) as writing:
        fcntl.flock(writing, fcntl.LOCK_EX)
        cp("-r", "crail:///data/.", "out")
    assert set(on_disk(tmp_path / "out")) == {"a", live, others}


def test_a_kill_before_the_directory_had_its_marker_leaves_nothing_either(cp, fs, tmp_path):
    put_tree(fs, "/data", {"a": b"a"})
    fs.mkdir(staging_name("copy"))
    (tmp_path / staging_name("copy")).mkdir()
    cp("-r", "crail:///data", "crail:///copy")
    cp("-r", "crail:///data", "copy")
    assert (fs.listdir("/"), os.listdir(tmp_path)) == (["copy", "data"], ["copy"])

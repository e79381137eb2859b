"""Real programs, which know nothing of the store."""

import os
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa

import crail.wire


def test_cp_and_tar_keep_a_tree_with_its_modes_times_and_links(place, tmp_path):
    script = """
        cp -a "$0" source; ln -s nowhere source/link; chmod 700 source/paths.py
        mkdir -m555 source/shut; touch -d 2001-02-03 source/shut source
        cp -a source "$1/copied"
        tar -c --format=posix source | tar -xC "$1"
        describe() { (cd "$1"; find . -printf '%p %m %y %l %T@\\n' | sort); }
        for tree in copied source; do
            diff -r --no-dereference source "$2/$tree"
            diff <(describe source) <(describe "$2/$tree")
        done
    """
    source = Path(crail.wire.__file__).parent
    subprocess.run(
        ["bash", "-ec", script, source, place.here, place.there], cwd=tmp_path, check=True
    )


def test_a_program_runs_from_the_mount(place):
    subprocess.run(["cp", "/bin/sh", place.here / "sh"], check=True)
    assert subprocess.run([place.there / "sh", "-c", "exit 7"]).returncode == 7


def test_sqlite_commits_in_both_journal_modes(place):
    for mode in "delete", "wal":
        with closing(sqlite3.connect(place.here / mode)) as db:
            db.executescript(f"pragma journal_mode={mode}; create table t (v)")
            for _ in range(10):
                with db:
                    db.executemany("insert into t values (?)", [(os.urandom(3000),)] * 10)
        with closing(sqlite3.connect(place.there / mode)) as db:
            assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
            assert db.execute("select count(*) from t").fetchall() == [(100,)]


def test_h5py_changes_a_file_in_place(place):
    values = np.arange(100_000.0)
    with h5py.File(place.here / "f.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=True, maxshape=(None,))
    with h5py.File(place.there / "f.h5", "a") as file:
        file["x"].resize((200_000,))
        file["x"][50_000:150_000] = values
    with h5py.File(place.here / "f.h5") as file:
        assert (file["x"][:150_000] == np.concatenate([values[:50_000], values])).all()


def test_arrays_are_mapped(place):
    written = np.memmap(place.here / "f", "f8", "w+", shape=100_000)
    written[:] = np.arange(100_000)
    written.flush()
    with pa.memory_map(str(place.there / "f")) as mapped:
        assert mapped.read() == written.tobytes()

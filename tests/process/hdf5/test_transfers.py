"""`crail h5 import`, `export`, `ls` and `log`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from crail import h5
from crail.hdf5.transfer import importing
from crail.hdf5.transfer.exporting import export_file
from crail.hdf5.transfer.transfers import Progress
from tests.manual import examples
from tests.process.hdf5 import samples
from tests.process.hdf5.h5same import compare
from tests.waiting import until

# Real files are other people's, so they are not in this repository.
CORPUS = Path(
    os.environ.get("CRAIL_TEST_HDF5_FILES") or Path(__file__).parents[4] / "shared/hdf5/files"
)

PEAK_MEMORY = """
import resource, sys
from crail.cli import main
main(sys.argv[1:], standalone_mode=False)
own = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
print(max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
"""


@pytest.fixture
def round_trip(fs, path, opened, tmp_path):
    def run(source):
        importing.import_file(fs, source, path, Progress())
        with opened() as f:
            export_file(f, tmp_path / "out.h5", Progress())
        return tmp_path / "out.h5"

    return run


def sample(tmp_path, writer, **options):
    with h5py.File(tmp_path / "in.h5", "w", libver=("v108", "latest"), **options) as f:
        writer(f)
    return tmp_path / "in.h5"


@pytest.mark.parametrize("writer", samples.WRITERS)
def test_each_kind_of_feature_comes_back_identical(round_trip, tmp_path, writer, monkeypatch):
    monkeypatch.setattr(importing, "_OPERATIONS_IN_MEMORY", 20)
    source = sample(tmp_path, writer, track_order=writer is samples.links)
    assert compare(source, round_trip(source)) == []


@pytest.mark.parametrize("source", sorted(CORPUS.glob("*")), ids=lambda source: source.name)
def test_real_files_come_back_identical_and_read_as_in_h5py(round_trip, opened, source):
    exported = round_trip(source)
    assert compare(source, exported) == []
    with h5py.File(source) as theirs, opened() as ours:
        size = theirs.userblock_size
        assert exported.read_bytes()[:size] == source.read_bytes()[:size]
        # h5py forgets to swap the bytes of this attribute's big-endian sequences.
        assert values_in(ours, but="vlen_uint64") == values_in(theirs, but="vlen_uint64")


@pytest.mark.parametrize("writer", samples.WRITERS[:4])
def test_imported_values_read_as_in_h5py(round_trip, opened, tmp_path, writer):
    round_trip(source := sample(tmp_path, writer))
    with h5py.File(source) as theirs, opened() as ours:
        # h5py cannot read an opaque type that has a tag.
        assert values_in(ours, but="tagged") == values_in(theirs, but="tagged")


def values_in(file, but=None):
    def plain(value):
        if isinstance(value, h5py.Reference):
            return bool(value) and type(file[value]).__name__
        if isinstance(value, np.ndarray | np.void) and value.dtype.hasobject:
            if value.dtype.names:
                return {name: plain(value[name]) for name in value.dtype.names}
            return value.shape, [plain(item) for item in value.flat]
        if isinstance(value, np.ndarray | np.generic):
            return type(value), value.dtype.newbyteorder("="), value.shape, repr(value.tolist())
        return value

    def note(name, item):
        found[name] = [(key, plain(value)) for key, value in item.attrs.items() if key != but]
        if hasattr(item, "keys"):
            found[name].append(list(item))
        elif hasattr(item, "shape") and name != but:
            details = (
                item.dtype,
                item.maxshape,
                item.chunks,
                item.compression,
                item.compression_opts,
            )
            found[name] += details, plain(item[()])

    found = {}
    note("/", file)
    file.visititems(note)
    return found


@pytest.mark.parametrize("writer", [samples.fixed_types, samples.committed_types, samples.links])
def test_what_is_written_through_the_api_exports_as_h5py_writes_it(opened, tmp_path, writer):
    with opened("w") as f:
        writer(f)
        f.flush()
        export_file(f, tmp_path / "out.h5", Progress())
    assert compare(sample(tmp_path, writer), tmp_path / "out.h5") == []


def test_scales_that_are_attached_here_work_in_h5py(opened, tmp_path):
    with opened("w") as f:
        f["grid"], f["x"], f["y"] = np.zeros((2, 3)), [1, 2, 3], [4, 5]
        f["x"].make_scale("across")
        for axis, name in (1, "x"), (0, "y"):
            f["grid"].dims[axis].attach_scale(f[name])
        f["grid"].dims[0].detach_scale(f["y"])
        f["grid"].dims[0].label = "rows"
        export_file(f, tmp_path / "out.h5", Progress())
    with h5py.File(tmp_path / "out.h5") as f:
        rows, columns = f["grid"].dims
        assert (rows.label, len(rows), columns.items()) == ("rows", 0, [("across", f["x"])])
        assert h5py.h5ds.is_attached(f["grid"].id, f["x"].id, 1)


def test_a_vast_sparse_dataset_costs_only_its_chunks(round_trip, tmp_path):
    def write(f):
        f.create_dataset("x", (10**9, 10**9), "u1", chunks=(100, 100))[10**8, -1] = 7

    with h5py.File(round_trip(sample(tmp_path, write))) as f:
        assert f["x"][10**8, -2:].tolist() == [0, 7]


def external(f):
    f.create_dataset("deep/bad", (1,), "i4", external="values.bin")


def unknown_filter(f):
    made = f.create_dataset("deep/bad", (1,), "u1", compression=300, allow_unknown_filter=True)
    made.id.write_direct_chunk((0,), b"x")


def damaged_chunk(f):
    f.create_dataset("deep/bad", (9,), "u1", compression=1).id.write_direct_chunk((0,), b"junk")


@pytest.mark.parametrize(
    ("writer", "cause"),
    [
        (external, "external files"),
        (unknown_filter, "filter 300"),
        (damaged_chunk, "filter returned failure"),
    ],
)
def test_a_refusal_names_the_object_and_leaves_nothing(fs, path, tmp_path, writer, cause):
    source = sample(tmp_path, lambda f: (f.create_dataset("a", data=np.ones(1 << 20)), writer(f)))
    with pytest.raises((OSError, NotImplementedError), match=f"in.h5: object '/deep/bad'.*{cause}"):
        importing.import_file(fs, source, f"{path}/in/new/folders", Progress())
    assert fs.listdir(os.path.dirname(path)) == []


def test_the_manuals_commands_bring_a_file_back(hdf5_cluster, fs, tmp_path):
    source = sample(tmp_path, lambda f: f.update({"g/x": [1.5]})).rename(tmp_path / "run.h5")
    (commands,) = examples("hdf5.md", "sh")
    search_path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | hdf5_cluster.environment | {"PATH": search_path}
    shown = subprocess.check_output(["sh", "-ec", commands], cwd=tmp_path, env=environment)
    assert b"/g/x (1,) float64" in shown
    assert compare(source, tmp_path / "copy.h5") == []
    fs.remove("/sim", recursive=True)


def test_the_commands(hdf5_cluster, path, opened, tmp_path):
    def run(*arguments, status=0):
        done = hdf5_cluster.cli("h5", *arguments)
        assert done.returncode == status, done.stderr
        return done.stdout or done.stderr

    source = sample(tmp_path, lambda f: f.update({"g/x": [1.5], "\x1b[2J": h5py.SoftLink("/g")}))
    (tmp_path / "cut").write_bytes(source.read_bytes()[:-9])
    assert "truncated" in run("import", tmp_path / "cut", path, status=1)
    assert "not an HDF5 file" in run("import", __file__, path, status=1)
    assert run("import", source, f"crail://{path}").startswith("imported 2 objects, 8")
    assert "File exists" in run("import", source, path, status=1)
    with opened("a") as f:
        f.snapshot("first")
        for _ in range(2):
            f.attrs["changed"] = True
            f.flush()
    assert run("ls", path).splitlines() == [
        r"soft      /\x1b[2J -> /g",
        "group     /g",
        "dataset   /g/x (1,) float64",
    ]
    log = [
        (v["version"], v["state"], v["snapshots"]) for v in json.loads(run("log", path, "--json"))
    ]
    assert log == [(3, "newest", []), (2, "collected", []), (1, "named", ["first"])]
    run("export", path, tmp_path / "out.h5", "--version", "first")
    assert compare(source, tmp_path / "out.h5") == []


def test_memory_does_not_grow_with_the_file_and_a_killed_import_shows_nothing(
    hdf5_cluster, fs, path, tmp_path
):
    environment = os.environ | hdf5_cluster.environment | {"CRAIL_TRANSPORT": "tcp"}

    def start(*arguments):
        command = [sys.executable, "-c", PEAK_MEMORY, "h5", *arguments]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)

    def peaks(mebibytes):
        source = sample(tmp_path, lambda f: f.update(x=np.ones((mebibytes, 1 << 20), "u1")))
        steps = ("import", source, path), ("export", path, tmp_path / "out.h5")
        found = [int(start(*step).communicate()[0]) >> 10 for step in steps]
        fs.remove(path, recursive=True)
        return np.array(found)

    assert (peaks(16) + 20 > peaks(128)).all()
    folder = os.path.dirname(path)
    with start("import", tmp_path / "in.h5", path) as killed:
        until(lambda: fs.listdir(folder), interval=0.001)
        killed.send_signal(signal.SIGKILL)
    with pytest.raises(FileNotFoundError):
        h5.File(path, client=fs)
    importing.import_file(fs, sample(tmp_path, samples.fixed_types), path, Progress())
    assert fs.listdir(folder) == ["test.h5"]

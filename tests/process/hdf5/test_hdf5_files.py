"""Where `crail h5 import` reads and `export` writes, plugins' filters, and damaged files."""

import ctypes
import functools
import io
import os
import pty
import random
import resource
import stat
import subprocess
import sys
import zipfile

import h5py
import hdf5plugin
import numpy as np
import pytest

from crail import h5
from crail.hdf5.transfer import importing
from crail.hdf5.transfer.exporting import export_file
from crail.hdf5.transfer.transfers import Progress
from tests.process.hdf5 import samples
from tests.process.hdf5.h5same import compare

FRAMES = np.random.default_rng(0).poisson(0.3, (4, 64, 64)).astype("i4")
PLUGINS = {
    "bitshuffle": hdf5plugin.Bitshuffle(cname="zstd", clevel=5),
    "blosc": hdf5plugin.Blosc(),
    "blosc2": hdf5plugin.Blosc2(),
    "lz4": hdf5plugin.LZ4(),
    "zfp": hdf5plugin.Zfp(reversible=True),
}
WITHOUT_HDF5PLUGIN = "import sys; sys.modules['hdf5plugin'] = None; "


@pytest.fixture
def crail_h5(hdf5_cluster):
    def run(*arguments, status=0, prelude="", environment=(), **options):
        program = f"{prelude}from crail.cli import main; main()"
        done = subprocess.run(
            [sys.executable, "-c", program, "h5", *arguments],
            env=os.environ | hdf5_cluster.environment | dict(environment),
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
        )
        assert done.returncode == status, done.stderr
        return done.stdout or (done.stderr or b"").decode()

    return run


def image(**datasets):
    with h5py.File(raw := io.BytesIO(), "w") as f:
        f.update(datasets)
    return raw.getvalue()


def values_in(data):
    with h5py.File(io.BytesIO(data)) as f:
        return f["x"][:].tolist()


def write_filtered(f):
    for name, options in PLUGINS.items():
        f.create_dataset(name, data=FRAMES, chunks=(1, 64, 64), **options)


def stored_sizes(path):
    with h5py.File(path) as f:
        return {name: dataset.id.get_storage_size() for name, dataset in f.items()}


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"environment": {"HDF5_PLUGIN_PATH": hdf5plugin.PLUGIN_PATH}},
        {
            "environment": {"HDF5_PLUGIN_PATH": hdf5plugin.PLUGIN_PATH},
            "prelude": WITHOUT_HDF5PLUGIN,
        },
    ],
    ids=["hdf5plugin", "both", "plugin path"],
)
def test_plugins_keep_their_settings_and_compress(crail_h5, path, tmp_path, how):
    source, target = tmp_path / "in.h5", tmp_path / "out.h5"
    with h5py.File(source, "w") as f:
        write_filtered(f)
        if "prelude" in how:
            del f["zfp"]  # This build of it encodes only when hdf5plugin has loaded it.
    crail_h5("import", source, path, **how)
    assert "Warning" not in crail_h5("export", path, target, **how)
    assert compare(source, target) == []
    assert stored_sizes(target) == stored_sizes(source)


def test_an_export_names_the_filters_that_it_lacks(crail_h5, opened, path, tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as theirs, opened("w") as ours:
        write_filtered(theirs)
        write_filtered(ours)
    said = crail_h5("export", path, tmp_path / "out.h5", prelude=WITHOUT_HDF5PLUGIN)
    assert "filter 32001 (blosc) is missing" in said
    assert "pip install hdf5plugin" in said
    assert compare(tmp_path / "in.h5", tmp_path / "out.h5") == []


def test_an_export_that_lacks_a_mandatory_filter_is_refused(crail_h5, path, tmp_path):
    source, target = tmp_path / "in.h5", tmp_path / "out.h5"
    with h5py.File(source, "w") as f:
        plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        plist.set_filter(hdf5plugin.LZ4_ID, h5py.h5z.FLAG_MANDATORY)
        f.create_dataset("x", data=FRAMES, chunks=(1, 64, 64), dcpl=plist)
    crail_h5("import", source, path)
    target.write_bytes(b"earlier")
    said = crail_h5("export", path, target, prelude=WITHOUT_HDF5PLUGIN, status=1)
    assert "object '/x': it needs filter 32004" in said
    assert target.read_bytes() == b"earlier"
    crail_h5("export", path, target)
    assert compare(source, target) == []


def test_an_import_takes_what_cp_takes(crail_h5, fs, path, tmp_path):
    folder = os.path.dirname(path)
    fs.put(f"{folder}/raw/stored.h5", image(x=[1]))
    with zipfile.ZipFile(tmp_path / "scan.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zipped.h5", image(x=[2]))
    (tmp_path / "url.h5").write_bytes(image(x=[3]))
    (tmp_path / "bad.h5").write_bytes(b"text")
    sources = f"crail://{folder}/raw/*", f"zip://zipped.h5::{tmp_path}/scan.zip"
    said = crail_h5("import", "--glob", *sources, f"file://{tmp_path}/*.h5", f"{folder}/", status=1)
    assert "bad.h5: object '/': this is not an HDF5 file" in said
    assert crail_h5("import", "-q", "-", path, input=image(x=[4])) == ""
    for number, name in enumerate(["stored.h5", "zipped.h5", "url.h5", "test.h5"], 1):
        with h5.File(f"{folder}/{name}", client=fs) as f:
            assert f["x"][0] == number
    assert not fs.exists(f"{folder}/bad.h5")


def test_an_import_shows_a_bar_on_a_terminal(crail_h5, path, tmp_path):
    (tmp_path / "in.h5").write_bytes(image(x=[1]))
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "wb") as terminal:
        crail_h5("import", tmp_path / "in.h5", path, stderr=terminal, environment={"TERM": "xterm"})
        shown = b""
        while b"imported 1 object" not in shown:
            shown += screen.read(1 << 16)
    assert b"Imported" in shown


def test_an_export_writes_its_target_as_cp_does(crail_h5, fs, opened, path, tmp_path):
    with opened("w") as f:
        f["x"] = [1, 2]
    private, link, pipe = tmp_path / "private.h5", tmp_path / "link", tmp_path / "pipe"
    private.touch(0o600)
    link.symlink_to(private)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        for target in link, pipe, f"{tmp_path}/new/", f"crail://{path}.plain":
            crail_h5("export", path, target)
        written = [reader.read(), crail_h5("export", path, "-"), fs.get(f"{path}.plain")]
    written += private.read_bytes(), (tmp_path / "new/test.h5").read_bytes()
    assert list(map(values_in, written)) == [[1, 2]] * 5
    assert (stat.S_IMODE(private.stat().st_mode), link.is_symlink()) == (0o600, True)
    assert "into itself" in crail_h5("export", path, f"crail://{path}", status=1)


def test_an_export_that_reads_unwritten_space_finds_zeros(opened, tmp_path):
    # Before it writes values of variable length, libhdf5 reads the old ones to free them.
    with opened("w") as f:
        for size in range(1, 30):
            f[f"x{size}"] = ["text"] * size
        export_file(f, tmp_path / "out.h5", Progress())
    with h5py.File(tmp_path / "out.h5") as f:
        assert {value for dataset in f.values() for value in dataset} == {b"text"}


def test_an_export_without_room_says_so_and_keeps_the_old_file(crail_h5, opened, path, tmp_path):
    with opened("w") as f:
        f.update({f"x{number}": np.ones(1000) for number in range(50)})
    (target := tmp_path / "out.h5").write_bytes(b"old")
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000))
    said = crail_h5("export", path, target, status=1, preexec_fn=limit)
    assert said == f"Error: {target}: File too large\n"
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: ctypes.string_at(0), r"libhdf5 crashed \(Segmentation fault\)"),
        (lambda: sum(range(1 << 60)), "libhdf5 worked for 0.5 s and made no progress"),
    ],
    ids=["crash", "endless loop"],
)
def test_a_fault_in_compiled_code_names_the_object_and_leaves_nothing(
    fs, path, tmp_path, monkeypatch, fault, cause
):
    (tmp_path / "in.h5").write_bytes(image(a=np.ones(1 << 20), b=["text"]))
    to_cells = importing.memory.to_cells
    monkeypatch.setattr(
        importing.memory, "to_cells", lambda *a: fault() if a[1].size == 1 else to_cells(*a)
    )
    with pytest.raises(OSError, match=f"object '/b': {cause}"):
        importing.import_file(fs, tmp_path / "in.h5", path, Progress(), stall=0.5)
    assert fs.listdir(os.path.dirname(path)) == []


def test_a_heap_that_libhdf5_would_walk_for_ever_is_refused(fs, path, tmp_path):
    damaged = bytearray(image(x=["text"]))
    # Make the heap's first entry free space of no size, so that a walk never gets past it.
    first = damaged.index(b"GCOL") + 16
    damaged[first : first + 16] = bytes(16)
    (tmp_path / "in.h5").write_bytes(damaged)
    with pytest.raises(OSError, match="object '/x'"):
        importing.import_file(fs, tmp_path / "in.h5", path, Progress(), stall=0.5)


def test_a_damaged_file_imports_or_is_refused_by_name(fs, path, tmp_path):
    with h5py.File(source := tmp_path / "in.h5", "w") as f:
        samples.variable_types(f)
    whole, rng, refusals = source.read_bytes(), random.Random(1), []
    for _ in range(25):
        damaged = bytearray(whole)
        for at in rng.sample([at for at, byte in enumerate(whole) if byte], 3):
            damaged[at] = rng.randrange(256)
        source.write_bytes(damaged)
        try:
            importing.import_file(fs, source, path, Progress(), stall=0.5)
        except (OSError, ValueError, NotImplementedError) as error:
            refusals.append(str(error))
        else:
            fs.remove(path, recursive=True)
        assert fs.listdir(os.path.dirname(path)) == []
    assert refusals
    assert all("in.h5" in refusal for refusal in refusals)

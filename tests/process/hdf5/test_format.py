"""A container in format 1 must open for good. format-1.zip holds one, made by `write`."""

import zipfile
from pathlib import Path

import h5py
import numpy as np

from crail.h5.exporting import export_file
from crail.h5.transfers import Progress
from tests.process.hdf5 import samples
from tests.process.hdf5.h5same import compare


def write(f):
    for writer in samples.fixed_types, samples.committed_types:
        writer(f.create_group(writer.__name__, track_order=True))
    f["soft"], f["out"] = h5py.SoftLink("/grid"), h5py.ExternalLink("other.h5", "/x")
    grid = f.create_dataset("grid", data=np.arange(600).reshape(20, 30), maxshape=(None, 30))
    f.create_dataset("packed", data=np.arange(5000), compression="gzip", shuffle=True)
    f.create_dataset("text", data=["a", "ünï"] * 200, compression="gzip")
    f.create_dataset("ragged", (2,), h5py.vlen_dtype("i2"))[1] = [1, 2]
    f.attrs["object"], f.attrs["region"] = grid.ref, grid.regionref[1:3, 2:9]
    f.flush()
    grid[::3, ::4] = -1
    grid.resize(15, axis=0)
    grid.resize(25, axis=0)


def test_format_1_is_read_and_written_on(fs, path, opened, tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("format-1.zip")) as archive:
        fs.put_many({f"{path}/{name}": archive.read(name) for name in archive.namelist()})
    with opened("a") as f:
        del f["grid"]
    with opened(version="sample") as f:
        export_file(f, tmp_path / "stored.h5", Progress())
    with h5py.File(tmp_path / "expected.h5", "w") as f:
        write(f)
    assert compare(tmp_path / "expected.h5", tmp_path / "stored.h5") == []

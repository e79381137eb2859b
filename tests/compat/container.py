"""Makes a container that holds every kind of record, beside the HDF5 file that it must equal.

Run `python -m tests.compat.container NAME` when the format gains a version. Older samples stay.
"""

import contextlib
import sys
import tempfile
import zipfile
from pathlib import Path

import h5py
import numpy as np

from crail import h5
from crail.hdf5.transfer.importing import import_file
from crail.hdf5.transfer.transfers import Progress
from tests.cluster import Cluster
from tests.compat.sample import SAMPLES
from tests.process.hdf5 import samples

USER_BLOCK = b"a user block".ljust(512, b"\0")


def write(f):
    for writer in samples.WRITERS:
        if writer not in (samples.links, samples.layouts):
            writer(f.create_group(writer.__name__, track_order=True))
    f["soft"], f["out"] = h5py.SoftLink("/grid"), h5py.ExternalLink("other.h5", "/x")
    f["twïn"] = f["references/x"]
    f.create_dataset("grid", data=np.arange(600).reshape(20, 30), maxshape=(None, 30), fillvalue=7)
    f.create_dataset("shuffled", data=np.arange(5000), compression="gzip", shuffle=True)
    f.create_dataset("tiled", (3000, 3000), "u1", chunks=(300, 300), compression="lzf")[::999] = 1
    f["indexed"] = [letter * 50_000 for letter in "abc"]
    layout = h5py.VirtualLayout((20, 4), "i4", maxshape=(None, 4))
    layout[: h5py.UNLIMITED, 0] = h5py.VirtualSource(f["grid"])[: h5py.UNLIMITED, 1]
    layout[[0, 1, 5], 1:] = h5py.VirtualSource("other.h5", "x", shape=(9,))
    f.create_virtual_dataset("virtual", layout, fillvalue=-1)


def change(f):
    f["grid"][::3, ::4] = -1
    f["grid"].resize(15, axis=0)
    f["grid"].resize(25, axis=0)
    f["added"] = np.arange(100)


def main(name):
    with Cluster(1) as cluster, tempfile.TemporaryDirectory() as folder:
        cluster.add_objectserver()
        fs, expected = cluster.connect(), Path(folder, "expected.h5")
        with h5py.File(expected, "w", libver=("v108", "latest"), userblock_size=512) as f:
            write(f)
        with expected.open("r+b") as file:
            file.write(USER_BLOCK)
        import_file(fs, expected, "/container", Progress())
        with h5py.File(expected, "a") as f:
            change(f)
        # A writer that stays behind makes the container remember what it has not seen.
        with h5.File("/container", "a", client=fs) as behind:
            with h5.File("/container", "a", client=fs) as f:
                change(f)
                f.snapshot("sample")
            with contextlib.suppress(EOFError), behind.transaction("a", peers=2, rank=0):
                raise EOFError
            with contextlib.suppress(EOFError), behind.transaction("b", peers=2, rank=0):
                with zipfile.ZipFile(SAMPLES / f"{name}.zip", "w", zipfile.ZIP_LZMA) as archive:
                    archive.write(expected, expected.name)
                    for path, stat in fs.walk("/container"):
                        if not stat.is_dir:
                            archive.writestr(path[1:], fs.get(path))
                raise EOFError


if __name__ == "__main__":
    main(*sys.argv[1:])

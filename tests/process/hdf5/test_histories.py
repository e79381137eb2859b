"""Random changes to groups, links and attributes leave what they leave in h5py."""

import random

import h5py
import numpy as np
import pytest

from crail.hdf5.transfer.exporting import export_file
from crail.hdf5.transfer.transfers import Progress
from tests.process.hdf5.h5same import compare

CHANGES = [
    lambda f, a, b: f.create_group(a, track_order=len(b) > 2),
    lambda f, a, b: f.require_group(a),
    lambda f, a, b: f.create_dataset(a, data=np.arange(len(b) * 50)),
    lambda f, a, b: f.__setitem__(a, np.dtype(f"S{len(b)}")),
    lambda f, a, b: f.__setitem__(a, f[b]),
    lambda f, a, b: f.__setitem__(a, h5py.SoftLink(f"/{b}")),
    lambda f, a, b: f.__delitem__(a),
    lambda f, a, b: f.move(a, b),
    lambda f, a, b: f[a].attrs.__setitem__(b[0], b),
    lambda f, a, b: f[a].attrs.modify(b[0], a),
    lambda f, a, b: f[a].attrs.__delitem__(b[0]),
]


def succeeds(change, *arguments):
    try:
        change(*arguments)
    except (KeyError, OSError, RuntimeError, TypeError, ValueError):
        return False
    return True


@pytest.mark.parametrize("seed", range(12))
def test_a_history_agrees_with_h5py(opened, tmp_path, seed):
    draw, expected = random.Random(seed), tmp_path / "expected.h5"
    with opened("w") as ours, h5py.File(expected, "w", libver=("v108", "latest")) as theirs:
        for step in range(150):
            change = draw.choice(CHANGES)
            a, b = ("/".join(draw.choices("xyz", k=draw.randint(1, 3))) for _ in range(2))
            assert succeeds(change, ours, a, b) == succeeds(change, theirs, a, b), (step, a, b)
            if draw.random() < 0.2:
                ours.flush()
            names = [], []
            ours.visit_links(names[0].append)
            theirs.visit_links(names[1].append)
            assert names[0] == names[1], (step, CHANGES.index(change), a, b)
    with opened() as f:
        export_file(f, tmp_path / "ours.h5", Progress())
    assert compare(expected, tmp_path / "ours.h5") == []

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np

EXAMPLE = Path(__file__).parents[3] / "examples/simulation.py"


def test_four_ranks_compute_what_one_would(hdf5_cluster, path, opened):
    command = [sys.executable, EXAMPLE, f"--path={path}", "--steps=10"]
    output = subprocess.check_output(command, env=os.environ | hdf5_cluster.environment, text=True)
    assert "Followed 10 steps" in output
    example = runpy.run_path(EXAMPLE)
    plate = np.zeros((example["SIDE"],) * 2)
    plate[len(plate) // 2, len(plate) // 2] = example["HEAT"]
    for _ in range(10):
        plate = example["diffuse"](np.vstack([plate[-1], plate, plate[0]]))
    with opened(version="after-10") as f:
        assert np.array_equal(f["plate"], plate)

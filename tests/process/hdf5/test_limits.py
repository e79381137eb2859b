import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_oversized_types_and_selections_end_quickly_under_a_cap_on_memory(
    hdf5_cluster, path, opened, tmp_path
):
    program = [sys.executable, Path(__file__).with_name("oversized.py"), path]
    environment = os.environ | hdf5_cluster.environment
    subprocess.run(program, cwd=tmp_path, env=environment, check=True)
    assert opened()["after"][()] == 1


@pytest.mark.parametrize("version", [-1, 10**23])
def test_a_number_that_no_version_can_have_is_refused(opened, version):
    with pytest.raises(ValueError, match=f"not {version}"):
        opened(version=version)

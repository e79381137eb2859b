"""Boots the Soft-RoCE guest once, and runs the tests of `verbs` in it."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.lab.rigs import unavailable

LAB = Path(__file__).parents[1] / "lab"


@pytest.mark.timeout(1900)
def test_the_verbs_suite_passes_in_the_guest():
    for step in [LAB / "rdma-vm", "setup"], [LAB / "rdma-pyverbs"]:
        setup = subprocess.run(step, capture_output=True, text=True)
        if setup.returncode:
            unavailable(
                f"the RDMA guest needs Debian on x86-64, and root or sudo to install QEMU: "
                f"{setup.stderr.strip()[-500:]}"
            )
    run = subprocess.run(
        [LAB / "rdma-test"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if run.returncode:
        pytest.fail(f"in the guest (tests/lab/rdma-test runs it):\n{run.stdout}", pytrace=False)
    print(run.stdout)
    (summary,) = re.findall(r"= (\d+ passed.*) in ", run.stdout)
    assert "skipped" not in summary

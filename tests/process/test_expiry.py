"""Expiry on real servers. tests/unit/store/test_expiry.py has the rules in full."""

import time

import pytest

from tests.data import KIB, noise
from tests.waiting import until

STEPPED_CLOCK = """
import pathlib, time
step, real = pathlib.Path(__file__).with_name("step"), time.time
time.time = lambda: real() + (86400 if step.exists() else 0)
"""


def outlive(fs, seconds):
    """Waits until a new file with this ttl has expired."""
    fs.put("/timer", b"", ttl=seconds)
    until(lambda: not fs.exists("/timer"))


def test_an_upload_keeps_its_directory_whole_even_across_a_restart(make_cluster):
    cluster = make_cluster(1, block_size="64Ki")
    fs = cluster.connect()
    fs.mkdir("/scratch", ttl=3600)
    fs.put_many({f"/scratch/{name}/early": b"" for name in ("busy", "given-up", "idle")})
    with fs.open("/scratch/busy/large", "wb") as file:
        file.write(noise(128 * KIB))
        given_up = fs.open("/scratch/given-up/large", "wb")
        given_up.write(noise(128 * KIB))
        cluster.namenode.restart()
        fs.configure("/scratch", ttl=0.2)
        until(lambda: fs.listdir("/scratch") == ["busy", "given-up"])
        given_up.discard()
        until(lambda: fs.listdir("/scratch") == ["busy"])
        fs.configure("/scratch", ttl=3600)
    assert fs.listdir("/scratch/busy") == ["early", "large"]


def test_a_step_of_the_clock_takes_no_time_from_a_file(make_cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STEPPED_CLOCK)
    cluster = make_cluster(0)
    cluster.namenode.environment["PYTHONPATH"] = str(tmp_path)
    cluster.namenode.restart()
    fs = cluster.connect()
    fs.mkdir("/scratch", ttl=3600)
    fs.put("/scratch/f", b"")
    (tmp_path / "step").touch()
    for _ in range(2):
        outlive(fs, 0.1)
        assert fs.stat("/scratch/f").expires == pytest.approx(time.time() + 90_000, abs=100)
        cluster.namenode.restart()

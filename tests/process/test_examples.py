"""The examples, and the snippets in the pages on the command line and fsspec."""

import os
import re
import subprocess
import sys
import zlib
from array import array
from pathlib import Path

import pytest

from tests.cluster import Cluster
from tests.sales import expected_answer

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        yield cluster


def start(cluster, *command, cwd=None, **variables):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return subprocess.Popen(
        command,
        env=os.environ | cluster.environment | variables | {"PATH": path},
        cwd=cwd or ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, code=0):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == code, errors
    return output, errors


def test_demo(cluster):
    output, _ = finish(start(cluster, "python", "examples/demo.py"))
    assert int(re.search(r"Verified (\d+) files", output)[1]) > 300


def test_shuffle_with_a_worker_killed_while_it_holds_a_split(cluster):
    with start(cluster, "python", "examples/shuffle.py", PAUSE="600") as victim:
        try:
            held = victim.stderr.readline()
            assert held.startswith("mapping split")
            workers = [
                start(cluster, "python", "examples/shuffle.py", CRAIL_LOCATION=f"host{n}")
                for n in range(2)
            ]
        finally:
            victim.kill()
    answers, logs = zip(*map(finish, workers), strict=True)
    assert held in "".join(logs)
    fs = cluster.connect()
    shops, sales = fs.get("/sales/shops").decode(), fs.open_bag("/sales/days").read().decode()
    assert set(answers) == {expected_answer(shops, sales) + "\n"}


def test_checkpoints_resume_and_a_failed_rank_publishes_nothing(cluster):
    fs, published = cluster.connect(), "/checkpoints/published"
    obstacle = "/checkpoints/staging/000003/rank-2"
    fs.mkdir(obstacle)
    _, errors = finish(start(cluster, "python", "examples/checkpoints.py"), code=1)
    assert "IsADirectoryError" in errors
    assert fs.listdir(published) == ["000001", "000002"]

    fs.remove(obstacle)
    finish(start(cluster, "python", "examples/checkpoints.py"))
    assert fs.listdir(published) == ["000004", "000005"]
    for rank in range(4):
        weights = array("f", [rank + 5]) * 250_000
        assert fs.get(f"{published}/000005/rank-{rank}") == weights.tobytes()


def test_the_loader_sees_every_sample_once_an_epoch(cluster):
    output, _ = finish(start(cluster, "python", "examples/loader.py"))
    fs = cluster.connect()
    checksum = sum(zlib.crc32(fs.get(f"/samples/{n}")) for n in range(1000))
    assert output.count(f"1000 samples with checksum {checksum},") == 2


def first_snippet(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def test_the_snippet_on_fsspec(cluster):
    output, _ = finish(start(cluster, "python", "-c", first_snippet("fsspec.md", "python")))
    assert output.endswith("{'/scratch/a': b'alpha', '/scratch/b': b'beta'} b'ha'\n")


def test_the_snippet_on_the_command_line(cluster, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/file").write_text("text")
    finish(
        start(cluster, "bash", "-eo", "pipefail", "-c", first_snippet("cli.md", "sh"), cwd=tmp_path)
    )
    assert (tmp_path / "copy/file").read_text() == "text"

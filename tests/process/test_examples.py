"""The examples, and the snippets in the pages on the command line and fsspec."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster import Cluster
from tests.manual import examples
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


def test_the_snippet_on_fsspec(cluster):
    output, _ = finish(start(cluster, "python", "-c", examples("fsspec.md", "python")[0]))
    assert output.endswith("{'/scratch/a': b'alpha', '/scratch/b': b'beta'} b'ha'\n")


def test_the_snippet_on_the_command_line(cluster, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/file").write_text("text")
    finish(
        start(cluster, "bash", "-eo", "pipefail", "-c", examples("cli.md", "sh")[0], cwd=tmp_path)
    )
    assert (tmp_path / "copy/file").read_text() == "text"

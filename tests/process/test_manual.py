"""The manual's Python runs, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.manual import examples

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


# This tier runs without torch, so tests/torch has that page.
WITH_PYTHON = [page for page in PAGES if examples(page, "python") and page.name != "pytorch.md"]


@pytest.mark.parametrize("page", WITH_PYTHON, ids=lambda page: page.name)
def test_a_pages_python_runs_from_top_to_bottom(make_cluster, tmp_path, page):
    cluster = make_cluster(2)
    cluster.add_objectserver()
    if page.name == "backing.md":
        (tmp_path / "images/cats").mkdir(parents=True)
        for name in "1.jpg", "2.jpg":
            (tmp_path / "images/cats" / name).write_bytes(bytes(100_000))
        cluster.add_backing("/data/images", tmp_path / "images")
    if page.name == "write-back.md":
        (tmp_path / "results").mkdir()
        cluster.add_backing("/results", tmp_path / "results", write_back=True)
    (tmp_path / "page.py").write_text("\n".join(examples(page, "python")))
    environment = os.environ | cluster.environment
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=environment, check=True)


def test_the_failover_page_starts_a_leader_and_a_standby():
    command = examples("failover.md", "sh")[0]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    shown = subprocess.check_output(["sh", "-ec", command], env=environment, text=True)
    assert sorted(re.findall(r"^NameNode .*: (\w+)$", shown, re.M)) == ["leader", "standby"]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]

"""`--glob`."""

import subprocess

import pytest

from crail.cli.copying.patterns import find_matches
from crail.cli.copying.store import StoreBackend
from tests.copying.trees import on_disk, plant, put_tree, stored

NAMES = "a.csv", "b.csv", ".hidden.csv", "run[1]/x", "run1/x", "run1/deep/c.csv", ".git/d.csv", "*"
FILES = {name: f"<{name}>".encode() for name in NAMES}


@pytest.mark.parametrize(
    "pattern",
    [
        "*",
        "*/",
        "?.csv",
        ".*",
        "[!a].csv",
        "[^a].csv",
        "[a^].csv",
        "[^]a]*",
        "run[1]/*",
        "run[[]1]/x",
        "*/x",
        "**/*.csv",
        "[*]",
        "**",
    ],
)
def test_a_pattern_matches_what_it_does_in_bash(fs, tmp_path, pattern):
    plant(tmp_path, FILES)
    put_tree(fs, "/t", FILES)
    script = f"shopt -s globstar; GLOBIGNORE=.:..; shopt -u dotglob; printf '/t/%s\\n' {pattern}"
    expected = subprocess.check_output(["bash", "-c", script], cwd=tmp_path, text=True).split()
    found = find_matches(StoreBackend(fs), f"/t/{pattern}", pattern)
    assert [path for path, _ in found] == sorted(path.rstrip("/") for path in expected)


def test_a_directory_that_goes_during_the_search_costs_no_other_match(fs):
    class Overtaken(StoreBackend):
        def scandir(self, path):
            if path == "/t/run1":
                fs.remove(path, recursive=True)
            return super().scandir(path)

    put_tree(fs, "/t", FILES)
    assert [path for path, _ in find_matches(Overtaken(fs), "/t/*/x", "")] == ["/t/run[1]/x"]


def test_rm_takes_patterns_that_overlap(crail, fs):
    put_tree(fs, "/t", FILES)
    crail("rm", "-r", "--glob", "/t/run1/*", "/t/[^a]*", "/t/b*", "/t/*/.")
    assert set(stored(fs, "/t")) == {"a.csv", ".hidden.csv", ".git/d.csv"}


def test_each_command_takes_one(crail, fs, tmp_path):
    put_tree(fs, "/t", FILES)
    assert crail("ls", "--glob", "/t/*/deep", "/t/a*") == b"/t/run1/deep/c.csv\n/t/a.csv\n"
    assert crail("cat", "--glob", "crail:///t/*.csv") == b"<a.csv><b.csv>"
    assert crail("du", "--glob", "/t/run*").split()[3::4] == [b"/t/run1", b"/t/run[1]"]
    crail("cp", "-r", "--glob", "crail:///t/**/c.csv", "crail:///t/*]/.", "out/")
    assert on_disk(tmp_path) == {"out/c.csv": b"<run1/deep/c.csv>", "out/x": b"<run[1]/x>"}
    crail("rm", "/t/*")  # Without the option, a name is only a name.
    said = crail("rm", "--glob", "/t/*.txt", "/t/run1/**", code=1)
    assert said == ["Error: /t/*.txt: nothing matches the pattern"]
    crail("rm", "-f", "--glob", "/none/*", "/t/?.csv")
    assert set(stored(fs, "/t")) == {".hidden.csv", "run[1]/x", ".git/d.csv"}


def test_h_gives_sizes_with_units(crail, fs):
    fs.put("/f", bytes(2048))
    assert crail("ls", "-lh").split()[:2] == [b"file", b"2Ki"]
    assert crail("du", "-h").split()[0] == b"2Ki"

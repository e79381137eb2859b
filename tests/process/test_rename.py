"""Renames in place of whole trees, and within the limits on paths."""

import errno

import pytest

from tests.data import noise, raises_errno


@pytest.fixture
def fs(calm_cluster):
    with calm_cluster.connect() as fs:
        yield fs


def test_a_rename_replaces_a_tree_only_when_asked_to(fs, home):
    fs.put_many({f"{home}/old/a/stale": noise(70_000), f"{home}/new/a/fresh": b"new"})
    with raises_errno(errno.ENOTEMPTY, "replace=True"):
        fs.rename(f"{home}/new", f"{home}/old")
    fs.rename(f"{home}/new", f"{home}/old", replace=True)
    assert [path for path, _ in fs.walk(home)] == [
        f"{home}/{name}" for name in ("old", "old/a", "old/a/fresh")
    ]


def test_anything_can_replace_anything_but_the_root(fs, home):
    fs.put_many({f"{home}/top/inner/file": b"kept", f"{home}/top/other": b"", f"{home}/f": b""})
    fs.rename(f"{home}/top/inner", f"{home}/top", replace=True)
    fs.rename(f"{home}/top", f"{home}/f", replace=True)
    fs.rename(f"{home}/f/file", f"{home}/f", replace=True)
    assert (fs.listdir(home), fs.get(f"{home}/f")) == (["f"], b"kept")
    with pytest.raises(OSError, match="root"):
        fs.rename(home, "/", replace=True)


@pytest.mark.parametrize(
    ("beneath", "way", "unit"),
    [(("/" + "é" * 100) * 15, ("/" + "b" * 200) * 6, "bytes"), ("/a" * 200, "/b" * 60, "names")],
    ids=["bytes", "names"],
)
def test_a_rename_takes_nothing_past_the_limits(fs, home, beneath, way, unit):
    fs.put_many({f"{home}/tree/long{beneath}": b"", f"{home}/tree/short": b""})
    with raises_errno(errno.ENAMETOOLONG, f"a path beneath it would have .* {unit}"):
        fs.rename(f"{home}/tree", home + way)
    assert fs.listdir(home) == ["tree"]
    fs.remove(f"{home}/tree/long", recursive=True)
    fs.rename(f"{home}/tree", home + way)
    assert fs.listdir(home + way) == ["short"]


def test_a_rename_may_reach_the_limit_exactly(fs, home):
    fs.put(f"{home}/d" + "/a" * 253, b"")
    fs.rename(f"{home}/d", f"{home}/e/d")
    with raises_errno(errno.ENAMETOOLONG, "257 names"):
        fs.rename(f"{home}/e", f"{home}/f/e")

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

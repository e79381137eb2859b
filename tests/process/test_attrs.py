"""The attributes of files and directories."""

import errno

import pytest

from tests.data import KIB, noise, raises_errno


@pytest.mark.parametrize("size", [0, 200 * KIB])
def test_attrs_belong_to_the_contents_that_they_were_written_with(calm_cluster, home, size):
    fs, path, data = calm_cluster.connect(), f"{home}/f", noise(size)
    fs.put(path, data, attrs={"mode": b"644", "é": bytearray(b"\0")})
    with fs.open(path, "ab", attrs={"mode": b"600", "more": b""}) as file:
        file.write(data)
        assert fs.attrs(path) == {"mode": b"644", "é": b"\0"}
    fs.rename(path, path := f"{home}/moved")
    before = fs.stat(path)
    fs.set_attrs(path, {"é": None, "absent": None})
    assert (fs.attrs(path), fs.stat(path)) == ({"mode": b"600", "more": b""}, before)
    with pytest.raises(FileExistsError):
        fs.put(path, data, replaces=0, attrs={"lost": b"race"})
    assert "lost" not in fs.attrs(path)
    with fs.open(path, "wb", attrs={"new": b"1"}) as file:
        file.write(data)
    assert fs.attrs(path) == {"new": b"1"}
    fs.put(path, data)
    assert fs.attrs(path) == {}


def test_attrs_outlast_a_restart(make_cluster):
    cluster = make_cluster(0)
    fs = cluster.connect()
    fs.put("/d/f", b"", attrs={"k": b"file"})
    fs.set_attrs("/d", {"k": b"directory"})
    fs.set_attrs("/", {"k": b"root"})
    cluster.namenode.restart()
    assert [fs.attrs(path)["k"] for path in ("/d/f", "/d", "/")] == [b"file", b"directory", b"root"]


def test_what_is_too_large_or_of_the_wrong_type_changes_nothing(calm_cluster, home):
    fs, path, full = calm_cluster.connect(), f"{home}/f", {"k": bytes(4095)}
    fs.put(path, b"old", attrs=full)
    with raises_errno(errno.E2BIG, "4096 bytes in all"):
        fs.set_attrs(path, {"j": b""})
    with raises_errno(errno.E2BIG), fs.open(path, "ab", attrs={"j": b""}) as file:
        file.write(b"more")
    with raises_errno(errno.E2BIG):
        fs.open(path, "wb", attrs={"k": bytes(4096)})
    for wrong in {"k": "text"}, {"k": 5}, {b"k": b""}, [("k", b"")]:
        with pytest.raises(TypeError, match="attrs"):
            fs.put(path, b"new", attrs=wrong)
    for wrong in {"": b""}, {"\udc80": b""}:
        with pytest.raises(ValueError, match="attrs"):
            fs.set_attrs(path, wrong)
    with pytest.raises(ValueError, match="for writing"):
        fs.open(path, attrs={"k": b""})
    with pytest.raises(FileNotFoundError):
        fs.attrs(f"{home}/missing")
    assert (fs.get(path), fs.attrs(path)) == (b"old", full)

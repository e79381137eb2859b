"""In a batch, one file's failure does not hide the others."""

import errno

import pytest

from crail.client.core import batches, version
from crail.integrations.fsspec import CrailFileSystem
from tests.data import KIB, noise, raises_errno
from tests.waiting import until


def kinds(values):
    return [value.errno if isinstance(value, OSError) else value for value in values]


def test_files_on_a_lost_datanode_are_told_from_good_and_missing_ones(make_cluster, monkeypatch):
    cluster = make_cluster(2, replication=1, dead_time=60)
    data = noise(20 * KIB)
    for host in "host0", "host1":
        cluster.connect(location=host).put_many({f"/{n}-{host}": data for n in range(8)})
    fs = cluster.connect(transport="tcp", timeout=1)
    fs.put("/directory/small", b"small")
    paths = [f"/{n}-{host}" for n in range(8) for host in ("host0", "host1")]
    paths += ["/missing", "/directory", "/directory/small"]
    files = CrailFileSystem(cluster.url, cluster.token, "tcp", timeout=1)
    waits, timed_out = [], version.timed_out
    monkeypatch.setattr(version, "timed_out", lambda *why: waits.append(why) or timed_out(*why))
    cluster.datanodes[0].kill()

    def check(code):
        waits.clear()
        found = fs.get_many(paths, on_error="return")
        assert kinds(found) == [code, data] * 8 + [None, errno.EISDIR, b"small"]
        assert [error.filename for error in found[:16:2]] == paths[:16:2]
        rest = [errno.ENOENT, errno.EISDIR]
        found = files.cat(paths, on_error="return").values()
        assert kinds(found) == [code, data] * 8 + [*rest, b"small"]
        assert kinds(files.cat_ranges(paths, 1, 3)) == [code, data[1:3]] * 8 + [*rest, b"ma"]
        assert len(waits) == (3 if code == errno.ETIMEDOUT else 0)

    check(errno.ETIMEDOUT)
    cluster.namenode.options["dead_time"] = 0.7
    cluster.namenode.restart()
    until(lambda: kinds(fs.get_many(paths[:1], on_error="return")) == [errno.EIO])
    check(errno.EIO)
    with pytest.warns(RuntimeWarning, match="omits 8 files"):
        assert list(files.cat(paths, on_error="omit")) == [*paths[1:16:2], paths[-1]]
    with raises_errno(errno.EIO, paths[0]):
        fs.get_many(paths[:16])


def test_a_put_that_fails_does_not_stop_the_others(make_cluster):
    cluster = make_cluster(1, "1Mi")
    fs = cluster.connect(timeout=1)
    fs.put("/directory/file", b"")
    good = {f"/{n}": b"small" for n in range(600)} | {"/medium": noise(20 * KIB)}
    bad = {"/directory": b"", "/directory/file/below": b"", "/large": bytes(2000 * KIB)}
    files = dict(list(good.items())[:100]) | bad | good
    errors = fs.put_many(files, on_error="return")
    assert list(errors) == list(bad)
    assert kinds(errors.values()) == [errno.EISDIR, errno.ENOTDIR, errno.ENOSPC]
    assert fs.get_many(good) == list(good.values())
    with pytest.raises(IsADirectoryError, match="2 other files failed too"):
        fs.put_many(files)

    cluster.namenode.pause()
    errors = fs.put_many(files, on_error="return")
    assert (errors.keys(), set(kinds(errors.values()))) == (files.keys(), {errno.ETIMEDOUT})


def test_puts_that_fail_do_not_have_the_others_sent_again_and_again(
    calm_cluster, home, monkeypatch
):
    fs, sent, ask = calm_cluster.connect(), [], batches.ask
    monkeypatch.setattr(batches, "ask", lambda *call: sent.append(len(call[3])) or ask(*call))
    fs.put(f"{home}/file", b"")
    bad = {f"{home}/file/{n}": b"" for n in range(300)}
    good = {f"{home}/{n}": b"" for n in range(1000)}
    assert fs.put_many(bad | good, on_error="return").keys() == bad.keys()
    assert fs.usage(home).files == 1 + len(good)
    assert sum(sent) < 2 * len(bad | good)
    assert len(sent) < len(bad) + 20

"""The ttls that release 0.1.0 stored, where each file had a copy of its directory's.

That release wrote the sample. In each of two trees it gave `s` a ttl of 2e9 and `s/nested` one of
2.5e9. The files called `before` were there earlier, and those below `moved-in` came by a rename.
"""

import time

import pytest

from crail.namenode.log.files import FORMAT
from tests.compat.test_samples import journal_formats, unpack
from tests.waiting import until

# The ttl that each file had in the release.
TTLS = {
    "left": 2e9,
    "s/array/0": 2e9,
    "s/array/deep/1": 2e9,
    "s/before": None,
    "s/long/own": 3e9,
    "s/mixed/moved-in": None,
    "s/mixed/plain": 2e9,
    "s/moved-in/outside": None,
    "s/nested/plain": 2.5e9,
    "s/old/after": None,
    "s/old/before": None,
    "s/plain": 2e9,
    "s/short": 1e9,
}
TOPS = "/in-snapshot", "/in-journal"


def test_no_expiry_is_earlier_and_none_is_new(make_cluster, tmp_path):
    unpack("ttls-1", tmp_path)
    cluster = make_cluster(0, dir=tmp_path / "namenode")
    fs = cluster.connect()
    migrated = dict(fs.walk("/"))
    until(lambda: journal_formats(tmp_path / "namenode") == {FORMAT})
    cluster.namenode.restart()
    assert dict(fs.walk("/")) == migrated
    for top in TOPS:
        files = {path[len(top) + 1 :]: stat for path, stat in fs.walk(top) if not stat.is_dir}
        assert files.keys() == TTLS.keys()
        for name, stat in files.items():
            if TTLS[name] is None:
                assert stat.expires is None, name
            else:
                assert 0 <= stat.expires - (stat.mtime + TTLS[name]) < 5, name
        assert files["s/array/0"].expires == files["s/array/deep/1"].expires
        fs.rename(f"{top}/s/plain", f"{top}/plain")
        assert fs.stat(f"{top}/plain").expires is None
        for name in "s/before", "s/old":
            fs.configure(f"{top}/{name}", ttl=None)
            assert fs.stat(f"{top}/{name}").expires is None
        fs.rename(f"{top}/s/before", f"{top}/s/nested/before")
        assert fs.stat(f"{top}/s/nested/before").expires == pytest.approx(time.time() + 2.5e9)

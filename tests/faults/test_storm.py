import math

import pytest

from tests.faults import contents
from tests.faults.history import Call, violations
from tests.faults.storm import POWER_CUTS, Storm


@pytest.mark.timeout(600)
def test_the_promises_hold_under_faults():
    storm = Storm(seed=7, **POWER_CUTS)
    report = storm.run(faults=40)
    assert report.violations == []
    assert set(report.faults) == {fault.__name__ for fault in storm.faults}
    assert report.outcomes["ok"] > 1000


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [("cut_namenode_power", "acknowledged write was lost"), ("cut_datanode_power", "EIO")],
)
def test_the_check_finds_what_power_cuts_undo_under_sync_interval(fault, complaint):
    storm = Storm(seed=1, workers=1, disk="64Mi", sync="interval")
    storm.faults = [getattr(storm, fault)]
    assert any(complaint in text for text in storm.run(faults=4).violations)


def write(label, began, ended, outcome="ok"):
    return Call("write", "/k", began, label, ended, outcome)


def read(label, began):
    return Call("read", "/k", began, label, began + 1, "ok" if label else "ENOENT")


@pytest.mark.parametrize(
    ("calls", "complaint"),
    [
        ([write("a", 0, 1), write("b", 2, 9), read("a", 3), read("b", 5)], None),
        ([write("a", 0, math.inf, "ETIMEDOUT"), write("b", 2, 3), read("a", 5)], None),
        ([write("a", 0, 1), write("b", 2, 3), read("a", 5)], "was lost"),
        ([write("a", 0, 1), read(None, 5)], "was lost"),
        ([write("a", 0, 1), read(contents.WRONG, 5)], "never written"),
        ([write("a", 0, 1, "ESTALE"), read("a", 5)], "never written"),
        ([Call("once", "/k", 0, None, 1, "EEXIST")], "may not happen"),
        ([Call("append", "/log", 0, "twice", 1, "ok")], "2 times"),
        ([Call("append", "/log", 0, "never", 1, "ok")], "0 times"),
    ],
)
def test_the_checker_tells_good_histories_from_bad(calls, complaint):
    found = list(violations(calls, appended=["twice", "twice"]))
    assert [complaint in text for text in found] == ([True] if complaint else [])

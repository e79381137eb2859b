import concurrent.futures
import math

import pytest

from tests.faults import contents
from tests.faults.failover import FailoverStorm
from tests.faults.history import Call, violations
from tests.faults.storm import POWER_CUTS, Storm


@pytest.mark.timeout(600)
def test_the_promises_hold_under_faults():
    storm = Storm(seed=7, **POWER_CUTS)
    report = storm.run(faults=40)
    assert report.violations == []
    assert set(report.faults) == {fault.__name__ for fault in storm.faults}
    assert report.outcomes["ok"] > 1000


@pytest.mark.timeout(600)
def test_the_promises_hold_for_pairs_and_triples():
    """A cluster mostly waits, so three run side by side, and share the kinds of fault."""

    def run(place, namenodes):
        storm = FailoverStorm(seed=place, namenodes=namenodes)
        # The lease of a killed worker would add its 20 s to the last check.
        storm.faults.remove(storm.kill_worker)
        storm.faults = storm.faults[place::3]
        return storm.run(len(storm.faults))

    with concurrent.futures.ThreadPoolExecutor() as threads:
        for report in threads.map(run, range(3), (2, 3, 2)):
            assert report.violations == []
            assert report.outcomes["ok"] > 200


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


def unknown(label, began):
    return write(label, began, math.inf, "ETIMEDOUT")


def size(size, began):
    return Call("measure", "/log", began, None, began + 1, "ok", size)


def read(label, began):
    return Call("read", "/k", began, label, began + 1, "ok" if label else "ENOENT")


@pytest.mark.parametrize(
    ("calls", "complaint"),
    [
        ([write("a", 0, 1), write("b", 2, 9), read("a", 3), read("b", 5)], None),
        ([unknown("a", 0), write("b", 2, 3), read("a", 5)], None),
        ([write("a", 0, 1), write("b", 2, 3), read("a", 5)], "was lost"),
        ([write("a", 0, 1), read(None, 5)], "was lost"),
        ([write("a", 0, 1), write("b", 2, 9), read("b", 3), read("a", 5)], "went back"),
        ([write("a", 0, 1), unknown("b", 2), read("b", 3), read("a", 3.5)], None),
        ([write("a", 0, 1), unknown("b", 2), read("b", 3), read("a", 5)], "went back"),
        ([write("a", 0, 1), unknown(None, 2), read(None, 3), read("a", 5)], "went back"),
        ([unknown("a", 0), read("a", 3), read(None, 5)], "went back"),
        ([unknown("a", 0), read("a", 3), write(None, 5, 6, "ENOENT")], "went back"),
        ([unknown("a", 0), unknown("b", 0), read("b", 1), read("a", 3)], None),
        ([unknown("a", 0), unknown("b", 0), read("a", 1), read("b", 3), read("a", 5)], "went back"),
        ([unknown("a", 0), read("a", 1), write("b", 3, 4), read("a", 5)], "went back"),
        ([size(9, 0), size(5, 0.5), size(9, 2)], None),
        ([size(9, 0), size(5, 2)], "went back"),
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

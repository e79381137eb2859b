import concurrent.futures
import math

import pytest

from tests.faults import bucket_history, contents
from tests.faults.backed import BackedStorm
from tests.faults.bucket_history import Version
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
    """A cluster mostly waits, so four run side by side, and share the kinds of fault."""

    def run_backed():
        storm = BackedStorm(seed=4, namenodes=2)
        storm.faults = [*storm.side_faults, storm.kill_leader, storm.hand_over, storm.kill_datanode]
        return storm.run(len(storm.faults))

    def run(place, namenodes):
        storm = FailoverStorm(seed=place, namenodes=namenodes)
        # The lease of a killed worker would add its 20 s to the last check.
        storm.faults.remove(storm.kill_worker)
        storm.faults = storm.faults[place::3]
        return storm.run(len(storm.faults))

    with concurrent.futures.ThreadPoolExecutor() as threads:
        backed = threads.submit(run_backed)
        for report in *threads.map(run, range(3), (2, 3, 2)), backed.result():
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


def persist(began):
    return Call("persist", "/k", began, None, began + 1, "ok", wall_time=began + 1)


A_THEN_B = [write("a", 0, 1), write("b", 2, 3)]


@pytest.mark.parametrize(
    ("calls", "labels", "complaint"),
    [
        ([*A_THEN_B, persist(4)], {2: "a", 4.5: "b"}, None),
        ([*A_THEN_B, write(None, 4, 5), write("c", 6, 7)], {4: "b", 6: None, 8: "c"}, None),
        ([unknown("a", 0), write("b", 2, 3)], {4: "b", 5: "a"}, None),
        ([*A_THEN_B, persist(4)], {2: "a", 9: "b"}, "was lost"),
        (A_THEN_B, {4: "b", 5: "a"}, "bucket went back"),
        (A_THEN_B, {4: "b", 5: None}, "no client had removed"),
        ([write(None, -2, -1), *A_THEN_B], {4: "b", 5: None}, "no client had removed"),
        (A_THEN_B, {4: contents.WRONG}, "torn object"),
        ([write("a", 0, 1, "ESTALE")], {4: "a"}, "never written"),
    ],
)
def test_the_checker_tells_good_buckets_from_bad(calls, labels, complaint):
    versions = {"/k": [Version(*each) for each in labels.items()]}
    reads = bucket_history.persisted_reads(calls, versions, ["/k"])
    found = [*violations([*calls, *reads], [])]
    found += bucket_history.violations(calls, versions, ["/k"], untouched=[])
    assert [complaint in text for text in found] == ([True] if complaint else [])


def test_the_checker_notices_a_strangers_object_that_was_overwritten():
    versions = {"/k": [Version(1, "/k theirs 9"), Version(2, "/k ours 9")]}
    assert len(list(bucket_history.violations([], versions, [], ["/k theirs 9"]))) == 1
